"""The example notebooks, run by a real kernel."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a notebook in an empty folder, and gives what it printed and its cells' pictures."""
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / variable))

    def run(name, *more_cells):
        notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)
        notebook.cells += map(nbformat.v4.new_code_cell, more_cells)
        resources = {"metadata": {"path": tmp_path}}
        nbclient.NotebookClient(notebook, timeout=120, resources=resources).execute()
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        # A display that fails does not fail its cell.
        assert [output for output in outputs if output.output_type == "error"] == []
        assert not any("TqdmWarning" in output.get("text", "") for output in outputs)
        printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
        return printed, [kind_of(output.data) for output in outputs if is_rich(output)]

    return run


def is_rich(output):
    return not {"image/png", "text/html"}.isdisjoint(output.get("data", {}))


def kind_of(data):
    if "image/png" in data:
        return "plot"
    return "diagram" if "<svg" in data["text/html"] else "html"


def test_first_computation(run):
    printed, shown = run("first_computation")
    assert printed.startswith("mean 21.0\nvariance 6.8\nExpected type")
    assert shown == ["html", "diagram", "diagram"]


def test_your_own_table(run):
    printed, shown = run("your_own_table")
    assert float(re.search(r"held-out accuracy (\S+)", printed)[1]) > 0.8
    assert shown == ["html", "plot", "html", "html", "plot", "diagram", "plot"]


def test_custom_algorithm_and_a_plot_shows_once_with_pyplot_too(run):
    printed, shown = run(
        "custom_algorithm", "%matplotlib inline\nfc.display.plot_learning_curves(runs)"
    )
    voting, averaging = map(float, re.findall(r"ends at distance (\S+)", printed))
    assert voting < 0.3 < 3 < averaging
    assert shown == ["html", "diagram", "plot", "plot"]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_is_stored_without_outputs_and_links_to_files(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    prose = "".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert all((EXAMPLES / target).exists() for target in re.findall(r"\]\(([^)#]+)", prose))
