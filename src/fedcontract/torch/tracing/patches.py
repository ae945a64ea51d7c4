"""What differs in the whole process while any thread traces. Other threads get the same results."""

from __future__ import annotations

import builtins
import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo  # PyTorch would import it during a trace, and it notes the builtins.

from fedcontract.ir import forks
from fedcontract.torch.stored import ops
from fedcontract.torch.tracing import packing
from fedcontract.torch.tracing.stand_ins import StandIn

_LEN = builtins.len
_RECURRENT = torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU
_FUNCTION: Any = torch.autograd.function._SingleLevelFunction
_APPLY: Any = vars(torch._C._FunctionBase)["apply"]


def _length(value: Any, /) -> Any:
    """`len`, but it may give an unknown size, which Python's own would turn into a number."""
    return value.shape[0] if type(value) is StandIn and value.sizes else _LEN(value)


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """`autograd.Function.apply`, with a mark on each result that only its `backward` could pass."""
    results = _APPLY(cls, *args, **kwargs)
    inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, StandIn)]
    if inputs and torch.is_grad_enabled():
        for result in results if isinstance(results, tuple) else [results]:
            if isinstance(result, StandIn):
                given = {"self": result, "inputs": inputs}
                result.become(result.recorder.record(ops.NO_BACKWARD, given))
    return results


# Libraries such as transformers ask `torch.compiler.is_compiling()`, to avoid branches on data.
# A distribution's check of its arguments is such a branch. What `torch.compile` wraps
# runs as it was written.
_PATCHES = (
    (builtins, "len", _length),
    (_FUNCTION, "apply", classmethod(_apply)),
    (torch.distributions.Distribution, "_validate_args", False),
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
