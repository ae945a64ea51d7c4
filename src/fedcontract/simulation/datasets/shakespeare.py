"""Shakespeare's plays, with a client for each speaking part."""

from __future__ import annotations

from fedcontract.data.client_data import ClientData
from fedcontract.data.files import PathLike
from fedcontract.simulation.datasets.downloads import load_splits

__all__ = ["load_data"]


def load_data(cache_dir: PathLike | None = None) -> tuple[ClientData, ClientData]:
    """The training and test examples of each speaking part.

    An element has a string `snippets`: lines that the character speaks in a row.
    """
    import tensorflow as tf

    specs = {"snippets": tf.TensorSpec([], tf.string)}
    return load_splits("shakespeare.sqlite", cache_dir, specs)
