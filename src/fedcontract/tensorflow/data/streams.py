"""Sequences inside a graph. One that is held in tensors becomes a dataset only if a leaf asks."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import tensorflow as tf

from fedcontract.tensorflow.data.datasets import Reading, to_variant, unconverted
from fedcontract.tensorflow.data.pipelines import lean
from fedcontract.tensorflow.specs import shaped

Tensors = Sequence[tf.Tensor]
Body = Callable[..., Tensors]


def _loop(
    proceed: Callable[..., Any], advance: Body, start: Sequence[Any], shapes: Sequence[Any]
) -> list[Any]:
    """A while loop whose turns run one after another, so that only one turn's memory is held."""
    return list(
        tf.while_loop(
            proceed,
            lambda *state: list(advance(*state)),
            list(start),
            shape_invariants=[tf.TensorShape(shape) for shape in shapes],
            parallel_iterations=1,
        )
    )


class Stream(abc.ABC):
    """A sequence whose elements are lists of tensors. An index is an int64 scalar."""

    @abc.abstractmethod
    def fold(self, carried: Tensors, shapes: Sequence[Any], body: Body) -> Tensors:
        """Loop over the elements: `body(index, *element, *carried)` gives the next carried."""

    @abc.abstractmethod
    def transform(self, body: Body) -> Stream:
        """The sequence of `body(index, *element)`."""

    @abc.abstractmethod
    def variant(self) -> tf.Tensor:
        """The sequence as a leaf takes it."""


@attrs.frozen(eq=False)
class Indexed(Stream):
    """A sequence of known length, whose elements can be had in any order."""

    count: tf.Tensor
    element_at: Callable[[tf.Tensor], Tensors]

    def fold(self, carried: Tensors, shapes: Sequence[Any], body: Body) -> Tensors:
        return _loop(
            lambda index, *_: index < self.count,
            lambda index, *state: [index + 1, *body(index, *self.element_at(index), *state)],
            [tf.constant(0, tf.int64), *carried],
            [[], *shapes],
        )[1:]

    def transform(self, body: Body) -> Stream:
        return Indexed(self.count, lambda index: body(index, *self.element_at(index)))

    def variant(self) -> tf.Tensor:
        element_at = unconverted(lambda index: tuple(self.element_at(index)))
        return tf.data.experimental.to_variant(tf.data.Dataset.range(self.count).map(element_at))


@attrs.frozen(eq=False)
class Iterated(Stream):
    """A sequence that is read from a dataset, with an optional function over its elements."""

    dataset: tf.data.Dataset
    reading: Reading
    convert: Body | None = None

    @staticmethod
    def of(variant: tf.Tensor, reading: Reading) -> Iterated:
        """The sequence in a dataset's variant tensor."""
        return Iterated(tf.data.experimental.from_variant(variant, reading.specs), reading)

    def _element(self, index: tf.Tensor, components: Any) -> Tensors:
        parts = self.reading.parts_of(components)
        return parts if self.convert is None else self.convert(index, *parts)

    def fold(self, carried: Tensors, shapes: Sequence[Any], body: Body) -> Tensors:
        # Opening a shuffle moves it on, so a pass must wait for the end of the one before it.
        graph = tf.compat.v1.get_default_graph()
        with tf.control_dependencies(getattr(graph, "end_of_last_pass", [])):
            iterator = iter(lean(self.dataset))

        def advance(_: tf.Tensor, index: tf.Tensor, *state: tf.Tensor) -> Tensors:
            def take_in() -> list[tf.Tensor]:
                return list(body(index, *self._element(index, element.get_value()), *state))

            element = iterator.get_next_as_optional()
            renewed = tf.nest.flatten(tf.cond(element.has_value(), take_in, lambda: list(state)))
            return [element.has_value(), index + 1, *map(shaped, renewed, shapes)]

        start = [tf.constant(True), tf.constant(0, tf.int64), *carried]
        more, _, *results = _loop(lambda more, *_: more, advance, start, [[], [], *shapes])
        graph.end_of_last_pass = [more]
        return results

    def transform(self, body: Body) -> Stream:
        def convert(index: tf.Tensor, *parts: tf.Tensor) -> Tensors:
            return body(index, *(parts if self.convert is None else self.convert(index, *parts)))

        return Iterated(self.dataset, self.reading, convert)

    def variant(self) -> tf.Tensor:
        if self.convert is None:
            return to_variant(self.dataset, self.reading)
        element = unconverted(lambda index, components: tuple(self._element(index, components)))
        return tf.data.experimental.to_variant(self.dataset.enumerate().map(element))
