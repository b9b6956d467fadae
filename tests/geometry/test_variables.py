"""Lemma 3.1, and sections 5 and 6."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest

import xcanon as xc
from tests.support.geometry import uncompiled
from tests.support.obenchain import (
    arrays_of,
    assert_near,
    centred,
    check_derivatives,
    every_library,
    form,
    normal,
    projection,
    traced,
)

stepwise, contributions = arrays_of(xc.stepwise), arrays_of(xc.contributions)


def added(x, j, others):
    """(3.5) and (3.6): the axis of variable j after `others`, whether it has one, and its share."""
    y = centred(x)[:, j]
    new = y - projection(x[:, others]) @ y if others else y
    if new @ new < 1e-20 * max(y @ y, 1):
        return 0 * y, False, 0.0
    return new / np.linalg.norm(new), True, (new @ new) / (y @ y)


def by_definition(batch, others):
    fields = [[added(x, j, others(j)) for j in range(x.shape[1])] for x in batch]
    axes, kept, share = (np.array([[v[i] for v in row] for row in fields]) for i in range(3))
    return axes.mT, kept, share


def tables():
    """Four variables: independent, with a sum, with a copy and a constant, and all constant."""
    x = np.round(normal(4, 12, 4) * 16) / 16
    x[1, :, 2] = x[1, :, 0] + x[1, :, 1]
    x[2, :, 3], x[2, :, 1] = -2 * x[2, :, 0], 0.25
    x[3] = 3.0
    return x


def in_another_order(x):
    return stepwise(x, [2, 0, 3, 1])


@every_library
def test_stepwise_axes_are_those_of_3_5_and_3_6(xp):
    x, order = tables(), [2, 0, 3, 1]
    expected = by_definition(x, lambda j: order[: order.index(j)])
    assert_near(xp(in_another_order, x), expected, xp.floor)


def test_lemma_3_1_builds_the_same_projection_in_every_order():
    x = tables()
    for order in itertools.permutations(range(4)):
        found = xc.stepwise(x, order)
        assert found.kept.sum(axis=-1).tolist() == [4, 3, 2, 0]
        for k in range(1, 5):  # (3.2) and (3.4)
            axes = found.axes[..., order[:k]]
            assert_near(axes @ axes.mT, projection(x[..., sorted(order[:k])]), 1e-12)
        assert_near(projection(x) @ found.axes, found.axes, 1e-12)  # vectors of P with root 1


@every_library
def test_contributions_are_each_variable_after_all_the_others(xp):
    x = tables()
    found = xp(contributions, x)
    assert_near(found, by_definition(x, lambda j: [k for k in range(4) if k != j]), xp.floor)
    # Section 5: a relation makes null all its variables, and a constant only itself.
    assert found[1].astype(int).tolist() == [[1, 1, 1, 1], [0, 0, 0, 1], [0, 0, 1, 0], [0] * 4]


def test_section_5_the_bound_on_an_axis_is_attained():
    x = np.c_[normal(9), np.arange(9) == 4]
    assert xc.stepwise(x, [1, 0]).axes.max() == pytest.approx((8 / 9) ** 0.5, abs=1e-14)
    assert np.abs(xc.contributions(normal(500, 4, 2)).axes).max() <= (3 / 4) ** 0.5


@uncompiled
@pytest.mark.parametrize("function", [stepwise, contributions])
def test_units_and_offsets_change_nothing(xp, function):
    x = tables()
    units = 2.0 ** (np.array([-1, 0, 1, 0]) * (660 if xp.double else 100))
    assert_near(xp(function, (x + 4096) * units), function(x), xp.floor)


@uncompiled
@pytest.mark.parametrize("offset", [0, 30, 1e3])
def test_a_rounded_relation_is_found_and_the_other_variables_are_kept(xp, offset):
    z = normal(200, 50, 4) + offset
    x = np.concatenate([z, 0.3 * z[..., :1] + 1.7 * z[..., 1:2], 0.1 + 0 * z[..., :1]], axis=-1)
    assert (xp(stepwise, x)[1] == [True, True, True, True, False, False]).all()
    assert (xp(contributions, x)[1] == [False, False, True, True, False, False]).all()


def test_a_tiny_share_keeps_its_digits():
    a, b = xc.helmert(20)[:, :2].T
    x = np.c_[a, a + 1e-9 * b]
    assert xc.stepwise(x).share == pytest.approx([1, 1e-18], rel=1e-5, abs=0)
    assert xc.contributions(x).share == pytest.approx([1e-18, 1e-18], rel=1e-5, abs=0)
    assert xc.stepwise(x, rtol=1e-6).kept.tolist() == [True, False]
    assert xc.contributions(x, rtol=1e-6).kept.tolist() == [False, False]
    assert xc.contributions(normal(300, 9, 1)).share.max() <= 1


def test_wide_data_need_no_p_by_p_array():
    x = np.c_[normal(6, 2) @ normal(2, 100_000), normal(6)]
    assert np.flatnonzero(xc.stepwise(x).kept).tolist() == [0, 1, 100_000]
    found = xc.contributions(x)
    assert np.flatnonzero(found.kept).tolist() == [100_000]
    assert found.share[-1] == pytest.approx(added(x, -1, [0, 1])[2], rel=1e-9)
    with pytest.warns(xc.SaturatedWarning):
        assert xc.stepwise(normal(4, 9)).kept.sum() == 3


def two_blocks(x, **options):
    return xc.block_form(x, [[3, 0], [2]], **options)


@every_library
def test_section_6_block_form_puts_the_forms_side_by_side(xp):
    x = normal(2, 12, 4)
    moved = x.copy()
    moved[..., [3, 0]] = x[..., [3, 0]] @ [[2, 1], [-1, 3]] + 5
    moved[..., 1] = np.nan  # in no set
    expected = [np.c_[form(one[:, [3, 0]]), form(one[:, [2]])] for one in x]
    assert_near(xp(two_blocks, moved), expected, xp.floor)


def test_a_block_has_the_width_of_its_form():
    with pytest.warns(xc.SaturatedWarning):
        w = xc.block_form(normal(4, 7), [np.arange(7) < 6, [-1]])
    assert_near(w, np.c_[xc.helmert(4), form(normal(4, 7)[:, 6:])], 1e-12)
    assert xc.block_form(normal(1, 2), [[0], [1]]).shape == (1, 0)


def only_axes(function):
    return lambda x, **options: function(x, **options).axes


BY_ROW = [only_axes(xc.stepwise), only_axes(xc.contributions), two_blocks]


@uncompiled
@pytest.mark.parametrize("function", BY_ROW)
def test_weights_and_missing_rows(xp, function):
    x, counts = normal(9, 4), np.array([2, 0, 1, 3, 1, 1, 2, 1, 1])
    repeated = function(np.repeat(x, counts, axis=0))
    spoilt = np.stack([x, x])
    spoilt[0, 1, 0] = np.nan
    found = xp(function, spoilt, weights=counts)[0]
    assert_near(np.repeat(found, counts, axis=0), repeated, xp.floor)
    assert not found[1].any()

    omitted = np.insert(function(np.delete(x, 1, axis=0)), 1, np.nan, axis=0)
    assert_near(xp(function, spoilt, nan_policy="omit"), [omitted, function(x)], xp.floor)
    expected = [omitted * np.nan, function(x)]
    assert_near(xp(function, spoilt, nan_policy="propagate"), expected, xp.floor)
    with pytest.raises(ValueError, match=r"`x` holds NaN .* data set 0 at row 1, column 0"):
        xp(function, spoilt)


def test_a_bad_data_set_keeps_no_variable():
    x = tables()
    x[0, 3, 2] = np.inf
    found = xc.stepwise(x, [3, 2, 1, 0], nan_policy="propagate")
    assert not found.kept[0].any() and np.isnan(found.share[0]).all() and found.kept[1].any()
    with pytest.raises(ValueError, match="row 3, column 2"):
        xc.stepwise(x, [3, 2, 1, 0])


def test_tables_are_addressed_by_name():
    x = normal(12, 3) + 100
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "c": (x[:, 0] + x[:, 1]).astype("f4")})
    found = pickle.loads(pickle.dumps(xc.stepwise(table, ["c", "a", "b"])))
    assert found.columns == ("a", "b", "c")
    assert found.kept.tolist() == [True, False, True]
    assert_near(
        xc.block_form(table, [["b"], ["a"]]), np.c_[form(x[:, [1]]), form(x[:, [0]])], 1e-12
    )
    table.loc[2, "b"] = None
    with pytest.raises(ValueError, match="row 2, column 'b'"):
        xc.block_form(table, [["b"]])


@pytest.mark.parametrize(
    ("function", "columns", "error", "message"),
    [
        (xc.stepwise, [0, 0, 1], ValueError, "`order` must be a permutation.*column 0 is repeated"),
        (xc.stepwise, [0, 2], ValueError, "permutation.*column 1 is missing"),
        (xc.stepwise, [0, 1, 3], ValueError, "`order` holds 3, but `x` has only columns 0 to 2"),
        (xc.stepwise, [0.0, 1.0, 2.0], ValueError, "no column of `x`. Use integer positions"),
        (xc.stepwise, {0, 1, 2}, TypeError, "must be a list of columns"),
        (xc.block_form, [[0, 1], [2, -2]], ValueError, "overlap: column 1 is in set 0 and again"),
        (xc.block_form, [[0], []], ValueError, r"`column_sets\[1\]` is empty"),
        (xc.block_form, [], ValueError, "`column_sets` is empty"),
        (xc.block_form, [0, 1], TypeError, r"`column_sets\[0\]` must be a list of columns"),
        (xc.block_form, [np.array([True, False])], ValueError, "True, which is no column"),
    ],
)
def test_bad_columns_are_named(function, columns, error, message):
    with pytest.raises(error, match=message):
        function(normal(8, 3), columns)


@traced
def test_orders_can_be_mapped_over(xp):
    import jax

    x, orders = tables()[1], np.array([[2, 0, 3, 1], [1, 1, 2, 3]])
    found = jax.jit(jax.vmap(xc.stepwise, in_axes=(None, 0)))(x, orders)
    assert isinstance(found, xc.Contributions)
    assert_near(found.axes[0], in_another_order(x)[0], 1e-12)
    assert np.isnan(found.share[1]).all()
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(xc.block_form)(x, [[0], [1]])


@traced
def test_derivatives_at_constant_rank(xp):
    relation = np.array([[1.0, 0, 2, 0], [0, 1, -1, 0], [0, 0, 0, 1]])

    def results(free):
        x = free @ relation
        return stepwise(x)[::2], contributions(x)[::2]

    check_derivatives(results, normal(7, 3), order=2)
