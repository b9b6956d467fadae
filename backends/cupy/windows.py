"""Find faulty sensor windows in a large batch. Runs on CuPy if there is a GPU, else on NumPy.

    python backends/cupy/windows.py [number of windows]

Each window is 32 readings of 4 sensors, with its own units, offsets and cross-talk. Some hold a
glitch that is small for every sensor but breaks their correlation; in some a sensor is stuck.
"""

import importlib.util
import sys
import time
from functools import partial

import numpy as np

import xcanon as xc

READINGS, SENSORS = 32, 4
GLITCH, STUCK = slice(0, None, 100), slice(1, None, 250)
EMULATED = "cupy_on_cpu" in sys.modules  # then times would mean nothing


def array_library():
    if importlib.util.find_spec("cupy"):
        import cupy

        if cupy.cuda.is_available():
            return cupy
    return np


def simulate(windows):
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    sources = normal((windows, READINGS, SENSORS))
    sources[GLITCH, 7, -1] = 30
    sources[..., -1] *= 0.01  # the glitch is in a direction that hardly varies
    mixing = np.eye(SENSORS, dtype=np.float32) + 0.1 * normal((windows, SENSORS, SENSORS))
    mixing[:, :-1] += 1
    units = np.exp(3 * normal((windows, 1, SENSORS)))
    x = (sources @ mixing + 20) * units
    x[STUCK, :, 2] = 0.1
    return x


def faults(x):
    """Flags for the windows with a stuck sensor, and for those with a glitch."""
    w = xc.canonical_form(x)
    # Row i's squared length is its leverage, and the whole sum of squares is the rank (Lemma 3.4).
    leverage = (w * w).sum(axis=-1)
    return leverage.sum(axis=-1) < SENSORS - 0.5, leverage.max(axis=-1) > 0.85


def main(xp, windows):
    x = xp.asarray(simulate(windows))
    faults(x)  # the first call compiles kernels
    start = time.perf_counter()
    stuck, glitched = faults(x)
    found = {
        "library": xp.__name__,
        "windows": windows,
        "with a stuck sensor": int(stuck.sum()),
        "of which simulated": int(stuck[STUCK].sum()),
        "with a glitch": int(glitched.sum()),
        "of which planted": int(glitched[GLITCH].sum()),
    }
    if xp is np or not EMULATED:
        found["milliseconds"] = round(1e3 * (time.perf_counter() - start), 1)
    for label, value in found.items():
        print(f"{label:<24}{value}")


if __name__ == "__main__":
    library = array_library()
    default = 100_000 if library is np or EMULATED else 1_000_000
    main(library, int(sys.argv[1]) if len(sys.argv) > 1 else default)
