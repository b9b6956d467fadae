"""Files of each format give the same answers in every version. Never rewrite one to pass a test."""

import pickle
import re

import numpy as np
import pytest

import xcanon as xc
from xcanon._storage.layouts import LAYOUTS

from .cases import CASES, KEPT_LABELS, SINCE_0_2_0
from .compare import HERE, assert_kept_answers, assert_same_labels


@pytest.mark.parametrize("name", CASES | SINCE_0_2_0)
def test_a_kept_file_gives_its_answers(name):
    assert_kept_answers(xc.load(HERE / "format1" / f"{name}.npz"), "format1", name)


def test_a_kept_pickle_of_moments_gives_its_answers():
    model = pickle.loads((HERE / "format1" / "moments_named.pkl").read_bytes())
    assert_kept_answers(model, "format1", "moments_named")


def test_a_kept_file_of_format_2_holds_the_effective_count():
    """Forty updates with a decay of 0.9, each of three rows."""
    decays = np.repeat(0.9 ** np.arange(40), 3)
    count = xc.load(HERE / "format2" / "moments.npz").fit().count
    assert count == pytest.approx(decays.sum() ** 2 / (decays**2).sum(), rel=1e-13)


def test_only_moments_need_format_2():
    moments = xc.Moments.empty(1).update([[0.0], [1.0]])
    versions = [xc.to_dict(one)["xcanon_format_version"] for one in (moments, moments.fit())]
    assert versions == [2, 1]


@pytest.mark.parametrize("kind", KEPT_LABELS)
def test_a_kept_file_gives_its_labels(kind):
    model = xc.load(HERE / "format1" / f"labels_{kind}.npz")
    assert_same_labels(model.classes, np.unique(KEPT_LABELS[kind]))


@pytest.mark.parametrize("model", LAYOUTS)
def test_the_manual_lists_every_key(model):
    page = (HERE.parents[1] / "docs" / "format.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {model}\n")[1].split("\n## ")[0]
    listed = set(re.findall(r"^\| `(\w+)`", section, re.MULTILINE))
    shared = LAYOUTS["Whitener"] if model == "RobustFit" else ("columns", "classes")
    assert listed == set(LAYOUTS[model]) - set(shared)
