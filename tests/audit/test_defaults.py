"""With no policy, only sums and their like of a fixed size leave a site."""

import numpy as np
import pytest
from engine import samples
from engine.helpers import F32, I32, clients, saved
from ml_dtypes import bfloat16

import fedcontract as fc
from fedcontract.audit import Policy, PolicyError, admit


def rule_against(policy, computation):
    with pytest.raises(PolicyError) as refusal:
        admit(policy, saved(computation))
    return refusal.value.rule


def add(left, right):
    return left + right


def keeping_the_total(values):
    return fc.federated_aggregate(values[0], 0, add, add, lambda total: total)


@pytest.mark.parametrize(
    "data",
    [fc.federated_computation(keeping_the_total, clients([I32, I32])), samples.custom_aggregate],
)
def test_a_custom_aggregate_is_refused_even_if_its_size_is_fixed(data):
    assert rule_against(Policy(), data) == "allow_custom_aggregates"
    admit(Policy(allow_custom_aggregates=True), saved(data))


WAYS_OUT = {
    "result": lambda x: x,
    "collect": fc.federated_collect,
    "custom": lambda x: fc.federated_aggregate(x, 0, lambda n, _: n + 1, add, lambda n: n),
}


@pytest.mark.parametrize("way", WAYS_OUT)
@pytest.mark.parametrize(
    "member",
    [(F32, [None, 2]), fc.TensorType(F32, None), np.str_, (np.str_, [2]), {"n": I32, "s": np.str_}],
    ids=str,
)
def test_a_variable_size_needs_a_permission_of_its_own(way, member):
    contract = fc.federated_computation(WAYS_OUT[way], clients(member))
    others = {"allow_as_is": True, "allow_custom_aggregates": True}
    with pytest.raises(PolicyError, match=r"rule allow_variable_size, .* its size is not fixed"):
        admit(Policy(**others), saved(contract))
    admit(Policy(**others, allow_variable_size=True), saved(contract))
    admit(Policy.open(), saved(contract))


def test_a_sequence_has_a_variable_size():
    rows = fc.federated_computation(lambda x: x, clients(fc.SequenceType(I32)))
    assert rule_against(Policy(allow_as_is=True), rows) == "allow_variable_size"


@pytest.mark.parametrize(("bits", "levels", "size"), [(8, "uint8", 1000), (12, "uint16", 2000)])
@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32, np.float64])
def test_a_quantised_sum_is_a_plain_sum_of_few_bytes(bits, levels, size, dtype):
    factory = fc.aggregators.EncodedSumFactory(quantization_bits=bits)
    data = saved(factory.create(fc.TensorType(dtype, [1000])).next)
    uploads = fc.audit.report(data).uploads
    assert [value.how for value in uploads] == ["sum"] * 3
    assert (uploads[0].type, uploads[0].bytes) == (f"{levels}[1000]", size)
    admit(Policy(max_upload_bytes=size + 16), data)


def decoding(total, sent):
    return total + (sent.low + sent.levels * sent.step)


def like_a_quantised_sum(levels=(np.uint8, [4]), low=F32, accumulate=decoding, merge=add):
    return fc.federated_computation(
        lambda x: fc.federated_aggregate(x, np.zeros(4, F32), accumulate, merge, lambda x: x),
        clients({"levels": levels, "low": low, "step": F32}),
    )


@pytest.mark.parametrize(
    "change",
    [
        {"accumulate": lambda total, sent: decoding(total * 256, sent)},
        {"accumulate": lambda total, sent: total * (sent.low + sent.levels * sent.step)},
        {"merge": lambda left, right: left},
        {"low": (F32, [4])},
        {"levels": (np.int64, [4])},
    ],
)
def test_what_only_resembles_a_quantised_sum_is_custom(change):
    admit(Policy(), saved(like_a_quantised_sum()))
    assert rule_against(Policy(), like_a_quantised_sum(**change)) == "allow_custom_aggregates"
