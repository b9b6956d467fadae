"""The table of a model's multivariate tests, with one for each term."""

from dataclasses import replace

from ..._backend import Array, Backend, map_record
from ..._inputs.datasets import DataSets
from ..linear.arguments import Responses
from ..linear.criteria import criterion_for, shared_dimensions
from ..linear.result import Fit, LinearTest, with_pvalues
from .coding import CodedDesign
from .hypotheses import Hypothesis
from .shared_fit import answers, criteria


def shared_term_tests(
    data: DataSets, design: CodedDesign, hypotheses: list[Hypothesis], test: str
) -> tuple[LinearTest, Array]:
    """The table by the fast path, with its flags."""
    be, (_, n, p), results = data.be, data.x.shape, {}
    questions = [(one.comparison.directions, one.contrasts) for one in hypotheses]
    shapes = [(p if own is None else own.shape[1], len(tested)) for tested, own in questions]
    kinds = tuple(criterion_for(test, roots=min(shape)) for shape in shapes)
    found, flags = answers(criteria, data, design, questions, tests=kinds)
    responses = Responses(data, None, None, None, True)
    for one, shape, kind, criterion in zip(hypotheses, shapes, kinds, found, strict=True):
        size = shared_dimensions(be, data.x, *shape, n - design.rank)
        fit = Fit(data, kind, criterion.score(be), size, None)
        results[one.name] = with_pvalues(responses, [fit], None, None, t2=False)
    return table_of(be, results, test), flags


def table_of(be: Backend, results: dict[str, LinearTest], test: str) -> LinearTest:
    """One record, with a last axis for the terms."""
    table = map_record(lambda *own: be.xp.stack(own, axis=-1), *results.values())
    return replace(table, test=test, terms=tuple(results))
