"""Deep CCA, and an encoder trained through `whiten` under autocast, on handwritten digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import xcanon as xc

FEATURES = 6


def show(label, before, after):
    print(f"  {label:<44}{before:>10.3g}{after:>10.3g}")


def encoder(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, outputs))


def minimise(loss, model, steps=150):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()


def deep_cca(train, test):
    """Learn features of the top half of an image that can be told from its bottom half."""
    model = nn.ModuleList([encoder(32, FEATURES), encoder(32, FEATURES)]).to(train.device)

    def mean_correlation(images):
        top, bottom = model[0](images[:, :32]), model[1](images[:, 32:])
        return xc.canonical_correlations(top, bottom).correlations.mean()

    @torch.no_grad()
    def evaluate():
        return mean_correlation(train).item(), mean_correlation(test).item()

    before = evaluate()
    minimise(lambda: -mean_correlation(train), model)
    on_train, on_test = zip(before, evaluate(), strict=True)
    print(f"{f'Deep CCA, with {FEATURES} features of each half':<46}{'before':>10}{'after':>10}")
    show("mean canonical correlation", *on_train)
    show("held-out mean canonical correlation", *on_test)


def whitened_encoder(train, digits, test, test_digits):
    """Draw each class together. Without `whiten`, every image would get the same code."""
    model = encoder(64, 9).to(train.device)

    def share_within_classes():
        with torch.autocast(train.device.type, torch.bfloat16):  # xcanon itself works in float32
            return xc.center(xc.whiten(model(train)), digits).square().mean()

    @torch.no_grad()
    def evaluate():
        classifier = xc.PopulationClassifier.from_samples(model(train), digits)
        right = classifier.predict(model(test)) == test_digits
        return (
            share_within_classes().item(),
            int(xc.rank(model(train))),
            right.float().mean().item(),
        )

    before = evaluate()
    minimise(share_within_classes, model)
    shares, ranks, accuracies = zip(before, evaluate(), strict=True)
    print(f"\n{'An encoder of 9 features, through whiten':<46}{'before':>10}{'after':>10}")
    show("share of variance within classes", *shares)
    show("rank of the codes", *ranks)
    show("held-out accuracy of the nearest mean", *accuracies)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, digits = load_digits(return_X_y=True)
    images = torch.tensor(images / 16 - 0.3, dtype=torch.float32, device=device)
    digits = torch.tensor(digits, device=device)
    held_out = torch.arange(len(images), device=device) % 3 == 0
    print(f"PyTorch {torch.__version__} on {device}\n")
    torch.manual_seed(0)
    deep_cca(images[~held_out], images[held_out])
    whitened_encoder(images[~held_out], digits[~held_out], images[held_out], digits[held_out])


if __name__ == "__main__":
    main()
