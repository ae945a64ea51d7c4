"""The values that a CPU's kernels refuse, and a GPU's do not.

On a GPU, a bad index fails an assertion, which ends all of the process's work there. An integer
that is divided by zero gives a number. So the values are checked before such a kernel runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fedcontract.torch.stored import ops
from fedcontract.torch.stored.conditions import Given
from fedcontract.torch.stored.graphs import map_items
from fedcontract.torch.stored.ops import Op

# For some arguments of an op, which of their elements it can take.
Verdicts = Iterable[Tensor]


def applies_to(op: Op) -> bool:
    """Whether `verdicts` may have any."""
    if op.family in ("div", "divide"):
        return "rounding_mode" in op.parameters
    return op.family in _BOUNDS


def verdicts(op: Op, given: Given) -> Verdicts:
    """Tensors that are true throughout if an op can take these arguments."""
    return _BOUNDS[op.family](given)


def check(op: Op, given: Given) -> None:
    """Raise the error that a CPU would, if an op cannot take these arguments."""
    # Under `vmap`, this is one answer for all lanes.
    if not all(verdict._is_all_true() for verdict in verdicts(op, given)):
        ops.named(op.name).function(**map_items(_on_cpu, given))
        raise ValueError("A value is out of range.")


def _on_cpu(argument: Any) -> Any:
    return argument.detach().to("cpu", copy=True) if isinstance(argument, Tensor) else argument


def _within(values: Tensor, least: float, greatest: float) -> Tensor:
    return values.clamp(least, greatest) == values  # False for NaN.


def _indexes(indices: Tensor, size: int, *, from_end: bool = False) -> Tensor:
    if not size:
        return torch.zeros_like(indices, dtype=torch.bool)
    return _within(indices.long(), -size * from_end, size - 1)


def _size(tensor: Tensor, axis: int) -> int:
    return tensor.shape[axis] if tensor.ndim else 1


def _along_axis(given: Given, *, from_end: bool = False) -> Verdicts:
    yield _indexes(given["index"], _size(given["self"], given["dim"]), from_end=from_end)


def _labels(given: Given) -> Verdicts:
    scores, labels = given["self"], given["target"]
    if not labels.is_floating_point():
        is_class = _indexes(labels, _size(scores, int(scores.ndim > 1)))
        yield is_class | (labels.long() == given.get("ignore_index", 0))


def _subscripts(given: Given) -> Verdicts:
    axis = 0
    for index in given["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield _indexes(index, _size(given["self"], axis), from_end=True)
        axis += index.ndim if is_mask else 1


def _taken_along(given: Given) -> Verdicts:
    if given["dim"] is None:  # Along an axis, PyTorch takes each index modulo its size.
        yield _indexes(given["indices"], given["self"].numel())


def _classes(given: Given) -> Verdicts:
    count = given["num_classes"]
    yield given["self"] >= 0 if count == -1 else _indexes(given["self"], count)


def _enough_to_scatter(given: Given) -> Verdicts:
    yield (
        torch.ones_like(given["self"], dtype=torch.bool).logical_and(given["mask"]).sum()
        <= given["source"].numel()
    )


def _chances(given: Given) -> Verdicts:
    if isinstance(chances := given.get("p", given["self"]), Tensor):
        yield _within(chances, 0, 1)


def _distribution(given: Given) -> Verdicts:
    yield from (given["self"].isfinite(), given["self"] >= 0, given["self"].sum(-1) > 0)


def _divisor(given: Given) -> Verdicts:
    is_rounded = given.get("rounding_mode", True)
    if is_rounded and not torch.result_type(given["self"], given["other"]).is_floating_point:
        yield torch.as_tensor(given["other"]) != 0


_ALONG_AXIS = "gather index_add index_copy index_select scatter scatter_add scatter_reduce"
_BOUNDS: dict[str, Callable[[Given], Verdicts]] = {
    **dict.fromkeys(_ALONG_AXIS.split(), _along_axis),
    **dict.fromkeys(("cross_entropy_loss", "multi_margin_loss", "nll_loss_nd"), _labels),
    **dict.fromkeys(("index", "index_put"), _subscripts),
    **dict.fromkeys(("div", "divide", "floor_divide", "fmod", "remainder"), _divisor),
    "bernoulli": _chances,
    "binary_cross_entropy": lambda x: (_within(x[name], 0, 1) for name in ("self", "target")),
    "embedding": lambda x: [_indexes(x["indices"], len(x["weight"]))],
    "embedding_renorm": lambda x: [_indexes(x["indices"], len(x["self"]), from_end=True)],
    "index_fill": lambda x: _along_axis(x, from_end=True),
    "masked_scatter": _enough_to_scatter,
    "multinomial": _distribution,
    "one_hot": _classes,
    "poisson": lambda x: [x["self"] >= 0],
    "take": lambda x: [_indexes(x["index"], x["self"].numel(), from_end=True)],
    "take_along_dim": _taken_along,
}
