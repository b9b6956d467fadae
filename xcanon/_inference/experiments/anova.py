"""The table of a model's multivariate tests, with one for each term."""

from dataclasses import replace
from functools import partial

from ..._backend import Array, map_record, tree_map
from ..._inputs.datasets import DataSets
from ..hypothesis.criteria import criterion_for, shared_dimensions
from ..hypothesis.terms import read_terms
from ..linear.arguments import Resampling, as_responses
from ..linear.classical import observe_terms
from ..linear.driver import run_test
from ..linear.f_test import f_test
from ..linear.result import LinearTest
from .coding import CodedDesign
from .hypotheses import Hypothesis
from .least_squares import contrasted
from .shared_fit import in_design_basis, scores


def anova_by_moments(
    design: CodedDesign,
    hypotheses: list[Hypothesis],
    test: str,
    options: Resampling,
    data: DataSets,
) -> tuple[LinearTest, Array]:
    """All terms from one fit, and flags for the data sets that it cannot answer."""
    as_responses(data, options)  # which checks `cluster_alpha`
    be, (_, n, p), count = data.be, data.x.shape, data.count[:, 0, 0]
    questions = [one.question for one in hypotheses]
    shapes = [(p if own is None else own.shape[1], len(tested)) for tested, own in questions]
    criteria = tuple(criterion_for(test, roots=min(shape)) for shape in shapes)
    found, flags = in_design_basis(scores, data, design, questions, tests=criteria)
    sizes = (shared_dimensions(be, data.x, *shape, n - design.rank) for shape in shapes)
    tests = [f_test(be, *one, count, None)[0] for one in zip(criteria, found, sizes, strict=True)]
    fields = tree_map(lambda *own: data.unflatten(be.xp.stack(own, axis=-1)), *tests)
    return fields.record(test=test, terms=tuple(one.name for one in hypotheses)), flags


def anova_by_bases(
    design: CodedDesign,
    hypotheses: list[Hypothesis],
    test: str,
    options: Resampling,
    data: DataSets,
) -> LinearTest:
    """A linear test of its own for each term."""
    tests = []
    for _, (_, tables_for, intercept), contrasts in hypotheses:
        own = replace(data) if contrasts is None else contrasted(data, contrasts, intercept)
        responses, tables = as_responses(own, options), tables_for(data)._asdict()
        terms = read_terms(own, tables, design.rtol, intercept=intercept)
        columns = [part for table in tables.values() if table.shape[-1] for part in table.parts]
        observe = partial(observe_terms, responses, terms, test, None)
        tests.append(run_test(test, responses, observe, columns if intercept else None))
    table = map_record(lambda *own: data.be.xp.stack(own, axis=-1), *tests)
    return replace(table, terms=tuple(one.name for one in hypotheses))
