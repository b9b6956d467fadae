"""Sphinx's configuration. The source folder is the repository, so links work here as in Markdown.

The README is the front page, and its table of pages is the navigation: a page that it leaves out
fails the build. The API reference lists every name in the ``__all__`` of a public module.
"""

import importlib
import inspect
import pkgutil
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert
from numpydoc.xref import DEFAULT_LINKS
from sphinx.application import Sphinx
from sphinx.ext.autodoc.mock import mock

import xcanon
from xcanon._backend import Record

project = "xcanon"
release = xcanon.__version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**", "backends/*/README.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
default_role = "py:obj"
autosummary_generate = False
autodoc_mock_imports = ["torch"]  # the manual builds without PyTorch
autodoc_typehints = "none"
autodoc_member_order = "bysource"
numpydoc_show_class_members = False
numpydoc_xref_param_type = True
numpydoc_xref_ignore = "all"
# numpydoc would link Python's own types to Python's manual, which needs a network.
numpydoc_xref_aliases = {name: name for name in DEFAULT_LINKS}
numpydoc_xref_aliases |= {name: f"~xcanon.{name}" for name in xcanon.__all__ if name[0].isupper()}
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"xcanon {release}"
html_math_renderer = "mathml"
html_show_copyright = False
html_copy_source = False

REFERENCE = Path(__file__).parent / "reference"


def public_modules() -> Iterator[ModuleType]:
    yield xcanon
    for found in pkgutil.iter_modules(xcanon.__path__):
        if not found.name.startswith("_"):
            with mock(autodoc_mock_imports):
                module = importlib.import_module(f"xcanon.{found.name}")
            yield module


def heading(title: str) -> str:
    return f"{title}\n{'=' * len(title)}\n\n"


def write_reference(app: Sphinx) -> None:
    """Write a page for each public module, and for each of its functions and classes."""
    REFERENCE.mkdir(exist_ok=True)
    for module in public_modules():
        prefix = module.__name__
        exported = {name: getattr(module, name) for name in getattr(module, "__all__", ())}
        names = sorted((name for name in exported if callable(exported[name])), key=str.lower)
        files = []
        for name in names:
            page = f"{heading(name)}.. currentmodule:: {prefix}\n\n"
            if inspect.isclass(exported[name]):
                page += f".. autoclass:: {name}\n   :members:\n"
                page += "   :inherited-members:\n" if issubclass(exported[name], Record) else ""
                files.append(f"{prefix}.{name}-class")  # some file systems ignore case
            else:
                page += f".. autofunction:: {name}\n"
                files.append(f"{prefix}.{name}")
            (REFERENCE / f"{files[-1]}.rst").write_text(page, encoding="utf-8")
        page = f"{heading(prefix)}.. automodule:: {prefix}\n\n"
        if names:
            page += ".. autosummary::\n   :signatures: none\n\n"
            page += "".join(f"   {name}\n" for name in names)
            page += "\n.. toctree::\n   :hidden:\n\n"
            page += "".join(f"   {file}\n" for file in files)
        (REFERENCE / f"{prefix}.rst").write_text(page, encoding="utf-8")


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """Each row of the README's table of pages becomes a section of the sidebar."""
    if name != root_doc:
        return
    table = source[0].partition("\n## Manual\n")[2].partition("\n## ")[0]
    sections = {
        caption: re.findall(r"\]\((\S+?)\.md\)", links)
        for caption, links in re.findall(r"^\| (.+?) \| (.*\]\(.*) \|$", table, re.MULTILINE)
    }
    sections["API reference"] = [f"docs/reference/{each.__name__}" for each in public_modules()]
    for caption, pages in sections.items():
        source[0] += "\n".join(["\n```{toctree}\n:hidden:", f":caption: {caption}", *pages, "```"])


def read_dollar_math(app: Sphinx, *arguments: Any) -> None:
    """Turn a docstring's ``$...$`` and ``$$...$$`` into reStructuredText."""

    def display(match: re.Match[str]) -> str:
        return f"\n{match[1]}.. math:: {' '.join(match[2].split())}\n"

    lines = arguments[-1]
    text = re.sub(r"^( *)\$\$(.+?)\$\$", display, "\n".join(lines), flags=re.DOTALL | re.MULTILINE)
    lines[:] = re.sub(r"(?<!`)\$([^$`]+)\$", r"\\ :math:`\1`\\ ", text).split("\n")


def skip_metadata_requests(app: Sphinx, kind: str, name: str, *arguments: Any) -> bool | None:
    """scikit-learn adds these methods, and their docstrings link to its own manual."""
    return True if re.fullmatch(r"set_\w+_request", name) else None


def write_mathml(translator: Any, node: nodes.Element) -> None:
    """Browsers draw MathML themselves, so formulas need no script and no network."""
    if isinstance(node, nodes.math_block):
        formula = convert(node.astext(), display="block")
        translator.body.append(formula.replace("<math ", '<math style="padding: 0.5em" ', 1))
    else:
        translator.body.append(convert(node.astext()))
    raise nodes.SkipNode


def copy_front_page(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
    app.connect("builder-inited", write_reference)
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", read_dollar_math, priority=100)
    app.connect("autodoc-skip-member", skip_metadata_requests)
    app.connect("build-finished", copy_front_page)
