"""Each value that crosses has a name from the contract, which the audit and the diagram share."""

import html
from pathlib import Path

import numpy as np
import pytest
from engine.helpers import F32, I32, clients, saved, server

import fedcontract as fc

VISITS = clients(fc.SequenceType({"age": F32}))


def names(values):
    return [value.name for value in values]


def summary(visits):
    ages = fc.sequence_map(lambda visit: visit.age, visits)
    return {"total_age": fc.sequence_sum(ages), "visit_count": fc.sequence_length(visits)}


def square(x):
    return x * x


def fields(visits, unused):
    return fc.federated_sum(fc.federated_map(summary, visits))


def weighted(visits, unused):
    own = fc.federated_map(lambda x: {"step": np.ones(3, F32) * summary(x)["total_age"]}, visits)
    return fc.federated_mean(own.step, fc.federated_map(summary, visits).visit_count)


def squared(visits, unused):
    return fc.federated_sum(fc.federated_map(square, fc.federated_map(summary, visits).total_age))


def anonymous(visits, unused):
    return {"longest": fc.federated_max(fc.federated_map(lambda x: fc.sequence_length(x), visits))}


def secure(visits, unused):
    return fc.federated_secure_sum(fc.federated_map(summary, visits).visit_count, 100)


def plain_mean(visits, unused):
    return fc.federated_mean(fc.federated_map(summary, visits).total_age)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (fields, ["total_age", "visit_count"]),
        (weighted, ["step", "visit_count"]),
        (squared, ["square (from total_age)"]),
        (anonymous, ["from visits, for longest"]),
        (secure, ["visit_count"]),
        (plain_mean, ["total_age", "constant 1, which counts the clients"]),
        (lambda visits, unused: {"rows": visits}, ["visits"]),
    ],
)
def test_a_value_is_named_alike_in_a_saved_file_and_in_the_diagram(body, expected):
    contract = fc.federated_computation(body, VISITS, server(I32))
    report = fc.audit.report(saved(contract))
    assert names(report.uploads) == expected
    for view in (str(report), report._repr_html_(), fc.display.to_svg(contract)):
        assert all(name in view for name in expected)


def test_values_that_go_down_are_named_by_their_path_or_by_the_parameter_that_takes_them():
    def shifted(x, offset, middle):
        return x + offset - middle

    def contract(settings, x):
        sent = fc.federated_broadcast(settings.offset), fc.federated_broadcast(fc.federated_min(x))
        return fc.federated_sum(fc.federated_map(shifted, (x, *sent)))

    report = fc.audit.report(
        fc.federated_computation(contract, server({"offset": F32}), clients(F32))
    )
    assert [names(stage.down) for stage in report.stages] == [["settings.offset"], ["middle"]]


def test_a_file_of_the_first_format_has_names():
    path = Path(__file__).parents[1] / "engine/saved/v1/secure_sum.pb"
    (stage,) = fc.audit.report(path).stages
    assert "bound of a secure sum" in names(stage.down) and names(stage.up) == ["argument"] * 2


def test_the_audit_and_the_diagram_agree_that_a_mapped_result_leaves():
    def spread(x):
        return x * np.ones(100, F32)

    contract = fc.federated_computation(lambda x: fc.federated_map(spread, x), clients(F32))
    assert [upload.bytes for upload in fc.audit.report(contract).uploads] == [400]
    assert "400 B" in fc.display.to_svg(contract)


@pytest.mark.parametrize(
    "name",
    [
        "x\n    Clipped: the client scales it down",
        "x" + " " * 200 + "Clipped: the client scales it down",
        "Clipped:\u3164the\u3164client",
        "x\u2019  Clipped: the client",
        "└ clipped to L2 norm",
    ],
)
def test_a_name_cannot_pass_for_a_finding(name):
    contract = fc.federated_computation(lambda x: fc.federated_sum(x), clients({name: F32}))
    report = fc.audit.report(contract)
    (shown,) = names(report.uploads)
    assert shown.startswith("'") and shown.isascii() and shown.count("'") == 2 and len(shown) < 80
    assert "Clipping: none found" in str(report)
    assert not any(line.lstrip().startswith("Clipped: ") for line in str(report).split("\n"))
    assert ">└" not in html.unescape(fc.display.to_svg(contract)).partition(">sum<")[2]


def test_blanks_in_a_type_cannot_wrap_its_text_onto_a_new_line():
    rows = clients(fc.SequenceType({"x" + " " * 200 + "Clipped:": F32}))
    assert "  Clipped:" not in str(fc.audit.report(fc.federated_computation(lambda x: x, rows)))


@pytest.mark.parametrize(
    ("prefix", "count", "shown"), [("total_", 40, 40), ("x", 110, 100), ("n" * 57, 70, 50)]
)
def test_values_that_are_packed_for_a_secure_sum_are_all_named_up_to_a_limit(prefix, count, shown):
    fields = [f"{prefix}{index:03}" for index in range(count)]
    contract = fc.learning.metrics.secure_sum_then_finalize({}, dict.fromkeys(fields, F32))
    report = fc.audit.report(contract)
    name = f"packed_values[0] (from {', '.join(fields[:shown])}{' and more' * (shown < count)})"
    assert name in report.to_json() and name.replace("[0]", "") in str(report)


def test_a_long_name_is_cut_short():
    member = {"n" * 20_000: [F32, F32]}
    report = fc.audit.report(
        fc.federated_computation(lambda x: fc.federated_sum(x), clients(member))
    )
    assert names(report.uploads) == [f"{'n' * 60}...[{index}]" for index in (0, 1)]
