"""The manifold classifier's distances, labels and nearest points."""

import numpy as np
import pytest
from scipy.linalg import null_space

import xcanon as xc
from tests.support.compare import assert_close
from tests.support.manifold_problems import (
    QUICK,
    C,
    N,
    P,
    Q,
    R,
    assert_measures,
    build,
    least_squares,
    mapped,
    measure,
    pick,
    problem,
    stored,
)
from tests.support.obenchain import with_peak_bytes


@pytest.mark.jit_sample("float32")
def test_one_covariance_matches_least_squares(xp):
    for seed in range(3):
        case = problem(seed)
        assert_measures(xp, xp(measure, **case), case)


@pytest.mark.only(*QUICK, "jax-float32")
@pytest.mark.parametrize("metric", [None, "class_covariances"])
def test_other_metrics_match_least_squares(xp, metric):
    case = problem(1, metric=metric)
    assert_measures(xp, xp(measure, **case), case)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("seed", range(25))
def test_any_sizes_match_least_squares(xp, seed):
    rng = np.random.default_rng(seed)
    p, c, n = rng.integers(3, 20), rng.integers(1, 7), rng.choice([1, 30, 3000])
    q = rng.integers(0, p - 2)
    widths = rng.integers(0, p - q, c)
    factor = rng.standard_normal((c, p, 3 * p))
    covariances = factor @ factor.mT / (3 * p)
    case = {
        "x": 3 * rng.standard_normal((n, p)),
        "offsets": rng.standard_normal((c, p)),
        "nuisance": rng.standard_normal((p, q)),
        **[{}, {"covariance": covariances[0]}, {"class_covariances": covariances}][seed % 3],
    }
    bases = [xp.array(rng.standard_normal((p, r))) for r in widths]
    squares, points = least_squares(bases=list(map(xp.stored, bases)), **stored(xp, case))
    dims, found, labels, nearest = xp(measure, bases=bases, **case)
    np.testing.assert_array_equal(dims, widths + q)
    assert_close(found, squares, rtol=4 * xp.floor, atol=4 * xp.floor)
    scores = squares + np.linalg.slogdet(case.get("class_covariances", np.eye(1)))[1]
    assert_close(
        scores[np.arange(n), labels], scores.min(axis=1), rtol=4 * xp.floor, atol=4 * xp.floor
    )
    assert_close(nearest, points[np.arange(n), labels], rtol=4 * xp.floor, atol=4 * xp.floor)


def test_affine_invariance(xp):
    rng, case = np.random.default_rng(5), problem(2)
    dims, squares, labels, points = xp(measure, **case)
    for _ in range(4):
        turns = np.linalg.qr(rng.standard_normal((2, P, P)))[0]
        matrix, shift = turns[0] * rng.uniform(0.5, 3, P) @ turns[1], rng.standard_normal(P)
        found = xp(measure, **mapped(case, matrix, shift))
        np.testing.assert_array_equal(found[0], dims)
        assert_close(found[1], squares, rtol=4 * xp.floor, atol=4 * xp.floor)
        np.testing.assert_array_equal(found[2], labels)
        assert_close(found[3], points @ matrix.T + shift, rtol=4 * xp.floor, atol=4 * xp.floor)


def test_units_do_not_matter(xp):
    case, far = problem(3), 1e150 if xp.double else 1e15  # their squares must fit a covariance
    for units in ([1e-6, 1, 1e6] * 2, [far] * P, [1 / far] * P, [far, 1 / far] * 3):
        *found, points = xp(measure, **mapped(case, np.diag(units)))
        assert_measures(xp, (*found, points / units), case)


def test_the_length_of_a_column_does_not_matter(xp):
    case, far = problem(3), 1e200 if xp.double else 1e30
    scaled = {"bases": case["bases"] * [far, 1 / far], "nuisance": case["nuisance"] / far}
    assert_measures(xp, xp(measure, **case | scaled), case)


@pytest.mark.only(*QUICK, "jax-float32")
def test_euclidean_labels_survive_squares_out_of_range(xp):
    case, far = problem(4, metric=None), 1e200 if xp.double else 1e30
    expected = least_squares(**case)[0].argmin(axis=1)
    for unit in (far, 1 / far):
        np.testing.assert_array_equal(xp(measure, **mapped(case, unit * np.eye(P)))[2], expected)


def test_an_offset_costs_no_accuracy(xp):
    case = stored(xp, mapped(problem(4), np.eye(P), 1e9 if xp.double else 1e4))
    _, squares, labels, _ = xp(measure, **case)
    expected = least_squares(**case)[0]
    assert_close(squares, expected, rtol=xp.floor, atol=xp.floor)
    np.testing.assert_array_equal(labels, expected.argmin(axis=1))


def test_one_far_manifold_leaves_the_others_accurate(xp):
    case = problem(5)
    case["offsets"][0] += 1e9 if xp.double else 1e5
    assert_measures(xp, xp(measure, **case), case)


def test_a_large_constant_variable_does_not_make_manifolds_nested(xp):
    case = problem(5) | {"covariance": np.eye(P)}
    case["bases"][:] = np.eye(P, R)
    case["nuisance"][-1] = 0
    case["x"][:, -1] = case["offsets"][:, -1] = 2.0**60
    _, squares, labels, _ = xp(measure, **case)
    expected = least_squares(**stored(xp, case))[0]
    assert_close(squares, expected, rtol=xp.floor, atol=xp.floor)
    np.testing.assert_array_equal(labels, expected.argmin(axis=1))


@pytest.mark.parametrize("along", ["nuisance", "bases"])
def test_distances_stay_accurate_far_along_a_manifold(xp, along):
    case, far = problem(6), 1e9 if xp.double else 1e4
    case = stored(xp, case)
    expected = least_squares(**case)[0]
    direction = case["nuisance"][:, 0] if along == "nuisance" else case["bases"][1, :, 0]
    case["x"] = case["x"] + far * direction
    _, squares, labels, _ = xp(measure, **case)
    # Storing x moves each distance by eps * far; the expanded square would err by eps * far².
    np.testing.assert_allclose(squares[:, 1] ** 0.5, expected[:, 1] ** 0.5, atol=10 * xp.eps * far)
    np.testing.assert_array_equal(labels, expected.argmin(axis=1) if along == "nuisance" else 1)


def test_rows_on_a_manifold_are_at_no_negative_distance(xp):
    case = problem(7)
    along = np.random.default_rng(0).standard_normal((N, R))
    case["x"] = case["offsets"][2] + along @ case["bases"][2].T
    _, squares, labels, points = xp(measure, **case)
    assert np.all((squares[:, 2] >= 0) & (squares[:, 2] < (100 * xp.eps) ** 2))
    np.testing.assert_array_equal(labels, 2)
    assert_close(points, case["x"], rtol=xp.floor, atol=xp.floor)


def test_zero_dependent_and_nuisance_columns_add_no_dimension(xp):
    case = problem(8)
    plain = case["bases"][:, :, :1].copy()
    case["bases"][0, :, 1] = 0
    case["bases"][1, :, 1] = 0.3 * plain[1, :, 0] + 1.7 * case["nuisance"][:, 0]
    case["bases"][2, :, 1] = -0.1 * case["nuisance"][:, 0]
    assert_measures(xp, xp(measure, **case), case | {"bases": plain}, dims=1 + Q)


def test_nearly_parallel_columns_keep_their_plane(xp):
    case, gap = problem(9), 1e-9 if xp.double else 1e-3
    case["bases"][..., 1] = case["bases"][..., 0] + gap * case["bases"][..., 1]
    case = stored(xp, case)
    apart = np.stack([case["bases"][..., 0], np.diff(case["bases"])[..., 0] / gap], axis=-1)
    dims, squares, *_ = xp(measure, **case)
    np.testing.assert_array_equal(dims, R + Q)
    expected = least_squares(**case | {"bases": apart})[0]
    np.testing.assert_allclose(squares**0.5, expected**0.5, atol=100 * xp.eps / gap)


@pytest.mark.only(*QUICK)
def test_rtol_decides_which_columns_are_dependent(xp):
    bases = xp.array([[[1.0, 1.0], [0.0, 1e-3], [0.0, 0.0]]])
    assert xp.host(xc.ManifoldClassifier(bases).dims) == [2]
    assert xp.host(xc.ManifoldClassifier(bases, rtol=1e-2).dims) == [1]


@pytest.mark.only("numpy-float64")
def test_rounding_of_narrow_bases_is_no_dimension(xp):
    case = problem(8)
    case["bases"][:, :, 1] = 0.3 * case["bases"][:, :, 0]
    case["bases"] = case["bases"].astype(np.float32)
    np.testing.assert_array_equal(build(case).dims, 1 + Q)


def test_ties_go_to_the_first(xp):
    """Reversing the variables swaps manifolds 1 and 2, and leaves the rest of the problem alone."""
    case = problem(10)
    case["x"] += case["x"][:, ::-1]
    case["nuisance"] += case["nuisance"][::-1]
    case["covariance"] += case["covariance"][::-1, ::-1]
    case["bases"][2], case["offsets"][2] = case["bases"][1, ::-1], case["offsets"][1, ::-1]
    case["offsets"][0] += 100
    np.testing.assert_array_equal(xp(measure, **case)[2], 1)
    swapped = {name: case[name][[0, 2, 1]] for name in ("bases", "offsets")}
    np.testing.assert_array_equal(xp(measure, **case | swapped)[2], 1)


def test_a_row_where_all_manifolds_meet_goes_to_the_first(xp):
    case = problem(11)
    case["offsets"][:] = case["offsets"][0]
    case["x"] = case["offsets"][0] + np.arange(N)[:, None] * case["nuisance"].T
    np.testing.assert_array_equal(xp(measure, **case)[2], 0)


def test_nested_manifolds_are_refused_by_predict(xp):
    case = problem(12)
    case["bases"][2] = case["bases"][1] @ [[0.3, 0.6], [1.7, 3.4]]
    case["offsets"][2] = case["offsets"][1] + case["bases"][1] @ [5.0, -0.1]
    if xp.traced:
        _, squares, labels, points = xp(measure, **case)
        assert np.all(np.isfinite(squares) & (labels == -1)[:, None]) and np.isnan(points).all()
        return
    classifier, x = build({k: xp.array(v) for k, v in case.items()}), xp.array(case["x"])
    for method in (classifier.predict, classifier.nearest_points):
        with pytest.raises(ValueError, match=r"Manifold 2 lies inside manifold 1.*`decide`"):
            method(x)
    squares = xp.host(classifier.squared_distances(x))
    assert np.all(squares[:, 1] <= squares[:, 2])


def test_parallel_manifolds_are_not_nested(xp):
    case = problem(13)
    case["bases"][:] = case["bases"][0]
    assert_measures(xp, xp(measure, **case), case)


@pytest.mark.only(*QUICK, "jax-float32")
def test_points_are_manifolds_of_no_dimension(xp):
    case = problem(14) | {"bases": np.zeros((C, P, 0)), "nuisance": np.zeros((P, 0))}
    assert_measures(xp, xp(measure, **case), case, dims=0)


@pytest.mark.only(*QUICK)
def test_a_list_may_mix_points_lines_and_the_whole_space(xp):
    bases = [np.zeros((2, 0)), np.ones((2, 1)), np.array([[1.0, 2, 3], [4, 5, 6]])]
    classifier = xc.ManifoldClassifier([xp.array(basis) for basis in bases])
    np.testing.assert_array_equal(xp.host(classifier.dims), [0, 1, 2])
    assert_close(
        xp(classifier.squared_distances, np.array([3.0, 1.0])),
        [10, 2, 0],
        rtol=xp.floor,
        atol=xp.floor,
    )


@pytest.mark.only(*QUICK)
def test_one_manifold_always_wins(xp):
    case = problem(15)
    case |= {"bases": case["bases"][:1], "offsets": case["offsets"][:1]}
    assert_measures(xp, xp(measure, **case), case)


@pytest.mark.only(*QUICK, "jit-float32")
def test_nearest_points_on_named_manifolds(xp):
    case, labels = stored(xp, problem(16)), np.arange(N) % (C + 2) - 2
    expected = least_squares(**case)[1][np.arange(N), labels]
    expected[labels < 0] = np.nan
    assert_close(
        xp(build(case).nearest_points, case["x"], labels), expected, rtol=xp.floor, atol=xp.floor
    )


@pytest.mark.only(*QUICK)
def test_labels_broadcast_with_the_rows(xp):
    case = stored(xp, problem(16))
    points, method = least_squares(**case)[1], build(case).nearest_points
    assert_close(xp(method, case["x"], 1), points[:, 1], rtol=xp.floor, atol=xp.floor)
    assert_close(
        xp(method, case["x"], np.arange(C)[:, None]),
        points.swapaxes(0, 1),
        rtol=xp.floor,
        atol=xp.floor,
    )
    assert_close(
        xp(method, case["x"][0], np.arange(C, dtype=np.uint8)),
        points[0],
        rtol=xp.floor,
        atol=xp.floor,
    )


@pytest.mark.only(*QUICK, "jax-float32")
@pytest.mark.parametrize("metric", ["covariance", "class_covariances"])
def test_a_batch_equals_a_loop(xp, metric):
    if xp.is_jax and metric == "class_covariances":
        case = stored(xp, problem(17, (2,), metric))
        found = (build(case).dims, *xp(methods, build(case), case["x"]))
    else:
        case = problem(17, (2,), metric)
        case["bases"][1, 0, :, 1] *= 1e-3
        found = xp(measure, **case)
    for at in range(2):
        assert_measures(xp, [part[at] for part in found], pick(case, at))


def methods(classifier, x):
    return classifier.squared_distances(x), classifier.predict(x), classifier.nearest_points(x)


@pytest.mark.only(*QUICK)
@pytest.mark.parametrize("name", ["x", "bases", "offsets", "nuisance", "covariance"])
def test_leading_axes_broadcast_between_arguments(xp, name):
    other = "bases" if name == "x" else "x"
    tall, wide = problem(19, (2, 1))[name], problem(20, (3,))[other]
    case = problem(18)
    dims, *found = xp(measure, **case | {name: tall, other: wide})
    dims = np.broadcast_to(dims, (2, 3, C))
    for i, j in np.ndindex(2, 3):
        one = case | {name: tall[i, 0], other: wide[j]}
        assert_measures(xp, [part[i, j] for part in (dims, *found)], one)


@pytest.mark.only(*QUICK)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_one_observation_has_no_axis_for_rows(xp, batch):
    case = problem(21, batch)
    row = case["x"].reshape(-1, P)[0]
    many = xp(measure, **case | {"x": row[None]})[1:]
    for found, expected in zip(xp(measure, **case | {"x": row})[1:], many, strict=True):
        assert_close(found, expected.squeeze(len(batch)), rtol=xp.floor, atol=xp.floor)


@pytest.mark.only(*QUICK, "jax-float32")
@pytest.mark.parametrize("shape", [(0,), (0, N)])
def test_no_rows_give_empty_results(xp, shape):
    found = xp(methods, build(problem()), np.zeros((*shape, P)))
    assert [part.shape for part in found] == [(*shape, C), shape, (*shape, P)]


@pytest.mark.only(*QUICK)
@pytest.mark.parametrize("metric", ["covariance", "class_covariances"])
def test_an_empty_batch_of_classifiers(xp, metric):
    found = xp(measure, **problem(0, (0,), metric))
    assert [part.shape for part in found] == [(0, C), (0, N, C), (0, N), (0, N, P)]


@pytest.mark.only("numpy", "cupy")
@pytest.mark.parametrize("batch", [(), (2,)])
def test_many_rows_pass_through_blocks(xp, batch):
    case = problem(22, batch)
    case["x"] = 2 * np.random.default_rng(0).standard_normal((*batch, 30_001, P))
    case["x"][..., ::97, :] = case["offsets"][..., :1, :]  # these rows need the residuals
    found = xp(measure, **case)
    for at in np.ndindex(batch):
        squares, points = least_squares(**stored(xp, pick(case, at)))
        chosen = np.arange(len(squares)), found[2][at]
        assert_close(found[1][at], squares, rtol=4 * xp.floor, atol=4 * xp.floor)
        assert_close(squares[chosen], squares.min(axis=1), rtol=xp.floor, atol=xp.floor)
        assert_close(found[3][at], points[chosen], rtol=xp.floor, atol=xp.floor)


@pytest.mark.only("numpy")
def test_many_variables_need_no_square_matrix(xp):
    p, normal = 4000, np.random.default_rng(0).standard_normal
    case = {"bases": normal((C, p, R)), "nuisance": normal((p, Q)), "offsets": normal((C, p))}
    case = stored(xp, case | {"x": normal((N, p)) + np.arange(N)[:, None] * case["nuisance"].T})
    (_, squares, labels, _), peak = with_peak_bytes(lambda: xp(measure, **case))
    assert peak < p * p
    points = case["offsets"][:, None] - case["x"]
    spans = [np.linalg.qr(np.hstack([basis, case["nuisance"]]))[0] for basis in case["bases"]]
    expected = np.sum((points - points @ spans @ np.array(spans).mT) ** 2, axis=-1).T
    assert_close(squares, expected, rtol=xp.floor, atol=xp.floor)
    np.testing.assert_array_equal(labels, expected.argmin(axis=1))


def constrained(x, constraints, values=None, **others):
    classifier = xc.ManifoldClassifier.from_constraints(constraints, values, **others)
    return classifier.dims, *methods(classifier, x)


def as_constraints(case):
    """The manifolds of `case` by their equations, of which the last depends on the others."""
    mix = np.random.default_rng(0).standard_normal((P - R + 1, P - R))
    constraints = np.stack([mix @ null_space(basis.T).T for basis in case["bases"]])
    values = np.einsum("cmp,cp->cm", constraints, case["offsets"])
    others = {name: case[name] for name in case if name not in ("bases", "offsets")}
    return {"constraints": constraints, "values": values, **others}


@pytest.mark.only(*QUICK, "jax-float32")
def test_constraints_give_the_same_manifolds(xp):
    case = problem(23)
    assert_measures(xp, xp(constrained, **as_constraints(case)), case, loss=4)
    units = np.array([1e-6, 1, 1e6] * 2)
    given = as_constraints(case)
    scaled = mapped({name: given[name] for name in ("x", "nuisance", "covariance")}, np.diag(units))
    *found, points = xp(
        constrained, **given | scaled | {"constraints": given["constraints"] / units}
    )
    assert_measures(xp, (*found, points / units), case, loss=4)


@pytest.mark.only(*QUICK)
@pytest.mark.parametrize("metric", [None, "class_covariances"])
def test_constraints_in_a_batch(xp, metric):
    cases = [problem(seed, metric=metric) for seed in (24, 25)]
    given = [as_constraints(case) for case in cases]
    found = xp(constrained, **{name: np.stack([one[name] for one in given]) for name in given[0]})
    for at, case in enumerate(cases):
        assert_measures(xp, [part[at] for part in found], case, loss=4)


@pytest.mark.only(*QUICK)
def test_a_list_of_constraints_from_none_to_a_point(xp):
    rows = [np.zeros((0, 2)), np.array([[1.0, 1], [0, 0]]), np.array([[1.0, 0], [0, 2], [1, 1]])]
    values = [np.zeros(0), np.array([2.0, 0]), np.array([1.0, 4, 3])]
    classifier = xc.ManifoldClassifier.from_constraints(
        [xp.array(one) for one in rows], [xp.array(one) for one in values]
    )
    np.testing.assert_array_equal(xp.host(classifier.dims), [2, 1, 0])
    assert_close(
        xp(classifier.squared_distances, np.array([4.0, 6.0])),
        [0, 32, 25],
        rtol=xp.floor,
        atol=xp.floor,
    )


@pytest.mark.only(*QUICK)
def test_nearly_dependent_constraints_are_no_contradiction(xp):
    rng, gap = np.random.default_rng(1), 1e-10 if xp.double else 1e-4
    rows, point = rng.standard_normal((20, 1, 2, P)), rng.standard_normal(P)
    rows[..., 1, :] = rows[..., 0, :] + gap * rows[..., 1, :]
    dims, squares, *_ = xp(constrained, point, rows, rows @ point)
    np.testing.assert_array_equal(dims, P - 2)
    assert np.all(squares**0.5 < 20 * xp.eps / gap)


@pytest.mark.only(*QUICK)
def test_one_plane_by_two_sets_of_constraints_is_nested(xp):
    rows = np.array([[[1.0, 0, 0], [0, 1, 1]], [[0.3, 0.7, 0.7], [-1.1, 0.1, 0.1]]])
    with pytest.raises(ValueError, match="Manifold 0 lies inside manifold 1"):
        xp(constrained, np.zeros(3), rows, rows @ [0.0, 5, 5])


@pytest.mark.only("numpy-float32")
@pytest.mark.parametrize("metric", ["covariance", "class_covariances"])
def test_predict_survives_squares_that_leave_the_range(xp, metric):
    case = problem(0, metric=metric)
    expected = build(case).predict(case["x"])
    for unit in (1e-30, 1e30):
        moved = mapped(case, np.eye(P) * unit)
        np.testing.assert_array_equal(xp(build(moved).predict, moved["x"]), expected)
    far = build(case).predict(case["x"] * 1e25)  # in float64, which holds these squares
    np.testing.assert_array_equal(xp(build(case).predict, case["x"] * 1e25), far)
