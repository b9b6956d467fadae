"""Formulas whose meaning could depend on weights, on the order of terms or on integer types."""

import numpy as np
import pytest

import xcanon as xc

from .test_model import AGE, CODES, DATA, N, X, results, rows_of, same

WEIGHTS = np.arange(N) % 4


@pytest.mark.parametrize("term", ["center(age)", "scale(age)", "poly(age, 2)", "bs(age, df=4)"])
def test_transforms_count_a_row_as_often_as_its_weight_says(term):
    rows = np.repeat(np.arange(N), WEIGHTS)
    weighted = xc.linear_model(X, f"a * {term}", DATA, weights=WEIGHTS)
    repeated = xc.linear_model(X[rows], f"a * {term}", rows_of(rows))
    same([weighted.coefficients], [repeated.coefficients], rtol=1e-6)
    same(results(weighted), results(repeated), rtol=1e-6)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (WEIGHTS / 2, "not whole"),
        (WEIGHTS * 10**9, "add more than"),
        (np.stack([WEIGHTS, WEIGHTS[::-1]]), "differ among"),
    ],
)
def test_transforms_refuse_weights_that_repeated_rows_cannot_stand_for(weights, cause):
    x = np.stack([X, X])
    with pytest.raises(ValueError, match=rf"center\(age\) in `formula`.*{cause}"):
        xc.linear_model(x, "a * center(age)", DATA, weights=weights)
    model = xc.linear_model(x, "C(a) * I(Q('age') - 40)", DATA, weights=weights)
    assert np.isfinite(model.coefficients).all()


def test_transforms_refuse_rows_that_only_some_data_sets_omit():
    x = np.stack([X, X])
    x[0, 0, 0] = np.nan
    with pytest.raises(ValueError, match="omitted rows differ"):
        xc.linear_model(x, "a * center(age)", DATA, nan_policy="omit")
    for weights in (None, WEIGHTS + 1):
        whole = xc.linear_model(X, "a * center(age)", DATA, weights=weights)
        found = xc.linear_model(x, "a * center(age)", DATA, weights=weights, nan_policy="propagate")
        same([found.coefficients[1]], [whole.coefficients])
    x[1, 0, 1] = np.nan
    found = xc.linear_model(x, "a * center(age)", DATA, nan_policy="omit")
    rest = xc.linear_model(X[1:], "a * center(age)", rows_of(slice(1, None)))
    same([found.coefficients[1]], [rest.coefficients])


@pytest.mark.parametrize("type", [2, 3])
@pytest.mark.parametrize(("terms", "shared"), [(["a:b", "a:c"], "a"), (["a:age", "b:age"], "age")])
def test_an_effect_that_two_terms_share_must_be_a_term(terms, shared, type):
    data, tables = DATA | {"c": AGE > 40}, []
    for formula in (" + ".join(terms), " + ".join(terms[::-1])):
        model = xc.linear_model(X, formula, data)
        with pytest.raises(ValueError, match=f"Add '{shared}' as a term"):
            model.anova(type=type)
        assert len(model.anova(type=1).terms) == 2
        whole = xc.linear_model(X, f"{shared} + {formula}", data)
        same([whole.residuals], [model.residuals])
        tables.append(whole.anova(type=type).pvalue)
    same([tables[0]], [tables[1][[0, 2, 1]]])


def test_integers_that_are_labels_in_one_term_do_not_overflow_in_another():
    k = (CODES[:, 0] + 1) * 10**7
    model = xc.linear_model(X, "C(k) + I(k**3 * age)", {"k": k, "age": AGE})
    plain = xc.linear_model(X, "C(k) + z", {"k": k, "z": k.astype(float) ** 3 * AGE})
    same([model.anova().pvalue], [plain.anova().pvalue])
    assert model.coefficient_names[1] == "C(k)[T.20000000]"
    with pytest.raises(ValueError, match="floats would round"):
        xc.linear_model(X, "C(k % 2)", {"k": 2**60 + np.arange(N)})
