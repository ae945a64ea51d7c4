"""A round holds few copies of a large model, and none that it spares can be seen to be shared."""

import contextlib
import gc
import itertools
import re
import sys
import weakref
from pathlib import Path

import jax
import jax.extend
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import fedcontract as fc

WIDTH = 4400  # A square of 77 MB, which is too large for a chunk's totals to wait for their merge.


@contextlib.contextmanager
def running(**options):
    executor = fc.framework.LocalExecutor(workers=2, **options)
    with (
        contextlib.closing(executor),
        fc.framework.use_context(fc.framework.ExecutionContext(executor)),
    ):
        yield


def spec_of(width):
    return (fc.TensorType(np.float32, [None, width]),) * 2


def keras_model(width, built=None):
    def model_fn():
        model = keras.Sequential([keras.Input([width]), keras.layers.Dense(width, use_bias=False)])
        if built is not None:
            built.append(model)
        return fc.learning.models.from_keras_model(model, "mse", spec_of(width))

    return model_fn


def jax_model(width):
    def loss_fn(kernel, batch):
        return ((batch[0] @ kernel - batch[1]) ** 2).mean()

    kernel = jax.numpy.full((width, width), 1 / width, np.float32)
    return fc.learning.models.JaxModel(loss_fn, kernel, spec_of(width))


def torch_model(width, module=None):
    module = module or torch.nn.Linear(width, width, bias=False)
    loss = torch.nn.MSELoss()
    return fc.learning.models.from_torch_model(module, loss=loss, input_spec=spec_of(width))


def torch_layers(width):
    """A function that builds as many weights, in 17 tensors that come from glibc's heap."""

    def model_fn():
        inner = width // 5
        sizes = [width, inner, *[inner] * 15, width]
        layers = (torch.nn.Linear(*pair, bias=False) for pair in itertools.pairwise(sizes))
        return torch_model(width, torch.nn.Sequential(*layers))

    return model_fn


def fed_avg(model):
    optimizer = fc.learning.optimizers.build_sgdm(0.01)
    return fc.learning.algorithms.build_weighted_fed_avg(model, optimizer)


def clients_of(width):
    x = np.random.default_rng(0).standard_normal((4, 6, width), np.float32)
    return {str(client): fc.simulation.batches((own, own), 2) for client, own in enumerate(x)}


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's count of resident memory.")
@pytest.mark.parametrize(
    # A PyTorch module may change, so the first weights are a copy, and one that is kept counts too.
    ("model_of", "copies"),
    [(keras_model, 7), (jax_model, 7), (torch_model, 8), (torch_layers, 7)],
)
def test_training_holds_the_weights_and_gradients_of_each_worker_and_little_else(model_of, copies):
    def train(width):
        process = fed_avg(model_of(width))
        fc.simulation.train(process, clients_of(width), rounds=1, progress=False)

    with running():
        train(8)
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
        before = resident_bytes("VmRSS")
        train(WIDTH)
    assert (resident_bytes("VmHWM") - before) / (4 * WIDTH**2) < copies + 0.7


def test_first_weights_stay_when_the_keras_model_or_a_state_changes():
    built = []
    process = fed_avg(keras_model(300, built))
    (variable,) = built[0].trainable_weights
    expected = variable.numpy()
    variable.value.scatter_update(tf.IndexedSlices(tf.ones([1, 300]), [0]))
    variable.value.assign_add(tf.ones([300, 300]))
    process.initialize().global_model_weights.trainable[0][...] = 7
    np.testing.assert_array_equal(process.initialize().global_model_weights.trainable[0], expected)


class Scaled(torch.nn.Linear):
    """A large layer that notes the batches which it really sees."""

    def __init__(self, scale, seen):
        super().__init__(2900, 2900)
        self.scale, self.seen = scale, seen

    def forward(self, x):
        if type(x) is torch.Tensor:
            self.seen(len(x))
        return self.scale * torch.nn.functional.dropout(super().forward(x))


@pytest.mark.parametrize(("later_scale", "expected"), [(2, [2]), (3, [])])
def test_a_large_module_is_freed_and_an_eager_run_builds_the_same_or_none(later_scale, expected):
    scale, built, seen = 2, [], []

    def model_fn():
        module = Scaled(scale, seen.append)  # Its first weights must not use up the run's draws.
        built.append(weakref.ref(module.weight))
        return torch_model(2900, module)

    process = fc.learning.algorithms.build_fed_eval(model_fn)
    assert [weight() for weight in built] == [None]
    state, clients = process.initialize(), [[(np.ones((2, 2900), np.float32),) * 2]]
    scale, metrics = later_scale, []
    for eager in (False, True):
        executor = fc.framework.ReferenceExecutor(eager=eager)
        with fc.framework.use_context(fc.framework.ExecutionContext(executor, seed=1)):
            metrics.append(process.next(state, clients).metrics)
    fc.testing.assert_values_close(*metrics)
    assert seen == expected


def test_a_sweep_over_known_shapes_adds_no_traces_to_jax():
    def traces_after_a_process():
        process = fed_avg(jax_model(3))
        process.next(process.initialize(), clients_of(3))
        del process
        gc.collect()
        return sum(type(x) is jax.extend.core.Jaxpr for x in gc.get_objects())

    assert traces_after_a_process() >= traces_after_a_process()


def test_first_weights_stay_when_the_jax_array_is_donated():
    process = fed_avg(model := jax_model(512))
    jax.jit(lambda kernel: kernel + 1, donate_argnums=0)(model.params).block_until_ready()
    assert (process.initialize().global_model_weights.trainable[0] == 1 / 512).all()


def test_a_graph_that_writes_to_its_input_leaves_the_callers_array_alone():
    table = fc.TensorType(np.float32, [2**17, 1])

    @fc.tf_computation(table, np.float32)
    def bumped(table, x):
        return tf.raw_ops.InplaceAdd(x=table, i=[0], v=[[x]])

    @fc.federated_computation(
        fc.FederatedType(table, fc.SERVER), fc.FederatedType(np.float32, fc.CLIENTS)
    )
    def total(table, x):
        return fc.federated_sum(fc.federated_map(bumped, (fc.federated_broadcast(table), x)))

    with running():
        given = total(np.zeros(table.shape, np.float32), [1.0])  # A result is fit to be shared.
        assert total(given, [2.0, 3.0])[:2, 0].tolist() == [7, 0]
    assert given[0, 0] == 1


class TwoKernels(torch.nn.Module):
    """Autograd gives both kernels one tensor as their gradient."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = (torch.nn.Parameter(torch.eye(width) / n) for n in (2, 3))

    def forward(self, x):
        return x @ (self.first + self.second)


def test_a_step_in_the_memory_of_a_shared_gradient_changes_no_bit_and_no_state():
    process, clients = fed_avg(torch_model(512, TwoKernels(512))), clients_of(512)
    state = process.initialize()
    with running():
        found = process.next(state, clients)
    fc.testing.assert_values_equal(state, process.initialize())
    with running(fuse=False):
        fc.testing.assert_values_equal(found, process.next(state, clients))
