"""Small JAX models and clients, and a view of what the executor compiles and sends."""

import contextlib
import functools
import logging
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import fedcontract as fc
from fedcontract.jax import devices

BATCH = fc.TensorType(np.float32, [None, 3]), fc.TensorType(np.float32, [None])
SGD = fc.learning.optimizers.build_sgdm(0.1)


def squared_error(params, batch):
    x, y = batch
    error = x @ params["body"] + params["head"] - y
    return error**2, {"mae": jnp.abs(error)}


def linear_model():
    params = {"body": np.float32([0.5, -0.5, 0.25]), "head": 0.0}
    return fc.learning.models.JaxModel(squared_error, params, BATCH)


def examples(count, seed):
    x = np.random.default_rng(seed).normal(size=(count, 3)).astype(np.float32)
    return x, x @ np.float32([1, 2, 3]) + 1


def cohort(sizes, **options):
    """A client for each size, in batches of four."""
    return {
        f"site {at}": fc.simulation.batches(examples(size, at), 4, **options)
        for at, size in enumerate(sizes)
    }


@contextlib.contextmanager
def on(executor):
    """Run on an executor with fixed seeds and noise, and close it afterwards."""
    context = fc.framework.ExecutionContext(executor, seed=0, noise_key=0)
    with contextlib.closing(executor), fc.framework.use_context(context):
        yield


@contextlib.contextmanager
def quick_compilation():
    """These programs are tiny, so nearly all of a test's time would go into optimising them."""
    before = jax.config.read("jax_disable_most_optimizations")
    options = devices.compiler_options() | _older_emitters()
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        with mock.patch.object(devices, "compiler_options", return_value=options):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


@functools.cache
def _older_emitters():
    """The option for the code generator that takes half as long, while XLA still has it."""
    option = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(abs).lower(0).compile(option)
    except jax.errors.JaxRuntimeError:
        return {}
    return option


class FusionLog(logging.Handler):
    """What fusion logs inside a `with` block. Results alone cannot show which path ran."""

    def __enter__(self):
        self.text, self._logger = "", logging.getLogger("fedcontract")
        self._level = self._logger.level
        self._logger.setLevel(logging.DEBUG)
        self._logger.addHandler(self)
        return self

    def __exit__(self, *_):
        self._logger.removeHandler(self)
        self._logger.setLevel(self._level)

    def emit(self, record):
        if record.getMessage().startswith("fuse:"):
            self.text += record.getMessage() + "\n"

    @property
    def widths(self):
        """For each stage that was compiled, how many clients it trains at once."""
        return [int(width) for width in re.findall(r"(\d+) at once", self.text)]

    @property
    def sent(self):
        return sum(map(int, re.findall(r"sent (\d+) bytes", self.text)))

    @property
    def refusals(self):
        return re.findall(r"(?:because of|cannot build the stage:) (.*)", self.text)


@contextlib.contextmanager
def vectorized():
    """Run with `vmap`, and fail if any stage falls back to one client at a time."""
    with FusionLog() as log, on(fc.framework.LocalExecutor(vectorize=True)):
        yield log
    assert not log.refusals, log.refusals
    assert all(width > 1 for width in log.widths)


def output_of(*arguments):
    """What a Python process prints. It can import the tests' modules."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    finished = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr[-4000:]
    return finished.stdout
