"""A stage with enough work runs its full batches on a graph made for their size."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import run_on
from keras import layers

import fedcontract as fc
from fedcontract.tensorflow.data import dataset_cache
from fedcontract.tensorflow.fused import specializing

BATCH = fc.TensorType(np.float32, [None, 4]), fc.TensorType(np.int32, [None])
WEIGHTS = np.random.default_rng(0).normal(size=(4, 4096)).astype(np.float32) / 4


def cohort(changed=None):
    """Eight clients, with two full batches each. All but the first also have a smaller one."""
    random = np.random.default_rng(1)
    sizes = [8 + client % 4 for client in range(8)]
    arrays = [(random.normal(size=(n, 4)).astype(np.float32), np.arange(n) % 3) for n in sizes]
    for client, label in (changed or {}).items():
        arrays[client][1][1] = label
    return [fc.simulation.batches(own, 4) for own in arrays]


def summed(function):
    """Adds `function(weights, x, y)` over each client's batches."""
    weights_type = fc.TensorType(np.float32, WEIGHTS.shape)

    @fc.tf_computation((np.float32, weights_type), BATCH)
    def add(state, batch):
        return state[0] + function(state[1], *batch), state[1]

    @fc.federated_computation(
        fc.FederatedType(weights_type, fc.SERVER),
        fc.FederatedType(fc.SequenceType(BATCH), fc.CLIENTS),
    )
    def sums(weights, data):
        def own(weights, batches):
            return fc.sequence_reduce(batches, (0.0, weights), add)[0]

        return fc.federated_map(own, (fc.federated_broadcast(weights), data))

    return sums


def copies(fusion_log):
    return [line for line in fusion_log() if "for batches of 4" in line]


def recurrent(tokens):
    x = layers.Embedding(5, 6, mask_zero=True)(tokens)
    x = layers.LSTM(64, return_sequences=True)(x)
    return layers.GRU(8, go_backwards=True, dropout=0.3)(x)


def attending(tokens):
    x = layers.Embedding(5, 256)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
    x = layers.Conv2D(64, 3, padding="same")(layers.Reshape((5, 32, 8))(x))
    return layers.GlobalAveragePooling2D()(layers.GroupNormalization(2)(x) ** 2)


@pytest.mark.filterwarnings("ignore:Layer .* with a mask attached")
@pytest.mark.parametrize("body", [recurrent, attending])
def test_training_agrees_and_has_the_same_bits_with_any_workers(fused, fusion_log, body):
    def model_fn():
        keras.utils.set_random_seed(0)
        tokens = keras.Input((5,), dtype="int32")
        spec = fc.TensorType(np.int32, [None, 5]), fc.TensorType(np.int32, [None])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model = keras.Model(tokens, layers.Dense(5)(body(tokens)))
        return fc.learning.models.from_keras_model(model, loss, spec)

    random = np.random.default_rng(2)
    texts = [random.integers(0, 5, (8 + client % 2, 6), np.int32) for client in range(8)]
    data = [fc.simulation.batches((text[:, :-1], text[:, -1]), 4) for text in texts]
    optimizer = fc.learning.optimizers.build_sgdm(0.3)
    process = fc.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)
    state = process.initialize()
    found = fused(process.next, state, data)
    assert len(copies(fusion_log)) == 1

    plain = run_on(fc.framework.LocalExecutor(fuse=False), process.next, state, data)
    fc.testing.assert_values_close(found, plain, rtol=1e-4, atol=2e-6)
    alone = run_on(fc.framework.LocalExecutor(workers=1), process.next, state, data)
    fc.testing.assert_values_equal(found, alone)


def looped(step, turns=lambda y: 3):
    def function(weights, x, y):
        def advance(turn, total):
            return turn + 1, total + tf.reduce_mean(tf.tanh(x @ weights)) + step(turn, x, y)

        return tf.while_loop(lambda turn, _: turn < turns(y), advance, (0, 0.0))[1]

    return function


def asserting(turn, x, y):
    tf.raw_ops.Assert(condition=tf.reduce_all(y < 3), data=["too large"])
    return 0.0


@pytest.mark.parametrize(
    "step",
    [asserting, lambda turn, x, y: tf.reduce_sum(tf.gather([1.0, 2.0, 3.0], y))],
)
def test_a_check_in_an_unrolled_loop_still_names_its_client(fusion_log, step):
    with pytest.raises(fc.framework.ClientError) as caught:
        run_on(fc.framework.LocalExecutor(), summed(looped(step)), WEIGHTS, cohort({5: 3}))
    assert list(caught.value.failures) == ["5"] and copies(fusion_log)


def test_a_read_past_the_end_of_an_array_still_fails():
    def step(turn, x, y):
        return tf.reduce_sum(tf.TensorArray(tf.float32, 2).unstack(x[:2]).read(turn))

    with pytest.raises(fc.framework.ClientError):
        run_on(fc.framework.LocalExecutor(), summed(looped(step)), WEIGHTS, cohort())


@pytest.mark.parametrize(
    ("function", "is_copied"),
    [
        (looped(lambda turn, x, y: tf.cast(turn * tf.size(x), tf.float32)), True),
        (looped(lambda turn, x, y: 1.0, turns=tf.reduce_sum), False),
        (looped(lambda turn, x, y: tf.cond(x[0, 0] > 0, lambda: 1.0, lambda: 2.0)), False),
        (looped(lambda turn, x, y: tf.random.uniform([])), False),
    ],
)
def test_a_loop_is_unrolled_only_if_shapes_decide_its_course(
    fused, fusion_log, function, is_copied
):
    sums = summed(function)
    found = fused(sums, WEIGHTS, cohort())
    plain = run_on(fc.framework.LocalExecutor(fuse=False), sums, WEIGHTS, cohort())
    fc.testing.assert_values_close(found, plain, rtol=1e-5, atol=1e-5)
    assert bool(copies(fusion_log)) == is_copied


@pytest.mark.parametrize(
    ("twice", "result"),
    [(lambda x: tf.add_n([x, x]), 2**40), (lambda x: x + x, 2**40), (lambda x: x * x, 1)],
)
def test_a_loop_that_reads_its_state_twice_builds_at_once(fused, fusion_log, twice, result):
    def function(weights, x, y):
        start = 0, tf.cast(y[0] >= 0, tf.float32)
        return tf.while_loop(lambda n, _: n < 40, lambda n, x: (n + 1, twice(x)), start)[1]

    found = fused(summed(function), WEIGHTS, cohort())
    assert list(found) == [result * len(client) for client in cohort()] and copies(fusion_log)


@pytest.mark.parametrize(
    ("step", "is_copied"),
    [
        (lambda turn, x, y: tf.reduce_sum(x @ np.ones((4, 2**18), np.float32)), False),
        (lambda turn, x, y: tf.reduce_sum(tf.gather(np.ones((2**20, 2), np.float32), y)), True),
    ],
)
def test_a_flat_graph_is_not_made_if_its_turns_could_fill_memory(
    fusion_log, monkeypatch, step, is_copied
):
    """One step makes a large tensor in each turn. The other reads one, which all turns share."""
    monkeypatch.setattr(specializing, "_MOST_BYTES", 2**24)
    sums = summed(looped(step, turns=lambda y: 5))
    run_on(fc.framework.LocalExecutor(), sums, WEIGHTS, cohort()[:1] * 8)
    assert bool(copies(fusion_log)) == is_copied


def test_clients_with_batch_sizes_of_their_own_do_not_each_get_a_graph(fused, fusion_log):
    arrays = [(np.ones((size, 4), np.float32), np.zeros(size, np.int32)) for size in range(33, 41)]
    data = [fc.simulation.batches(own, len(own[1]), epochs=2) for own in arrays]
    fused(summed(looped(lambda turn, x, y: 1.0)), WEIGHTS, data)
    assert [line.split()[-1] for line in fusion_log() if "a copy" in line] == ["40"]


def test_the_bits_do_not_depend_on_whether_there_was_room_to_keep_a_dataset(fused, monkeypatch):
    def waves(x):
        """So many rows that TensorFlow's threads would each add a part of them."""
        return tf.reshape(tf.sin(tf.range(4e5) + x[0, 0]), [-1, 8])

    def data():
        arrays = np.float32(WEIGHTS[:, :4]), np.zeros(4, np.int32)
        return [tf.data.Dataset.from_tensors(arrays) for _ in range(8)]

    sums = summed(
        lambda weights, x, y: tf.reduce_sum(tf.raw_ops.BiasAddGrad(out_backprop=waves(x)))
    )
    kept = fused(sums, WEIGHTS, data())
    monkeypatch.setattr(dataset_cache, "BUDGET_BYTES", 0)
    fc.testing.assert_values_equal(fused(sums, WEIGHTS, data()), kept)


@pytest.mark.parametrize("dtype", [tf.string, tf.bfloat16, tf.float16, tf.complex64, tf.bool])
def test_many_chunks_take_and_give_any_dtype(fused, dtype):
    value = (
        np.array([b"a\0", b""], object) if dtype == tf.string else np.ones(2, dtype.as_numpy_dtype)
    )
    leaf = fc.tf_computation(lambda x: (x[::-1], x[0]), fc.TensorType(value.dtype, [2]))

    @fc.federated_computation(
        fc.FederatedType(leaf.type_signature.parameter, fc.SERVER),
        fc.FederatedType(leaf.type_signature.parameter, fc.CLIENTS),
    )
    def both(shared, own):
        return fc.federated_map(leaf, fc.federated_broadcast(shared)), fc.federated_map(leaf, own)

    plain = run_on(fc.framework.LocalExecutor(fuse=False), both, value, [value] * 8)
    fc.testing.assert_values_equal(fused(both, value, [value] * 8), plain)


class OnThisThread(fc.framework.CompilingExecutor):
    def run_stage(self, work):
        return work.merge(chunk.run() for chunk in work.chunks())


def test_many_chunks_flush_denormal_numbers_as_tensorflow_does_but_numpy_does_not(at_clients):
    square, tiny = fc.tf_computation(lambda x: x * x, np.float32), np.float32(1e-20)
    with fc.framework.use_context(fc.framework.ExecutionContext(OnThisThread())):
        assert list(at_clients(square)([tiny] * 8)) == [square(tiny)] * 8
    assert tiny * tiny > 0
