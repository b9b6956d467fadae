"""Files of format 1 give the same answers in every version. Never rewrite one to pass a test."""

import re

import numpy as np
import pytest

import xcanon as xc
from xcanon._storage.layouts import LAYOUTS

from .cases import CASES, LABELS, SINCE_0_2_0
from .compare import HERE, assert_kept_answers, assert_same_labels


@pytest.mark.parametrize("name", CASES | SINCE_0_2_0)
def test_a_kept_file_gives_its_answers(name):
    assert_kept_answers(xc.load(HERE / "format1" / f"{name}.npz"), "format1", name)


@pytest.mark.parametrize("kind", LABELS)
def test_a_kept_file_gives_its_labels(kind):
    model = xc.load(HERE / "format1" / f"labels_{kind}.npz")
    assert_same_labels(model.classes, np.unique(LABELS[kind]))


@pytest.mark.parametrize("model", LAYOUTS)
def test_the_manual_lists_every_key(model):
    page = (HERE.parents[1] / "docs" / "format.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {model}\n")[1].split("\n## ")[0]
    listed = set(re.findall(r"^\| `(\w+)`", section, re.MULTILINE))
    shared = LAYOUTS["Whitener"] if model == "RobustFit" else ("columns", "classes")
    assert listed == set(LAYOUTS[model]) - set(shared)
