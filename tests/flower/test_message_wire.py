"""Messages as envelopes, and replies that are damaged or that lie."""

import json
import random

import numpy as np
import pytest

from fedcontract.flower.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from fedcontract.flower.blobs import FileBytes, Source
from fedcontract.flower.wire.envelopes import Envelope
from fedcontract.flower.wire.messages import decode_instruction, decode_reply, encode_message

ARRAY = {"tensor": 0, "dtype": "float64", "shape": [2], "stype": "numpy.ndarray"}
ONES = Array(np.ones(2))


def instruction():
    arrays = {"z": ONES, "a": ONES, "trees": Array("", (-1,), "json", b"{}")}
    records = {
        "model": ArrayRecord(arrays),
        "config": ConfigRecord(text="naïve", raw=[b"\0", b""], flag=True, whole=2.0, key=2**100),
        "metrics": MetricRecord(loss=-np.inf, counts=[1, 2.5], none=[]),
    }
    return Message(RecordDict(records), 2**64 - 2, "train.more", ttl=np.inf, group_id="g")


def reply_with(fields, tensors=(ONES.data,)):
    return decode_reply(Envelope(tensors, json.dumps(fields).encode(), ()), instruction())


def one_record(kind, **entries):
    return {"content": {"r": {"kind": kind, "of": entries}}}


def test_instruction_arrives_as_it_was_with_no_copy_of_its_arrays():
    sent = instruction()
    got = decode_instruction(encode_message(sent))
    assert repr(got) == repr(sent) and got.content == sent.content
    assert got.content["model"]["a"].blob is ONES.blob


def test_reply_in_the_documented_form_is_read_and_its_metadata_are_ignored():
    claimed = {"src_node_id": 5, "message_type": "query"}
    reply = reply_with({"metadata": claimed, **one_record("ArrayRecord", w=ARRAY)})
    assert reply.content == {"r": {"w": ONES}}
    assert (reply.metadata.src_node_id, reply.metadata.message_type) == (2**64 - 2, "train.more")
    error = reply_with({"error": {"code": 77, "reason": None, "failure": "made up"}}).error
    assert error == Error(77) and error.failure is None


def test_tensor_in_a_file_is_read_only_up_to_its_header():
    class Watched(Source):
        end = 0

        def read(self, offset, size):
            self.end = max(self.end, offset + size)
            return ONES.data[offset : offset + size]

    source = Watched()
    lying = one_record("ArrayRecord", w={**ARRAY, "dtype": "int8", "shape": [10**12]})
    record = reply_with(lying, [FileBytes(source, 0, len(ONES.data))]).content["r"]
    assert (record.count_bytes(), source.end) == (1 + 128 + 16, 0)
    assert (record["w"].tensor.shape, record["w"].tensor.dtype, source.end) == ((2,), float, 128)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "either content, or an error"),
        ({"content": {}, "error": {"code": 1, "reason": ""}}, "either content, or an error"),
        ({"error": {"code": "1", "reason": ""}}, "either content, or an error"),
        (one_record("dict"), "none of the three kinds"),
        (one_record("ArrayRecord", a=ARRAY, b=ARRAY), "used twice"),
        (one_record("ArrayRecord", a={**ARRAY, "tensor": -1}), "is missing"),
        (one_record("ArrayRecord", a={**ARRAY, "shape": [2.0]}), "Expected an array's"),
        (one_record("ArrayRecord", a={**ARRAY, "shape": [2] * 65}), "Expected an array's"),
        (one_record("MetricRecord", loss="low"), "but got str"),
        (one_record("MetricRecord", count=[10**400]), "more than 64 bits"),
        (one_record("ConfigRecord", raw={"bytes": 0}), "is missing"),
    ],
)
def test_faulty_reply_is_a_value_error(fields, reason):
    with pytest.raises(ValueError, match=reason):
        reply_with(fields)


def test_reply_that_would_swell_in_memory_is_refused_before_it_is_parsed():
    for fields, reason in [(b"[]," * (2**23 + 1), "more than 16,777,216"), (b"[" * 10**5, "JSON")]:
        with pytest.raises(ValueError, match=reason):
            decode_reply(Envelope((), fields, ()), instruction())


def test_any_changed_part_of_a_reply_gives_a_message_or_a_value_error():
    draws, asked, outcomes = random.Random(0), instruction(), set()
    whole = encode_message(asked)
    for _ in range(500):
        node = fields = json.loads(whole.fields)
        key = "content"
        while isinstance(node[key], dict | list) and node[key] and draws.random() < 0.85:
            node = node[key]
            key = draws.choice(list(node) if isinstance(node, dict) else range(len(node)))
        node[key] = draws.choice([None, -1, 1e400, "", [], {}, [[]], {"npy": 0}, {"float": []}])
        try:
            reply = decode_reply(whole._replace(fields=json.dumps(fields).encode()), asked)
            outcomes.add(type(reply))
        except ValueError:
            outcomes.add(ValueError)
    assert outcomes == {Message, ValueError}


def test_what_cannot_be_sent_is_named_by_the_sender():
    asked, state = instruction(), Context(state={"count": 1}).state
    with pytest.raises(TypeError, match=r"at content\['count'\] but got int"):
        encode_message(Message(state, reply_to=asked))
    with pytest.raises(TypeError, match="but got int and OSError"):
        encode_message(Message(Error(1, OSError()), reply_to=asked))
    asked.content["metrics"]["counts"].append("three")
    with pytest.raises(TypeError, match=r"MetricRecord\['counts'\]"):
        encode_message(asked)
