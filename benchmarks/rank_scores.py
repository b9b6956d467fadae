"""The level and power of `manova` on rank scores, and what the scores cost."""

import time

import numpy as np

import xcanon as xc

from .harness import peak_bytes, table_row

LAWS = {"Normal": None, "t, 3 df": 3, "Cauchy": 1}
SAMPLES, ROWS, VARIABLES, SHIFT = 4000, 60, 3, 0.5


def rejected(x, groups):
    """The shares rejected at 5% for the data, their ranks and their signs."""
    for scores in (x, xc.rank_scores(x), xc.rank_scores(x, kind="sign")):
        yield f"{np.mean(xc.manova(scores, groups).pvalue <= 0.05):.1%}"


def main():
    rng, groups = np.random.default_rng(0), np.arange(ROWS) % 2
    print(table_row("Law", "Level: data", "ranks", "signs", "Power: data", "ranks", "signs"))
    print(table_row(*["---"] * 7))
    for name, df in LAWS.items():
        x = rng.standard_normal((SAMPLES, ROWS, VARIABLES))
        if df:
            x /= np.sqrt(rng.chisquare(df, (SAMPLES, ROWS, 1)) / df)
        shifted = x + SHIFT * groups[:, None]
        print(table_row(name, *rejected(x, groups), *rejected(shifted, groups)))
    for n in (1000, 4000):
        x, start = rng.standard_normal((n, 5)), time.process_time()
        xc.rank_scores(x)
        seconds = time.process_time() - start
        peak, _ = peak_bytes(lambda x=x: xc.rank_scores(x))
        print(f"Ranks of {n} x 5: {seconds:.1f} s of CPU, and a peak of {peak / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
