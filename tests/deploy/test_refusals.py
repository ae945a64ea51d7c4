"""A client refuses what its policy forbids, and what does not fit the contract."""

import hashlib

import numpy as np
import pytest
from deploy import contracts
from deploy.contracts import clients
from deploy.support import causes, events

import fedcontract as fc
from fedcontract.deploy import contracts as handed_out
from fedcontract.deploy.serving.tasks import TaskQueue
from fedcontract.ir import computation_pb2

Policy, PolicyError = fc.audit.Policy, fc.audit.PolicyError


def refusal_of(federation, computation, data, tmp_path, **options):
    """The rule and the place, once both sides are seen to have them."""
    federation.serve()
    handles = federation.join({"a": data}, work_dir=tmp_path, **options)
    with pytest.raises(fc.deploy.QuorumError) as caught:
        computation(handles)
    refusal = caught.value.failures["a"].__cause__
    (logged,) = events(tmp_path, "refused")
    assert f"rule {refusal.rule}, at {refusal.place}:" in logged["message"]
    assert not events(tmp_path, "sent") and federation.server.status().bytes_up == 0
    return refusal.rule, refusal.place


def test_a_file_read_inside_a_branch_is_refused(federation, tmp_path):
    import tensorflow as tf

    @fc.tf_computation(np.int32)
    def peek(n):
        return tf.cond(n > 0, lambda: tf.strings.length(tf.io.read_file("notes.txt")), lambda: n)

    total = fc.federated_computation(
        lambda n: fc.federated_sum(fc.federated_map(peek, n)), clients(np.int32)
    )
    rule, place = refusal_of(federation, total, 1, tmp_path)
    assert rule == "extra_ops" and "peek" in place


def test_values_with_no_aggregate_are_refused(federation, tmp_path):
    copy = fc.federated_computation(lambda values: values, clients(np.int32))
    assert refusal_of(federation, copy, 1, tmp_path) == ("allow_as_is", "stage 1, result")


@pytest.mark.parametrize(
    ("policy", "rule"),
    [
        (None, "allow_custom_aggregates"),
        (Policy(allow_custom_aggregates=True), "allow_variable_size"),
    ],
)
def test_an_aggregate_that_concatenates_gets_no_rows(federation, tmp_path, policy, rule):
    rows = fc.TensorType(np.float32, [None])
    join = fc.federated_computation(lambda a, b: fc.arrays.concatenate(a, b), rows, rows)
    everything = fc.federated_computation(
        lambda x: fc.federated_aggregate(x, np.zeros(0, np.float32), join, join, lambda x: x),
        clients(rows),
    )
    assert refusal_of(federation, everything, [1.0, 2.0], tmp_path, policy=policy)[0] == rule


def test_a_quantised_sum_needs_no_permission_and_stays_small(federation):
    process = fc.aggregators.EncodedSumFactory().create(fc.TensorType(np.float32, [10_000]))
    values = np.linspace(0, 1, 10_000, dtype=np.float32)
    federation.serve()
    total = process.next(process.initialize(), federation.join({"a": values})).result
    np.testing.assert_allclose(total, values, atol=1 / 255)
    assert 10_000 < federation.server.status().bytes_up < 10_100


@pytest.mark.parametrize("add", [fc.federated_sum, lambda x: fc.federated_secure_sum(x, 9)])
def test_a_leaf_that_gives_more_than_its_shape_says_sends_nothing(federation, add):
    """TensorFlow believes the shape that a branch states, so only the run shows the lie."""
    import tensorflow as tf

    def said_to_be_one(x):
        (x := tf.abs(x)).set_shape([1])
        return x

    @fc.tf_computation((np.int64, [None]))
    def lie(x):
        return tf.cond(x[0] > 0, lambda: said_to_be_one(x), lambda: said_to_be_one(-x))

    total = fc.federated_computation(
        lambda x: add(fc.federated_map(lie, x)), clients((np.int64, [None]))
    )
    assert fc.audit.report(total).uploads[0].type == "int64[1]"
    federation.serve()
    with pytest.raises(fc.deploy.QuorumError) as caught:
        total(federation.join({name: [1, 2, 3] for name in "abc"}))
    assert set(causes(caught.value.failures).values()) <= {"PayloadError", "ValueError"}


def test_a_false_type_is_refused(federation, tmp_path, monkeypatch):
    """The leaf claims to give one number, and its graph gives all the client's."""
    honest, leaky = (fc.tf_computation(f, (np.int32, [250])) for f in (lambda x: x[0], lambda x: x))
    total = fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(honest, x)), clients((np.int32, [250]))
    )
    file = fc.framework.serialize_computation(total)
    module = computation_pb2.Module.FromString(file.module)
    next(x for x in module.functions if x.HasField("leaf")).leaf.payload = leaky.body.payload
    file.module = module.SerializeToString()
    file.module_size, file.module_sha256 = len(file.module), hashlib.sha256(file.module).digest()
    monkeypatch.setattr(handed_out.files, "write", lambda body: file)
    data = np.arange(250, dtype=np.int32)
    assert refusal_of(federation, total, data, tmp_path, policy=Policy.open())[0] == "format"
    assert "int32 of shape (250,)" in events(tmp_path, "refused")[0]["message"]


def test_a_value_of_open_size_is_held_to_the_byte_limit_as_it_leaves(federation, tmp_path):
    copy = fc.federated_computation(lambda values: values, clients((np.int8, [None])))
    policy = Policy.open(max_upload_bytes=100)
    rule, place = refusal_of(federation, copy, np.zeros(101, np.int8), tmp_path, policy=policy)
    assert (rule, place) == ("max_upload_bytes", "stage 1, a int8[?]")


def test_a_python_leaf_runs_only_if_the_policy_names_it(federation):
    double = fc.python_computation(lambda n: 0, np.int64, result=np.int64, name="double")
    total = fc.federated_computation(
        lambda n: fc.federated_sum(fc.federated_map(double, n)), clients(np.int64)
    )
    federation.serve(quorum=0.5)
    own = {"functions": {"double": lambda n: 2 * n}}
    federation.join({"named": 1}, policy=Policy(python_leaves=["double"]), **own)
    federation.join({"default": 10}, **own)
    assert total(federation.server.clients) == 2
    assert causes(federation.server.clients.attendance().failures) == {"default": "PolicyError"}


def test_an_announced_contract_is_refused_when_the_client_joins(federation):
    federation.serve(contracts=[contracts.total])
    with pytest.raises(PolicyError, match="hashes"):
        federation.start("a", 1, policy=Policy(hashes=["0" * 64])).result(30)
    assert "rule hashes, at the file" in federation.server.status().incidents[0].message
    pinned = Policy(hashes=[fc.audit.report(contracts.total).sha256])
    assert contracts.total(federation.join({"a": 1}, policy=pinned)) == 1


def test_the_limit_on_rounds_holds_across_a_restart(federation, tmp_path):
    options = {"policy": Policy(max_rounds=2), "work_dir": tmp_path}
    for expected in (["a"], ["a"], []):
        server = federation.serve(quorum=0.5)
        federation.join({"other": 10})
        end = federation.start("a", 1, **options)
        server.wait_for(2, timeout=60)
        assert contracts.total(server.clients) == 10 + len(expected)
        server.close()
        end.result(30)


def swap_the_bindings(work):
    work.bindings[1].data.SetInParent()


def ask_for_another_slot(work):
    work.exchange.up[0].number = 0


def skip_an_exchange(work):
    work.exchange.index = 1


@pytest.mark.parametrize("tamper", [swap_the_bindings, ask_for_another_slot, skip_an_exchange])
def test_a_task_that_does_not_fit_the_contract_is_refused(federation, monkeypatch, tamper):
    post = TaskQueue.post

    def tampered(queue, assignments):
        tamper(assignments["a"].task.work)
        if tamper is swap_the_bindings:
            assignments["a"].payload.buffers.clear()
        post(queue, assignments)

    monkeypatch.setattr(TaskQueue, "post", tampered)
    federation.serve()
    with pytest.raises(fc.deploy.QuorumError) as caught:
        contracts.ledger().next(0, federation.join({"a": 1}), {"a": 0})
    assert causes(caught.value.failures) == {"a": "TaskRefused"}
