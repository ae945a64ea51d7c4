"""One pass over each of several datasets, made by `tf.data` itself in a single call.

An iterator for each client costs more than training a small client, and XLA cannot read from one.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedcontract.compiler.profiling import section
from fedcontract.tensorflow.data import pipelines
from fedcontract.tensorflow.data.rebuilding import inline_maps, rebuilt
from fedcontract.tensorflow.specs import BUILDING, call, concrete
from fedcontract.types.parts import Array, Listed, Rows

BUDGET_BYTES = 2**27
# A call that optimizes its functions anew costs about as much as opening so many datasets.
_ENOUGH_DATASETS = 4

Specs = tuple[tf.TensorSpec, ...]


@attrs.frozen(eq=False)
class _Source:
    """A dataset of `count` batches, and whether its functions can be shared and left in memory."""

    variant: tf.Tensor
    count: int
    batch_size: int
    is_shareable: bool
    may_stay: bool


_sources: weakref.WeakKeyDictionary[Any, _Source | None] = weakref.WeakKeyDictionary()


def read(
    datasets: Sequence[tf.data.Dataset], specs: Specs, *, only_if_cheaper: bool
) -> list[Rows | Listed | None] | None:
    """The components of each dataset's batches. None leaves it to the caller to read them.

    A dataset that fails is left alone in that way, so that it fails where its client is named.
    """
    sources = list(itertools.takewhile(bool, map(_source, datasets)))
    if len(sources) < len(datasets) or not all(map(_has_rows, specs)):
        return None
    if only_if_cheaper and len(sources) < _ENOUGH_DATASETS:
        if not all(source.is_shareable for source in sources):
            return None
    count = sum(source.count for source in sources)
    width = specs[0].shape[0] or max(source.batch_size for source in sources)
    row_bytes = sum(spec.dtype.size * math.prod(spec.shape[1:]) for spec in specs)
    if not 0 < count * width * row_bytes <= BUDGET_BYTES:
        return None
    firsts = np.cumsum([0, *(source.count + 1 for source in sources)], dtype=np.int64)
    with BUILDING:
        reader = _reader(specs, all(source.may_stay for source in sources))
    try:
        with section("read datasets"), tf.device("CPU"):
            variants = tf.raw_ops.Pack(values=[source.variant for source in sources])
            tensors = call(reader, [variants, tf.constant(firsts)])
    except tf.errors.OpError:
        return None
    return _split([np.asarray(memoryview(x)) for x in tensors], firsts, specs, sources)


def _source(dataset: tf.data.Dataset) -> Any:
    if dataset not in _sources:
        _sources[dataset] = _new_source(dataset)
    return _sources[dataset]


def _new_source(dataset: tf.data.Dataset) -> _Source | None:
    outline = None if pipelines.is_plain(dataset) else pipelines.outline(dataset)
    if outline is None or not outline.batch_size:
        return None
    cheap = rebuilt(dataset)
    if (count := int(tf.raw_ops.DatasetCardinality(input_dataset=cheap.variant))) < 0:
        return None
    is_shareable = cheap.shareable == outline.functions
    may_stay = cheap.shared == outline.functions and outline.may_stay
    return _Source(cheap.variant, count, outline.batch_size, is_shareable, may_stay)


def _has_rows(spec: tf.TensorSpec) -> bool:
    if not (spec.shape.rank and spec.shape[1:].is_fully_defined() and all(spec.shape[1:])):
        return False
    return pipelines.is_native(spec.dtype)


@functools.lru_cache(maxsize=64)
def _reader(specs: Specs, keeps_functions: bool) -> Any:
    """A function that gives the batches' numbers, a matrix for each component, and the shapes.

    An error only leaves a gap in the numbers, since starting again would move on the shuffles of
    the other datasets. An empty batch follows each dataset, so that an error at its end shows too.
    """
    unconverted = tf.autograph.experimental.do_not_convert

    def flattened(number: tf.Tensor, batch: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        shapes = (tf.raw_ops.Shape(input=x) for x in batch)
        return number, *(tf.reshape(x, [-1]) for x in batch), *shapes

    def read_all(variants: tf.Tensor, firsts: tf.Tensor) -> Any:
        empty = tuple(tf.zeros([0, *spec.shape[1:]], spec.dtype) for spec in specs)
        end = tf.data.Dataset.from_tensors(empty)

        def opened(variant: tf.Tensor, first: tf.Tensor, stop: tf.Tensor) -> tf.data.Dataset:
            own = tf.data.experimental.from_variant(variant, specs)
            return tf.data.Dataset.zip(tf.data.Dataset.range(first, stop), own.concatenate(end))

        clients = tf.data.Dataset.from_tensor_slices((variants, firsts[:-1], firsts[1:]))
        batches = clients.flat_map(unconverted(opened)).ignore_errors()
        whole = pipelines.lean(batches.map(unconverted(flattened)).padded_batch(firsts[-1] + 1))
        inline_maps(whole)
        # With no iterator, the functions are optimized once, and stay until the process ends.
        return whole.get_single_element() if keeps_functions else iter(whole).get_next()

    return concrete(read_all, [tf.TensorSpec([None], tf.variant), tf.TensorSpec([None], tf.int64)])


def _split(
    arrays: Sequence[Array], firsts: Array, specs: Specs, sources: Sequence[_Source]
) -> list[Rows | Listed | None] | None:
    """Each source's batches, as views of the reader's arrays, if they are what was declared."""
    numbers, matrices, shapes = arrays[0], arrays[1 : 1 + len(specs)], arrays[1 + len(specs) :]
    edges, sizes = np.searchsorted(numbers, firsts), np.array([x[:, 0] for x in shapes], np.int64)
    ends = edges[1:] - 1
    if not all(map(_fit, (np.delete(x, ends, axis=0) for x in shapes), specs)):
        return None
    is_whole = (np.diff(edges) == np.diff(firsts)) & (sizes[0, ends] == 0)
    padded = [
        x.reshape(len(x), -1, *spec.shape[1:]) for x, spec in zip(matrices, specs, strict=True)
    ]
    are_rows = sizes.all(axis=0) & (sizes == sizes[0]).all(axis=0)
    width = padded[0].shape[1]
    starts, columns = width * np.arange(len(numbers)), [x.reshape(-1, *x.shape[2:]) for x in padded]
    bounds = np.stack([starts, starts + sizes[0]], 1)

    def batches(source: _Source, start: int, stop: int) -> Rows | Listed:
        if not are_rows[start:stop].all() or any(x.shape[1] != width for x in padded):
            own = enumerate(sizes.T[start:stop], start)
            return Listed([[x[at, :n] for x, n in zip(padded, ns, strict=True)] for at, ns in own])
        return Rows(
            [column[start * width : stop * width] for column in columns],
            None,
            bounds[start:stop] - start * width,
            specs[0].shape[0] or max(source.batch_size, width),
        )

    spans = zip(sources, edges[:-1].tolist(), ends.tolist(), strict=True)
    return [batches(*span) if whole else None for span, whole in zip(spans, is_whole, strict=True)]


def _fit(shapes: Array, spec: tf.TensorSpec) -> bool:
    """Whether these shapes are those of a spec, which a `map` may have set to anything."""
    return all(spec.shape.is_compatible_with(shape) for shape in set(map(tuple, shapes.tolist())))
