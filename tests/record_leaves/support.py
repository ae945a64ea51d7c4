"""A leaf's results for many records at once, beside those for one record at a time."""

import numpy as np

import fedcontract as fc
from fedcontract.ir.shares import dense
from fedcontract.learning.models.examples import example_gradient

COUNT = 8
SEEDS = np.arange(COUNT, dtype=np.int64) * 7919
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(COUNT, 2, 3)).astype(np.float32)
W = RANDOM.normal(size=(3, 3)).astype(np.float32)
LABELS = np.arange(COUNT, dtype=np.int32) % 3
TYPES = fc.TensorType(np.float32, [3, 3]), fc.TensorType(np.float32, [2, 3]), np.int32


def loaded(computation):
    return fc.framework.deserialize_computation(fc.framework.serialize_computation(computation))


def mapped(computation, shared, columns, rows=None):
    varying = (False,) * len(shared) + (True,) * len(columns)
    rows = np.arange(COUNT) if rows is None else np.array(rows)
    return computation.body.for_records(varying, COUNT)([*shared, *columns], SEEDS, rows)


def assert_as_alone(computation, shared, columns):
    """Check each record's results, and return them as the leaf gave them."""
    found = mapped(computation, shared, columns)
    for at in range(COUNT):
        alone = computation.body.run([*shared, *(x[at, ...] for x in columns)], SEEDS[at, ...])
        for position, (shares, expected) in enumerate(zip(found, alone, strict=True)):
            actual, where = dense(shares)[at], f"result {position} of record {at}"
            np.testing.assert_allclose(actual, expected, 1e-5, 1e-5, err_msg=where, strict=True)
    return found


def gradient_and_weights(model):
    local = fc.learning.blocks.local_model(model)
    return example_gradient(local), local.initial_weights


def noisy_sum(gradient, weights, examples, executor):
    """The sum of the clipped gradients, under the same noise and seeds on each executor."""
    weights_type, example_type = gradient.type_signature.parameter.children()

    @fc.federated_computation(weights_type, fc.SequenceType(example_type))
    def total(weights, records):
        return fc.sequence_record_sum(
            records, lambda x: gradient(weights, x), clip=1.0, noise_multiplier=1e-3
        )

    with fc.framework.use_context(fc.framework.ExecutionContext(executor, seed=0, noise_key=0)):
        return np.concatenate([x.ravel() for x in loaded(total)(weights, examples)])
