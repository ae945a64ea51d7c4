"""The tensors that a traced function sees. They have a dtype and sizes, and hold no data."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from fedcontract.torch.stored import ops
from fedcontract.torch.stored.shapes import Spec
from fedcontract.torch.tensors import CPU
from fedcontract.torch.tracing import rewrites
from fedcontract.torch.tracing.sizes import SYMBOLS
from fedcontract.types.source import Source, explain, is_library

_READERS = "__array__ __bool__ __complex__ __float__ __index__ __int__ item numpy tolist"
_READS_VALUES = frozenset(_READERS.split())
_MEASURES = "__getitem__ __iter__ __len__ __setitem__ nelement numel shape size"
_READS_SIZES = frozenset(_MEASURES.split())
_HOOKS = frozenset({"grad_fn", "register_hook", "register_post_accumulate_grad_hook"})
_READS_MEMORY = frozenset({"data_ptr", "storage", "storage_offset", "stride", "untyped_storage"})
_NEEDS_AUTOGRAD = frozenset({"backward", "grad", "retain_grad"})


class RefusalError(RuntimeError):
    """A function does what no graph can hold. A tensor's operators would swallow a `TypeError`."""


_refusals = contextvars.ContextVar[list[RefusalError]]("fedcontract_refusals")


def refuse(problem: str, way_out: str, line: Source | None = None) -> NoReturn:
    """Raise a `RefusalError` that points at the user's line."""
    _refusals.get([]).append(error := RefusalError(explain(problem, way_out, line)))
    raise error


@contextlib.contextmanager
def insisting() -> Iterator[None]:
    """A block that ends with a refusal even if the user's code has caught it.

    Their `except` would be traced for all data, though no call on real tensors would reach it.
    """
    outer = _refusals.set(raised := list[RefusalError]())
    try:
        yield
    finally:
        _refusals.reset(outer)
    for error in raised:
        # PyTorch and NumPy try whether an argument is a number, and go on rightly if it is not.
        catcher = error.__traceback__
        if catcher and not is_library(catcher.tb_frame.f_globals.get("__name__", "")):
            raise error


def refuse_write(line: Source | None = None) -> NoReturn:
    """Refuse a change to a tensor that the function closes over."""
    refuse(
        "A traced function writes to a tensor from outside it, which no call would keep.",
        "Pass it as an argument and return it. In a module, use register_buffer.",
        line,
    )


class StandIn(torch.Tensor):
    """A value of a graph, with its `Spec` in each sample that has one."""

    recorder: Any
    value: int
    specs: dict[int, Spec]
    sizes: Sequence[Any]
    wants_grad: bool
    earlier: list[StandIn]  # What it was before each assignment to its `data`.

    @classmethod
    def of(cls, dtype: torch.dtype, sizes: Sequence[Any]) -> StandIn:
        """A tensor of these sizes, of which some may be unknown."""
        tensor: StandIn = torch.Tensor._make_wrapper_subclass(
            cls, sizes, strides=[0] * len(sizes), dtype=dtype, device=CPU
        )
        tensor.sizes, tensor.earlier = sizes, []
        return tensor

    @property
    def forms(self) -> list[StandIn]:
        """The values whose gradients add up to this tensor's."""
        return [*self.earlier, self]

    def become(self, other: StandIn) -> None:
        """Change places with another, as an op does that changes a tensor but not its memory."""
        torch._C._swap_tensor_impl(self, other)
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<traced {str(self.dtype).removeprefix('torch.')}{list(self.sizes)}>"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        refuse(
            "A tensor of a traced function is used outside it, or in another thread.",
            "Return it, and keep it in no variable or module that outlives the function.",
        )

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, first = _name_of(func), args[0] if args else None
        if func is torch.autograd.grad:
            return _autograd(*args, **kwargs)
        if name in _NEEDS_AUTOGRAD:
            refuse(
                f"A traced function cannot use autograd's {name}.",
                "Get the gradients from fc.torch.gradients(loss, tensors).",
            )
        if isinstance(first, StandIn):
            if name in _READS_SIZES:
                first.recorder.check_shapes([*args, *kwargs.values()])
            if name in _READS_VALUES:
                found = func(first.recorder.known_value(first, name), *args[1:], **kwargs)
                if isinstance(found, np.ndarray):  # A write to it would not reach the graph.
                    found.flags.writeable = False
                return found
            # Modules put their hooks on `grad_fn`, which they also ask of each new parameter.
            if name in _HOOKS and not (name == "grad_fn" and isinstance(first, torch.nn.Parameter)):
                refuse(
                    "A hook on the backward pass cannot be stored.",
                    "Remove the hook, and change the gradients after they are computed.",
                )
            if name in _READS_MEMORY:
                refuse(f"A traced function cannot know a tensor's {name}.", "Use its shape.")
            if name in _OWN_WAYS:
                return _OWN_WAYS[name](*args, **kwargs)
        if inspect.isfunction(func) and not func.__qualname__.startswith("Tensor."):
            # A function such as `F.interpolate` reads sizes as the user's own code does.
            return torch.overrides.redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


class RealTensors(TorchFunctionMode):
    """Calls that no stand-in takes part in, and that would go wrong while ops are recorded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first, kwargs = _name_of(func), args[0] if args else None, kwargs or {}
        if isinstance(first, torch.Tensor) and not isinstance(first, StandIn):
            if name in _READS_VALUES or name in ("__dlpack__", "__reduce_ex__", "__repr__"):
                with _disable_current_modes():
                    return func(*args, **kwargs)
            if name == "set_data":
                refuse_write()
        if name in ("as_tensor", "tensor") and isinstance(first, SYMBOLS):
            return torch.full((), args[0], **kwargs)
        return func(*args, **kwargs)


def _name_of(func: Any) -> str:
    """A function's name. That of a property's setter begins with `set_`."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return "set_" * (name == "__set__") + str(func.__self__.__name__)
    return name


def gradients(scalar: StandIn, sources: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """One node of the graph."""
    forms = [scalar.recorder.traced(source).forms for source in sources]
    given = {"scalar": scalar, "tensors": [form for each in forms for form in each]}
    found = iter(scalar.recorder.record(ops.GRADIENTS, given))
    slopes = [functools.reduce(torch.add, itertools.islice(found, len(each))) for each in forms]
    expanded = rewrites.with_expanded_gradients(scalar.recorder.nodes)
    return [
        _contiguous(slope) if any(form.value in expanded for form in each) else slope
        for slope, each in zip(slopes, forms, strict=True)
    ]


def _autograd(outputs: Any, inputs: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    """`torch.autograd.grad`, as models call it for a penalty on their own gradients."""
    weights = options["grad_outputs"]
    weights = weights if isinstance(weights, list | tuple) else [weights] * len(outputs)
    if options["is_grads_batched"]:
        refuse("A traced function cannot take a batch of gradients.", "Take them one by one.")
    with torch.enable_grad():
        pairs = zip(outputs, weights, strict=True)
        terms = [x.reshape(()) if y is None else (x * y.detach()).sum() for x, y in pairs]
        if options["create_graph"] and any(getattr(y, "wants_grad", False) for y in weights):
            refuse("Gradients cannot flow into grad_outputs.", "Detach them.")
        found = gradients(functools.reduce(torch.add, terms), inputs)
    return tuple(slope if options["create_graph"] else slope.detach() for slope in found)


def _set_wants_grad(tensor: StandIn, requires_grad: bool = True) -> StandIn:
    tensor.wants_grad = requires_grad
    return tensor


def _contiguous(tensor: StandIn, memory_format: Any = torch.contiguous_format) -> Any:
    # PyTorch would skip the op if the stand-in looked contiguous.
    return tensor.recorder.record("contiguous", {"self": tensor, "memory_format": memory_format})


def _is_contiguous(tensor: StandIn, memory_format: Any = torch.contiguous_format) -> bool:
    """The usual answer, which each call checks, since only the kernels know the true one."""
    expected = bool(memory_format == torch.contiguous_format)
    given = {"self": tensor, "memory_format": memory_format, "expected": expected}
    tensor.recorder.record(ops.LAYOUT, given)
    return expected


def _data(tensor: StandIn) -> Any:
    return tensor.recorder.record(ops.DATA, {"self": tensor})


def _set_data(tensor: StandIn, data: torch.Tensor) -> None:
    tensor.become(before := _data(tensor.recorder.traced(data)))
    tensor.wants_grad, tensor.earlier = before.wants_grad, [*before.earlier, before]


def _reshape_in_place(name: str, tensor: StandIn, *args: Any, **kwargs: Any) -> StandIn:
    tensor.become(getattr(tensor, name)(*args, **kwargs))
    return tensor


_RESHAPES = ("detach", "squeeze", "t", "transpose", "unsqueeze")
_OWN_WAYS: dict[str, Callable[..., Any]] = {
    **{f"{name}_": functools.partial(_reshape_in_place, name) for name in _RESHAPES},
    "__deepcopy__": lambda tensor, _: tensor.detach().clone(),
    "data": _data,
    "set_data": _set_data,
    "contiguous": _contiguous,
    "is_contiguous": _is_contiguous,
    "nbytes": lambda tensor: tensor.numel() * tensor.itemsize,
    "requires_grad": lambda tensor: tensor.wants_grad,
    "requires_grad_": _set_wants_grad,
    "set_requires_grad": _set_wants_grad,
}
