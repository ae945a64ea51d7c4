"""Shorthand that the engine's tests share."""

import hashlib

import numpy as np

import fedcontract as fc
from fedcontract.ir import computation_pb2 as pb

F32, I32 = np.float32, np.int32


def clients(member):
    return fc.FederatedType(member, fc.CLIENTS)


def server(member):
    return fc.FederatedType(member, fc.SERVER)


def run_on(executor, computation, *args, seed=0):
    try:
        return call_on(executor, computation, *args, seed=seed)
    finally:
        executor.close()


def saved(computation):
    return fc.framework.serialize_computation(computation).SerializeToString()


def reloaded(computation):
    return fc.framework.deserialize_computation(saved(computation))


def edited(computation, edit):
    """The computation's file after `edit(module)`, with a header that fits the new content."""
    message = fc.framework.serialize_computation(computation)
    module = pb.Module.FromString(message.module)
    edit(module)
    message.module = module.SerializeToString()
    message.module_size = len(message.module)
    message.module_sha256 = hashlib.sha256(message.module).digest()
    return message.SerializeToString()


def assert_same(got, expected, tolerance=0.0):
    """Assert that two results have the same structure, dtypes, shapes and values."""
    for one, other in zip(*map(fc.structure.flatten, (got, expected)), strict=True):
        if np.asarray(other).dtype.kind == "f":
            np.testing.assert_allclose(one, other, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(one, other, strict=True)
    fc.structure.map_structure(lambda *_: None, got, expected)


def mapped(leaf):
    """The computation that applies a local one at each client."""
    return fc.federated_computation(
        lambda values: fc.federated_map(leaf, values), clients(leaf.type_signature.parameter)
    )


def call_on(executor, computation, *args, seed=0):
    """Like `run_on`, but the executor stays open."""
    with fc.framework.use_context(fc.framework.ExecutionContext(executor, seed=seed)):
        return computation(*args)
