"""Which line of the user's code made a node of a stored graph."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from fedcontract.tensorflow.leaf import TensorFlowLeaf
from fedcontract.tensorflow.stored.graphs import Place
from fedcontract.types.source import Source, is_library_file

_is_library_file = functools.lru_cache(maxsize=1024)(is_library_file)


def line_of_node(
    graph: Any, places: Mapping[str, Sequence[Place]], nested: Sequence[TensorFlowLeaf], node: str
) -> Source | None:
    """The line that made a node, or else one that calls it. `graph` is the one that was traced."""
    lines = (_line_at(graph, nested, *place) for place in places.get(node, ()))
    return next(filter(None, lines), None)


def _line_at(
    graph: Any, nested: Sequence[TensorFlowLeaf], function: str, name: str
) -> Source | None:
    for leaf in nested:
        if leaf.tag in function:
            return leaf.line_in(name)
    traced = graph._get_function(function) if function else None
    try:
        frames = (traced.graph if traced else graph).get_operation_by_name(name).traceback
    except (KeyError, AttributeError):  # The node was added after tracing.
        return None
    own = [frame for frame in frames or () if not _is_library_file(frame.filename)]
    return Source(own[-1].filename, own[-1].lineno) if own else None
