"""Watching the calls that a module and its loss make into PyTorch while they are traced."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedcontract.torch.tracing.stand_ins import refuse

_CLASSIFYING = (
    functional.cross_entropy,
    functional.nll_loss,
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
)
_BROADCASTING = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
)
_IGNORING = (functional.cross_entropy, functional.nll_loss)
_GLOBAL_POOLS: dict[Any, tuple[int, Callable[..., Any]]] = {
    functional.avg_pool1d: (1, functional.adaptive_avg_pool1d),
    functional.avg_pool2d: (2, functional.adaptive_avg_pool2d),
    functional.max_pool1d: (1, functional.adaptive_max_pool1d),
    functional.max_pool2d: (2, functional.adaptive_max_pool2d),
}
_SETTERS = ("__set__", "requires_grad_")
_WEIGHING = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)


class LossCall(NamedTuple):
    """A call of one of PyTorch's losses, with all its arguments by name."""

    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    result: torch.Tensor


class Watch(TorchFunctionMode):
    """Notes what PyTorch's losses are given.

    It also puts the `stand_ins` in place of the weights with those ids. A loss may hold a list of
    the parameters, as for a penalty, which would otherwise be constants with no gradient. One that
    is frozen during the pass, as by the module's own `train`, is detached while it is frozen.
    """

    def __init__(self, stand_ins: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins
        self._trained = {id(x) for x in stand_ins.values() if x.requires_grad}
        self._losses: list[LossCall] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _SETTERS:
            target = self._stand_ins.get(id(args[0]), args[0])
            return func(target, *self._replaced(tuple(args[1:])), **kwargs or {})
        args = self._replaced(tuple(args))
        kwargs = {name: self._replaced(x) for name, x in (kwargs or {}).items()}
        if func in _BROADCASTING:
            _check_same_rank(func, _by_name(func, args, kwargs))
        elif func in _WEIGHING and len(args) > 1:
            _check_same_dtype(func, *args[:2])
        elif func in _GLOBAL_POOLS and _is_global(_GLOBAL_POOLS[func][0], *args, **kwargs):
            return _GLOBAL_POOLS[func][1](args[0], 1)
        result = func(*args, **kwargs)
        if func in _CLASSIFYING or func in _BROADCASTING:
            arguments = _by_name(func, args, kwargs)
            if func in _IGNORING:
                result = _zero_without_labels(result, arguments)
            self._losses.append(LossCall(func, arguments, result))
        return result

    def take_losses(self) -> list[LossCall]:
        """The calls of PyTorch's losses since this was last asked."""
        losses, self._losses = self._losses, []
        return losses

    def _replaced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replaced, value))
        value = self._stand_ins.get(id(value), value)
        return value.detach() if id(value) in self._trained and not value.requires_grad else value


def is_classifying(call: LossCall) -> bool:
    """Whether a loss compares scores with classes."""
    return call.function in _CLASSIFYING


def divides_by_weights(call: LossCall) -> bool:
    """Whether a loss is a mean in which each label counts for its class's weight."""
    is_weighted = call.function in _IGNORING and call.arguments["weight"] is not None
    return is_weighted and call.arguments["reduction"] == "mean"


def _by_name(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _zero_without_labels(loss: torch.Tensor, arguments: Mapping[str, Any]) -> torch.Tensor:
    """The mean over no labels is NaN, and would leave the client out, but its gradient is zero."""
    labels = arguments["target"]
    if arguments["reduction"] != "mean" or labels.is_floating_point():
        return loss
    return loss.where((labels != arguments["ignore_index"]).any(), 0)


def _is_global(
    rank: int, x: Any = None, kernel_size: Any = 0, stride: Any = None, *rest: Any, **options: Any
) -> bool:
    """Whether a pool's one window is its whole input, of a size that is unknown.

    The pool itself would fix that size, where an adaptive one does not.
    """
    window = kernel_size if isinstance(kernel_size, tuple | list) else [kernel_size] * rank
    if x is None or rest or not any(isinstance(size, torch.SymInt) for size in window):
        return False
    is_plain = options.pop("dilation", 1) == 1 and not any(options.values())
    return is_plain and tuple(window) == x.shape[-rank:]


def _check_same_rank(function: Any, arguments: Mapping[str, Any]) -> None:
    """Refuse a column against a row, which compares each prediction with every label."""
    shapes = [arguments[name].shape for name in ("input", "target")]
    short, long = sorted(shapes, key=len)
    if 0 < len(short) < len(long) and isinstance(long[-1], int) and long[-1] == 1:
        output, labels = ([x if isinstance(x, int) else None for x in shape] for shape in shapes)
        refuse(
            f"{function.__name__} gets an output of shape {output} and labels of shape {labels}, "
            "so it would compare each prediction with every label.",
            "Give them the same shape, as with output.squeeze(-1).",
        )


def _check_same_dtype(function: Any, x: torch.Tensor, weight: torch.Tensor) -> None:
    """PyTorch itself would say so only once a client runs the op."""
    if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
        refuse(
            f"{function.__name__} gets an input of {x.dtype}, but its weight is {weight.dtype}.",
            "Declare the weight's dtype in input_spec. The clients' data is converted to it.",
        )
