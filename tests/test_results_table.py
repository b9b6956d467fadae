"""The table of the papers' results names functions and tests that exist."""

import re
from operator import attrgetter
from pathlib import Path

import pytest

import xcanon as xc

DOCS = Path(__file__).parents[1] / "docs"
SECTIONS = (DOCS / "results.md").read_text(encoding="utf-8").split("\n## ")[1:]


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.split()[0])
def test_every_function_and_test_in_the_table_exists(section):
    rows = [line.split("|") for line in section.splitlines() if line.startswith("|")][2:]
    assert len(rows) >= 10
    for _, result, _, functions, tests, _ in rows:
        functions = re.findall(r"`(.+?)`", functions)
        tests = re.findall(r"\[(\w+)\]\((.+?)\)", tests)
        assert functions and tests, result
        for name in functions:
            assert callable(attrgetter(name)(xc)), name
        for name, path in tests:
            assert f"\ndef {name}(" in (DOCS / path).read_text(encoding="utf-8"), (path, name)
