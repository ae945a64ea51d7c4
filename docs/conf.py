"""The manual as a site. The README is its front page, and index.md orders the other pages."""

import posixpath
import re
import types
from pathlib import Path

import fedcontract

project, release = "fedcontract", fedcontract.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
root_doc, docstrings = "README", "docs/reference/docstrings"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/**.md",
    "docs/**.rst",
    "src/**/CREDIT.md",
]
html_additional_pages = {"index": "index.html"}
templates_path = ["site"]
myst_heading_anchors = 3
default_role = "code"
autodoc_member_order = "bysource"
suppress_warnings = ["ref.python", "toc.not_included"]  # Two classes are named History.


def reference(module, path, seen):
    """A section of autodoc directives for a public module, and for each below it."""
    members = {name: getattr(module, name) for name in module.__all__}
    yield f"{path}\n{'-' * len(path)}\n\n.. currentmodule:: {path}\n"
    for name, member in members.items():
        if isinstance(member, type):
            yield f".. autoclass:: {name}\n   :members:\n" + "   :no-index:\n" * (member in seen)
            seen.add(member)
        elif isinstance(member, types.FunctionType):
            yield f".. autofunction:: {name}\n"
    for name, member in members.items():
        if isinstance(member, types.ModuleType):
            yield from reference(member, f"{path}.{name}", seen)


def sidebar():
    """A hidden table of contents for each section of the index."""
    yield "```{toctree}\n:hidden:\ndocs/index\n```"
    index = Path(__file__).with_name("index.md").read_text(encoding="utf-8")
    for section in index.split("\n## ")[1:]:
        title = section.partition("\n")[0]
        links = re.findall(r"\]\((.*?)\.md\)", section)
        pages = [posixpath.normpath(f"docs/{link}") for link in links]
        if title == "Reference":
            pages.insert(pages.index("docs/reference/api") + 1, docstrings)
        yield "\n".join(["```{toctree}\n:hidden:", f":caption: {title}", *pages, "```"])


def complete(app, name, source):
    if name == root_doc:
        source[0] += "\n\n".join(["", *sidebar()])
    elif name == docstrings:
        source[0] += "\n".join(["", *reference(fedcontract, project, set())])


def allow_plurals(app, kind, name, member, options, lines):
    """reStructuredText wants a gap between code and a letter."""
    lines[:] = [re.sub(r"(`[\w.]+`)(?=s\b)", r"\1\\ ", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", allow_plurals)
    app.connect("source-read", complete)
