"""Arrays, records, messages and a node's state, with no app and no server."""

import copy
import io
import json
import pickle
import time
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from fedcontract.flower.app import (
    DEFAULT_TTL,
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from fedcontract.flower.blobs import Spool
from fedcontract.flower.common.config import flatten_dict, unflatten_dict
from fedcontract.flower.wire.envelopes import Envelope
from fedcontract.flower.wire.state import decode_state, encode_state

same = np.testing.assert_array_equal


def test_array_is_the_file_that_numpy_saves_and_shares_no_memory():
    source, file = np.arange(6, dtype=np.int16).reshape(2, 3), io.BytesIO()
    np.save(file, source)
    array = Array(ndarray=source)
    source[0, 0] = array.numpy()[0, 1] = np.asarray(array)[0, 2] = 99
    assert array == Array("int16", (2, 3), stype="numpy.ndarray", data=file.getvalue())
    assert array != Array("int16", (3, 2), "numpy.ndarray", array.data) and array != None  # noqa: E711


def test_array_is_read_from_its_bytes_whatever_it_claims():
    array = Array("float64", (1000,), "numpy.ndarray", Array(np.ones(2, np.int8)).data)
    assert (array.tensor.shape, array.tensor.dtype) == ((2,), np.int8)
    array.data = Array(np.float32(0.5)).data
    same(array.numpy(), np.array(0.5, np.float32), strict=True)
    array.data = b"trees"
    with pytest.raises(ValueError, match=r"not a \.npy file"):
        array.numpy()
    array.stype = "xgboost"
    with pytest.raises(TypeError, match="xgboost"):
        array.numpy()
    assert array and not hasattr(array, "mean")


def test_entry_of_an_array_record_works_as_a_numpy_array():
    record = ArrayRecord({"w": np.arange(4, dtype=np.float32).reshape(2, 2)})
    before = ArrayRecord(record)
    entry = record["w"]
    same(2 * entry - np.ones(2, np.float32) @ entry.T, [[-1, -3], [3, 1]])
    assert (entry[1, 0], len(entry), entry.mean(), np.linalg.det(entry)) == (2, 2, 1.5, -2)
    assert (entry == 1).tolist() == [[False, True], [False, False]] == (~(entry != 1)).tolist()
    assert (f"{Array(np.float32(0.5)):.2f}", list(reversed(record))) == ("0.50", ["w"])
    entry += np.ones(2)
    record["w"][0] = 7
    same(record["w"].numpy(), np.array([[7, 7], [3, 4]], np.float32), strict=True)
    same(before["w"], [[0, 1], [2, 3]])
    with pytest.raises(ValueError, match="read-only"):
        record["w"][0][1] = 5


@pytest.mark.parametrize("keep_input", [True, False])
def test_keep_input_says_whether_the_source_is_emptied(keep_input):
    sources = [[np.ones(2), np.float32(3)], {"b": np.ones(2, bfloat16), "a": Array(np.ones(1))}]
    listed, named = (ArrayRecord(source, keep_input=keep_input) for source in sources)
    assert [(k, x.dtype) for k, x in (listed | named).items()] == [
        ("0", "float64"),
        ("1", "float32"),
        ("b", "bfloat16"),
        ("a", "float64"),
    ]
    assert [x.tolist() for x in listed.to_numpy_ndarrays(keep_input=keep_input)] == [[1, 1], 3]
    metrics = {"loss": 1.0, "count": 2}
    assert MetricRecord(metrics, keep_input) == {"loss": 1.0, "count": 2}
    assert {len(x) for x in (*sources, listed, metrics)} == {2 if keep_input else 0}


def test_numpy_scalars_become_pythons_and_a_list_may_mix_numbers():
    metrics = MetricRecord({"a": np.float32(0.5), "b": np.int64(2), "c": [1, np.float64(2.5)]})
    config = ConfigRecord(flag=np.True_, name=np.str_("x"), arrays=[np.ones(1)])
    values = [metrics["a"], metrics["b"], *metrics["c"], config["flag"], config["name"]]
    assert list(map(type, values)) == [float, int, int, float, bool, str]
    metrics.setdefault("d", []).append(4)
    assert metrics["d"] == [4] and list(ArrayRecord((np.ones(1), np.ones(1)))) == ["0", "1"]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (
            MetricRecord,
            [None, (1, 2), {}, "low", b"", True, np.True_, [1, True], [[1]], np.ones(2)],
        ),
        (ConfigRecord, [None, (1, 2), {"a": 1}, [1, "a"], [1, True], [None], [[1]], 1j]),
        (ArrayRecord, [None, [1.0], 1.0, "text", b"bytes"]),
        (RecordDict, [None, {"a": 1}, 1, np.ones(2), RecordDict()]),
    ],
)
def test_wrong_value_is_refused_with_its_key(kind, values):
    for value in values:
        with pytest.raises(TypeError, match=rf"at {kind.__name__}\['key'\] but got"):
            kind({"key": value})
    with pytest.raises(TypeError, match="Expected a str as a key"):
        kind()[0] = values[0]


def test_count_bytes_takes_empty_values():
    config = ConfigRecord(a="", b=[], c=[True, False], d=["xy", ""], e=1, f=b"xyz")
    assert config.count_bytes() == 6 + 2 + 2 + 8 + 3
    assert MetricRecord(ab=[1, 2.0]).count_bytes() == 2 + 16
    assert ArrayRecord([np.ones(3, np.float32)]).count_bytes() == 1 + 128 + 12


def test_views_of_one_kind_change_the_whole():
    records = RecordDict({"a": ArrayRecord(), "b": MetricRecord(), "c": MetricRecord()})
    configs = records.config_records
    configs["d"] = records["e"] = ConfigRecord()
    for name in records.metric_records:
        del records.metric_records[name]
    assert (list(records), list(configs)) == (["a", "d", "e"], ["d", "e"])
    with pytest.raises(KeyError):
        del configs["a"]
    with pytest.raises(TypeError, match="Expected a ConfigRecord"):
        configs["f"] = MetricRecord()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_message_can_be_copied_even_if_its_arrays_lie_in_a_file(duplicate):
    in_file = Array("float64", (2,), "numpy.ndarray", Spool().add([Array(np.ones(2)).data]))
    assert in_file.tensor.shape == (2,)
    content = RecordDict({"model": ArrayRecord({"w": in_file}), "scores": MetricRecord(a=[1])})
    message = Message(content, 3, "train")
    twin = duplicate(message)
    assert (twin.content, twin.metadata) == (content, message.metadata)
    twin.content["model"]["w"] += 1
    twin.content["scores"]["a"].append(2)
    copy.copy(content).clear()
    assert content == {"model": {"w": Array(np.ones(2))}, "scores": {"a": [1]}}


def test_reply_swaps_the_nodes_and_cannot_outlive_its_instruction():
    assert Message(RecordDict(), 7, "train").metadata.ttl == DEFAULT_TTL
    instruction = Message(RecordDict(), np.int64(7), "query.sum", ttl=100, group_id="g")
    instruction.metadata.created_at = time.time() - 40
    instruction.metadata.message_id = "id"
    reply = Message(content=RecordDict(), reply_to=instruction, ttl=500).metadata
    assert (reply.src_node_id, reply.dst_node_id) == (7, instruction.metadata.src_node_id)
    assert (reply.message_type, reply.group_id, reply.reply_to_message_id) == (
        "query.sum",
        "g",
        "id",
    )
    assert 30 < reply.ttl <= 60 and instruction.create_reply(RecordDict(), 5).metadata.ttl == 5


def test_message_has_content_or_an_error():
    instruction = Message(RecordDict(), 7, "train")
    failed = instruction.create_error_reply(Error(77, "on battery"))
    assert failed.error == Error(77, "on battery") != None  # noqa: E711
    assert (failed.has_error(), failed.has_content()) == (True, False)
    with pytest.raises(ValueError, match="on battery"):
        _ = failed.content
    with pytest.raises(ValueError, match="has no error"):
        _ = instruction.error
    with pytest.raises(ValueError, match="cannot be given content"):
        failed.content = RecordDict()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("Message(records)", TypeError),
        ("Message({}, 1, 'train')", TypeError),
        ("Message(records, '1', 'train')", TypeError),
        ("Message(Error(1), 1, 'train')", TypeError),
        ("Message(records, 1, reply_to=asked)", TypeError),
        ("Message(records, reply_to=asked, group_id='g')", TypeError),
        ("Message(records, error=Error(1), reply_to=asked)", TypeError),
        ("Message(reply_to=asked)", TypeError),
        ("Message(records, 1, 'fit')", ValueError),
        ("Message(records, 1, 'train.')", ValueError),
        ("Message(records, 1, 'train.a.b')", ValueError),
        ("Array()", TypeError),
        ("Array([1.0])", TypeError),
        ("Array('float32', (1,), 'numpy.ndarray')", TypeError),
        ("Array(np.ones(1), dtype='float32')", TypeError),
        ("ArrayRecord(np.ones((2, 2)))", TypeError),
        ("ArrayRecord([], array_dict={})", TypeError),
    ],
)
def test_arguments_that_fit_no_form_are_refused(call, error):
    with pytest.raises(error, match=r"Message|message type|An Array is made|one list or one dict"):
        eval(call, globals(), {"records": RecordDict(), "asked": Message(RecordDict(), 1, "train")})


@pytest.mark.parametrize("kind", [RecordDict, dict])
def test_state_of_ones_own_takes_plain_values_and_sees_the_changes(kind):
    passed, assigned = kind(), kind()
    context = Context(1, 2, {}, passed, {})
    assert Context(state=None).state == {}
    context.state["count"] = 1
    context.state = assigned
    context.state.config_records["log"] = ConfigRecord(fits=0)
    context.state["plain"] = {"a": [1]}
    assert (passed, assigned) == ({"count": 1}, {"log": {"fits": 0}, "plain": {"a": [1]}})


def test_state_keeps_every_kind_of_array_as_it_is():
    arrays = {
        "plain": Array(np.ones(2, bfloat16)),
        "raw": Array("", (), "xgboost", b"trees"),
        "mislabelled": Array("", (), "numpy.ndarray", Array(np.ones(2)).data),
    }
    state = {"record": ArrayRecord(arrays), "dict": arrays, "alone": arrays["plain"]}
    opened = decode_state(encode_state(state, "state"))
    assert opened == state
    assert [type(x) for x in opened.values()] == [ArrayRecord, dict, Array]
    with pytest.raises(TypeError, match=r"at state\['model'\] but got object"):
        encode_state({"model": object()}, "state")


def test_stored_state_opens_whole_though_its_records_hold_what_is_now_refused():
    stored = json.loads((Path(__file__).parent / "stored_state.json").read_text())
    attachments = [text.encode("latin-1") for text in stored["attachments"]]
    envelope = Envelope((), stored["fields"].encode(), attachments)
    for _ in range(2):  # It must also survive being stored again.
        state = decode_state(envelope)
        envelope = encode_state(state, "state")
        assert envelope.attachments[:2] == attachments[:2]
        kinds = [ArrayRecord, ConfigRecord, MetricRecord, dict, int, list]
        assert [type(entry) for entry in state.values()] == kinds
        w, n, step = state["head"].to_numpy_ndarrays()
        same(w, np.array([[0, 3], [1, 4], [2, 5]], np.float32), strict=True)
        same(state["config"].pop("array"), np.array([0, 1], np.int8), strict=True)
        assert (n, step, state["count"], state["list"]) == (7, 3, 5, [0.5, "x"])
        lists = {"nested": [[1, 2], [3]], "mixed": [1, "a"], "pair": [1, 2]}
        assert state["config"] == {"fits": 2, "raw": b"\x00\xff", **lists}
        assert state["metrics"] == {"loss": np.inf, "note": "text", "done": True}
        assert state["plain"] == {"kind": "ArrayRecord", "of": 1}


def test_config_is_nested_and_flattened_without_losing_a_value():
    flat = {"rounds": 3, "model.lora.rank": 8, "model.name": "small"}
    assert unflatten_dict(flat) == {"rounds": 3, "model": {"lora": {"rank": 8}, "name": "small"}}
    assert flatten_dict(unflatten_dict(flat)) == flat
    with pytest.raises(ValueError, match="'model' has a value"):
        unflatten_dict({**flat, "model": 1})
    with pytest.raises(ValueError, match=r"'a\.b' is given twice"):
        flatten_dict({"a.b": 1, "a": {"b": 2}})
    with pytest.raises(ValueError, match=r"as 'a\.b' but got list"):
        flatten_dict({"a": {"b": [1]}})
