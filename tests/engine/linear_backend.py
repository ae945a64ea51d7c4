"""A kind of leaf from outside the package, written with public names alone."""

import numpy as np

import fedcontract as fc

F32 = fc.TensorType(np.float32)


class LinearLeaf(fc.framework.Leaf):
    """Weighted sums of float32 scalars. The payload has a row of weights for each result."""

    kind = "linear"

    def matrix(self):
        signature = self.type_signature
        shape = [len(fc.framework.part_types(x)) for x in (signature.result, signature.parameter)]
        return np.frombuffer(self.payload, "<f4").reshape(shape)

    def verify(self):
        if set(fc.framework.part_types(fc.StructType(self.type_signature.children()))) != {F32}:
            raise TypeError(f"{self.name} must map float32 scalars.")
        self.matrix()

    def ops(self):
        return {"linear:product": "pure"}

    def unread_parts(self):
        return np.flatnonzero(~self.matrix().any(0)).tolist()

    def run(self, parts, seed):
        if np.isinf(parts).any():
            raise ValueError("An infinite term.")
        return [np.asarray(x) for x in self.matrix() @ np.stack(parts)]


class Linear(fc.framework.Backend):
    kind, leaf = "linear", LinearLeaf

    def trace(self, definition):
        units = np.eye(len(fc.framework.part_types(definition.parameter)), dtype="<f4")
        rows = definition.call(fc.framework.in_containers(definition.parameter, units))
        result = fc.arrays.map_structure(lambda _: F32, rows)
        payload = np.stack(fc.arrays.flatten(rows)).tobytes()
        return self.load(definition.name, fc.FunctionType(definition.parameter, result), payload)

    def load(self, name, type_signature, payload):
        return self.leaf(name, type_signature, payload)


def registered(kind, leaf_parts=(), **backend_parts):
    """A variant of `Linear`. As in a notebook, no other process can import its classes."""
    leaf = type("Leaf", (LinearLeaf,), {"kind": kind, **dict(leaf_parts)})
    backend = type("Backend", (Linear,), {"kind": kind, "leaf": leaf, **backend_parts})()
    fc.framework.register_backend(backend)
    return backend


ROW = {"assets": np.float32, "debts": np.float32, "age": np.float32}
DATA = {
    "north": {"assets": 5.0, "debts": 1.0, "age": 30.0},
    "south": {"assets": 9.0, "debts": 2.0, "age": 40.0},
}


def contract(backend, after=lambda x: x):
    @backend.computation(ROW)
    def worth(row):
        return {"net": row["assets"] - 2 * row["debts"]}

    @fc.federated_computation(fc.FederatedType(ROW, fc.CLIENTS))
    def total(rows):
        return fc.federated_sum(fc.federated_map(after, fc.federated_map(worth, rows)["net"]))

    return total
