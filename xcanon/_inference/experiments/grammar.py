"""The text of a formula, and messages for what people bring from other notations."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

_LONG_TABLE = (
    "`formula` takes no `Error(...)` and no random effect such as `(1 | subject)`. For repeated "
    "measures, give each subject one row, as with `x = long.pivot(index='subject', "
    "columns='week', values='y')`, and pass `within={'week': x.columns}`."
)


def parse(formula: Any) -> Any:
    """formulaic's terms, the intercept first."""
    if not isinstance(formula, str):
        raise TypeError(f'`formula` must be text, such as "dose * sex + age"; got {formula!r}.')
    return _parsed(formula)


@lru_cache(maxsize=64)
def _parsed(formula: str) -> Any:
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    if re.search(r"(?<![\w.])Error\s*\(|(^|[+~])\s*\([^()]*\|", unquoted(formula)):
        raise ValueError(_LONG_TABLE)
    try:
        parsed = Formula(formula)
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            "`formula` cannot be read. A name that holds spaces goes in backticks, and arithmetic "
            f"in I(...). {without_colour(error)}"
        ) from None
    if not isinstance(parsed, SimpleFormula):
        raise ValueError(
            f"`formula` must be one right-hand side, with no left-hand side and no `|`; got "
            f"{formula!r}. The responses are `x`, and repeated measures go in `within`."
        )
    constant = [any(f.eval_method.value == "literal" for f in term.factors) for term in parsed]
    if constant[:1] != [True] or any(constant[1:]):
        raise ValueError(
            f"`formula` must keep its intercept, and hold no other constant; got {formula!r}. "
            'Leave out any "0" or "- 1".'
        )
    for factor in (factor for term in parsed for factor in term.factors):
        if factor.eval_method.value == "python" and "^" in unquoted(factor.expr):
            raise ValueError(
                f"{factor.expr} in `formula` is Python, where ^ is exclusive or. "
                "Write a power as **."
            )
    return parsed


@lru_cache(maxsize=64)
def refuse_lost_powers(formula: str, covariates: frozenset[str]) -> None:
    """A term crossed with itself is that term, so such a power would vanish."""
    from formulaic.parser import DefaultFormulaParser

    for node in _nodes(DefaultFormulaParser().get_ast(formula)):
        symbol = node.operator.symbol if hasattr(node, "operator") else None
        if symbol not in ("**", "^", "*", ":"):
            continue
        left, right = node.args
        power, repeated = "2", {str(left)} & _names(right) | {str(right)} & _names(left)
        if symbol in ("**", "^"):
            power, repeated = str(right), {str(left)} if str(right) != "1" else set()
        for name in repeated & covariates:
            written = name if name.isidentifier() or name.endswith(")") else f"`{name}`"
            raise ValueError(
                f"In a formula, {symbol} crosses terms, and {name!r} crossed with itself adds "
                f"nothing. For a power, write I({written} ** {power})."
            )


def _nodes(tree: Any) -> Iterator[Any]:
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        waiting += getattr(node, "args", ())


def _names(tree: Any) -> set[str]:
    return {str(node) for node in _nodes(tree) if not hasattr(node, "args")}


def without_colour(error: Exception) -> str:
    """formulaic's message, which marks a place with codes for a terminal."""
    return re.sub(r"\x1b\[[\d;]*m", "", str(error))


def is_named_in(code: str, name: str) -> bool:
    """Whether an expression uses the name as a value: not as text, a function or a keyword."""
    if f"`{name}`" in code or f"Q({name!r})" in code:
        return True
    word = rf"(?<![\w.]){re.escape(name)}(?![\w(]|=[^=])"
    return name.isidentifier() and re.search(word, unquoted(code)) is not None


def unquoted(code: str) -> str:
    """An expression without its text and its names in backticks."""
    return re.sub(r"""([`'"]).*?\1""", "", code)
