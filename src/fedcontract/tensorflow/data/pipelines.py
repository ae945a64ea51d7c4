"""What the steps of a `tf.data` pipeline say about its elements, before any is read.

TensorFlow has no public view of a pipeline short of serializing it with all its data, so this reads
its Python objects. A step of a class that is not known makes the whole pipeline unknown.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.batch_op import _BatchDataset, _ParallelBatchDataset
from tensorflow.python.data.ops.cache_op import CacheDataset
from tensorflow.python.data.ops.concatenate_op import _ConcatenateDataset
from tensorflow.python.data.ops.dataset_ops import _OptionsDataset
from tensorflow.python.data.ops.filter_op import _FilterDataset
from tensorflow.python.data.ops.from_tensor_slices_op import _TensorSliceDataset
from tensorflow.python.data.ops.from_tensors_op import _TensorDataset
from tensorflow.python.data.ops.map_op import _MapDataset, _ParallelMapDataset
from tensorflow.python.data.ops.padded_batch_op import _PaddedBatchDataset
from tensorflow.python.data.ops.prefetch_op import _PrefetchDataset
from tensorflow.python.data.ops.range_op import _RangeDataset
from tensorflow.python.data.ops.repeat_op import _RepeatDataset
from tensorflow.python.data.ops.shard_op import _ShardDataset
from tensorflow.python.data.ops.shuffle_op import _ShuffleDataset
from tensorflow.python.data.ops.skip_op import _SkipDataset
from tensorflow.python.data.ops.take_op import _TakeDataset
from tensorflow.python.data.ops.unbatch_op import _UnbatchDataset
from tensorflow.python.data.ops.zip_op import _ZipDataset

from fedcontract.tensorflow.stored import graphs
from fedcontract.tensorflow.stored.ops import REACH
from fedcontract.types.parts import Array, Rows

# More row numbers than this, for one client, are no longer small beside the rows themselves.
_MOST_ROWS = 2**20
_ENDLESS = 2**62

PREFETCH = _PrefetchDataset
MAP = (_MapDataset, _ParallelMapDataset)
BATCH = (_BatchDataset, _ParallelBatchDataset)
# The steps that select elements by a count, and their ops.
PICKING = {
    _TakeDataset: tf.raw_ops.TakeDataset,
    _SkipDataset: tf.raw_ops.SkipDataset,
    _RepeatDataset: tf.raw_ops.RepeatDataset,
}
_REPEATABLE = (
    *MAP,
    *BATCH,
    *PICKING,
    *(_RangeDataset, _TensorDataset, _TensorSliceDataset),
    *(_ConcatenateDataset, _ShardDataset, _ZipDataset),
    *(_FilterDataset, _PaddedBatchDataset, _UnbatchDataset),
)


@attrs.frozen
class Outline:
    """A pipeline in memory whose only state is that of its shuffles.

    `batch_size` is that of its last batching step, or 0. `functions` counts those of its `map`s and
    the like, but for those in a trace that all clients share. `may_stay` says whether the
    functions of such traces may be left in memory.
    """

    batch_size: int = 0
    functions: int = 0
    may_stay: bool = True

    def after(self, earlier: Outline) -> Outline:
        """The outline of these steps, when they read from `earlier`."""
        return Outline(
            self.batch_size or earlier.batch_size,
            self.functions + earlier.functions,
            self.may_stay and earlier.may_stay,
        )


@attrs.frozen(eq=False)
class Traced:
    """What is known of a dataset that a traced function returned, and so shows no steps.

    The dataset has it as `traced_steps`. `variant` gives the same elements, and is cheaper to open.
    """

    outline: Outline
    variant: tf.Tensor


def trace_of(step: Any) -> Traced | None:
    """What is known of the steps that a dataset hides."""
    return getattr(step, "traced_steps", None)


def as_rows(dataset: tf.data.Dataset) -> Rows | None:
    """The components as views of the dataset's own tensors, if it only batches slices of them."""
    batching = _source(dataset)
    if type(batching) not in BATCH:
        return None
    slicing, size = _source(batching._input_dataset), int(batching._batch_size)
    if type(slicing) is not _TensorSliceDataset or not all(map(_is_viewable, slicing._tensors)):
        return None
    examples = _selected(batching._input_dataset, len(slicing._tensors[0]))
    whole, rest = divmod(examples.count, size)
    batches = _selected(dataset, whole + bool(rest and not batching._drop_remainder))
    if batches.count * min(size, examples.count) > _MOST_ROWS:
        return None
    starts = batches.locate(np.arange(batches.count, dtype=np.int64)) * size
    sizes = np.minimum(examples.count - starts, size)
    stops = sizes.cumsum()
    rows = examples.locate(np.arange(sizes.sum()) + np.repeat(starts - stops + sizes, sizes))
    first, last = (rows.min(), rows.max() + 1) if rows.size else (0, 0)
    columns = [np.asarray(memoryview(tensor))[first:last] for tensor in slicing._tensors]
    order = None if (np.diff(rows) == 1).all() else rows - first
    return Rows(columns, order, np.stack([stops - sizes, stops], 1), size)


def is_repeatable(dataset: tf.data.Dataset) -> bool:
    """Whether every pass gives the same elements, comes to an end, and does nothing else."""
    steps = steps_of(dataset)
    if not is_plain(dataset) or not all(map(_has_pure_functions, steps)):
        return False
    is_endless = any(type(step) is _RepeatDataset and step._count < 0 for step in steps)
    return not is_endless or int(dataset.cardinality()) >= 0


def is_plain(dataset: tf.data.Dataset) -> bool:
    """Whether all steps are of classes that give the same elements in every pass."""
    return all(_is_transparent(step) or type(step) in _REPEATABLE for step in steps_of(dataset))


def outline(dataset: tf.data.Dataset) -> Outline | None:
    """The outline of a pipeline that has one. Its tensors may be symbolic."""
    found = Outline()
    for step in steps_of(dataset):
        if (own := _outline_of_step(step)) is None:
            return None
        found = found.after(own)
    return found


def seeded_shuffles(dataset: tf.data.Dataset) -> list[Any]:
    """The steps that shuffle with a seed, and the results of traces that may hide such a step."""
    return list(filter(_may_shuffle_with_seed, steps_of(dataset)))


def is_native(dtype: tf.DType) -> bool:
    """Whether NumPy can view the memory of such a tensor."""
    # bfloat16 has no buffer to view, and NumPy does not count it among these kinds.
    return bool(dtype.is_numpy_compatible) and np.dtype(dtype.as_numpy_dtype).kind in "biuf"


def lean(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The dataset with no tuning, which would cost more than reading a client's data does."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def sliced_tensors(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """The tensors in memory from which a pipeline takes its elements."""
    sources = [x for x in steps_of(dataset) if type(x) in (_TensorSliceDataset, _TensorDataset)]
    return [tensor for source in sources for tensor in source._tensors]


def steps_of(dataset: tf.data.Dataset) -> list[Any]:
    """A dataset, and all those that it reads from."""
    steps = [dataset]
    for step in steps:
        steps += step._inputs()
    return steps


def _outline_of_step(step: Any) -> Outline | None:
    if (traced := trace_of(step)) is not None:
        return traced.outline
    # Options may ask for a rewrite that shuffles in another way, and only an iterator obeys them.
    is_known = _is_transparent(step) or type(step) in (*_REPEATABLE, _ShuffleDataset)
    if not is_known or type(step) is _OptionsDataset or not _has_pure_functions(step):
        return None
    size = tf.get_static_value(step._batch_size) if hasattr(step, "_batch_size") else 0
    return None if size is None else Outline(int(size), len(step._functions()))


@attrs.frozen
class _Selection:
    """`count` of a source's elements. `locate` turns positions among them into the source's."""

    count: int
    locate: Callable[[Array], Array]


def _source(step: Any) -> Any:
    """The last step of a pipeline that does more than select among its input's elements."""
    picks = type(step) in PICKING
    return _source(step._input_dataset) if picks or _is_transparent(step) else step


def _selected(step: Any, available: int) -> _Selection:
    """The elements that a step selects, given the number of elements in its `_source`."""
    if step is _source(step):
        return _Selection(available, lambda at: at)
    inner = _selected(step._input_dataset, available)
    if _is_transparent(step):
        return inner
    number = int(step._count) if int(step._count) >= 0 else _ENDLESS
    if type(step) is _TakeDataset:
        return _Selection(min(inner.count, number), inner.locate)
    if type(step) is _SkipDataset:
        return _Selection(max(inner.count - number, 0), lambda at: inner.locate(at + number))
    return _Selection(
        min(inner.count * number, _ENDLESS), lambda at: inner.locate(at % max(inner.count, 1))
    )


def _is_transparent(step: Any) -> bool:
    if type(step) is CacheDataset:
        return bool(tf.get_static_value(step._filename) == b"")
    return type(step) in (_PrefetchDataset, _OptionsDataset)


def _may_shuffle_with_seed(step: Any) -> bool:
    if type(step) is _ShuffleDataset:
        return any(tf.get_static_value(seed) != 0 for seed in (step._seed, step._seed2))
    return hasattr(step, "traced_by")


def _is_viewable(tensor: tf.Tensor) -> bool:
    return is_native(tensor.dtype) and "CPU" in tensor.backing_device


def _has_pure_functions(step: Any) -> bool:
    return all(_is_pure(wrapper.function.graph) for wrapper in step._functions())


def _is_pure(graph: tf.Graph) -> bool:
    # Random numbers, variables and tables are stateful. Reading a file, oddly, is not.
    if any(operation.op_def.is_stateful for operation in graph.get_operations()):
        return False
    return all(REACH.get(node.op) == "pure" for node in graphs.all_nodes(graph.as_graph_def()))
