"""What IPython shows for the library's objects."""

import collections.abc

import numpy as np
import pytest
import tensorflow as tf
from IPython.core.formatters import DisplayFormatter

import fedcontract as fc
from fedcontract.simulation import Failure, History, Round

MARKUP = "a<img src=x>&lt;$x$"
FLOATS = fc.FederatedType(np.float32, fc.CLIENTS)


def test_a_type_is_a_tree_with_its_placements(shown):
    batches = fc.SequenceType({"x": (np.float32, [None, 2]), "y": np.int32})
    page = shown(fc.FunctionType(fc.FederatedType(batches, fc.CLIENTS), [np.bool_]))
    assert page.text == (
        "(… -> …)takes: {<…>*}@CLIENTSx: float32[?,2]y: int32returns: <…>[0]: bool"
    )
    assert page.html.count("<details") == 3


def test_a_huge_type_is_cut_short(shown):
    page = shown(fc.to_type([fc.to_type([np.int32] * 200)] * 200))
    assert page.text.count("int32") < 500
    assert "and 150 more" in page.texts


def test_a_field_cannot_take_over_the_display(shown):
    assert shown(fc.to_type({"_repr_html_": np.int32})).text == "<…>_repr_html_: int32"


def test_a_traced_value_shows_as_plain_text(capsys):
    def look(x):
        assert list(DisplayFormatter().format(x)[0]) == ["text/plain"]
        return x

    fc.federated_computation(look, fc.to_type({"a": np.int32}))
    assert capsys.readouterr() == ("", "")


def test_a_computation_and_a_process_show_a_diagram(shown):
    initialize = fc.federated_computation(lambda: fc.federated_value(0.0, fc.SERVER))
    step = fc.federated_computation(
        lambda _, x: fc.federated_sum(x), initialize.type_signature.result, FLOATS
    )
    assert fc.display.to_svg(step) in shown(step).html
    assert fc.display.to_svg(step) in shown(fc.templates.IterativeProcess(initialize, step)).html
    assert "no exchange" in shown(initialize).texts


def test_a_computation_with_no_diagram_shows_its_signature_and_why(shown):
    pages = {}

    def outer(offset):
        pages["uses values"] = shown(fc.federated_computation(lambda x: x + offset, np.int32))
        return offset

    pages["is local"] = shown(fc.federated_computation(outer, np.int32))
    function = fc.FunctionType(np.int32, np.int32)
    pages["no plan"] = shown(fc.federated_computation(lambda f: f(1), function))
    for reason, page in pages.items():
        assert reason in page.text
        assert "returns: int32" in page.text
        assert "svg" not in page.tags


def test_client_data_in_arrays_shows_its_sizes(shown):
    data = fc.simulation.datasets.TestClientData({"ann": {"x": [1, 2, 3]}, "bo": {"x": [4]}})
    page = shown(data)
    assert "2 clients and 4 examples, 1 to 3 each" in page.text
    assert "ann, bo" in page.text
    assert "x: int32" in page.text


def test_a_million_clients_are_summarised_without_being_read(shown):
    asked = []

    class Ids(collections.abc.Sequence):
        def __len__(self):
            return 1_000_000

        def __getitem__(self, index):
            numbers = range(len(self))[index]
            asked.extend(numbers if isinstance(index, slice) else [numbers])
            return list(map(str, numbers)) if isinstance(index, slice) else str(numbers)

    class Many(fc.simulation.ClientData):
        client_ids, serializable_dataset_fn = Ids(), None
        element_type_structure = tf.TensorSpec([2])

    text = shown(Many()).text
    assert "1,000,000 clients" in text
    assert "4, …, 999995" in text
    assert len(asked) <= 20


def test_a_history_shows_its_ends_its_failures_and_why_it_stopped(shown):
    def record(number):
        failure = Failure(f"client{number}", number, "OSError", "The disk\nis gone.", "")
        metrics = {"bytes_up": 2500, "dropped": 0, "train/loss": 1 / number}
        return Round(number, metrics, failures=[failure])

    page = shown(History([record(number) for number in range(1, 101)], stop_reason="it is flat"))
    start = page.texts.index("round")
    assert page.texts[start : start + 7] == [
        *("round", "train/", "loss", "bytes_up"),
        *("1", "1.000", "2.5 kB"),
    ]
    assert {"100", "0.01000", "client1", "OSError", "The disk is gone."} <= {*page.texts}
    assert "50" not in page.texts
    for remark in ("it is flat", "100 failures, the first 10", "1 more metric"):
        assert remark in page.text


def test_an_empty_history_shows(shown):
    assert shown(History([])).text == "History of 0 rounds"


def named_computation():
    def identity(x):
        return x

    identity.__name__ = MARKUP
    return fc.federated_computation(identity, np.int32)


def failed_history():
    failure = Failure(MARKUP, 1, MARKUP, MARKUP, MARKUP)
    return History([Round(1, {MARKUP: MARKUP}, failures=[failure])], stop_reason=MARKUP)


@pytest.mark.parametrize(
    ("make", "times"),
    [
        (lambda: fc.to_type({MARKUP: np.int32}), 1),
        (named_computation, 1),
        (lambda: fc.simulation.datasets.TestClientData({MARKUP: {MARKUP: [1]}}), 2),
        (failed_history, 6),
    ],
)
def test_users_text_stays_text(shown, make, times):
    page = shown(make())
    assert "img" not in page.tags
    assert page.text.count(MARKUP) == times
    assert page.html.startswith('<div class="tex2jax_ignore mathjax_ignore">')
