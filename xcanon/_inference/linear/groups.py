"""The comparison of groups' means, with one pooled covariance or with each group's own."""

from typing import Any

import numpy as np

from ..._inputs.arrays import Received
from ..._inputs.labels import Groups
from .arguments import Options
from .hypothesis import linear_hypothesis
from .inflation import InflationCheck
from .result import LinearTest
from .unequal import unequal_covariance_test


def is_pooled(equal_covariance: Any) -> bool:
    if not isinstance(equal_covariance, bool | np.bool_):
        raise TypeError(f"`equal_covariance` must be True or False; got {equal_covariance!r}.")
    return bool(equal_covariance)


def compare_groups(
    x: Received,
    groups: Groups,
    test: str | None,
    options: Options,
    equal_covariance: Any,
    covariates: Any,
    strata: Any,
    labels: Any = None,
) -> LinearTest:
    """The test behind `manova` and two-sample `hotelling`. See `linear_hypothesis`."""
    adjusted = {"covariates": covariates, "strata": strata}
    given = [name for name, value in adjusted.items() if value is not None]
    if not is_pooled(equal_covariance):
        if refused := given + ["test"] * (test not in (None, "t2")):
            raise ValueError(
                f"`{refused[0]}` cannot be used with equal_covariance=False, which compares the "
                "plain means of groups by the Wald statistic. Leave one of the two out."
            )
        return unequal_covariance_test(x, groups, options, labels)
    # Strata take more degrees of freedom from some groups than from others, which would mislead it.
    test, check = test or "pillai", InflationCheck(groups) if strata is None else None
    result = linear_hypothesis(x, groups, test, options, labels=labels, check=check, **adjusted)
    if check is not None:
        check.warn_if_far_off()
    return result
