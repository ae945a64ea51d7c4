"""What is replaced in the whole process while any thread traces. It acts only on that thread."""

from __future__ import annotations

import builtins
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo  # PyTorch would import it during a trace, and it notes the builtins.
from torch.nn.modules import transformer
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.checkpoint import CheckpointFunction

from fedcontract.ir import forks
from fedcontract.torch.stored import ops
from fedcontract.torch.tracing import packing
from fedcontract.torch.tracing.recorder import Recorder
from fedcontract.torch.tracing.stand_ins import StandIn, refuse

_LEN = builtins.len
_RECURRENT = torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU
_IS_CAUSAL = transformer._detect_is_causal_mask
_CHECKPOINT: Any = CheckpointFunction.apply
_IS_COMPILING, _MANUAL_SEED = torch.compiler.is_compiling, torch.manual_seed


class _Setting:
    """An attribute of a class or module: `traced` in a thread that traces, `usual` in others."""

    def __init__(self, traced: Any, usual: Any) -> None:
        self._traced, self._usual = traced, usual

    def _current(self) -> Any:
        return self._traced if _is_tracing() else self._usual

    def __get__(self, *_: Any) -> Any:
        return self._current()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current(), name)


def _length(value: Any, /) -> Any:
    """`len`, but it may give an unknown size, which Python's own would turn into a number."""
    return value.shape[0] if type(value) is StandIn and value.sizes else _LEN(value)


def _forward_of(cls: Any) -> Any:
    """The `forward` of an `autograd.Function`, which marks what only its `backward` could pass.

    PyTorch looks `forward` up for each call, whereas a user may have kept `apply` in a variable.
    """
    stored = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
    forward = stored.__get__(None, cls)
    if not isinstance(recorder := _get_current_dispatch_mode(), Recorder):
        return forward

    @functools.wraps(forward)
    def marking(*args: Any, **kwargs: Any) -> Any:
        results = forward(*args, **kwargs)
        inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        dirty = getattr(next(iter(args), None), "dirty_tensors", None) or ()

        def marked(result: Any) -> Any:
            if not isinstance(result, torch.Tensor):
                return result
            with torch.enable_grad():
                mark = recorder.record(ops.NO_BACKWARD, {"self": result, "inputs": inputs})
            if any(result is x for x in inputs) and not any(result is x for x in dirty):
                return mark
            recorder.traced(result).become(mark)
            return result

        return tuple(map(marked, results)) if isinstance(results, tuple) else marked(results)

    return marking


def _checkpoint(function: Any, keeps_draws: bool, *args: Any) -> Any:
    """The `backward` of a checkpoint is autograd's own, on a second run of the function."""
    if any(isinstance(x, StandIn) and x.wants_grad for x in args):
        return function(*args)
    return _CHECKPOINT(function, keeps_draws, *args)


def _is_causal(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    """A transformer reads its mask only to choose a kernel, so a traced one is taken as it is."""
    return is_causal is True if isinstance(mask, StandIn) else _IS_CAUSAL(mask, is_causal, size)


def _is_compiling() -> bool:
    """Libraries such as transformers ask this, to avoid branches on data."""
    return _is_tracing() or _IS_COMPILING()


def _manual_seed(seed: Any) -> Any:
    if isinstance(_get_current_dispatch_mode(), Recorder):
        refuse(
            "torch.manual_seed sets a generator that a stored function does not draw from.",
            "Call fc.torch.manual_seed(torch.tensor(seed)), or draw outside the function.",
        )
    return _MANUAL_SEED(seed)


_PATCHES = (
    (builtins, "len", _length),
    (torch.autograd.function.FunctionMeta, "forward", property(_forward_of)),
    (CheckpointFunction, "apply", staticmethod(_checkpoint)),
    (torch.compiler, "is_compiling", _is_compiling),
    *((owner, "manual_seed", _manual_seed) for owner in (torch, torch.random)),
    (transformer, "_detect_is_causal_mask", _is_causal),
    (torch.nn.utils.rnn, "_VF", packing.Kernels),
    *((x, "forward", packing.taking_packed(x.forward)) for x in _RECURRENT),
)
# A distribution's check of its arguments is a branch on data. What `torch.compile` wraps
# runs as it was written.
_SETTINGS = (
    (torch.distributions.Distribution, "_validate_args", False),
    (torch._dynamo.eval_frame, "_stance", torch._dynamo.eval_frame.DynamoStance("force_eager")),
)
_lock = forks.Lock()
_undo = contextlib.ExitStack()
_tracing: list[int] = []  # The thread of each open block.


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """A block in which a function is traced."""
    with _lock:
        if not _tracing:
            for owner, name, value in _PATCHES:
                _replace(owner, name, value)
            for owner, name, value in _SETTINGS:
                _replace(owner, name, _Setting(value, getattr(owner, name)))
        _tracing.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _tracing.remove(threading.get_ident())
            if not _tracing:
                _undo.close()


def _is_tracing() -> bool:
    return threading.get_ident() in _tracing


def _replace(owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        _undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        _undo.callback(delattr, owner, name)
    setattr(owner, name, value)
