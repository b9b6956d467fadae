"""What the tests of groups share, given the groups' `moments`."""

import numpy as np

from ..._backend import HOST, Array, Backend, backend_of
from ..._core.moments import GroupMoments
from ..._inputs.datasets import DataSets
from ..._inputs.labels import Groups


def mean_gaps(known: GroupMoments) -> Array:
    """Each group's mean less the first one's, ``(b, c, p)``. An offset costs no digits."""
    return (known.shift - known.shift[:, :1, :]) + (known.mean - known.mean[:, :1, :])


def shared_counts(data: DataSets, groups: Groups) -> Array | None:
    """The groups' sizes ``(1, c)`` on the host, if the labels alone give them for all data sets."""
    if data.weights is not None or groups.codes.ndim > 1 or backend_of(groups.codes) is not HOST:
        return None
    sizes = np.bincount(groups.codes, minlength=len(groups.classes))
    return sizes[None, :].astype(f"float{data.be.xp.finfo(data.x.dtype).bits}")


def too_small(be: Backend, counts: Array, rank: Array) -> Array:
    """Flags ``(b,)`` for a group that has rows, but too few for a covariance of this rank."""
    return be.xp.any((counts > 0) & (counts <= rank[:, None]), axis=1)
