"""The plots draw the numbers that they are given."""

import io
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest

import fedcontract as fc
from fedcontract.display import plot_labels_by_client, plot_learning_curves
from fedcontract.simulation import History, Round
from fedcontract.simulation.datasets import TestClientData

# Read as a formula this is an error, and a legend would drop it for its underscore.
AWKWARD = r"_$\nosuch$"


def history_of(*metrics):
    return History([Round(number, own) for number, own in enumerate(metrics, 1)])


def legend_of(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


def bars_of(figure):
    (axes,) = figure.axes
    widths = [[bar.get_width() for bar in bars] for bars in axes.containers]
    return dict(zip(legend_of(axes), widths, strict=True))


def test_curves_share_a_panel_and_keep_their_own_rounds():
    first = {"train/loss": 3.0, "train/accuracy": 0.1, "train/num_examples": 9, "seconds": 0.2}
    history = history_of(first, first | {"train/loss": 2.0, "eval/loss": 2.5})
    loss, accuracy = plot_learning_curves(history).axes
    assert (loss.get_title(), accuracy.get_title()) == ("loss", "accuracy")
    assert legend_of(loss) == ["train", "eval"]
    assert [line.get_xydata().tolist() for line in loss.lines] == [[[1, 3], [2, 2]], [[2, 2.5]]]


def test_runs_are_compared_on_a_chosen_metric():
    runs = {"a": history_of({"clients": 1, "loss": 1.0}), "b": history_of({"clients": 2})}
    (axes,) = plot_learning_curves(runs, "clients").axes
    assert legend_of(axes) == ["a", "b"]
    assert [list(line.get_ydata()) for line in axes.lines] == [[1], [2]]


@pytest.mark.parametrize("metrics", ["los", ["loss", "note"], []])
def test_a_metric_that_cannot_be_plotted_is_refused_with_those_that_can(metrics):
    with pytest.raises(ValueError, match=r"can be plotted are \['loss'\]"):
        plot_learning_curves(history_of({"loss": 1.0, "note": "text"}), metrics)


@pytest.mark.parametrize(
    "prepare",
    [lambda x: x, lambda x: x.preprocess(lambda rows: rows.batch(2))],
    ids=["arrays", "batched datasets"],
)
def test_labels_are_counted_for_each_client(prepare):
    data = TestClientData({"a": {"y": [2, 10, 2]}, "b": {"y": [10]}, "empty": {"y": []}})
    assert bars_of(plot_labels_by_client(prepare(data))) == {"2": [2, 0, 0], "10": [1, 1, 0]}


def test_a_table_shows_its_class_names_and_its_gaps():
    frame = pd.DataFrame({"at": [*"aab"], "x": [1, np.nan, np.nan], "kind": ["dog", "cat", "dog"]})
    table = fc.simulation.datasets.from_table(frame, "at")
    examples = table.examples(["x"], "kind", fill=0)
    assert bars_of(plot_labels_by_client(examples)) == {"cat": [1, 0], "dog": [1, 1]}
    assert bars_of(plot_labels_by_client(table, "x")) == {"1.0": [1, 0], "(missing)": [1, 1]}


def test_many_labels_become_a_heat_map_of_the_first_clients():
    data = TestClientData({f"{at:02}": {"label": np.array([at, at])} for at in range(40)})
    axes = plot_labels_by_client(data).axes[0]
    assert axes.get_title() == "Labels of 30 of 40 clients"
    np.testing.assert_array_equal(axes.images[0].get_array(), 2 * np.eye(30))


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"x": [1]}, {}, "Cannot find the label in <x=int32>"),
        ({"y": [1]}, {"label": "z"}, "Cannot find the label 'z'"),
        ({"y": np.eye(3)}, {}, "one-hot"),
        ({"y": np.arange(1001.0)}, {}, "1,001 values"),
        ({"y": [1]}, {"client_ids": ["b"]}, "no client 'b'"),
        ({"y": [1]}, {"client_ids": "a"}, "a list of 1 to 200"),
    ],
)
def test_labels_that_cannot_be_counted_are_refused(fields, options, message):
    with pytest.raises(ValueError, match=message):
        plot_labels_by_client(TestClientData({"a": fields}), **options)


@pytest.mark.parametrize(
    ("plot", "times"),
    [
        (lambda: plot_learning_curves({AWKWARD: history_of({AWKWARD: 1.0})}), 2),
        (lambda: plot_labels_by_client(TestClientData({AWKWARD: {"y": [AWKWARD]}})), 2),
        (
            lambda: plot_labels_by_client(
                TestClientData({"a": {"y": [f"{AWKWARD}{at}" for at in range(21)]}})
            ),
            21,
        ),
    ],
    ids=["curves", "bars", "heat map"],
)
def test_users_text_is_not_read_as_a_formula(plot, times):
    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot().savefig(file, format="svg")
    assert file.getvalue().count(f">{AWKWARD}") == times


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"fedcontract\[plots\]"):
        plot_learning_curves(history_of({"loss": 1.0}))
