"""The kernels that a function calls on tensors of given shapes, with those of its backward pass."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import attrs
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from fedcontract.torch.stored.graphs import items_of, map_items

_MOST_CALLS = 3000  # PyTorch analyses a graph in more than linear time.
_UNFIT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ABOUT_FORMS = ("aten::is_same_size", "aten::promote_types")
# They address memory by position, which is right only for the strides of the recording.
_BY_POSITION = ("aten::as_strided", "aten::_reshape_alias", "aten::resize", "aten::set")


class NotReplayableError(Exception):
    """The same calls might be wrong for other tensors of the same shapes."""


@attrs.frozen(eq=False)
class Value:
    """A tensor on a tape. It keeps the identity of its `memory`, but not the contents."""

    memory: StorageWeakRef
    form: Hashable  # Its dtype, sizes, strides and offset.
    fills_memory: bool


@attrs.frozen(eq=False)
class Call:
    """A kernel and its arguments by name. An output is None if the kernel left it undefined."""

    op: Any
    arguments: dict[str, Any]
    outputs: Sequence[Value | None]
    with_grad: bool  # A recurrent layer keeps its gates only then.

    @property
    def reads(self) -> list[Value]:
        """The tensors among the arguments."""
        return [x for each in self.arguments.values() for x in items_of(each) if type(x) is Value]


class Tape(TorchDispatchMode):
    """Notes the calls that are made within it, below autograd.

    A tensor is known by its memory and its form. So what autograd saves is recognised, and views
    that lead back to an earlier tensor cost nothing.
    """

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self._values: dict[Hashable, Value] = {}
        self.inputs = list(map(self._new, inputs))
        if len({x.memory for x in self.inputs}) < len(self.inputs):
            raise NotReplayableError("Two inputs share their memory.")

    # The base class would also save and restore flags of the whole process. Two threads that
    # overlap would leave those set, and `torch.compile` would take that for a mode of the user's.
    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch would import its compiler, which takes a second.

    def value_of(self, tensor: Any) -> Any:
        """The value of a tensor that is on the tape. Anything else stands for itself."""
        if not isinstance(tensor, Tensor):
            return tensor
        if (value := self._values.get(_identity(tensor))) is None:
            raise NotReplayableError("A tensor does not come from the inputs.")
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := func._schema.name) in _ABOUT_FORMS:
            return func(*args)
        if _UNFIT.intersection(func.tags) or name.startswith(_BY_POSITION):
            raise NotReplayableError(f"{name} depends on more than shapes.")
        if len(self.calls) >= _MOST_CALLS:
            raise NotReplayableError("It makes too many calls.")
        given = dict(zip((x.name for x in func._schema.arguments), args, strict=False))
        arguments = map_items(self.value_of, given | (kwargs or {}))
        result = func(*args, **kwargs or {})
        if torch.Tag.inplace_view in func.tags:  # Other values may stand for the same tensor.
            func = getattr(getattr(torch.ops.aten, name[6:-1]), func._overloadname)
        tensors = result if isinstance(result, tuple | list) else [result]
        outputs = [None if x is None else self._new(x) for x in tensors]
        self.calls.append(Call(func, arguments, outputs, torch.is_grad_enabled()))
        return result

    def _new(self, tensor: Tensor) -> Value:
        if not isinstance(tensor, Tensor) or tensor.is_complex():  # Its views have hidden flags.
            raise NotReplayableError("A kernel gives something other than a real tensor.")
        memory, form = identity = _identity(tensor)
        fills = tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()
        self._values.setdefault(identity, value := Value(memory, form, fills))
        return value


def _identity(tensor: Tensor) -> tuple[StorageWeakRef, Hashable]:
    form = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
    return StorageWeakRef(tensor.untyped_storage()), form  # type: ignore[no-untyped-call]
