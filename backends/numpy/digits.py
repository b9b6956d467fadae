"""W, P, D² and classification by class subspaces, on scikit-learn's handwritten digits."""

import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import xcanon as xc
from xcanon import plot

DIMENSION = 10
"""Of each digit's subspace."""


def show(label, value):
    print(f"  {label:<58}{value}")


def recode(x, rng):
    """The same data with the variables mixed, in units from 0.001 to 1000, about a new origin."""
    p = x.shape[-1]
    mix = np.linalg.qr(rng.standard_normal((p, p)))[0]
    return (x @ mix + rng.uniform(-20, 20, p)) * np.logspace(-3, 3, p)


def geometry(images, digits, rng):
    n, p = images.shape
    print(f"One data set: {n} images of {p} pixels")
    w = xc.canonical_form(images)
    projection = xc.projection(images)
    squares = xc.squared_distances(images)
    rank = int(xc.rank(images))
    recoded = recode(images, rng)

    show("pixels that never change", np.count_nonzero(np.ptp(images, axis=0) == 0))
    show("rank", rank)
    show("shape of W", w.shape)
    show("largest error in W'W = I", f"{abs(w.T @ w - np.diag(np.arange(p) < rank)).max():.0e}")
    show("trace of P", f"{np.trace(projection):.6f}")
    show("most unusual image, by the diagonal of P", np.diagonal(projection).argmax())
    print("  After mixing the pixels, and changing their units and origin:")
    show("  largest change in P", f"{abs(xc.projection(recoded) - projection).max():.0e}")
    show("  largest change in D²", f"{abs(xc.squared_distances(recoded) - squares).max():.0e}")
    np.fill_diagonal(squares, np.inf)
    agree = np.mean(digits[squares.argmin(axis=1)] == digits)
    show("nearest image by D² shows the same digit", f"{agree:.1%}")


def shapes(images, rng):
    """Each image as a cloud of points, whose form ignores position, size, slant and contrast."""
    row, column = np.divmod(np.arange(images.shape[1]), 8)
    clouds = np.stack(np.broadcast_arrays(column, row, images), axis=-1)
    print(f"\nA batch: {len(clouds)} data sets of 64 points (column, row, ink), in one call")
    xc.canonical_form(clouds)  # any compiling happens here
    start = time.perf_counter()
    w = xc.canonical_form(clouds)
    seconds = time.perf_counter() - start

    maps = np.eye(3) + rng.uniform(-0.3, 0.3, (len(clouds), 3, 3))
    moved = xc.canonical_form(clouds @ maps + rng.standard_normal((len(clouds), 1, 3)))
    show("shape of each W, stacked", w.shape)
    show("time", f"{1e3 * seconds:.1f} ms")
    show("largest change in W when each gets its own affine map", f"{abs(moved - w).max():.0e}")


def classify(images, digits):
    """Describe each digit by the mean and leading principal directions of its training images."""
    held_out = np.arange(len(images)) % 3 == 0
    test, truth = images[held_out], digits[held_out]
    classes = [images[~held_out & (digits == digit)] for digit in range(10)]
    means = np.stack([rows.mean(axis=0) for rows in classes])
    directions = [np.linalg.svd(rows - rows.mean(axis=0))[2].T for rows in classes]
    print(f"\nClassification: {len(images) - len(test)} images to train, {len(test)} held out")

    for dimension in (0, 3, DIMENSION):
        bases = [axes[:, :dimension] for axes in directions]
        classifier = xc.ManifoldClassifier(bases, offsets=means)
        labels = classifier.predict(test)
        show(f"accuracy with subspaces of dimension {dimension}", f"{np.mean(labels == truth):.1%}")

    print("\nHeld-out images, and below them their nearest points on the chosen subspaces")
    chosen = np.arange(0, 80, 10)
    draw(test[chosen], [f"true {digit}" for digit in truth[chosen]])
    draw(classifier.nearest_points(test[chosen]), [f"chose {digit}" for digit in labels[chosen]])


def draw(images, captions):
    shades = np.array(list(" .+#"))[np.digitize(images, [3, 7, 11])].reshape(-1, 8, 8)
    for line in [*(map("".join, shades[:, row]) for row in range(8)), captions]:
        print("".join(f"  {cell:<8}" for cell in line).rstrip())


def picture(images, digits, path):
    """Two features of three digits, before and after an affine map, above the form of each."""
    chosen = np.flatnonzero(np.isin(digits, [0, 3, 7]))[:240]
    x, groups = xc.discriminant(images, digits).scores[chosen, :2], digits[chosen]
    recoded = x @ [[40.0, -0.02], [55.0, 0.004]] + [1000.0, 3.0]
    figure = Figure(figsize=(7.5, 5.6), layout="constrained")
    titles = ["Two features of three digits", "The same, mixed and in other units"]
    panels = figure.subplots(2, 2)
    for (above, below), data, title in zip(panels.T, [x, recoded], titles, strict=True):
        for digit in np.unique(groups):
            above.scatter(*data[groups == digit].T, s=24, linewidths=0)
        above.set_title(title)
        plot.form(data, groups, ax=below).set_title("Its canonical form")
    panels[1, 0].get_legend().remove()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"\nWrote {path}")


def main():
    images, digits = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    geometry(images, digits, rng)
    shapes(images, rng)
    classify(images, digits)
    picture(images, digits, Path("build/form.png"))


if __name__ == "__main__":
    main()
