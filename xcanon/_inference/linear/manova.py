"""Multivariate analysis of variance, and its counterpart for numeric predictors."""

from typing import Any

from ..._inputs.checks import NanPolicy, check_choice
from ..._inputs.dispatch import entry_point
from ..._inputs.labels import read_host_groups, require_several
from ..._inputs.read_data import receive_data
from ..hypothesis.criteria import TESTS, Test
from .arguments import Options, Resampling, is_pooled, receive_regressors
from .classical import classical_test
from .result import LinearTest
from .unequal import unequal_covariance_test


@entry_point("x groups covariates strata weights", matrices=20)
def manova(
    x: Any,
    groups: Any,
    *,
    equal_covariance: bool = True,
    covariates: Any = None,
    test: Test | None = None,
    column_sets: Any = None,
    n_resamples: int = 0,
    strata: Any = None,
    family_axis: int | tuple[int, ...] | None = None,
    adjacency: Any = None,
    cluster_alpha: float = 0.05,
    rng: Any = None,
    progress: bool | None = None,
    n_groups: int | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> LinearTest:
    r"""Test whether groups differ in their means, in each of many data sets.

    Affine invariant. Degrees of freedom come from ranks, so a redundant column changes nothing.
    Statistics and F approximations are those of R's ``summary.manova``. So are the p-values,
    except where R's miss their level: for Roy's root, and for several roots with few rows.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Responses. Leading axes are independent data sets.
    groups : labels, shape (n,)
        Of any sortable kind. With `n_groups`, integer codes ``(..., n)``, which may be traced.
    equal_covariance : bool
        The classical tests assume one covariance for all groups. With False, each group has its
        own, and `statistic` is Wald's. That takes no `covariates`, `strata` or `test`.
    covariates : array, shape (..., n, q) or (n,), optional
        Numeric variables to adjust for, with common slopes. An intercept is always fitted.
        Permutations then move the residuals of `x` on them (Freedman and Lane).
    test : {"pillai", "wilks", "hotelling_lawley", "roy"}, optional
        The criterion of the classical test. By default, Pillai's trace.
    column_sets : list of lists, optional
        Sets of columns, of any sizes, as positions, names or masks. Each is tested as a data set
        of its own, and the results get a last axis for them.
    n_resamples : int
        Random permutations, shared by the batch: p is ``(1 + hits) / (1 + n_resamples)``, and a
        tie up to rounding is a hit. If the rows of the design have no more distinct arrangements
        than that, all are used once and p is exact (for a traced design, up to 32 rows). At most
        ``10**9``. `family_axis`, `rng` and ``progress=True`` need it.
    strata : labels, shape (n,), optional
        Blocks, such as subjects or sites. The test is adjusted for them, as with their indicators
        as covariates, and rows are permuted only within a stratum.
    family_axis : int or tuple of int, optional
        Batch axes along which data sets form one family for `fwer_pvalue`. The `column_sets` of
        a table always belong to one family.
    adjacency : "grid" or SciPy sparse matrix, optional
        The neighbours among a family's members, for a cluster test: those one step apart along one
        axis, or the nonzero entries of a matrix over the members in C order. Not under a trace.
    cluster_alpha : float
        Neighbours with a `pvalue` of at most this form a cluster.
    rng : seed, numpy.random.Generator or JAX key, optional
        One seed gives the same permutations on every library. Needed under a JAX trace.
    progress : bool, optional
        Whether to show a progress bar. By default long runs show one on a terminal.
    n_groups : int, optional
        The number of classes, if `groups` holds codes.
    weights : array, shape (..., n), optional
        Frequencies: a row counts as often as its weight says. To be resampled they must be whole
        numbers, and under a trace 0 or 1: others give a NaN p-value there.
    rtol : float, optional
        The ratio of singular values under which a direction counts as zero.
    nan_policy : {"raise", "propagate", "omit"}
        Whether a value that is not finite is an error, gives its data set NaN, or drops its row.
        It covers the covariates too.

    Returns
    -------
    LinearTest
        With NaN for a data set that is constant, has lost all groups but one, or leaves no
        degrees of freedom. Such a data set stays out of the family-wise correction.

    Raises
    ------
    ValueError
        For a single group, groups that the covariates or strata determine, or the wrong number
        of labels. Where the design or the weights have batch axes, such a data set gets NaN.

    Warns
    -----
    SaturatedWarning
        If a data set leaves no degrees of freedom.
    UnequalCovarianceWarning
        If the sizes and covariances of the groups show that a classical test is far off its level.

    Notes
    -----
    Let H and E be the sums of squares and products among and within the groups, after the
    covariates, and $\lambda_i$ the eigenvalues of $E^{-1} H$. Pillai's trace, Wilks's Λ, the
    Hotelling-Lawley trace and Roy's root are

    $$\sum_i \frac{\lambda_i}{1 + \lambda_i}, \qquad \prod_i \frac{1}{1 + \lambda_i}, \qquad
    \sum_i \lambda_i, \qquad \max_i \lambda_i.$$

    Their laws assume normal errors with one covariance for all groups. Their permutations assume
    one covariance too. With ``equal_covariance=False``, group j has the mean $m_j$, the covariance
    $S_j$ and the weight $W_j = n_j S_j^{-1}$, and $m$ is the weighted mean of the means. Then

    $$T = \sum_j (m_j - m)^\top W_j (m_j - m)$$

    is referred to an F law: Krishnamoorthy and Yu's for two groups, and for more, one with the
    mean and variance of a sum of one T² for each group.
    Permutations are ranked by their own p-values.

    References
    ----------
    Mardia, Kent and Bibby (1979). *Multivariate Analysis*. Academic Press.

    Krishnamoorthy and Yu (2004). Modified Nel and Van der Merwe test for the multivariate
    Behrens-Fisher problem. *Statistics & Probability Letters* 66, 161-169.

    Examples
    --------
    >>> x = [[1, 2], [2, 1], [3, 4], [2, 2], [6, 1], [7, 3], [8, 2], [7, 1]]
    >>> result = xc.manova(x, list("aaaabbbb"), n_resamples=999)
    >>> print(f"{result.statistic:.3f} {result.pvalue:.4f} {70 * result.permutation_pvalue:.0f}")
    0.951 0.0005 2

    The four criteria in plain NumPy, for three groups of ten rows:

    >>> x, groups = np.random.default_rng(0).standard_normal((30, 2)), np.arange(30) % 3
    >>> means = np.array([x[groups == j].mean(axis=0) for j in range(3)])[groups]
    >>> among, within = means - x.mean(axis=0), x - means
    >>> roots = np.linalg.eigvals(np.linalg.solve(within.T @ within, among.T @ among)).real
    >>> plain = {
    ...     "pillai": np.sum(roots / (1 + roots)),
    ...     "wilks": np.prod(1 / (1 + roots)),
    ...     "hotelling_lawley": np.sum(roots),
    ...     "roy": np.max(roots),
    ... }
    >>> all(np.isclose(xc.manova(x, groups, test=t).statistic, plain[t]) for t in plain)
    True
    """
    if test is not None:
        check_choice(test, "test", TESTS)
    data = receive_data(x, "x")
    classes = read_host_groups(groups, data.shape[-2], n_groups, allow_missing=True)
    require_several(classes)
    resampling = Resampling(n_resamples, rng, progress, family_axis, adjacency, cluster_alpha)
    options = Options(resampling, column_sets, weights, rtol, nan_policy)
    if is_pooled(equal_covariance, covariates=covariates, strata=strata, test=test):
        return classical_test(data, classes, test or "pillai", options, covariates, strata, groups)
    return unequal_covariance_test(data, classes, options, groups)


@entry_point("x predictors covariates strata weights", copies=2, matrices=5)
def linear_test(
    x: Any,
    predictors: Any,
    *,
    covariates: Any = None,
    test: Test = "pillai",
    column_sets: Any = None,
    n_resamples: int = 0,
    strata: Any = None,
    family_axis: int | tuple[int, ...] | None = None,
    adjacency: Any = None,
    cluster_alpha: float = 0.05,
    rng: Any = None,
    progress: bool | None = None,
    weights: Any = None,
    rtol: float | None = None,
    nan_policy: NanPolicy = "raise",
) -> LinearTest:
    """Test whether numeric predictors, taken together, explain any of the responses `x`.

    Parameters
    ----------
    x : array, shape (..., n, p)
        Responses. Leading axes are independent data sets.
    predictors : array, shape (..., n, q) or (n,)
        Their rank after the covariates is the hypothesis's degrees of freedom.
    covariates : array, shape (..., n, k) or (n,), optional
        Numeric variables to adjust for. An intercept is always fitted.
    test : {"pillai", "wilks", "hotelling_lawley", "roy"}
    n_resamples : int
        Permutations of the residuals on the covariates, shared by the batch. If there are no more
        distinct ones than that, all are used once.
    strata : labels, shape (n,), optional
        Blocks that the test is adjusted for, and within which rows are permuted.
    column_sets, family_axis, adjacency, cluster_alpha, rng, progress, weights, rtol, nan_policy
        As for `manova`.

    Returns
    -------
    LinearTest
        With NaN for a data set that is constant or leaves no degrees of freedom, or whose own
        predictors are constant. Constant predictors with no batch axes are an error.

    Notes
    -----
    E holds the sums of squares and products of the residuals of `x` on the covariates and the
    predictors, and ``H + E`` those on the covariates alone. The criteria are those of `manova`.
    They are unchanged by an affine map of `x`, of the predictors or of the covariates.

    References
    ----------
    Mardia, Kent and Bibby (1979). *Multivariate Analysis*. Academic Press.

    Examples
    --------
    >>> x = [[1, 2], [2, 1], [3, 4], [2, 2], [6, 1], [7, 3], [8, 2], [7, 1]]
    >>> result = xc.linear_test(x, np.arange(8))
    >>> print(f"F({result.df1:.0f}, {result.df2:.0f}) = {result.f:.1f}")
    F(2, 5) = 15.3
    """
    check_choice(test, "test", TESTS)
    data = receive_data(x, "x")
    given = receive_regressors(predictors, "predictors", data.shape[-2])
    if given.shape[-1] == 0:
        raise ValueError("`predictors` has no columns, so there is nothing to test. Give it one.")
    resampling = Resampling(n_resamples, rng, progress, family_axis, adjacency, cluster_alpha)
    options = Options(resampling, column_sets, weights, rtol, nan_policy)
    return classical_test(data, given, test, options, covariates, strata)
