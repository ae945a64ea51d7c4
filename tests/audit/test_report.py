"""A report says what crosses and what a contract can touch, and runs none of it."""

import hashlib
import html.parser
import json

import numpy as np
import pytest
from engine import samples
from engine.helpers import F32, I32, clients, edited, saved, server

import fedcontract as fc

ROW = {"age": F32, "income": F32, "address": {"street": np.str_, "zip": I32}}
TABLE = clients(fc.SequenceType(ROW))


@fc.federated_computation(clients((I32, [250])), server(I32))
def above_least(counts, floor):
    least = fc.federated_broadcast(fc.federated_min(counts))
    shifted = (counts, least, fc.federated_broadcast(floor))
    return fc.federated_sum(fc.federated_map(lambda x, low, floor: x - low + floor, shifted))


def ways(values):
    return [(value.how, value.type, value.bytes) for value in values]


def test_each_stage_lists_what_goes_down_and_what_leaves():
    first, second = fc.audit.report(above_least).stages
    assert (ways(first.down), ways(first.up)) == ([], [("min", "int32[250]", 1000)])
    assert ways(second.down) == [("broadcast", "int32[250]", 1000), ("broadcast", "int32", 4)]
    assert ways(second.up) == [("sum", "int32[250]", 1000)]
    assert second.down[1].place == "argument.floor"
    assert second.up[0].place == "above_least > federated_sum"


def test_a_computation_its_message_its_bytes_and_its_file_have_one_report(tmp_path):
    path = tmp_path / "contract.pb"
    path.write_bytes(data := saved(above_least))
    forms = above_least, fc.framework.serialize_computation(above_least), data, path, str(path)
    (report,) = set(map(fc.audit.report, forms))
    assert report.sha256 == hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize(
    ("member", "body", "leaves"),
    [
        (I32, lambda x: x, [("as_is", "int32", 4)]),
        (fc.SequenceType(I32), lambda x: x, [("as_is", "int32*", None)]),
        ((F32, [None]), fc.federated_collect, [("as_is", "float32[?]", None)]),
        (np.str_, fc.federated_collect, [("as_is", "str", None)]),
        (np.bool_, fc.federated_which, [("flag", "bool", 1)]),
        (F32, fc.federated_max, [("max", "float32", 4)]),
        (F32, fc.federated_mean, [("sum", "float32", 4), ("sum", "float64", 8)]),
        (F32, samples.custom_aggregate, [("custom", "float32", 4)]),
        (I32, lambda x: fc.federated_secure_sum(x, 9), [("secure_sum", "int64", 8)]),
        ((I32, F32), lambda x: fc.federated_sum(x)[1], [("sum", "float32", 4)]),
        (I32, lambda x: (fc.federated_sum(x), x), [("sum", "int32", 4), ("as_is", "int32", 0)]),
        (I32, lambda x: fc.federated_value(1, fc.CLIENTS), []),
    ],
)
def test_a_value_is_listed_by_the_way_that_it_leaves(member, body, leaves):
    computation = fc.federated_computation(lambda x: body(x), clients(member))
    assert ways(fc.audit.report(computation).uploads) == leaves


def test_client_state_stays_unless_it_is_also_returned_elsewhere():
    def counted(data, client_states):
        return {"client_states": fc.federated_map(lambda x, n: x + n, (data, client_states))}

    def copied(data, client_states):
        result = counted(data, client_states)
        return result | {"copy": result["client_states"]}

    kept, leaked = (
        fc.audit.report(fc.federated_computation(body, clients(I32), clients(I32)))
        for body in (counted, copied)
    )
    assert (kept.uploads, kept.client_state, kept.columns) == ((), ("int32",), ("data",))
    assert [(value.how, value.place) for value in leaked.uploads] == [("as_is", "result.copy")]


@pytest.mark.parametrize(
    ("local", "columns"),
    [
        (fc.sequence_length, ()),
        (lambda rows: fc.sequence_reduce(rows, 0.0, lambda total, row: total + row.age), ("age",)),
        (lambda rows: fc.sequence_map(lambda row: row.address.zip, rows), ("address.zip",)),
        (lambda rows: fc.sequence_stack(rows).income, ("income",)),
        (lambda rows: rows, ("age", "income", "address.street", "address.zip")),
    ],
)
def test_only_columns_that_are_read_are_listed(local, columns):
    on_client = fc.federated_computation(lambda rows: local(rows), TABLE.member)
    computation = fc.federated_computation(lambda data: fc.federated_map(on_client, data), TABLE)
    assert fc.audit.report(computation).columns == columns


def test_a_graph_reads_the_columns_that_it_uses_and_a_python_leaf_reads_all():
    graph = fc.tf_computation(lambda row: row["age"] * 2, ROW)
    python = fc.python_computation(lambda row: row["age"], ROW, result=F32, name="age")

    def report(leaf):
        return fc.audit.report(
            fc.federated_computation(lambda rows: fc.federated_map(leaf, rows), clients(ROW))
        )

    assert report(graph).columns == ("age",)
    assert len(report(python).columns) == 4
    assert [leaf.name for leaf in report(python).python_leaves] == ["age"]


def test_every_view_says_what_the_server_sees_and_what_the_report_cannot_know():
    report = fc.audit.report(above_least)
    for view in (str(report), report.to_json(), html.unescape(report._repr_html_())):
        assert report.sha256 in view and "int32[250]" in view
        assert "The server sees each client's input to a plain sum" in view
        assert "not what it encodes" in view
    assert json.loads(report.to_json())["stages"][1]["up"] == [
        {
            "name": "from counts",
            "how": "sum",
            "type": "int32[250]",
            "bytes": 1000,
            "place": "above_least > federated_sum",
            "is_repeat": False,
            "clipping": [],
            "noise": None,
        }
    ]


def test_a_name_from_the_file_stays_text():
    name, tags = "<script>x</script>\x1b[2J\nStage 3\u202e", set()
    report = fc.audit.report(edited(above_least, lambda x: setattr(x.functions[-1], "name", name)))
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(report._repr_html_())
    assert "table" in tags and "script" not in tags
    lines = str(report).split("\n")
    assert all(line.isprintable() and not line.startswith("Stage 3") for line in lines)
    assert json.loads(report.to_json())["name"] == name


def test_calls_that_double_at_each_level_are_refused_and_not_compiled(monkeypatch):
    def twice(inner):
        return fc.federated_computation(lambda x: inner(inner(x)), I32)

    computation = fc.federated_computation(lambda x: x, I32)
    for _ in range(15):
        computation = twice(computation)
    monkeypatch.setattr("fedcontract.audit.unrolling.MAX_UNROLLED", 10_000)
    with pytest.raises(fc.framework.FormatError, match="too large to audit"):
        fc.audit.report(computation)
