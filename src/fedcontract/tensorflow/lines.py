"""Which line of the user's code made a node of a stored graph."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedcontract.tensorflow.leaf import TensorFlowLeaf
from fedcontract.tensorflow.stored.graphs import Place
from fedcontract.types.source import Source, is_library_file

_is_library_file = functools.lru_cache(maxsize=1024)(is_library_file)


class Lines(Mapping[str, Source | None]):
    """For each node, the line that made it, or else one that calls it, found on demand."""

    def __init__(
        self, graph: Any, places: Mapping[str, Sequence[Place]], nested: Sequence[TensorFlowLeaf]
    ) -> None:
        self._graph, self._places, self._nested = graph, places, nested

    def __getitem__(self, node: str) -> Source | None:
        return next(filter(None, map(self._line_at, self._places[node])), None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def _line_at(self, place: Place) -> Source | None:
        function, name = place
        for leaf in self._nested:
            if leaf.tag in function:
                return leaf.line_in(name)
        traced = self._graph._get_function(function) if function else None
        try:
            frames = (traced.graph if traced else self._graph).get_operation_by_name(name).traceback
        except (KeyError, AttributeError):  # The node was added after tracing.
            return None
        own = [frame for frame in frames or () if not _is_library_file(frame.filename)]
        return Source(own[-1].filename, own[-1].lineno) if own else None
