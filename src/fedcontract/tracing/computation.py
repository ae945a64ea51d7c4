"""Computations as users hold them: callable, typed, and ready to be saved."""

from __future__ import annotations

import functools
import inspect
import pickle
from collections.abc import Callable, Hashable
from typing import Any

import attrs

from fedcontract.ir import computation_pb2, files, nodes
from fedcontract.tracing import draws, signatures
from fedcontract.tracing.context import current_context
from fedcontract.tracing.signatures import Definition
from fedcontract.types import containers
from fedcontract.types.algebra import FunctionType, StructType, Type
from fedcontract.types.source import type_error
from fedcontract.types.values import infer_type


class Computation:
    """A typed function, made by `federated_computation` or `tf_computation`.

    Calling it runs it in the current context. Inside another computation, the call is recorded.
    """

    def __init__(
        self, body: nodes.Body, captured: tuple[Any, ...] = (), keyword: str | None = None
    ) -> None:
        self.body = body
        self.captured = captured
        self._keyword = keyword

    @property
    def type_signature(self) -> FunctionType:
        """The types of the parameter and the result."""
        return self.body.type_signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        parameter = self.type_signature.parameter
        is_field = isinstance(parameter, StructType) and parameter.field_names == (self._keyword,)
        if not args and list(kwargs) == [self._keyword] and not is_field:
            args, kwargs = tuple(kwargs.values()), {}
        argument = signatures.bind(self.body.name, parameter, args, kwargs)
        return current_context().invoke(self, argument)

    def __repr__(self) -> str:
        return f"<Computation {self.body.name}: {self.type_signature}>"

    def __deepcopy__(self, memo: object) -> Computation:
        return self  # It never changes, and a trip through a file would lose its source lines.

    def __reduce__(self) -> tuple[Any, ...]:
        # A file names no class, so the signature travels beside it, if its classes can.
        signature: FunctionType | None = self.type_signature
        try:
            pickle.dumps(signature)
        except (pickle.PicklingError, AttributeError):
            signature = None
        data = serialize_computation(self).SerializeToString()
        return _unpickle, (data, signature, self._keyword)


def _unpickle(data: bytes, signature: FunctionType | None, keyword: str | None) -> Computation:
    body = files.read(data)
    if signature is not None:
        body = attrs.evolve(body, type_signature=signature)
    return Computation(body, keyword=keyword)


def closed_body(computation: Computation) -> nodes.Body:
    """The body of a computation, which must have a type and capture no outer values."""
    if isinstance(computation, Polymorphic):
        raise type_error(
            "The computation is polymorphic, so it has no type yet.",
            "Give its decorator the types of the parameters.",
        )
    if not isinstance(computation, Computation):
        raise type_error(
            f"Expected a computation but got {type(computation).__name__}.",
            "For a process, pass its `next`."
            if isinstance(getattr(computation, "next", None), Computation)
            else "Decorate the function with federated_computation or tf_computation.",
        )
    if computation.captured:
        raise type_error(
            f"{computation.body.name} uses values of the computation that it was defined in, "
            "so it can only be used there.",
            "Pass those values as arguments.",
        )
    return computation.body


def serialize_computation(computation: Computation) -> computation_pb2.Computation:
    """A computation as a protobuf message. Its `SerializeToString()` is the computation's file."""
    return files.write(closed_body(computation))


def deserialize_computation(computation_proto: computation_pb2.Computation | bytes) -> Computation:
    """The computation in a message, or in the bytes of a file, type-checked again.

    Raises `FormatError` if it is cut off, garbled, ill-typed, past a limit or of a newer format.
    """
    if isinstance(computation_proto, computation_pb2.Computation):
        return Computation(files.read(computation_proto.SerializeToString()))
    if not isinstance(computation_proto, bytes | bytearray | memoryview):
        raise type_error(
            f"Expected a Computation message or bytes but got {type(computation_proto).__name__}.",
            "To load a file, pass Path(name).read_bytes().",
        )
    return Computation(files.read(bytes(computation_proto)))


Tracer = Callable[[Definition], Computation]


class Polymorphic:
    """A computation with no declared types. It is traced once for each type that it is given."""

    def __init__(self, function: Callable[..., Any], trace: Tracer) -> None:
        self._function = function
        self._trace = trace
        self._traced: dict[Hashable, Computation] = {}

    def fn_for_argument_type(self, arg_type: Type | None) -> Computation:
        """The computation for an argument of this type."""
        return self._specialize(
            signatures.define(self._function, [] if arg_type is None else [arg_type])
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(self._function).bind(*args, **kwargs)
        if len(bound.args) <= 1 and not bound.kwargs:
            parameter = infer_type(*bound.args) if bound.args else None
            return self.fn_for_argument_type(parameter)(*bound.args)
        argument = containers.Struct([*((None, arg) for arg in bound.args), *bound.kwargs.items()])
        fields = [(name, infer_type(member)) for name, member in containers.to_elements(argument)]
        definition = signatures.define_spread(self._function, StructType(fields))
        return self._specialize(definition)(argument)

    def _specialize(self, definition: Definition) -> Computation:
        key = (definition.parameter, definition.spread, _containers(definition.parameter))
        computation = self._traced.get(key) or self._trace(definition)
        if not computation.captured:
            self._traced[key] = computation
        return computation


def _containers(whole: Type | None) -> Hashable:
    if whole is None:
        return None
    own = whole.python_container if isinstance(whole, StructType) else None
    return own, tuple(map(_containers, whole.children()))


def decorate(trace: Tracer, args: tuple[Any, ...]) -> Any:
    """Implement the three forms of a decorator: `@d`, `@d(*types)` and `d(function, *types)`."""
    trace = functools.partial(draws.trace_checked, trace)

    def wrap(function: Callable[..., Any], specs: tuple[Any, ...]) -> Any:
        if not callable(function):
            raise type_error(f"Expected a function to decorate but got {function!r:.100}.")
        declared = () if len(specs) == 1 and specs[0] is None else specs
        wrapped: Computation | Polymorphic
        if not specs and inspect.signature(function).parameters:
            wrapped = Polymorphic(function, trace)
        else:
            wrapped = trace(signatures.define(function, declared))
        functools.update_wrapper(wrapped, function, ("__name__", "__doc__"), ())
        # Otherwise `inspect.signature` would give the function's parameters for the computation's.
        delattr(wrapped, "__wrapped__")
        return wrapped

    if args and callable(args[0]) and not isinstance(args[0], type):
        return wrap(args[0], args[1:])
    return lambda function: wrap(function, args)
