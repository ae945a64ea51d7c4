"""Secret noise: its distribution, and what does and does not repeat it."""

import logging
import math

import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import F32, I32, assert_same, clients, reloaded, saved, server
from ml_dtypes import bfloat16

import fedcontract as fc
from fedcontract.framework import ExecutionContext, LocalExecutor, ReferenceExecutor, use_context


def noise_like(value):
    return fc.federated_computation(
        lambda: fc.federated_noise(fc.federated_value(value, fc.SERVER))
    )


draw = noise_like(np.zeros(5))


def draws(context, computation=draw, calls=2):
    with use_context(context):
        return np.array([computation() for _ in range(calls)])


def fixed(**options):
    return ExecutionContext(ReferenceExecutor(), **{"noise_key": 1, **options})


def test_noise_is_standard_normal_and_uncorrelated():
    (values,) = draws(fixed(), noise_like(np.zeros(200_001)), calls=1)
    count = len(values)
    normal = np.array([(1 + math.erf(x / math.sqrt(2))) / 2 for x in np.sort(values)])
    assert np.abs(normal - np.arange(count) / count).max() < 1.95 / math.sqrt(count)
    assert len(np.unique(values)) == count
    correlations = np.fft.irfft(np.abs(np.fft.rfft(values)) ** 2)[1:] / count
    assert np.abs(correlations).max() < 6 / math.sqrt(count)


def test_noise_has_the_type_of_its_argument(executor):
    like = {"a": np.ones((2, 3), np.float16), "b": (F32(1), bfloat16(1), np.ones((0, 2)))}
    got = noise_like(like)()
    for one, other in zip(*map(fc.structure.flatten, (got, like)), strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)


def test_each_node_and_tensor_draws_its_own_noise_once(executor):
    @fc.federated_computation(server((np.float64, np.float64)))
    def several(pair):
        once = fc.federated_noise(pair)
        return once, once, fc.federated_noise(pair), draw(), draw()

    once, again, *others = several((0.0, 0.0))
    assert once == again
    assert len(set(np.concatenate([once, *others]))) == 14


@pytest.mark.parametrize("make", [ReferenceExecutor, LocalExecutor])
def test_no_seed_repeats_the_noise(make):
    def run():
        tf.random.set_seed(0)
        context = ExecutionContext(make(), seed=0)
        return [draws(context), draws(context.derive(seed=0))]

    assert len(np.unique([run(), run()])) == 40
    tf.random.set_seed(None)


def test_a_fixed_key_gives_the_same_noise_on_every_executor_and_after_saving():
    expected = draws(fixed())
    assert_same(draws(ExecutionContext(LocalExecutor(), noise_key=1)), expected)
    assert_same(draws(fixed(), reloaded(draw)), expected)


def test_fixed_noise_differs_by_key_seed_and_call():
    contexts = [fixed(), fixed(noise_key=b"other"), fixed(seed=1), fixed(seed=2)]
    assert len(np.unique([draws(context) for context in contexts])) == 40


def test_a_derived_context_is_like_a_new_one_on_the_same_executor():
    parent = fixed(seed=1, default_num_clients=3)
    first = draws(parent, calls=1)
    derived = parent.derive(seed=2)
    assert (derived.executor, derived.default_num_clients) == (parent.executor, 3)
    assert_same(draws(derived), draws(fixed(seed=2)))
    assert_same(draws(parent.derive(seed=2, noise_key="b")), draws(fixed(seed=2, noise_key="b")))
    assert_same(np.concatenate([first, draws(parent, calls=1)]), draws(fixed(seed=1)))


def test_fixing_a_key_warns_once_and_does_not_log_it(caplog):
    with caplog.at_level(logging.WARNING, "fedcontract"):
        context = ExecutionContext(ReferenceExecutor(), seed=0)
        draws(context.derive(seed=1))
        assert not caplog.records
        draws(context.derive(noise_key="sesame").derive(seed=1))
    (message,) = caplog.messages
    assert "no privacy holds" in message and "sesame" not in message


@pytest.mark.parametrize("key", [False, 0.5, [1]])
def test_a_key_of_another_type_is_refused(key):
    with pytest.raises(TypeError, match="noise_key"):
        fixed(noise_key=key)


def test_the_key_is_in_no_file_and_no_broadcast():
    class Recording(LocalExecutor):
        def run_stage(self, work):
            sent.append(work.broadcasts)
            return super().run_stage(work)

    def run(key):
        with use_context(ExecutionContext(Recording(), seed=0, noise_key=key)):

            @fc.federated_computation(clients(F32))
            def noisy_sum(values):
                total = fc.federated_sum(
                    fc.federated_map(lambda x: tf.random.normal([]) + x, values)
                )
                return total, fc.federated_noise(total)

            return saved(noisy_sum), noisy_sum([1.0])[1]

    sent = []
    (file, noise), (other_file, other_noise) = run("sesame"), run("other")
    assert noise != other_noise
    assert file == other_file and b"sesame" not in file
    assert sent[0] and sent[0] == sent[1]


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (server(I32), "float tensors only"),
        (server(np.complex64), "float tensors only"),
        (server(fc.TensorType(F32, [None])), "known shapes"),
        (clients(F32), "Expected type float32@SERVER"),
    ],
)
def test_noise_needs_floats_of_known_shape_at_the_server(like, message):
    with pytest.raises(TypeError, match=message):
        fc.federated_computation(fc.federated_noise, like)
