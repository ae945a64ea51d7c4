"""The values of a group of clients. One that all of them share is never copied."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor

from fedcontract.torch import devices
from fedcontract.torch.tensors import CPU, to_array, to_tensor


@attrs.frozen(eq=False)
class Lanes:
    """A value for each of several clients.

    `rows` is a tensor whose first axis is the lanes, or an array if it is best kept on the host,
    as seeds and counts are. Sequences, and tensors of different shapes, are in a list.
    """

    rows: Any

    @property
    def is_stacked(self) -> bool:
        """Whether one op can take all lanes."""
        return not isinstance(self.rows, list)


class Place(NamedTuple):
    """Where a client's values are: in one lane of those of a group."""

    values: Sequence[Any]
    lane: int


def upload(array: Any) -> Tensor:
    """A tensor in place of an array. The copy does not wait for the device's queued work."""
    if isinstance(array, Tensor):
        return array
    return to_tensor(array, CPU).to(devices.device(), non_blocking=True)


def uploaded(value: Any) -> Any:
    """Lanes with their rows on the device. Any other value stays where it is."""
    return Lanes(upload(value.rows)) if type(value) is Lanes else value


def download(value: Any) -> Any:
    """An array in place of a tensor, laid out as usual, since NumPy's sums depend on that."""
    return to_array(value.contiguous()) if type(value) is Tensor else value


def stacked(members: Sequence[Any]) -> Any:
    """The value of a group, from that of each client."""
    if len(members) == 1:
        return _placed(members[0], 0)
    shape = getattr(members[0], "shape", None)
    if shape is None or any(member.shape != shape for member in members):
        return Lanes(list(members))
    if Tensor in map(type, members):
        return Lanes(torch.stack(list(map(upload, members))))
    return Lanes(_placed(np.stack(members), 1))


def member(value: Any, lane: int) -> Any:
    """One client's value."""
    if type(value) is not Lanes:
        return value
    return value.rows[lane, ...] if value.is_stacked else _placed(value.rows[lane], 0)


def downloaded_members(value: Any, count: int) -> list[Any]:
    """Each client's value. A client that keeps its own does not keep the others' in memory."""
    if type(value) is not Lanes:
        return [download(value)] * count
    if not value.is_stacked:
        return list(map(download, value.rows))
    rows = download(value.rows)
    return [rows[lane, ...].copy() for lane in range(count)]


def picked(values: Sequence[Any], lanes: Sequence[int]) -> list[Any]:
    """The values of some of a group's clients."""
    return gathered([Place(values, lane) for lane in lanes])


def gathered(places: Sequence[Place], *, copy: bool = False) -> list[Any]:
    """The values of a new group. Unless `copy`, they may be views of larger tensors."""
    if len(places) == 1:
        own = [member(value, places[0].lane) for value in places[0].values]
        pairs = zip(own, places[0].values, strict=True)
        return [x.clone() if copy and x is not old and type(x) is Tensor else x for x, old in pairs]
    groups, spans = list[Sequence[Any]](), list[range]()
    for values, lane in places:
        if groups and groups[-1] is values and spans[-1].stop == lane:
            spans[-1] = range(spans[-1].start, lane + 1)
        else:
            groups.append(values)
            spans.append(range(lane, lane + 1))
    return [_joined(sources, spans, copy) for sources in zip(*groups, strict=True)]


def rows_of(value: Any, span: range) -> Any:
    """A tensor or an array with a row for each of these lanes. Nothing is copied."""
    if type(value) is Lanes:
        return value.rows if len(span) == len(value.rows) else value.rows[span.start : span.stop]
    shape = len(span), *value.shape
    return value.expand(shape) if type(value) is Tensor else np.broadcast_to(value, shape)


def _joined(sources: Sequence[Any], spans: Sequence[range], copy: bool) -> Any:
    if type(sources[0]) is not Lanes and all(source is sources[0] for source in sources):
        return sources[0]
    pairs, shapes = list(zip(sources, spans, strict=True)), set(map(_shape, sources))
    if None in shapes or len(shapes) > 1:
        return stacked([_unplaced(source, lane) for source, span in pairs for lane in span])
    blocks = [rows_of(*pair) for pair in pairs]
    if len(blocks) == 1 and not copy:
        return Lanes(blocks[0])
    if Tensor in map(type, blocks):
        return Lanes(torch.cat(list(map(upload, blocks))))
    return Lanes(np.concatenate(blocks))


def _unplaced(value: Any, lane: int) -> Any:
    """Like `member`, but an array stays one, so that a group's arrays are uploaded together."""
    return (
        value.rows[lane] if type(value) is Lanes and not value.is_stacked else member(value, lane)
    )


def _shape(value: Any) -> tuple[int, ...] | None:
    """The shape that each client's value has, if there is one."""
    if type(value) is Lanes:
        return tuple(value.rows.shape[1:]) if value.is_stacked else None
    return tuple(value.shape) if hasattr(value, "shape") else None


def _placed(part: Any, lane_axes: int) -> Any:
    """Numbers go to the device, unless each client has only a scalar."""
    is_moved = isinstance(part, np.ndarray) and part.ndim > lane_axes and part.dtype != object
    return upload(part) if is_moved else part
