"""Shakespeare's plays, with a client for each speaking part."""

from __future__ import annotations

from fedcontract.data.client_data import ClientData
from fedcontract.data.files import PathLike
from fedcontract.data.sql import load_and_parse_sql_client_data
from fedcontract.simulation.datasets.downloads import cached_database

__all__ = ["load_data"]


def load_data(cache_dir: PathLike | None = None) -> tuple[ClientData, ClientData]:
    """The parts' training and test examples.

    An element has a string `snippets`: lines that the character speaks in a row.
    """
    import tensorflow as tf

    path = cached_database("shakespeare.sqlite", cache_dir)
    specs = {"snippets": tf.TensorSpec([], tf.string)}
    return (
        load_and_parse_sql_client_data(path, specs, "train"),
        load_and_parse_sql_client_data(path, specs, "test"),
    )
