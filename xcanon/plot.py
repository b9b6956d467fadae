"""Pictures of one data set, drawn with Matplotlib. They need the extra `plot`.

Each function takes an array of any library, or a table. It draws on `ax`, or on a new figure, and
returns the axes. Other keyword arguments (`weights`, `rtol`, `nan_policy`) go to the function of
xcanon that it draws. Rows of weight 0 and omitted rows are not drawn.
"""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from ._backend import HOST, Array, public
from ._fit import fit
from ._geometry import variables
from ._geometry.form import canonical_form, squared_distances
from ._inputs.arrays import Received, receive
from ._inputs.checks import check_choice
from ._inputs.columns import read_columns
from ._inputs.dispatch import entry_point
from ._inputs.extras import require_extra
from ._inputs.labels import read_groups
from ._inputs.to_table import on_host
from ._laws.limits import check_alpha, leverage_law, squared_limit
from ._outliers.outliers import is_robust
from ._outliers.outliers import outliers as find_outliers
from ._outliers.robust_fit import fit_inliers
from ._scores.invariant_coordinates import invariant_coordinates

require_extra(__name__, "matplotlib", "plot")

from matplotlib.axes import Axes  # noqa: E402
from matplotlib.ticker import MaxNLocator  # noqa: E402

__all__ = ["distances", "form", "outliers", "stepwise"]

_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_MARKERS = "os^Dv"
_MOST_NAMED = 8


@entry_point("x groups", whole=True)
def form(
    x: Any,
    groups: Any = None,
    *,
    axes: Literal["rows", "kurtosis"] = "rows",
    components: tuple[int, int] = (0, 1),
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Scatter two columns of W, the `xcanon.canonical_form` of `x`, by group and on equal axes.

    With two variables that is the whole form. With more, it is the view that the last rows set,
    and `components` chooses another. To look for clusters, use ``axes="kurtosis"``.

    Parameters
    ----------
    x : array or table, shape (n, p)
        One data set, with individuals in rows.
    groups : labels, shape (n,), optional
    axes : {"rows", "kurtosis"}
        Draw W, which the last rows orient, or the scores of `xcanon.invariant_coordinates`.
    components : pair of int
        The columns to put across and up.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.
    **options
        `weights`, `rtol` and `nan_policy`, for the function that gives the columns.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from xcanon import plot
    >>> x = np.random.default_rng(0).standard_normal((20, 3))
    >>> plot.form(x, components=(2, 0), ax=Figure().subplots()).get_xlabel()
    'W, column 2'
    """
    n = _one_data_set(x).shape[0]
    check_choice(axes, "axes", ("rows", "kurtosis"))
    codes, classes = _read_groups(groups, n, options)
    if axes == "rows":
        title, w = "W", on_host(canonical_form(x, **options))
    else:
        title, w = "Invariant coordinates", on_host(invariant_coordinates(x, **options).scores)
    w = np.pad(w, ((0, 0), (0, max(2 - w.shape[1], 0))))
    if len(components) != 2 or not all(at in range(w.shape[1]) for at in components):
        raise ValueError(
            f"`components` must be two of the columns 0 to {w.shape[1] - 1}; got {components}."
        )
    ax, points, drawn = _axes(ax), w[:, list(components)], _weights(n, options) > 0
    style: dict[str, Any] = {"s": np.clip(6000 / n, 4, 24), "linewidths": 0}
    marks = [
        # Colours repeat after ten groups.
        ax.scatter(*points[drawn & (codes == at)].T, marker=_MARKERS[at // 10 % 5], **style)
        for at in range(len(classes))
    ]
    if groups is not None:
        legend = ax.legend(
            marks,
            ["group"] * len(marks),  # Matplotlib would skip a name that starts with "_"
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            ncols=-(-len(marks) // 16),
            markerscale=(24 / style["s"]) ** 0.5,
        )
        for text, name in zip(legend.get_texts(), _names(classes), strict=True):
            text.set(text=name, **_PLAIN)
    ax.set(xlabel=f"{title}, column {components[0]}", ylabel=f"{title}, column {components[1]}")
    ax.set_aspect("equal", adjustable="datalim")
    return ax


@public
def stepwise(x: Any, order: Any = None, *, ax: Axes | None = None, **options: Any) -> Axes:
    """Bars for the share of each variable that is new at its turn in `xcanon.stepwise`.

    Variables run downwards in their order of entry. One that adds nothing is marked "redundant".

    Parameters
    ----------
    x : array or table, shape (n, p)
        One data set, with individuals in rows.
    order : list, optional
        Every column once, by position or by name. By default, left to right.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.
    **options
        `weights`, `rtol` and `nan_policy`, for `xcanon.stepwise`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from xcanon import plot
    >>> x = np.random.default_rng(0).standard_normal((20, 3))
    >>> plot.stepwise(x, ax=Figure().subplots()).get_xlabel()
    'Share of the variance that is new'
    """
    given = _one_data_set(x)
    found, p = variables.stepwise(x, order, **options), given.shape[1]
    turns = list(range(p) if order is None else read_columns(order, "order", given))
    share, kept = on_host(found.share)[turns], on_host(found.kept)[turns]
    ax = _axes(ax)
    bars = ax.barh(np.arange(p), share)
    notes = [f"{new:.2g}" if adds else "redundant" for new, adds in zip(share, kept, strict=True)]
    ax.bar_label(bars, notes, padding=3, fontsize="small")
    ax.set_yticks(np.arange(p), _names(_variables(given)[at] for at in turns), **_PLAIN)
    ax.set(xlim=(0, 1.1), ylim=(p - 0.5, -0.5), xlabel="Share of the variance that is new")
    return ax


@public
def outliers(
    x: Any,
    new: Any = None,
    *,
    alpha: float = 0.01,
    robust: bool | None = None,
    n_components: int | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Each row's squared Mahalanobis distance by `xcanon.outliers`, against its exact limit.

    A row of normal data exceeds the limit with chance `alpha`. The furthest rows that do are named,
    where there is room, with the variable that accounts for most. Rows that break a linear
    relation of the fit are infinitely far, and are drawn along the top.

    With `n_components`, `rtol` or ``nan_policy="marginalize"``, no one distance is the limit for
    every row. The height is then minus the common logarithm of the p-value.

    Parameters
    ----------
    x : array or table, shape (n, p)
        One data set, with individuals in rows.
    new : array or table, shape (m, p), optional
        Rows to test in place of those of `x`.
    alpha : float
        The level of the limit, for one row.
    robust : bool, optional
        Whether to fit only the inliers of `xcanon.robust_fit`. By default, unless there is `new`.
    n_components : int, optional
        Model `x` by so many principal components, as `xcanon.outliers` does.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.
    **options
        `weights`, `rtol` and `nan_policy`, for `xcanon.outliers`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from xcanon import plot
    >>> x = np.random.default_rng(0).standard_normal((20, 3))
    >>> plot.outliers(x, alpha=0.05, ax=Figure().subplots()).get_ylabel()
    'Squared Mahalanobis distance'
    """
    given = _one_data_set(x)
    if new is not None:
        _one_data_set(new, "new", given.columns)
    found = find_outliers(x, new, robust=robust, n_components=n_components, **options)
    scores, drop, off = map(on_host, (found.squared_mahalanobis, found.drop, found.off_span))
    if n_components or options.get("rtol") or options.get("nan_policy") == "marginalize":
        check_alpha(alpha)
        scores, limit = -on_host(found.log_pvalue) / np.log(10), -np.log10(alpha)
        label = "-log₁₀ of the p-value"
    else:
        searched = is_robust(robust, new=new is not None)
        whitener = (
            fit_inliers(x, warns=False, **options).whitener if searched else fit(x, **options)
        )
        limit = squared_limit(leverage_law(whitener, new=new is not None), alpha)
        label = "Squared Mahalanobis distance"
    top = 1.15 * np.max(scores, where=np.isfinite(scores), initial=limit)
    ax, heights = _axes(ax), np.where(np.isinf(scores), top, scores)
    for rows, style in (
        (scores <= limit, {"color": "C0", "s": 12}),
        ((scores > limit) & ~off, {"color": "C3", "s": 24}),
        (off, {"color": "C3", "marker": "^", "label": "off the span" if off.any() else None}),
    ):
        ax.scatter(np.flatnonzero(rows), heights[rows], **style)
    ax.axhline(limit, color="0.3", linestyle="--", linewidth=1, label=f"limit at α = {alpha:g}")
    beyond = np.flatnonzero(scores > limit)
    named: list[int] = []
    for row in beyond[np.argsort(-scores[beyond], kind="stable")[:_MOST_NAMED]].tolist():
        if any(abs(heights[row] - heights[other]) < 0.04 * top for other in named):
            continue  # the two names would overlap
        named.append(row)
        side = 1 if row < len(scores) / 2 else -1
        ax.annotate(
            f"{row}: {_variables(given)[drop[row].argmax()]}" if drop[row].any() else str(row),
            (row, heights[row]),
            xytext=(5 * side, 2),
            textcoords="offset points",
            horizontalalignment="left" if side > 0 else "right",
            fontsize="small",
            **_PLAIN,
        )
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderpad=0)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Row", ylabel=label, ylim=(0, 1.07 * top))
    return ax


@entry_point("x groups", whole=True)
def distances(x: Any, groups: Any = None, *, ax: Axes | None = None, **options: Any) -> Axes:
    """A heat map of D², the `xcanon.squared_distances` of `x`, with the rows sorted by group.

    Parameters
    ----------
    x : array or table, shape (n, p)
        One data set, with individuals in rows.
    groups : labels, shape (n,), optional
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new figure.
    **options
        `weights`, `rtol` and `nan_policy`, for `xcanon.squared_distances`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from xcanon import plot
    >>> x = np.random.default_rng(0).standard_normal((20, 3))
    >>> plot.distances(x, ax=Figure().subplots()).get_xlabel()
    'Row'
    """
    n = _one_data_set(x).shape[0]
    codes, classes = _read_groups(groups, n, options)
    squares, order = on_host(squared_distances(x, **options)), np.argsort(codes, kind="stable")
    ax = _axes(ax)
    ax.figure.colorbar(ax.imshow(squares[np.ix_(order, order)], vmin=0), ax=ax, label="D²")
    if groups is None:
        ax.set(xlabel="Row", ylabel="Row")
        ax.locator_params(integer=True)
        return ax
    sizes, names = np.bincount(codes), _names(classes)
    ends = np.cumsum(sizes) - 0.5
    ax.set_xticks(ends - sizes / 2, names, rotation=90 * (len("".join(names)) > 30), **_PLAIN)
    ax.set_yticks(ends - sizes / 2, names, **_PLAIN)
    for end in ends[:-1]:
        ax.axhline(end, color="white", linewidth=0.8)
        ax.axvline(end, color="white", linewidth=0.8)
    return ax


def _one_data_set(x: Any, name: str = "x", columns: Any = None) -> Received:
    given = receive(x, name, columns)
    if len(given.shape) > 2:
        raise ValueError(
            f"A plot shows one data set, and `{name}` is a batch of shape {given.shape}. "
            "Index it to choose one."
        )
    return given


def _read_groups(groups: Any, n: int, options: dict[str, Any]) -> tuple[Array, Array]:
    """Codes and classes. A row with no label gets a missing weight, which `nan_policy` treats."""
    allowed = options.get("nan_policy", "raise") != "raise"
    labels = read_groups(HOST, np.zeros(n) if groups is None else groups, n, allow_missing=allowed)
    if labels.missing is not None:
        options["weights"] = np.where(labels.missing, np.nan, _weights(n, options))
    return labels.codes, labels.classes


def _weights(n: int, options: dict[str, Any]) -> Array:
    if options.get("weights") is None:
        return np.ones(n)
    return on_host(receive(options["weights"], "weights").parts[0])


def _variables(given: Received) -> tuple[Any, ...]:
    return given.columns or tuple(f"column {at}" for at in range(given.shape[1]))


def _names(labels: Iterable[Any]) -> list[str]:
    return [str(label) for label in labels]


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    # Only here, so that a caller with a figure of their own never starts a window system.
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]
