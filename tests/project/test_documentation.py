"""The manual and the examples do what they say."""

import operator
import re
import runpy
import types
from pathlib import Path

import pytest

import fedcontract as fc
from fedcontract.compat import missing

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))

# A Python block, and the text block that shows its output if one comes directly after it.
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)


def read(path):
    return path.read_text(encoding="utf-8")


def by_name(paths):
    """Test parameters, each with its folder in its id, because two pages may have one name."""
    ids = {path: path.relative_to(ROOT).as_posix().removeprefix("docs/") for path in paths}
    return [pytest.param(path, id=name) for path, name in ids.items()]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty working folder, and a default context that ends with the test."""
    monkeypatch.chdir(tmp_path)
    yield
    fc.backends.native.set_local_execution_context()


@pytest.mark.parametrize("page", by_name(page for page in PAGES if "```python" in read(page)))
@pytest.mark.usefixtures("scratch")
def test_page_prints_what_it_shows(page, capsys):
    text, namespace = read(page), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    for block in blocks:
        line = text.count("\n", 0, block.start(1))
        exec(compile("\n" * line + block[1], str(page), "exec"), namespace)
        printed = capsys.readouterr().out
        if block[2] is not None:
            pattern = ".*?".join(map(re.escape, block[2].split("...")))
            assert re.fullmatch(pattern, printed, re.DOTALL), f"line {line} printed:\n{printed}"


@pytest.mark.parametrize("example", by_name(EXAMPLES))
@pytest.mark.usefixtures("scratch")
def test_example_runs_and_prints_what_its_docstring_promises(example, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(example)])
    docstring = runpy.run_path(str(example), run_name="__main__")["__doc__"]
    printed = capsys.readouterr().out.splitlines()
    assert printed
    if promised := re.search(r"^Ends with: (.*)$", docstring, re.MULTILINE):
        assert printed[-1] == promised[1]


def without_blocks(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each link that stays within the project."""
    prose = re.sub(r"`[^`]*`", "", without_blocks(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub and the site make from a page's headings."""
    headings = re.findall(r"^#{1,3} (.*)$", without_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", by_name([*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]))
def test_links_lead_to_files_and_headings(page):
    broken = [
        (str(file), anchor)
        for file, anchor in links(page)
        if not file.is_file() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_readme_leads_to_the_index_and_the_index_to_every_page():
    index = (ROOT / "docs/index.md").resolve()
    assert index in dict(links(ROOT / "README.md"))
    pages = {page.resolve() for page in ROOT.glob("docs/**/*.md")}
    assert pages - {index} - dict(links(index)).keys() == set()


def exported(module, path="fedcontract"):
    for name in module.__all__:
        member = getattr(module, name)
        if isinstance(member, types.ModuleType):
            yield from exported(member, f"{path}.{name}")
        else:
            yield f"{path}.{name}"


def documented():
    """The names in the first column of the API page, each under its module's heading."""
    for section in read(ROOT / "docs/reference/api.md").split("\n## ")[1:]:
        module = section.split("`")[1]
        for cell in re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE):
            yield from (f"{module}.{name}" for name in re.findall(r"`(\w+)[^`]*`", cell))


def test_api_page_lists_every_public_name():
    assert sorted(set(exported(fc)) - set(documented())) == []


def test_api_page_lists_only_public_names():
    assert sorted(set(documented()) - set(exported(fc))) == []


def test_a_name_of_tff_that_is_not_offered_gives_the_advice_on_its_page():
    table = read(ROOT / "docs/reference/tff.md").partition("## Names that are not offered")[2]
    rows = re.findall(r"^\| (`.*?`) \| (.*) \|$", table, re.MULTILINE)
    listed = {name: advice for names, advice in rows for name in re.findall(r"`(\S+)`", names)}
    assert listed.keys() == missing._INSTEAD.keys()
    for name, advice in listed.items():
        with pytest.raises(AttributeError) as caught:
            operator.attrgetter(name)(fc)
        assert str(caught.value).endswith(advice.replace("\\|", "|") + ".")
