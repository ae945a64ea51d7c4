"""JAX leaves in a file: loaded elsewhere, audited and deployed."""

import hashlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.helpers import F32, I32, edited, mapped, reloaded, saved
from jax_leaves.support import SGD, FusionLog, cohort, linear_model, on, output_of

import fedcontract as fc
from fedcontract.audit import Policy, PolicyError, admit

ELSEWHERE = """
import hashlib, pathlib, sys
import fedcontract as fc
from jax_leaves.support import SGD, cohort, linear_model

loaded = fc.audit.admit(fc.audit.Policy(), pathlib.Path(sys.argv[1]).read_bytes())
own = fc.learning.algorithms.build_weighted_fed_avg(linear_model(), SGD)
print(hashlib.sha256(fc.framework.serialize_computation(own.next).SerializeToString()).hexdigest())
print(*loaded(own.initialize(), cohort([4, 5])).state.global_model_weights.trainable[0])
print("tensorflow" in sys.modules)
"""


@pytest.fixture(scope="module")
def process():
    return fc.learning.algorithms.build_weighted_fed_avg(linear_model(), SGD)


def summed(leaf):
    each = mapped(leaf)
    return fc.federated_computation(
        lambda values: fc.federated_sum(each(values)), each.type_signature.parameter
    )


def with_payload(computation, payload):
    def replace(module):
        next(x.leaf for x in module.functions if x.HasField("leaf")).payload = payload

    return edited(computation, replace)


def test_another_process_writes_the_same_file_and_runs_this_one(process, tmp_path):
    data = saved(process.next)
    (tmp_path / "round.pb").write_bytes(data)
    digest, weights, has_tensorflow = output_of("-c", ELSEWHERE, tmp_path / "round.pb").splitlines()
    expected = process.get_model_weights(process.next(process.initialize(), cohort([4, 5])).state)
    np.testing.assert_allclose(np.float32(weights.split()), expected.trainable[0], rtol=1e-5)
    assert digest == hashlib.sha256(data).hexdigest()
    assert has_tensorflow == "False"


@pytest.mark.parametrize("copy", [reloaded, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_runs_client_by_client_and_says_why(copy):
    squares = copy(summed(fc.jax.computation(jnp.square, F32)))
    with FusionLog() as log, on(fc.framework.LocalExecutor(vectorize=True)):
        assert squares([1.0, 2.0]) == 5
    assert "not traced in this process" in log.refusals[0]


def test_a_file_does_not_say_where_it_was_written():
    payload = fc.jax.computation(lambda x: jnp.sin(x), F32).body.payload
    module = jax.export.deserialize(bytearray(payload)).mlir_module()
    assert "sine" in module and ".py" not in module


@pytest.mark.parametrize("is_cut", [True, False])
def test_a_damaged_program_or_one_of_another_type_is_refused(is_cut):
    payload = fc.jax.computation(lambda n: -n, I32).body.payload
    contract = summed(fc.jax.computation(lambda x: -x, F32))
    data = with_payload(contract, payload[: len(payload) // 2] if is_cut else payload)
    message = "cannot be read" if is_cut else "but its program is <int32> -> <int32>"
    with pytest.raises(fc.framework.FormatError, match=message):
        fc.framework.deserialize_computation(data)
    with pytest.raises(PolicyError, match="format"):
        admit(Policy.open(), data)


def test_the_audit_knows_which_columns_a_leaf_reads():
    leaf = fc.jax.computation(lambda row: 2 * row["age"], {"age": F32, "income": F32})
    assert list(fc.audit.report(summed(leaf)).columns) == ["age"]
    with pytest.raises(PolicyError, match="column age"):
        admit(Policy(columns=["income"]), saved(summed(leaf)))


def test_an_op_that_is_not_pure_is_found_inside_a_loop():
    def leaf(x):
        return jax.lax.fori_loop(0, 2, lambda _, x: jax.lax.rng_uniform(x, x + 1, ()), x)

    data = saved(summed(fc.jax.computation(leaf, F32)))
    with pytest.raises(PolicyError, match=r"stablehlo\.rng"):
        admit(Policy(), data)
    admitted = admit(Policy(extra_ops=["stablehlo.rng"]), data)
    assert str(admitted.type_signature.result) == "float32@SERVER"


def test_a_federation_trains_as_a_simulation_does(process, federation):
    data = cohort([4, 8, 5])
    federation.serve()
    federation.join(data)
    deployed, simulated = (
        fc.simulation.train(process, clients, rounds=2, progress=False)
        for clients in (federation.server.clients, data)
    )
    assert deployed.failures == []
    fc.testing.assert_values_close(deployed.weights, simulated.weights)
    assert (deployed.device, simulated.device) == (None, "CPU")
