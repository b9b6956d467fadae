"""W for p from 2 to 512, single and batched, beside the fastest peer. Draws docs/sweep.png."""

from pathlib import Path

from matplotlib.figure import Figure

from . import core
from .harness import ms, run, table_row

VARIABLES = [2, 4, 8, 16, 32, 48, 64, 96, 128, 256, 512]
NUMBERS = 4_000_000
LINES = {"float64": "-", "float32": "--"}


def shapes(p):
    n = max(32, 8 * p)
    return {
        "one data set": (2 * NUMBERS // p, p),
        "a batch, n = max(32, 8p)": (max(2, NUMBERS // (n * p)), n, p),
    }


def race(shape, dtype):
    """QR is left out for one long data set, where it is several times slower than Cholesky.

    JAX is left out above p = 8, where its batched Cholesky can deadlock.
    """
    if len(shape) == 2:
        return core.form(shape, dtype, ["Cholesky"])
    x = core.normal(shape, dtype)
    return core.form_race(x, core.by_hand_peers(x, core.METHODS, jax_too=shape[-1] <= 8))


def main():
    ratios = {(kind, dtype): [] for kind in shapes(2) for dtype in LINES}
    for p in VARIABLES:
        for (kind, dtype), values in ratios.items():
            shape = shapes(p)[kind]
            result = run(race(shape, dtype), rounds=3)
            values.append(result.ratio)
            cells = dtype, ms(result.ours), result.fastest, f"{result.ratio:.1f}x"
            print(table_row(core.form_name(shape), *cells), flush=True)

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log")
    for (kind, dtype), values in ratios.items():
        style = f"C{list(shapes(2)).index(kind)}o{LINES[dtype]}"
        axes.plot(VARIABLES, values, style, markersize=4, label=f"{kind}, {dtype}")
    axes.axhline(1, color="grey", linewidth=1)
    axes.set_xticks(VARIABLES, map(str, VARIABLES))
    axes.set_yticks([0.5, 1, 2, 4, 8], ["0.5x", "1x", "2x", "4x", "8x"])
    axes.minorticks_off()
    axes.set(xlabel="variables, p", ylabel="speed over the fastest peer", title="canonical_form")
    axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "sweep.png", dpi=110)


if __name__ == "__main__":
    main()
