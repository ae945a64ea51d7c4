"""Federated EMNIST: handwritten characters, with a client for each writer."""

from __future__ import annotations

from fedcontract.data.client_data import ClientData
from fedcontract.data.files import PathLike
from fedcontract.data.sql import load_and_parse_sql_client_data
from fedcontract.simulation.datasets.downloads import cached_database

__all__ = ["load_data"]


def load_data(
    only_digits: bool = True, cache_dir: PathLike | None = None
) -> tuple[ClientData, ClientData]:
    """The writers' training and test examples: 10 digits, or 62 digits and letters.

    An element has an int32 `label` and float32 `pixels` of 28 by 28, from 0 (ink) to 1 (paper).
    """
    import tensorflow as tf

    path = cached_database("emnist_all.sqlite", cache_dir)
    specs = {"label": tf.TensorSpec([], tf.int32), "pixels": tf.TensorSpec([28, 28], tf.float32)}
    subset = "digits_only" if only_digits else "all"
    return (
        load_and_parse_sql_client_data(path, specs, f"{subset}_train"),
        load_and_parse_sql_client_data(path, specs, f"{subset}_test"),
    )
