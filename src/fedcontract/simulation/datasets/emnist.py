"""Federated EMNIST: handwritten characters, with a client for each writer."""

from __future__ import annotations

from fedcontract.data.client_data import ClientData
from fedcontract.data.files import PathLike
from fedcontract.simulation.datasets.downloads import load_splits

__all__ = ["load_data"]


def load_data(
    only_digits: bool = True, cache_dir: PathLike | None = None
) -> tuple[ClientData, ClientData]:
    """The writers' training and test examples: 10 digits, or 62 digits and letters.

    An element has an int32 `label` and float32 `pixels` of 28 by 28, from 0 (ink) to 1 (paper).
    """
    import tensorflow as tf

    specs = {"label": tf.TensorSpec([], tf.int32), "pixels": tf.TensorSpec([28, 28], tf.float32)}
    return load_splits(
        "emnist_all.sqlite", cache_dir, specs, "digits_only_" if only_digits else "all_"
    )
