"""What differs in the whole process while any thread traces. Other threads get the same results."""

from __future__ import annotations

import builtins
import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo  # PyTorch would import it during a trace, and it notes the builtins.
from torch.nn.modules import transformer
from torch.utils.checkpoint import CheckpointFunction

from fedcontract.ir import forks
from fedcontract.torch.stored import ops
from fedcontract.torch.tracing import packing
from fedcontract.torch.tracing.stand_ins import StandIn

_LEN = builtins.len
_RECURRENT = torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU
_IS_CAUSAL = transformer._detect_is_causal_mask
_FUNCTION: Any = torch.autograd.function._SingleLevelFunction
_APPLY: Any = vars(torch._C._FunctionBase)["apply"]


def _length(value: Any, /) -> Any:
    """`len`, but it may give an unknown size, which Python's own would turn into a number."""
    return value.shape[0] if type(value) is StandIn and value.sizes else _LEN(value)


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """`autograd.Function.apply`, with a mark on each result that only its `backward` could pass."""
    inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, StandIn)]
    if cls is CheckpointFunction and any(x.wants_grad for x in inputs):
        function, _, *rest = args  # Its `backward` is autograd's own, on a second run.
        return function(*rest)
    results = _APPLY(cls, *args, **kwargs)
    if inputs and torch.is_grad_enabled():
        for result in results if isinstance(results, tuple) else [results]:
            if isinstance(result, StandIn):
                given = {"self": result, "inputs": inputs}
                result.become(result.recorder.record(ops.NO_BACKWARD, given))
    return results


def _is_causal(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    """A transformer reads its mask only to choose a kernel, so a traced one is taken as it is."""
    return is_causal is True if isinstance(mask, StandIn) else _IS_CAUSAL(mask, is_causal, size)


# Libraries such as transformers ask `torch.compiler.is_compiling()`, to avoid branches on data.
# A distribution's check of its arguments is such a branch. What `torch.compile` wraps
# runs as it was written.
_PATCHES = (
    (builtins, "len", _length),
    (_FUNCTION, "apply", classmethod(_apply)),
    (torch.distributions.Distribution, "_validate_args", False),
    (transformer, "_detect_is_causal_mask", _is_causal),
    (torch.nn.utils.rnn, "_VF", packing.Kernels),
    *((x, "forward", packing.taking_packed(x.forward)) for x in _RECURRENT),
    (torch.compiler, "_is_compiling_flag", True),
    (torch._dynamo.eval_frame, "_stance", torch._dynamo.eval_frame.DynamoStance("force_eager")),
)
_lock = forks.Lock()
_before: list[list[Any]] = []  # What each open block found. The first has the true values.


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """A block in which a function is traced."""
    with _lock:
        _before.append([inspect.getattr_static(owner, name) for owner, name, _ in _PATCHES])
        for owner, name, value in _PATCHES:
            setattr(owner, name, value)
    try:
        yield
    finally:
        with _lock:
            for (owner, name, _), value in zip(_PATCHES, _before.pop(), strict=True):
                setattr(owner, name, value)
