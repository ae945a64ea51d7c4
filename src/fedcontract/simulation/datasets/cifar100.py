"""CIFAR-100, divided among clients that each favour a few classes."""

from __future__ import annotations

from fedcontract.data.client_data import ClientData
from fedcontract.data.files import PathLike
from fedcontract.simulation.datasets.downloads import load_splits

__all__ = ["load_data"]


def load_data(cache_dir: PathLike | None = None) -> tuple[ClientData, ClientData]:
    """The 500 training clients and the 100 test clients.

    An element has an int64 `coarse_label`, a uint8 `image` of 32 by 32 by 3, and an int64 `label`.
    """
    import tensorflow as tf

    specs = {
        "coarse_label": tf.TensorSpec([], tf.int64),
        "image": tf.TensorSpec([32, 32, 3], tf.uint8),
        "label": tf.TensorSpec([], tf.int64),
    }
    return load_splits("cifar100.sqlite", cache_dir, specs)
