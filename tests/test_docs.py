"""Every example in a docstring, the README and the manual runs."""

import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import xcanon as xc
from tests.support.libraries import Torch

ROOT = Path(__file__).parents[1]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "xcanon").rglob("*.py"))
    if ">>>" in path.read_text(encoding="utf-8")
]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    path.relative_to(ROOT).as_posix()
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(path.read_text(encoding="utf-8"))
]
TORCH = re.compile(r"^import torch|\btorch\.\w", re.MULTILINE)
TORCH_PAGES = [
    page
    for page in PAGES
    if any(map(TORCH.search, BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))))
]


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.every_case
def test_docstring_examples(name):
    failed, tried = doctest.testmod(importlib.import_module(name), globs={"np": np, "xc": xc})
    assert tried and not failed


def run_blocks(page, *, of_torch):
    """Blocks that use PyTorch run apart from the rest of their page, since it may be missing."""
    text = (ROOT / page).read_text(encoding="utf-8")
    names = {}  # a page imports all that it uses, so that a reader can copy it
    for block in BLOCK.finditer(text):
        if bool(TORCH.search(block[1])) != of_torch:
            continue
        if "import dask" in block[1]:
            pytest.importorskip("dask.array", reason="needs the `dask` extra")
        line = text.count("\n", 0, block.start(1))
        if block[1].startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(block[1], names, page, page, line)
            assert not doctest.DocTestRunner().run(session, clear_globs=False).failed
            names = session.globs
        else:  # blank lines first, so that a traceback gives the line of the page
            exec(compile("\n" * line + block[1], ROOT / page, "exec"), names)


@pytest.mark.parametrize("page", PAGES)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(page, of_torch=False)


# `make test-torch` chooses tests by `xp`. Without PyTorch, NumPy's case reports the skip.
@pytest.mark.only("numpy-float32" if Torch.missing() else "torch-float32")
@pytest.mark.parametrize("page", TORCH_PAGES)
def test_the_pytorch_blocks_of_a_page_run_in_order(xp, page, tmp_path, monkeypatch):
    pytest.importorskip("torch", reason="needs PyTorch; `make test-torch` runs it")
    monkeypatch.chdir(tmp_path)
    run_blocks(page, of_torch=True)
