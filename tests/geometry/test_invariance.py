"""Theorem 2.1 as a tool, the form from its distances, and the form at saturation."""

import numpy as np
import pytest

import xcanon as xc
from tests.support.geometry import uncompiled
from tests.support.obenchain import (
    TABLE_2_1,
    TABLE_2_1_W,
    arrays_of,
    assert_near,
    centred,
    check_derivatives,
    every_library,
    form,
    normal,
    projection,
    squared_distances,
    traced,
)

affine_map = arrays_of(xc.affine_map)
MAP, OFFSET = np.array([[2.0, 1, 0], [-1, 3, 1], [0.5, 0, -2]]), np.array([4.0, -1, 0.5])


def least_squares(source, target):
    matrix = np.linalg.pinv(centred(source), rtol=1e-9) @ centred(target)
    offset = (target - source @ matrix).mean(axis=-2)
    left = centred(target) - centred(source) @ matrix
    return matrix.mT, offset, (left**2).sum((-2, -1)) / (centred(target) ** 2).sum((-2, -1))


def of_every_rank():
    """Ranks 3, 2, 2, 1 and 0, by relations and by constants, in numbers that float32 holds."""
    x = np.round(normal(5, 9, 3) * 16) / 16
    x[1, :, 1] = x[1, :, 0] - 2 * x[1, :, 2]
    x[2, :, 2] = 0
    x[3, :, 0], x[3, :, 2] = 7, x[3, :, 1]
    x[4] = [1, 0, -3]
    return x


@every_library
def test_theorem_2_1_a_nonsingular_map_joins_equal_forms_at_any_rank(xp):
    x = of_every_rank()
    y = x @ MAP.T + OFFSET
    for source, target in [(x, y), (y, x)]:
        assert_near(projection(source), projection(target), 1e-12)
        matrix, offset, residual, unique = xp(affine_map, source, target)
        assert_near(source @ matrix.mT + offset[:, None, :], target, xp.floor)  # (2.16), (2.17)
        assert np.linalg.cond(matrix).max() < 100
        assert unique.tolist() == [True, False, False, False, False]
        assert_near(residual, np.zeros(5), xp.floor**2)
    matrix, offset, _, _ = xp(affine_map, x, y)
    assert_near((matrix[0], offset[0]), (MAP, OFFSET), xp.floor)  # (2.13), (2.14)
    assert_near(matrix, xc.affine_map(x, y).matrix, xp.floor)  # the same choice on every library
    assert_near(xp(affine_map, x, x)[0], [np.eye(3)] * 5, xp.floor)


def test_maps_compose_and_invert_as_the_errata_say():
    x = normal(8, 3)
    y = x @ MAP.T + OFFSET
    inverse = np.linalg.inv(MAP)
    assert_near(affine_map(y, x)[:2], (inverse, -inverse @ OFFSET), 1e-12)
    assert_near(affine_map(x, y @ MAP - 1)[:2], (MAP.T @ MAP, MAP.T @ OFFSET - 1), 1e-12)


@uncompiled
@pytest.mark.parametrize(("n", "rank", "p"), [(20, 2, 3), (20, 2, 6), (4, 3, 7), (5, 2, 9)])
def test_affine_map_on_random_pairs_of_low_rank(xp, n, rank, p):
    latent = normal(60, n, rank)
    source, target = (latent @ normal(60, rank, p, seed=seed) + seed for seed in (1, 2))
    matrix, offset, residual, unique = xp(affine_map, source, target)
    assert_near(source @ matrix.mT + offset[:, None, :], target, 100 * xp.floor)
    assert np.linalg.cond(matrix).max() < 1e4
    assert residual.max() < xp.floor and not unique.any()


@uncompiled
@pytest.mark.parametrize("q", [1, 3, 4])
def test_affine_map_is_least_squares(xp, q):
    source, target = of_every_rank(), normal(2, 1, 9, q) * np.arange(1, q + 1)
    matrix, offset, residual, _ = xp(affine_map, source, target)
    expected = least_squares(source, target)
    assert_near(residual, expected[2], xp.floor)
    assert_near(matrix[:, 0], expected[0][:, 0], xp.floor)
    fitted = source @ expected[0].mT + expected[1][..., None, :]
    assert_near(source @ matrix.mT + offset[..., None, :], fitted, xp.floor)


def test_the_shortest_solution_shares_a_repeated_variable_whatever_its_units():
    a = normal(9, 1)
    assert_near(xc.affine_map(np.c_[a, 8 * a + 2**20], a).matrix, [[1 / 2, 1 / 16]], 1e-9)
    assert xc.affine_map(normal(5, 100_000), a[:5]).matrix.shape == (1, 100_000)


def test_affine_map_with_extreme_units_offsets_and_integers():
    x, y = np.round(normal(9, 3) * 16), np.round(normal(9, 3, seed=1) * 16)
    matrix, _, residual = least_squares(x, y)
    for units in (np.array([1e-200, 1, 1e100]), 1e200):
        found = xc.affine_map(x * units, y * 1e-3 * np.max(units))
        assert_near(found.matrix * units / (1e-3 * np.max(units)), matrix, 1e-12)
        assert found.residual == pytest.approx(residual, abs=1e-12)
    found = xc.affine_map(x.astype(int) + 2**60, y + 1e12)
    assert_near((found.matrix, found.residual), (matrix, residual), 1e-12)
    assert_near(affine_map(x.astype(int), y.astype(int))[:3], least_squares(x, y), 1e-12)
    close = x + 1e-10 * y
    assert xc.affine_map(x, close).residual == pytest.approx(
        1e-20 * residual * centred(y).var() / centred(x).var(), rel=1e-3, abs=0
    )


@uncompiled
def test_affine_map_with_weights_and_missing_rows(xp):
    x, y, counts = normal(9, 2), normal(9, 3), np.array([2, 0, 1, 3, 0, 1, 2, 1, 1])
    source, target = x.copy(), np.stack([y, y])
    source[1, 0], target[0, 4, 2] = np.nan, np.inf

    def expected(counts):
        return least_squares(np.repeat(x, counts, axis=0), np.repeat(y, counts, axis=0))

    def first(found):
        return tuple(field[0] for field in found[:3])

    assert_near(first(xp(affine_map, source, target, weights=counts)), expected(counts), xp.floor)
    found = xp(affine_map, source, target, nan_policy="omit")
    assert_near(first(found), expected(np.sign(counts)), xp.floor)
    found = xp(affine_map, x, target, nan_policy="propagate")
    assert_near(found[:3], [[field * np.nan, field] for field in expected(1)], xp.floor)
    assert found[3].tolist() == [False, True]
    with pytest.raises(ValueError, match="`target` holds inf in data set 0 at row 4, column 2"):
        xp(affine_map, x, target)
    assert np.isnan(xp(affine_map, x, y, weights=np.zeros(9))[0]).all()


@every_library
def test_equivalent_tells_the_orbits_apart(xp):
    x = of_every_rank()
    y = x @ MAP.T / 3 + OFFSET
    assert xp(xc.equivalent, x, y).all()
    assert not xp(xc.equivalent, x, np.roll(y, 1, axis=0)).any()
    y[:, 4, 1] += 1e-9 if xp.double else 1e-3
    assert not xp(xc.equivalent, x, y).any()


@uncompiled
def test_equivalent_allows_for_rounding_and_no_more(xp):
    x, maps = normal(300, 20, 3), normal(300, 3, 3)
    offset = 1e9 if xp.double else 100
    maps = maps[np.linalg.cond(maps) < 100][:200]
    x = x[:200]
    assert xp(xc.equivalent, x, x @ maps + offset).all()
    assert xp(xc.equivalent, x + offset, x @ maps * [1e-20, 1, 1e20]).all()
    assert not xp(xc.equivalent, x + offset, x[:, ::-1] @ maps + offset).any()
    # Nearly singular data that differ only in their weak direction.
    other = np.where([False, True, False], x[:, ::-1], x)
    for small in (1e-6, 1e-10) if xp.double else (1e-2, 1e-4):
        weak = np.array([[1, 1, 0], [0, small, 0], [0, 0, 1]])
        assert xp(xc.equivalent, x @ weak, x).all()
        assert not xp(xc.equivalent, x @ weak, other @ weak).any()
    assert not xp(xc.equivalent, x, x * [1, 1, 0]).any()  # an image, but by a singular map


def test_a_second_argument_beyond_the_range_of_float32():
    x = normal(12, 3)
    single, large, small = x.astype("f4"), x @ MAP * 1e60, x @ MAP * [1, 1e-60, 1]
    assert xc.equivalent(single, [large, small, large[::-1]]).tolist() == [True, True, False]
    shares = (single + 30) - (single + 30).mean(axis=1, keepdims=True)  # of rank 2 in float32 only
    assert xc.equivalent(shares, shares[:, :2].astype("f8"))
    assert xc.equivalent(shares[:, :2].astype("f8"), shares)
    for call in (xc.affine_map, xc.pairwise_mahalanobis):
        with pytest.raises(ValueError, match=r"e\+\d\d at row 0, column 0.* too large for float32"):
            call(single, large)
    with pytest.raises(ValueError, match="Column 1 of `target` is too small for float32"):
        xc.affine_map(single, small)
    found = xc.affine_map(single, [small, x], nan_policy="propagate")
    assert np.isnan(found.residual).tolist() == [True, False]


def test_equivalent_options():
    x = normal(12, 3)
    y = x @ MAP
    assert xc.equivalent(x, y.astype("f4")) and xc.equivalent(x.astype("f2"), y)
    assert xc.equivalent(x, np.c_[y, y[:, 0]])
    assert not xc.equivalent(x, y.round(3)) and xc.equivalent(x, y.round(3), rtol=1e-3)
    y[3] = np.nan
    assert xc.equivalent(x, y, nan_policy="omit")
    assert xc.equivalent(x, y, weights=np.arange(12) != 3)
    assert not xc.equivalent(y, y, nan_policy="propagate")
    with pytest.raises(ValueError, match="`y` holds NaN"):
        xc.equivalent(x, y)
    with pytest.raises(ValueError, match="`x` has 12 rows and `y` has 11"):
        xc.equivalent(x, y[1:])
    with pytest.raises(ValueError, match=r"`source` has \(2,\), `target` has \(3,\)"):
        xc.affine_map(normal(2, 5, 2), normal(3, 5, 2))
    with pytest.raises(MemoryError, match="The results of shape"):
        xc.equivalent(np.ones((10**6, 1, 4, 1)), np.ones((10**6, 4, 1)))
    with pytest.warns(xc.SaturatedWarning):
        assert xc.equivalent(x[:4], x[4:8])


@every_library
def test_corollary_4_3_the_distances_give_back_the_form(xp):
    x = np.stack([TABLE_2_1, TABLE_2_1[[0, 1, 2, 4, 4]], TABLE_2_1, TABLE_2_1[[0, 3, 1, 2, 4]]])
    x[2, 4] = x[2, :4].mean(axis=0)  # ties: a repeat, a row at the mean, three in a line
    found = xp(xc.form_from_distances, squared_distances(x), 2)
    assert_near(found, [TABLE_2_1_W, *map(form, x[1:])], 2 * xp.floor)


@uncompiled
def test_tied_and_ill_conditioned_data_come_back_from_their_distances(xp):
    x = 1.0 * (normal(150, 16, 3) > 0)
    x = x[np.linalg.matrix_rank(centred(x)) == 3]
    d2 = xp(xc.squared_distances, x @ MAP)
    assert_near(xp(xc.form_from_distances, d2, 3), [form(one) for one in x], xp.floor)
    steep = normal(40, 3) @ [[1, 1, 1], [0, 1e-8 if xp.double else 1e-3, 0], [0, 0, 1]]
    w = xp(xc.form_from_distances, xp(xc.squared_distances, steep), 3)
    assert_near(w, form(normal(40, 3)), 1e-6 if xp.double else 2e-3)


def test_form_from_distances_options():
    x, counts = normal(8, 2), np.array([2, 1, 1, 3, 0, 1, 0, 1])
    d2 = xc.squared_distances(x, weights=counts)
    w = xc.form_from_distances(d2, 2, weights=counts)
    assert_near(np.repeat(w, counts, axis=0), form(np.repeat(x, counts, axis=0)), 1e-12)
    assert not w[counts == 0].any()

    spoilt = np.stack([x, x])
    spoilt[0, 5] = np.nan
    d2, omitted = xc.squared_distances(spoilt, nan_policy="omit"), form(np.delete(x, 5, axis=0))
    omitted = np.insert(omitted, 5, np.nan, axis=0)
    assert_near(xc.form_from_distances(d2, 2, nan_policy="omit"), [omitted, form(x)], 1e-12)
    found = xc.form_from_distances(d2, 2, nan_policy="propagate")
    assert_near(found, [omitted * np.nan, form(x)], 1e-12)
    with pytest.raises(ValueError, match=r"`d2` holds NaN .* data set 0 at row 5"):
        xc.form_from_distances(d2, 2)

    assert np.isnan(xc.form_from_distances(d2 * np.nan, 2, nan_policy="omit")).all()

    printed = squared_distances(TABLE_2_1).round(3)
    assert_near(xc.form_from_distances(printed, 2, rtol=1e-2), TABLE_2_1_W, 1e-3)
    assert xc.form_from_distances(np.zeros((4, 4)), 0).shape == (4, 0)
    with pytest.warns(xc.SaturatedWarning):
        assert_near(xc.form_from_distances(2 - 2 * np.eye(5, dtype=int), 4), form(np.eye(5)), 1e-12)


D2 = squared_distances(TABLE_2_1)
EUCLIDEAN = ((TABLE_2_1[:, None] - TABLE_2_1) ** 2).sum(axis=-1)


@pytest.mark.parametrize(
    ("d2", "rank", "message"),
    [
        (TABLE_2_1, 2, "must be square"),
        (D2[0], 2, "must be square"),
        (np.triu(D2), 2, "it is not symmetric"),
        (D2 + 0.1, 2, "its diagonal is not 0"),
        (-D2, 2, "it has a negative entry"),
        (4 * D2, 2, "scale of a covariance. Divide it by n - 1 = 4"),
        (D2, 1, "rank 1: its entries sum to 2 n times 2,"),
        (D2, 3, "rank 3: its entries sum to 2 n times 2,"),
        (D2, 0, "rank 0: its entries sum to 2 n times 2,"),
        (0 * D2, 2, "sum to 2 n times 0,"),
        (D2.round(3), 2, "raise `rtol` if it was rounded"),
        ([D2, EUCLIDEAN / 17], 2, "in data set 1 is not the D² .* does not make it a projection"),
        (D2, 5, "a form of 5 rows has rank at most 4"),
        (D2, -1, "`rank` must be at least 0"),
    ],
)
def test_any_other_matrix_is_refused_with_the_cause(d2, rank, message):
    with pytest.raises(ValueError, match=message):
        xc.form_from_distances(d2, rank)


@pytest.mark.only("jit-float32")
def test_under_a_trace_any_other_matrix_gives_nan(xp):
    found = xp(xc.form_from_distances, np.stack([D2, EUCLIDEAN / 17, D2 * np.nan, 0 * D2]), 2)
    assert_near(found, [TABLE_2_1_W, *[TABLE_2_1_W * np.nan] * 3], xp.floor)


@every_library
def test_helmert_is_the_form_of_lemma_3_5(xp):
    assert_near(xp(xc.helmert, 6, like=np.zeros(1)), form(normal(6, 8)), xp.floor)


def test_helmert_sizes():
    assert xc.helmert(1).shape == (1, 0) and xc.helmert(2).dtype == np.float64
    with pytest.raises(ValueError, match="`n` must be at least 1"):
        xc.helmert(0)
    with pytest.raises(TypeError, match=r"`n` must be a plain integer"):
        xc.helmert(2.5)
    with pytest.raises(MemoryError, match="Helmert"):
        xc.helmert(10**7)


def test_lemma_3_7_the_form_has_r_times_n_less_r_less_1_free_entries():
    n, r = 7, 3
    x, steps = normal(n, r), 1e-6 * np.eye(n * r).reshape(-1, n, r)
    jacobian = (xc.canonical_form(x + steps) - xc.canonical_form(x - steps)) / 2e-6
    assert np.linalg.matrix_rank(jacobian.reshape(n * r, -1), tol=1e-6) == r * (n - r - 1)


@traced
def test_derivatives_of_the_map_at_full_and_at_low_rank(xp):
    def results(point):
        # The second pair lies in two planes, which turn as the point moves.
        source, target, turn = point[:6], point[6:12], point[12:]
        pairs = [
            rows * np.array([1, 0])[:, None, None]
            + (rows[:, :2] @ plane) * np.array([0, 1])[:, None, None]
            for rows, plane in [(source, turn[:2]), (target, turn[2:])]
        ]
        return affine_map(*pairs)[:3]

    check_derivatives(results, normal(16, 3))


@traced
def test_derivatives_of_the_form_from_its_distances(xp):
    def results(x):
        y = x - x.mean(axis=0)
        gaps = (y[:, None, 0] - y[:, 0]) ** 2
        return xc.form_from_distances(gaps / (y[:, 0] ** 2).sum(), 1)

    check_derivatives(results, normal(5, 1), order=2)


def test_the_map_between_wide_data_is_nonsingular_and_ignores_the_order_of_rows(xp):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((6, 40))
    y = x @ rng.standard_normal((40, 40))
    x, y = (a / a.std(axis=0) for a in (x, y))

    def matrix_and_offset(source, target):
        found = xc.affine_map(source, target)
        return found.matrix, found.offset

    matrix, offset = xp(matrix_and_offset, np.stack([x, x[::-1], x]), np.stack([y, y[::-1], x]))
    tolerance = 1e3 * np.finfo(matrix.dtype).eps
    np.testing.assert_allclose(x @ matrix[0].T + offset[0], y, atol=tolerance)
    np.testing.assert_allclose(matrix[1:], [matrix[0], np.eye(40)], atol=tolerance)
    # In columns of unit variance, the 35 directions that the source lacks keep their lengths.
    image = matrix[0] @ np.linalg.svd(x - x.mean(axis=0))[2][5:].T
    np.testing.assert_allclose(image.T @ image, np.eye(35), atol=tolerance)
    np.testing.assert_allclose((y - y.mean(axis=0)) @ image, 0, atol=tolerance)
