"""The design of groups alone, whose basis is known from their sizes."""

import numpy as np

from ..._backend import HOST, backend_of
from ..._inputs.arrays import Received
from ..._inputs.datasets import DataSets
from ..._inputs.labels import Groups
from .design import Design, Model, Regressors, Terms


def one_way_model(data: DataSets, groups: Groups | Received, terms: Terms) -> Model | None:
    """What `model_of` gives without weights, with no look at a device. None for other designs."""
    alone = isinstance(terms.tested, Regressors) and len(terms.given) == 1 and terms.intercept
    if not (alone and isinstance(groups, Groups) and backend_of(groups.codes) is HOST):
        return None
    c = len(groups.classes)
    if groups.codes.ndim > 1 or not (sizes := np.bincount(groups.codes, minlength=c)).all():
        return None
    roots = np.sqrt(sizes)[:, None]
    contrasts = np.linalg.qr(roots * np.c_[np.ones(c), np.eye(c)[:, 1:]])[0][:, 1:] / roots
    be = data.be
    basis = be.xp.take(be.asarray(contrasts, data.x.dtype), be.asarray(groups.codes), axis=0)
    return Model(Design(basis[None, ...]), 1, c - 1, None)
