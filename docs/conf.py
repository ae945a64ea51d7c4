"""The manual as a site. The README is its front page, and its table of pages gives their order."""

import re
import types

import fedcontract

project, release = "fedcontract", fedcontract.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
root_doc = "README"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/*.md",
    "docs/*.rst",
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


def complete(app, name, source):
    if name == root_doc:
        pages = re.findall(r"^\| \[.*?\]\((.*?)\.md\)", source[0], re.MULTILINE)
        source[0] += "\n".join(["\n```{toctree}\n:hidden:", *pages, "docs/reference", "```\n"])
    elif name == "docs/reference":
        source[0] += "\n".join(["", *reference(fedcontract, project, set())])


def allow_plurals(app, kind, name, member, options, lines):
    """reStructuredText wants a gap between code and a letter."""
    lines[:] = [re.sub(r"(`[\w.]+`)(?=s\b)", r"\1\\ ", line) for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", allow_plurals)
    app.connect("source-read", complete)
