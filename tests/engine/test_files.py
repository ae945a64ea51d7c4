"""Saved computations: they travel between releases, and damage is named."""

from pathlib import Path

import numpy as np
import pytest
from engine import samples
from engine.helpers import F32, I32, assert_same, clients, edited, saved
from ml_dtypes import bfloat16

import fedcontract as fc
from fedcontract.framework import FormatError, deserialize_computation

SMALL = fc.federated_computation(lambda x: fc.federated_sum(x), clients(F32))
DATA = saved(SMALL)
VERSION_BYTES = range(6, 10)
SAVED = Path(__file__).parent / "saved"


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_files_of_format_one_still_run(executor, name):
    _, arguments, expected = samples.SAMPLES[name]
    computation = deserialize_computation((SAVED / "v1" / f"{name}.pb").read_bytes())
    assert_same(computation(*arguments), expected, 1e-6)


def test_every_prefix_is_cut_off():
    for size in range(len(DATA)):
        with pytest.raises(FormatError, match="cut off"):
            deserialize_computation(DATA[:size])


@pytest.mark.parametrize("mask", [0x01, 0x10, 0x80, 0xFF])
def test_every_flipped_byte_is_noticed(mask):
    for position in range(len(DATA)):
        data = bytearray(DATA)
        data[position] ^= mask
        reason = "garbled|newer format" if position in VERSION_BYTES else "garbled"
        with pytest.raises(FormatError, match=reason):
            deserialize_computation(data)


@pytest.mark.parametrize("data", [DATA + b"\x78\x01", DATA + b"\n", DATA * 2, b"<html>" * 20])
def test_other_content_is_garbled(data):
    with pytest.raises(FormatError, match="garbled"):
        deserialize_computation(data)


def test_a_newer_format_asks_for_an_upgrade():
    message = fc.framework.serialize_computation(SMALL)
    message.format_version += 1
    with pytest.raises(FormatError, match=r"newer format version 2.*Upgrade"):
        deserialize_computation(message)


def nest_types(module):
    for _ in range(10_000):
        module.types.add(children=[len(module.types) - 1]).struct.names.append("")


def wrap_programs(module, copies):
    for _ in range(10_000):
        inner = len(module.functions) - 1
        program = module.functions.add(name="outer", type=module.functions[0].type).program
        program.CopyFrom(module.functions[0].program)
        for _ in range(copies):
            program.nodes.add(function=inner)


def last_node(module):
    return module.functions[-1].program.nodes[-1]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (nest_types, "nested too deeply"),
        (lambda module: wrap_programs(module, 1), "nested too deeply"),
        (lambda module: wrap_programs(module, 2), "too large"),
        (lambda module: module.ClearField("functions"), "before it is defined"),
        (lambda module: last_node(module).inputs.append(1), "before it is defined"),
        (lambda module: last_node(module).ClearField("op"), "no operation"),
        (lambda module: setattr(last_node(module).intrinsic, "name", "call"), "Unknown intrinsic"),
        (lambda module: setattr(module.functions[-1].program, "result", 0), "Expected type"),
        (lambda module: setattr(module.types[0].tensor, "dtype", "bool"), "Expected type"),
        (lambda module: setattr(module.types[0].tensor, "dtype", "object"), "Unsupported dtype"),
    ],
)
def test_a_sound_envelope_does_not_excuse_its_content(edit, reason):
    with pytest.raises(FormatError, match=reason):
        deserialize_computation(edited(SMALL, edit))


def test_a_leaf_must_have_the_type_that_the_file_claims():
    def retype(module):
        module.types[0].tensor.dtype = "float32"

    with pytest.raises(FormatError, match="invalid computation"):
        deserialize_computation(edited(fc.tf_computation(lambda x: x + 1, I32), retype))


def test_constants_survive_a_file():
    constants = [np.uint64([2**64 - 1]), np.float16(0.1), np.zeros((0, 2)), 1j, True, b"\x00"]
    constants.append(np.array([0.1, 2.0**100], bfloat16))
    computation = fc.federated_computation(lambda: constants)
    assert_same(deserialize_computation(saved(computation))(), computation())
