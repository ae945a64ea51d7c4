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
    """A dataset of `count` batches, and whether other clients' can and do use its functions."""

    variant: tf.Tensor
    count: int
    batch_size: int
    is_shareable: bool
    is_shared: bool


_sources: weakref.WeakKeyDictionary[Any, _Source | None] = weakref.WeakKeyDictionary()


def read(
    datasets: Sequence[tf.data.Dataset], specs: Specs, *, only_if_cheaper: bool
) -> list[Rows | Listed] | None:
    """The components of each dataset's batches. None leaves it to the caller to read them.

    A dataset that fails is left too, so that it fails where its client is named.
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
    with BUILDING:
        reader = _reader(specs, all(source.is_shared for source in sources))
    try:
        with section("read datasets"), tf.device("CPU"):
            variants = tf.raw_ops.Pack(values=[source.variant for source in sources])
            tensors = call(reader, [variants, tf.constant(count + 1, tf.int64)])
    except tf.errors.OpError:
        return None
    arrays = [np.asarray(memoryview(tensor)) for tensor in tensors]
    return _split(arrays[: len(specs)], arrays[len(specs) :], specs, sources)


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
    sharing = cheap.shareable == outline.functions, cheap.shared == outline.functions
    return _Source(cheap.variant, count, outline.batch_size, *sharing)


def _has_rows(spec: tf.TensorSpec) -> bool:
    if not (spec.shape.rank and spec.shape[1:].is_fully_defined() and all(spec.shape[1:])):
        return False
    return pipelines.is_native(spec.dtype)


@functools.lru_cache(maxsize=64)
def _reader(specs: Specs, keeps_functions: bool) -> Any:
    """A function that gives each component's batches as rows of a matrix, and then their shapes."""
    unconverted = tf.autograph.experimental.do_not_convert

    def opened(variant: tf.Tensor) -> tf.data.Dataset:
        return tf.data.experimental.from_variant(variant, specs)

    def flattened(*batch: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return *(tf.reshape(x, [-1]) for x in batch), *(tf.raw_ops.Shape(input=x) for x in batch)

    def read_all(variants: tf.Tensor, most: tf.Tensor) -> Any:
        batches = tf.data.Dataset.from_tensor_slices(variants).flat_map(unconverted(opened))
        whole = pipelines.lean(batches.map(unconverted(flattened)).padded_batch(most))
        inline_maps(whole)
        # With no iterator, the functions are optimized once, and stay until the process ends.
        return whole.get_single_element() if keeps_functions else iter(whole).get_next()

    return concrete(read_all, [tf.TensorSpec([None], tf.variant), tf.TensorSpec([], tf.int64)])


def _split(
    matrices: Sequence[Array], shapes: Sequence[Array], specs: Specs, sources: Sequence[_Source]
) -> list[Rows | Listed] | None:
    """Each source's batches, as views of the matrices. None if they are not what was declared."""
    ends = np.cumsum([0, *(source.count for source in sources)]).tolist()
    if len(shapes[0]) != ends[-1] or not all(map(_fit, shapes, specs)):
        return None
    padded = [
        x.reshape(len(x), -1, *spec.shape[1:]) for x, spec in zip(matrices, specs, strict=True)
    ]
    sizes, spans = np.array([x[:, 0] for x in shapes], np.int64), itertools.pairwise(ends)
    if not sizes.all() or (sizes != sizes[0]).any():
        batches = [
            [x[at, :n] for x, n in zip(padded, own, strict=True)] for at, own in enumerate(sizes.T)
        ]
        return [Listed(batches[start:stop]) for start, stop in spans]
    width = padded[0].shape[1]
    starts, columns = width * np.arange(ends[-1]), [x.reshape(-1, *x.shape[2:]) for x in padded]
    bounds = np.stack([starts, starts + sizes[0]], 1)
    return [
        Rows(
            [column[start * width : stop * width] for column in columns],
            None,
            bounds[start:stop] - start * width,
            specs[0].shape[0] or max(source.batch_size, width),
        )
        for (start, stop), source in zip(spans, sources, strict=True)
    ]


def _fit(shapes: Array, spec: tf.TensorSpec) -> bool:
    """Whether these shapes are those of a spec, which a `map` may have set to anything."""
    return all(spec.shape.is_compatible_with(shape) for shape in set(map(tuple, shapes.tolist())))
