"""A broad program in NumPy and then in JAX, which ends at once if anything imports TensorFlow."""

import os
import sys
import threading
import traceback
from pathlib import Path


class Alarm:
    def find_spec(self, name, path=None, target=None):
        if name in ("tensorflow", "keras"):
            traceback.print_stack()
            os._exit(1)  # The library could catch an exception, and go on another way.


sys.meta_path.insert(0, Alarm())

import numpy as np  # noqa: E402
import scipy.sparse  # noqa: E402

import fedcontract as fc  # noqa: E402
from fedcontract.data.partitions import sparse_rows  # noqa: E402
from fedcontract.display.labels import label_counts, label_position  # noqa: E402
from fedcontract.learning import algorithms, metrics, optimizers  # noqa: E402
from fedcontract.simulation import datasets  # noqa: E402

FOLDER = Path(sys.argv[1])
X = np.random.default_rng(0).normal(size=(12, 2)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int64)
VECTORS = fc.FederatedType(fc.TensorType(np.float32, [2]), fc.CLIENTS)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def finalized(aggregate):
    totals = fc.FederatedType({"loss": [np.float32, np.float32]}, fc.CLIENTS)
    loss = fc.federated_computation(lambda reports: aggregate(reports).loss, totals)
    return loss([{"loss": [3.0, 1.0]}, {"loss": [5.0, 3.0]}])


def in_numpy():
    mean = {"loss": lambda sums: sums[0] / sums[1]}
    close(finalized(metrics.sum_then_finalize(mean)), 2)
    close(finalized(metrics.secure_sum_then_finalize(mean)), 2)

    @fc.federated_computation(fc.FederatedType(fc.SequenceType(np.float32), fc.CLIENTS))
    def squares(data):
        own = fc.federated_map(lambda xs: fc.sequence_sum(fc.sequence_map(abs_of, xs)), data)
        return fc.federated_aggregate(own, 0.0, lambda a, x: a + x, lambda a, b: a + b, abs_of)

    close(squares([[1.0, -2.0], [3.0]]), 6)
    fc.testing.assert_values_close(squares([[-1.0]]), np.float32(1))
    assert "<svg" in squares._repr_html_() and fc.audit.report(squares)._repr_html_()

    @fc.federated_computation(fc.FederatedType(fc.TensorType(np.int32, [2]), fc.CLIENTS))
    def selected(keys):
        last, rows = (fc.federated_value(x, fc.SERVER) for x in (11, X))
        own = fc.federated_select(keys, last, rows, lambda rows, key: rows[key])
        return fc.federated_sum(fc.federated_map(fc.sequence_sum, own))

    with fc.deploy.Server("127.0.0.1:0", insecure=True, contracts=[selected]) as server:
        site = {"address": server.address, "data": [0, 3], "client_id": "a", "insecure": True}
        threading.Thread(target=fc.deploy.run_client, kwargs=site, daemon=True).start()
        server.wait_for(1)
        close(selected(server.clients), X[0] + X[3])

    (table := FOLDER / "table.csv").write_text("site,x,y\na,1,0\na,2,1\nb,3,0\nb,4,1\n")
    rows = datasets.from_table(table, "site")
    listed = datasets.TestClientData({"a": {"x": [1.0], "y": [0]}, "b": {"x": [2.0], "y": [1]}})
    dealt = datasets.partition((X, Y), 3, "dirichlet")
    for data in (rows, rows.examples(["x"], "y"), listed, dealt):
        train, _ = datasets.ClientData.train_test_client_split(data, 1, seed=0)
        assert train._repr_html_() and train.batches_for_client(train.client_ids[0], 2) is not None
    assert label_counts(dealt, "0", label_position(dealt, None))  # What a plot of labels reads.

    kmeans = algorithms.build_fed_kmeans(2, (2,))
    points = datasets.partition(X, 2)
    fc.simulation.train(kmeans, points, rounds=1, progress=False, checkpoint_dir=FOLDER / "kmeans")


def with_a_large_sparse_matrix():
    count = 300_000  # 360 GB when dense.
    matrix = scipy.sparse.eye_array(count, dtype=np.float32)
    data = datasets.partition({"x": matrix, "y": np.arange(count)}, 2)

    def starts_on_the_diagonal(elements):
        first = next(iter(elements))
        return np.all(first["x"].argmax(-1) == first["y"])

    for own, rows in [
        (data.batches_for_client("1", 4, shuffle_seed=0), [None]),
        (data.sequence_for_client("1"), []),
    ]:
        x, y = fc.TensorType(np.float32, [*rows, count]), fc.TensorType(np.int32, rows)
        declared = fc.SequenceType({"y": y, "x": x})
        assert fc.python_computation(declared, result=np.bool_)(starts_on_the_diagonal)(own)


def abs_of(x):
    return fc.arrays.abs(x)


class SignDescent(optimizers.Optimizer):
    def initialize(self, specs):
        return {"learning_rate": 0.25}

    def next(self, state, weights, gradients):
        rate = state["learning_rate"]
        return state, fc.arrays.map_structure(
            lambda w, g: w - rate * fc.arrays.sign(g), weights, gradients
        )


in_numpy()
with_a_large_sparse_matrix()
assert "jax" not in sys.modules

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import optax  # noqa: E402

jax.config.update("jax_disable_most_optimizations", True)


class Optax(optimizers.Optimizer):
    inner = optax.adam(0.25)

    def initialize(self, specs):
        return self.inner.init(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), specs))

    def next(self, state, weights, gradients):
        updates, state = self.inner.update(gradients, state)
        return state, optax.apply_updates(weights, updates)


def in_jax():
    close(finalized(metrics.sum_then_finalize({"loss": lambda sums: jnp.sqrt(sums[1])})), 2)
    for function in (lambda x: x[1], lambda x: jnp.max(x)):
        total = fc.federated_computation(
            lambda x, function=function: fc.federated_sum(fc.federated_map(function, x)), VECTORS
        )
        close(total([[1.0, 2.0], [3.0, 4.0]]), 6)

    model = fc.learning.models.JaxModel(
        lambda params, batch: (batch[0] @ params["w"] - batch[1]) ** 2,
        {"w": np.zeros(2, np.float32)},
        (fc.TensorType(np.float32, [None, 2]), fc.TensorType(np.float32, [None])),
    )
    data = datasets.partition((X, X @ np.float32([1, -1])), 2)
    client = optimizers.schedule_learning_rate(SignDescent(), optax.cosine_decay_schedule(0.1, 9))
    process = algorithms.build_weighted_fed_avg(model, client, Optax())
    for rounds in (1, 2):  # The second run resumes the first.
        history = fc.simulation.train(
            process,
            data,
            rounds=rounds,
            batch_size=6,
            evaluation=algorithms.build_fed_eval(model),
            checkpoint_dir=FOLDER / "run",
            log_dir=FOLDER / "run",
            progress=False,
        )
        if rounds == 1:  # Adam's first step is as long as its rate.
            np.testing.assert_allclose(history.weights.trainable[0], [0.25, -0.25], rtol=1e-4)

    def trained(features):
        data = datasets.partition((features, X[:, 0]), 2)
        options = {"rounds": 2, "batch_size": 4, "epochs": 2, "progress": False}
        return fc.simulation.train(process, data, **options).weights.trainable[0]

    sparse_rows._MOST_DENSE_BYTES = 0
    close(trained(scipy.sparse.csr_array(X)), trained(X))
    assert history._repr_html_() and process._repr_html_()
    saved = fc.framework.serialize_computation(process.next)
    assert fc.audit.report(fc.framework.deserialize_computation(saved))._repr_html_()


in_jax()
print("done")
