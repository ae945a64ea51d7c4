"""Payloads, the messages of exchanges and stored states, whose bytes are promised."""

import hashlib
import io
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from deploy import contracts
from deploy.generated_rounds import process_of

import fedcontract as fc
from fedcontract.deploy import payloads
from fedcontract.deploy.contracts import Contract
from fedcontract.executors.remote import Remote

SAVED = Path(__file__).with_name("saved")
TEXT, ANY_SHAPE = fc.TensorType(np.str_, [None]), fc.TensorType(np.int8, None)


def test_a_payload_is_as_the_proto_says():
    types = [fc.TensorType(np.int16, [2]), fc.SequenceType(np.str_)]
    payload = payloads.encode([np.array([1, -2], np.int16), [[b"hi"]]], types, 100)
    numbers = struct.pack("<BBQhh", 4, 1, 2, 1, -2)
    assert b"".join(payload.chunks(3)) == numbers + struct.pack("<BBBQ2sB", 1, 1, 0, 2, b"hi", 0)


@pytest.mark.parametrize(
    ("declared", "data", "cause"),
    [
        (ANY_SHAPE, struct.pack("<BBQ", 3, 1, 2**40), "ends before"),
        (ANY_SHAPE, struct.pack("<BB3Q", 3, 3, 0, 2**60, 2**60), "the shape"),
        (ANY_SHAPE, struct.pack("<BB", 3, 200), "rank 200"),
        (ANY_SHAPE, struct.pack("<BBbb", 3, 0, 1, 1), "1 bytes more"),
        (TEXT, struct.pack("<BBQ", 1, 1, 2**40), "4,194,304 strings"),
        (TEXT, struct.pack("<BBQQ", 1, 1, 1, 2**63), "ends before"),
        (fc.TensorType(np.bool_), struct.pack("<BBB", 2, 0, 2), "neither 0 nor 1"),
        (fc.SequenceType(np.int8), b"\2", "no sequence"),
    ],
)
def test_a_false_size_is_refused_before_room_is_made(declared, data, cause):
    with pytest.raises(ValueError, match=cause):
        payloads.decode(io.BytesIO(data), [declared])


def test_exchanges_are_described_as_sites_of_earlier_releases_expect():
    """A site refuses a task whose exchange differs by one byte from the one that it compiles."""
    digest = hashlib.sha256()
    for seed in range(24):
        for message in Contract.of(process_of(seed).next.body).messages:
            digest.update(message.SerializeToString())
    assert digest.hexdigest() == "a5d36aca58ced98270309d65f2ad9b7782d36307df3352572bb223313e133bd7"


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_state_of_format_1_opens_unless_it_is_damaged(federation, tmp_path, is_damaged):
    """It is the count 41, under the token "saved"."""
    (state,) = shutil.copytree(SAVED / "v1", tmp_path / "states").iterdir()
    if is_damaged:
        state.write_bytes(state.read_bytes().replace(bytes([41, 0, 0]), bytes([40, 0, 0])))
    federation.serve()
    handles = federation.join({"a": 1}, work_dir=tmp_path, share_errors=True)
    if is_damaged:
        with pytest.raises(fc.deploy.QuorumError, match="is damaged"):
            contracts.ledger().next(0, handles, {"a": Remote("saved")})
    else:
        assert contracts.ledger().next(0, handles, {"a": Remote("saved")}).state == 42
