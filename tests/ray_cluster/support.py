"""What the tests of Ray share. Workers import this too, so it stays clear of TensorFlow."""

import contextlib
import os
import time

import numpy as np
import ray

import fedcontract as fc


def clients(member):
    return fc.FederatedType(member, fc.CLIENTS)


def on(executor, **options):
    return fc.framework.use_context(fc.framework.ExecutionContext(executor, **options))


@contextlib.contextmanager
def on_ray(client_resources=None, **options):
    """A new executor. By default it takes slots, because the shared executor has the CPUs."""
    executor = fc.backends.ray.RayFederatedExecutor(
        client_resources=client_resources or {"slot": 2}, **options
    )
    with contextlib.closing(executor), on(executor):
        yield executor


def each(function, member=np.int32, result=np.int32):
    """The computation that gives each client's result of a Python function."""
    leaf = fc.python_computation(function, member, result=result)
    return fc.federated_computation(lambda x: fc.federated_map(leaf, x), clients(member))


def summed(function, member=np.int32, result=np.int32):
    mapped = each(function, member, result)
    return fc.federated_computation(lambda x: fc.federated_sum(mapped(x)), clients(member))


def this_node():
    return ray.get_runtime_context().get_node_id()


def is_first(marker):
    """Whether no process has asked about this path before."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def wait_until(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := holds()):
        assert time.monotonic() < deadline, f"{holds} did not come true"
        time.sleep(0.02)
    return value


def meet(folder, count):
    """Wait until so many processes have come here, which makes a stage use that many workers."""
    (folder / str(os.getpid())).touch()
    wait_until(lambda: len(list(folder.iterdir())) >= count)


class Watched(fc.simulation.ClientData):
    """Other data, with a call to `before(client)` in whichever process opens a client."""

    def __init__(self, data, before):
        self._data, self._before = data, before

    client_ids = property(lambda self: self._data.client_ids)
    serializable_dataset_fn = property(lambda self: self._data.serializable_dataset_fn)
    element_type_structure = property(lambda self: self._data.element_type_structure)

    def batches_for_client(self, client_id, batch_size, **options):
        self._before(client_id)
        return self._data.batches_for_client(client_id, batch_size, **options)
