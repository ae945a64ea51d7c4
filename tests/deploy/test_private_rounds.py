"""In a private round, no client decides whether another one counts."""

import contextlib

import numpy as np
import pytest
from deploy import contracts
from deploy.contracts import clients
from deploy.support import events

import fedcontract as fc
from fedcontract.simulation.rounds import Source, run_round
from fedcontract.tracing.context import current_context

BAD = 0.5  # It is no integer, so its client fails at its work.


@fc.federated_computation(clients(np.int64))
def secure_total(numbers):
    return fc.federated_secure_sum(numbers, np.int64(1000))


@fc.federated_computation(clients(np.float32))
def two_noisy_stages(values):
    """A client fails in the first stage if it holds 0, and in the second if the others are many."""

    def second(value, total):
        return fc.arrays.require(total < 10 * value, value, "The total is too large.")

    values = fc.federated_map(lambda x: fc.arrays.require(x > 0, x, "It holds 0."), values)
    total = fc.federated_sum(values)
    total = fc.federated_map(lambda a, b: a + 0 * b, (total, fc.federated_noise(total)))
    return fc.federated_sum(fc.federated_map(second, (values, fc.federated_broadcast(total))))


def outcome(call, data, *, is_private=True, raises=False):
    options = {"context": current_context(), "raise_if_all_fail": raises, "is_private": is_private}
    return run_round(call, dict, Source(data, None), dict.fromkeys(data), 1, **options)


@pytest.mark.parametrize("call", [contracts.total, secure_total])
def test_there_is_no_quorum_to_tip_unless_missing_it_raises(federation, call):
    federation.serve(quorum=None)
    handles = federation.join({"a": 1, "b": 10} | dict.fromkeys("cde", BAD))
    done = outcome(call, handles)
    assert (done.output, done.clients, len(done.failures)) == (11, ["a", "b"], 3)
    assert outcome(call, handles, is_private=False).output is None
    with pytest.raises(fc.deploy.QuorumError, match=r"Only 2 of 5 .* quorum is 3"):
        outcome(call, handles, raises=True)


def test_a_secure_sum_that_loses_half_starts_again_with_new_keys(federation, tmp_path):
    federation.serve(quorum=None)
    handles = federation.join({"a": 1}, work_dir=tmp_path)
    handles |= federation.join({"b": 10, "c": BAD, "d": BAD})
    assert outcome(secure_total, handles, is_private=False, raises=True).output == 11
    sent = events(tmp_path, "sent")
    assert [x["step"] for x in sent] == ["advertise", "share", "work"] * 2 + ["unmask"]
    assert sent[0]["sha256"] != sent[3]["sha256"]


@pytest.mark.parametrize("is_private", [False, True])
def test_a_secure_round_of_one_client_is_empty(federation, tmp_path, is_private):
    federation.serve(quorum=None)
    alone = federation.join({"a": 1}, work_dir=tmp_path)
    for raises in (False, True):
        assert outcome(secure_total, alone, is_private=is_private, raises=raises).output is None
    assert not events(tmp_path, "sent")
    both = alone | federation.join({"b": BAD})
    assert outcome(secure_total, both, is_private=is_private).output is None
    assert not events(tmp_path, "unmasked")
    with pytest.raises(fc.deploy.QuorumError, match="needs 2 clients, and has 1"):
        outcome(secure_total, both, is_private=is_private, raises=True)


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (contracts.total, {"min_cohort": 5}),
        (secure_total, {"min_cohort": 4}),
        (secure_total, {"max_rounds": 1}),
    ],
)
def test_a_refusal_that_others_bring_about_ends_the_run(federation, tmp_path, call, rule):
    federation.serve(quorum=None)
    handles = federation.join({"a": 1}, policy=fc.audit.Policy(**rule), work_dir=tmp_path)
    handles |= federation.join({"b": 10, "c": 100 if "min_cohort" in rule else BAD, "d": BAD})
    with pytest.raises(fc.deploy.QuorumError, match=f"{next(iter(rule))}.*run cannot go on"):
        outcome(call, handles)


@pytest.mark.parametrize("where", ["deployed", "local", "reference"])
def test_a_failure_in_a_later_stage_ends_the_run(federation, where):
    numbers, context = {"a": 1.0, "b": 2.0, "zero": 0.0, "many": 8.0}, contextlib.nullcontext()
    if where == "deployed":
        federation.serve(quorum=None)
        numbers = federation.join(numbers)
    elif where == "reference":
        reference = fc.framework.ExecutionContext(fc.framework.ReferenceExecutor())
        context = fc.framework.use_context(reference)
    with context:
        assert outcome(two_noisy_stages, {x: numbers[x] for x in ("a", "b", "zero")}).output == 3
        with pytest.raises(fc.deploy.QuorumError, match=r"run cannot go on.*Client 'a' failed"):
            outcome(two_noisy_stages, numbers)


def test_a_failing_client_takes_no_other_of_its_chunk_with_it():
    def checked(x):
        return fc.arrays.require(x >= 0, x, "It is negative.")

    total = fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(checked, x)), clients(np.int64)
    )
    done = outcome(total, {str(n): -1 if n % 10 == 3 else n for n in range(100)})
    assert (done.output, len(done.failures)) == (sum(n for n in range(100) if n % 10 != 3), 10)
