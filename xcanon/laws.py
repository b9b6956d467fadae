"""The exact laws of the canonical form for normal populations: Obenchain's section 4, corrected.

Special functions are computed in float64 on the host by SciPy, whatever the array library. Results
come back in the library, device and dtype of the argument. They work under ``jit`` and ``vmap``,
but only `log_ratio_dispersion` has derivatives.
"""

from ._laws.distances import Law, centered_leverage, new_centered_leverage, squared_distance
from ._laws.forms import log_ratio_dispersion, log_ratio_location, log_uniform_density, sample_forms
from ._laws.three_points import ThreePoints

__all__ = [
    "Law",
    "ThreePoints",
    "centered_leverage",
    "log_ratio_dispersion",
    "log_ratio_location",
    "log_uniform_density",
    "new_centered_leverage",
    "sample_forms",
    "squared_distance",
]
