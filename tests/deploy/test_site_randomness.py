"""A server that knows the contract and picks the seed cannot tell what a client draws."""

import random

import numpy as np
import pytest
from deploy.contracts import clients, server

import fedcontract as fc
from fedcontract.deploy.serving import calls
from fedcontract.ir.leaves import kind_named

SIZE = 12


def under_one_seed(computation, *args, executor=None):
    context = fc.framework.ExecutionContext(executor or fc.framework.ReferenceExecutor(), seed=7)
    with fc.framework.use_context(context):
        return computation(*args)


def assert_secret(federation, computation, data, **options):
    """Each field of the result repeats in a simulation, and never at a site."""
    executor = federation.serve().executor
    handles = federation.join({"a": data}, share_errors=True, **options)
    simulated, again = (under_one_seed(computation, {"a": data}) for _ in range(2))
    first, second = (under_one_seed(computation, handles, executor=executor) for _ in range(2))
    for name in simulated:
        np.testing.assert_array_equal(simulated[name], again[name], name)
        assert len({np.asarray(x[name]).tobytes() for x in (simulated, first, second)}) == 3, name


@pytest.fixture(autouse=True)
def one_call_id(monkeypatch):
    """The server picks a call's id too."""
    monkeypatch.setattr(calls, "secrets", type("Fixed", (), {"token_hex": lambda _: "same"}))


def test_the_server_cannot_subtract_a_clients_noise(federation):
    import tensorflow as tf

    noisy = fc.tf_computation(lambda x: x + tf.random.normal([SIZE], stddev=1000.0), np.float32)
    total = fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(noisy, x)), clients(np.float32)
    )
    executor = federation.serve().executor
    seen = under_one_seed(total, federation.join({"a": 42.0}), executor=executor)
    noise = under_one_seed(total, {"a": 0.0})
    assert np.std(seen - noise) > 100


def test_every_unseeded_draw_of_tensorflow_is_secret(federation):
    import keras
    import tensorflow as tf

    layer, generator = keras.layers.GaussianNoise(1.0), tf.random.Generator.from_seed(0)
    shuffled = tf.data.Dataset.range(100).shuffle(100)

    def first(dataset):
        return tf.cast(
            dataset.batch(SIZE, drop_remainder=True).take(1).get_single_element(), tf.float32
        )

    def normal(*_):
        return tf.random.normal([SIZE])

    draws = {
        "op": normal,
        "loop": lambda x: tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, normal()), (0, x))[
            1
        ],
        "branch": lambda x: tf.cond(x[0] > 0, normal, lambda: x),
        "keras": lambda x: keras.random.normal([SIZE]),
        "layer": lambda x: layer(x, training=True),
        "dropout": lambda x: keras.layers.Dropout(0.5)(tf.ones([99]), training=True),
        "generator": lambda x: generator.normal([SIZE]),
        "shuffle": lambda x: first(tf.data.Dataset.range(100).shuffle(100)),
        "captured shuffle": lambda x: first(shuffled),
        "map": lambda x: first(tf.data.Dataset.range(SIZE).map(lambda _: tf.random.normal([]))),
    }
    draw = fc.tf_computation(lambda x: {k: f(x) for k, f in draws.items()}, (np.float32, [SIZE]))
    total = fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(draw, x)), clients((np.float32, [SIZE]))
    )
    assert_secret(federation, total, np.ones(SIZE, np.float32), policy=fc.audit.Policy.open())


def test_draws_in_sequences_and_later_stages_are_secret_and_made_once(federation):
    import tensorflow as tf

    noisy = fc.tf_computation(lambda x: x + tf.random.normal([], dtype=tf.float64), np.float64)

    @fc.federated_computation(clients(fc.SequenceType(np.float64)))
    def stages(data):
        early = fc.sequence_sum(fc.sequence_map(noisy, data))
        folded = fc.sequence_reduce(data, np.float64(0), lambda total, _: noisy(total))
        mean = fc.federated_broadcast(fc.federated_mean(early))
        late = fc.federated_map(lambda m: noisy(0 * m), mean)
        kept = fc.federated_map(lambda own, m: own - m, (early, mean))
        # With one client, `kept` is zero unless `early` is drawn again.
        late = fc.federated_map(
            lambda x, zero: fc.arrays.require(zero == 0, x, "twice"), (late, kept)
        )
        sums = {"early": early, "folded": folded, "late": late}
        return {name: fc.federated_sum(value) for name, value in sums.items()}

    assert_secret(federation, stages, [0.0, 0.0])


def test_a_python_leafs_generators_are_secret(federation):
    import torch

    @fc.python_computation(np.int64, result=dict.fromkeys(["random", "numpy", "torch"], np.float64))
    def draw_with_each(_):
        drawn = {"random": random.random(), "numpy": np.random.rand()}
        drawn["torch"] = torch.rand((), dtype=torch.float64).item()
        torch.manual_seed(torch.initial_seed())
        from_32_bits.append(drawn["torch"] == torch.rand((), dtype=torch.float64).item())
        return drawn

    from_32_bits = []
    total = fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(draw_with_each, x)), clients(np.int64)
    )
    assert_secret(federation, total, 0, policy=fc.audit.Policy(python_leaves=["*"]))
    assert from_32_bits == [True, True, False, False]


def test_the_draws_of_pytorch_are_secret(federation):
    import torch

    @fc.torch.computation(np.float32)
    def draw(x):
        return {"noise": x + torch.randn(SIZE), "mask": torch.dropout(x.expand(99), 0.5, True)}

    total = fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(draw, x)), clients(np.float32)
    )
    assert_secret(federation, total, 1.0, policy=fc.audit.Policy.open())


def test_secret_seeds_are_drawn_at_the_site_and_given_seeds_stay(federation):
    @fc.federated_computation(server(np.int64), clients(np.int64))
    def seeds(seed, _):
        makers = fc.federated_client_seeds, fc.federated_secret_seeds, fc.federated_secret_seeds
        return [fc.federated_max(make(seed)) for make in makers]

    federation.serve()
    handles = federation.join({"a": 0})
    given, *secret = seeds(5, {"a": 0})
    assert secret == [given, given]
    first, second = seeds(5, handles), seeds(5, handles)
    assert first[0] == second[0] == given
    assert len({given, *first[1:], *second[1:]}) == 5


BATCH = fc.TensorType(np.float32, [None, 2]), fc.TensorType(np.float32, [None, 1])


def noisy_keras_model():
    import keras

    layers = [keras.Input([2]), keras.layers.GaussianNoise(1.0), keras.layers.Dense(1)]
    loss = keras.losses.MeanSquaredError()
    return fc.learning.models.from_keras_model(keras.Sequential(layers), loss, BATCH)


def noisy_torch_model():
    from torch import nn

    module = nn.Sequential(nn.Linear(2, 64), nn.Dropout(), nn.Linear(64, 1))
    return fc.learning.models.from_torch_model(module, loss=nn.MSELoss(), input_spec=BATCH)


@pytest.mark.parametrize("model_fn", [noisy_keras_model, noisy_torch_model])
def test_a_models_random_layers_are_secret(federation, model_fn):
    sgd = fc.learning.optimizers.build_sgdm(0.1)
    process = fc.learning.algorithms.build_weighted_fed_avg(model_fn, client_optimizer_fn=sgd)
    state = process.initialize()
    data = [(np.ones((4, 2), np.float32), np.ones((4, 1), np.float32))]

    def trained(data):
        return process.get_model_weights(process.next(state, data).state).trainable[0].tobytes()

    federation.serve()
    handles = federation.join({"a": data})
    assert trained({"a": data}) == trained({"a": data})
    assert len({trained({"a": data}), trained(handles), trained(handles)}) == 3


def read_the_seed(graph):
    next(x for x in graph.node if x.name == "result1").input[:] = ["seed"]


def seed_an_op(graph):
    nodes = (x for function in graph.library.function for x in function.node_def)
    next(x for x in nodes if x.op == "RandomStandardNormal").attr["seed"].i = 1


def stand_in_for_a_function(graph):
    graph.library.function.append(graph.library.function[0])
    graph.library.function[-1].signature.name += "_seeded"


@pytest.mark.parametrize("forge", [read_the_seed, seed_an_op, stand_in_for_a_function])
def test_a_graph_that_reads_or_replaces_its_seed_is_refused(forge):
    import tensorflow as tf

    inner = tf.function(lambda: tf.random.normal([]))
    honest = fc.tf_computation(lambda: (inner(), tf.constant(0, tf.int64))).body
    graph = tf.compat.v1.GraphDef.FromString(honest.payload)
    forge(graph)
    forged = kind_named("tensorflow").load("f", honest.type_signature, graph.SerializeToString())
    file = fc.framework.serialize_computation(fc.Computation(forged)).SerializeToString()
    with pytest.raises(fc.audit.PolicyError, match="A stored graph"):
        fc.audit.admit(fc.audit.Policy(), file)
