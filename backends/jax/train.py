"""Train an encoder through `whiten`, and learn manifolds by gradient, on handwritten digits."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import xcanon as xc

CLASSES = 10


def show(label, before, after):
    print(f"  {label:<44}{before:>10.3g}{after:>10.3g}")


def minimise(loss, parameters, *data, steps, rate):
    """Gradient descent with momentum, compiled as one program. Also gives the loss at each step."""

    @jax.jit
    def run(parameters, data):
        def step(state, _):
            parameters, velocity = state
            value, gradient = jax.value_and_grad(loss)(parameters, *data)
            velocity = jax.tree.map(lambda old, new: 0.9 * old + new, velocity, gradient)
            parameters = jax.tree.map(lambda at, v: at - rate * v, parameters, velocity)
            return (parameters, velocity), value

        start = parameters, jax.tree.map(jnp.zeros_like, parameters)
        (parameters, _), losses = jax.lax.scan(step, start, length=steps)
        return parameters, losses

    return run(parameters, data)


def encode(layers, images):
    return jnp.tanh(images @ layers[0]) @ layers[1]


def class_means(z, digits):
    member = jax.nn.one_hot(digits, CLASSES)
    return member.T @ z / member.sum(axis=0)[:, None]


def scatter_within_classes(layers, images, digits):
    """Without `whiten`, the encoder could bring this to 0 by giving every image one code."""
    z = xc.whiten(encode(layers, images))
    return jnp.mean((z - class_means(z, digits)[digits]) ** 2)


def train_encoder(key, train, test):
    first, second = jax.random.split(key)
    start = jax.random.normal(first, (64, 48)) / 8, jax.random.normal(second, (48, 9)) / 7
    trained, losses = minimise(scatter_within_classes, start, *train, steps=150, rate=0.4)

    def evaluate(layers):
        codes = encode(layers, train[0])
        whitener = xc.fit(codes)
        centres = class_means(whitener.whiten(codes), train[1])
        nearest = xc.ManifoldClassifier(jnp.zeros((CLASSES, 9, 0)), offsets=centres)
        labels = nearest.predict(whitener.whiten(encode(layers, test[0])))
        return whitener.rank, jnp.mean(labels == test[1])

    ranks, accuracies = zip(evaluate(start), evaluate(trained), strict=True)
    print(f"{'An encoder of 9 features, through whiten':<46}{'before':>10}{'after':>10}")
    show("share of variance within classes", losses[0], losses[-1])
    show("rank of the codes", *ranks)
    show("held-out accuracy of the nearest mean", *accuracies)


def logits(manifolds, images):
    return -xc.ManifoldClassifier(**manifolds).squared_distances(images)


def cross_entropy(manifolds, images, digits):
    """The distance to the right manifold keeps it near its images; the rest parts the classes."""
    scores, rows = logits(manifolds, images), jnp.arange(len(digits))
    return -jnp.mean(jax.nn.log_softmax(scores)[rows, digits] + 0.1 * scores[rows, digits])


def learn_manifolds(key, train, test):
    first, second = jax.random.split(key)
    start = {
        "bases": jax.random.normal(first, (CLASSES, 64, 4)) / 8,
        "offsets": jax.random.normal(second, (CLASSES, 64)) / 8,
    }
    learned, losses = minimise(cross_entropy, start, *train, steps=80, rate=0.3)

    def accuracy(manifolds):
        return jnp.mean(xc.ManifoldClassifier(**manifolds).predict(test[0]) == test[1])

    print(f"\n{'Ten manifolds of dimension 4, by gradient':<46}{'before':>10}{'after':>10}")
    show("loss", losses[0], losses[-1])
    show("held-out accuracy of the nearest manifold", accuracy(start), accuracy(learned))


def main():
    images, digits = load_digits(return_X_y=True)
    images = images / 16 - 0.3
    held_out = np.arange(len(images)) % 3 == 0
    train = jnp.asarray(images[~held_out]), jnp.asarray(digits[~held_out])
    test = jnp.asarray(images[held_out]), jnp.asarray(digits[held_out])
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, in {train[0].dtype}\n")
    first, second = jax.random.split(jax.random.key(0))
    train_encoder(first, train, test)
    learn_manifolds(second, train, test)


if __name__ == "__main__":
    main()
