"""A copy of a dataset that gives its elements in a fixed order."""

from __future__ import annotations

import tensorflow as tf

from fedcontract.tensorflow.data import pipelines
from fedcontract.tensorflow.stored import graphs

_WITH_STATE = ("ShuffleDataset", "ShuffleAndRepeatDataset", "CacheDataset")


def unshuffled(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The pipeline without its shuffles and caches, and with no seed on its random ops.

    Reading the original would move a seeded shuffle on by one pass. One that TensorFlow cannot
    copy, such as a generator's, is returned itself.
    """
    if pipelines.is_repeatable(dataset):
        return dataset
    try:
        graph = graphs.of_dataset(tf.data.experimental.to_variant(dataset))
    except tf.errors.OpError:
        return dataset
    for node in graph.node:
        if node.op.startswith(_WITH_STATE):
            node.CopyFrom(graphs.NodeDef(name=node.name, op="Identity", input=node.input[:1]))
            node.attr["T"].type = tf.variant.as_datatype_enum
    (returned,) = (node.name for node in graph.node if node.op == "_Retval")
    graph, _ = graphs.canonical(graph, {returned: "dataset"})
    copy = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(copy, dataset.element_spec)
