"""Symbolic values, and the trace that records what is done with them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from fedcontract.fingerprints.arrays import snapshot
from fedcontract.ir import nodes
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.tracing import signatures
from fedcontract.tracing.computation import Computation, Polymorphic
from fedcontract.tracing.context import Context, current_context
from fedcontract.tracing.operands import apply_aligned
from fedcontract.types import containers, limits
from fedcontract.types.algebra import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    contains,
    position_in,
)
from fedcontract.types.mismatch import mismatch
from fedcontract.types.parts import tensor_types
from fedcontract.types.pytorch import is_torch_tensor
from fedcontract.types.source import Source, explain, type_error, user_line
from fedcontract.types.values import describe, infer_type, to_array


class NeedsTensorsError(Exception):
    """A function did to a `Value` what only a framework's tensor or dataset allows."""


class NotATensorError(NeedsTensorsError, TypeError):
    """A `Value` was converted, indexed or tested as if it were a tensor."""


class TensorAttributeError(NeedsTensorsError, AttributeError):
    """A `Value` was asked for an attribute of a tensor, a dataset or a Python container."""


class NoTraceError(TypeError):
    """An intrinsic was used outside any federated computation."""


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if any(operand is None for operand in operands):
            return NotImplemented
        # As NumPy does, leave the operation to an operand that asks for it, such as an `Update`.
        others = (type(x) for x in operands if not isinstance(x, Value))
        if any(getattr(other, "__array_ufunc__", True) is None for other in others):
            return NotImplemented
        return _elementwise(Arithmetic(name), *(operands[::-1] if reflected else operands))

    return method


class Value:
    """Stands for a value while a federated computation is being defined.

    A struct, placed or not, can be indexed, unpacked and read by attribute. An unplaced tensor, or
    a struct of them, has Python's arithmetic and comparison operators.
    """

    __slots__ = ("_index", "_trace")
    _is_opaque = True
    __array_ufunc__ = None  # So that `array * value` reaches `__rmul__`.

    def __init__(self, trace: Trace, index: int) -> None:
        self._trace = trace
        self._index = index

    @property
    def type_signature(self) -> Type:
        """The value's type."""
        return self._trace.builder.nodes[self._index].type

    def __repr__(self) -> str:
        return f"<Value of type {self.type_signature}>"

    def _struct(self) -> StructType:
        struct = struct_in(self.type_signature)
        if struct is None:
            way_out = "For a sequence, use sequence_map or sequence_reduce."
            if isinstance(self.type_signature, FederatedType):
                way_out = (
                    "Work on a placed value with federated_map, "
                    "and combine the clients' values with federated_sum or another aggregate."
                )
            elif not contains(self.type_signature, SequenceType):
                way_out = "To index or iterate a tensor, use a tf_computation."
            raise NotATensorError(*mismatch("of a struct", self.type_signature, "", way_out).args)
        return struct

    def __len__(self) -> int:
        return len(self._struct())

    def __iter__(self) -> Iterator[Value]:
        return iter([self[index] for index in range(len(self))])

    def __contains__(self, name: str) -> bool:
        return position_in(self._struct(), name) is not None

    def __getitem__(self, key: int | str | slice) -> Value:
        if self._trace.acts_as_tensors and isinstance(self.type_signature, TensorType):
            if isinstance(index_type := describe(key), TensorType) and index_type.dtype.kind == "i":
                return _row(self, self.type_signature, key)
        names = self._struct().field_names
        if isinstance(key, slice):
            kept = range(len(names))[key]
            return to_value(containers.Struct((names[index], self[index]) for index in kept))
        if not isinstance(key, str) and not -len(names) <= key < len(names):
            raise IndexError(f"{self.type_signature} has no field {key}")
        index = position_in(self._struct(), key) if isinstance(key, str) else range(len(names))[key]
        if index is None:
            raise KeyError(f"{self.type_signature} has no field {key!r}")
        # A closure captures the field alone, not a struct that may hold placed values too.
        trace = self._trace if self._trace.is_open else active_trace("Selecting a field")
        return trace.emit(nodes.Select(index), self)

    def __getattr__(self, name: str) -> Value:
        if name.startswith("_"):
            raise AttributeError(f"A Value has no attribute {name!r}.")
        struct = struct_in(self.type_signature)
        if struct is None or position_in(struct, name) is None:
            problem = f"A value of type {self.type_signature} has no field {name!r}."
            if struct is None or hasattr(struct.python_container, name):
                raise TensorAttributeError(f"{problem} For such attributes, use a tf_computation.")
            raise AttributeError(problem)
        return self[name]

    def __dir__(self) -> list[str]:
        struct = struct_in(self.type_signature)
        return [name for name in struct.field_names if name] if struct else []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Value:
        function = self.type_signature
        if not isinstance(function, FunctionType):
            raise mismatch("of a function", function, "in a call")
        argument = signatures.bind("the function", function.parameter, args, kwargs)
        if function.parameter is None:
            return emit(nodes.Call(), self)
        return emit(nodes.Call(), self, to_value(argument, function.parameter))

    def __bool__(self) -> NoReturn:
        problem = "A traced value is neither True nor False until the computation runs."
        way_out = "Put the `if` inside a tf_computation, or use arrays.where."
        raise NotATensorError(explain(problem, way_out))

    def _refuse_conversion(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise not_a_tensor(self)

    __tf_tensor__ = __array__ = __float__ = __int__ = _refuse_conversion

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        value = next(x for x in containers.flatten([args, kwargs]) if isinstance(x, cls))
        raise not_a_tensor(value, decorator="torch.computation")

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __and__ = __rand__ = _operator("logical_and")
    __or__ = __ror__ = _operator("logical_or")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("logical_not")
    __eq__ = _operator("equal")
    __hash__ = object.__hash__

    def __ne__(self, other: object) -> Any:
        return other is None or ~_elementwise(Arithmetic("equal"), self, other)


class Trace(Context):
    """Records one federated computation while its Python function runs.

    With `acts_as_tensors`, its tensors take an integer index, and divide as TensorFlow's do.
    """

    def __init__(self, name: str, *, acts_as_tensors: bool = False) -> None:
        self.acts_as_tensors = acts_as_tensors
        self.builder = nodes.Builder(name)
        self.captured: list[Value] = []
        self.is_open = True
        self.frozen_kinds = set[str]()  # The frameworks whose tensors became constants.
        self._captures: dict[tuple[Trace, int], int] = {}
        self._selections: dict[tuple[nodes.Op, int], int] = {}

    def invoke(self, computation: Computation, argument: Any) -> Value:
        function = to_value(computation)
        return function() if computation.type_signature.parameter is None else function(argument)

    def emit(self, op: nodes.Op, *inputs: Value) -> Value:
        """Record an operation, or raise a `TypeError` if its inputs do not fit."""
        indices = [self.index_of(value) for value in inputs]
        if not isinstance(op, nodes.Select):
            return Value(self, self.builder.add(op, indices, user_line()))
        if (op, indices[0]) not in self._selections:
            self._selections[op, indices[0]] = self.builder.add(op, indices)
        return Value(self, self._selections[op, indices[0]])

    def index_of(self, value: Value) -> int:
        """The node that holds a value here. One from an enclosing computation is captured."""
        if value._trace is self:
            return value._index
        if not value._trace.is_open:
            raise type_error(
                f"A value of {value._trace.builder.name} is used after that computation's end.",
                "Return the value from the computation; do not keep it in a Python variable.",
            )
        key = value._trace, value._index
        if key not in self._captures:
            self._captures[key] = self.builder.add(nodes.Capture(value.type_signature))
            self.captured.append(value)
        return self._captures[key]


def active_trace(what: str) -> Trace:
    """The trace that is recording now."""
    trace = current_context()
    if not isinstance(trace, Trace):
        problem = f"{what} can only be used inside a federated computation."
        way_out = "Decorate the function with federated_computation, and not with tf_computation."
        raise NoTraceError(explain(problem, way_out))
    return trace


def not_a_tensor(
    value: Value, source: Source | None = None, *, decorator: str = "tf_computation"
) -> NotATensorError:
    """The error for a numerical library's op on a `Value`."""
    kind = "traced"
    way_out = f"Instead, wrap the op in {decorator} and pass the value as an argument."
    if contains(value.type_signature, FederatedType):
        kind = "federated"
        way_out = f"Wrap the op in {decorator} and apply it with federated_map."
    problem = f"Cannot convert a {kind} value to a tensor: it has type {value.type_signature}."
    return NotATensorError(explain(problem, way_out, source))


def is_tensor(value: object) -> bool:
    """Whether this is a TensorFlow tensor or variable."""
    marks = ("__tf_tensor__", "read_value")
    return not isinstance(value, Value) and any(hasattr(type(value), mark) for mark in marks)


def emit(op: nodes.Op, *inputs: Value) -> Value:
    """Record an operation in the active trace."""
    return active_trace(getattr(op, "name", "A traced value")).emit(op, *inputs)


def is_same(one: Any, other: Any) -> bool:
    """Whether two traced values are one, which was at most packed into structs and taken out."""
    if not (isinstance(one, Value) and isinstance(other, Value) and one._trace is other._trace):
        return False
    traced = one._trace.builder.nodes

    def source(index: int) -> tuple[int, ...]:
        """The node that makes a value, and the fields that lead from it to the value."""
        if not isinstance(op := traced[index].op, nodes.Select):
            return (index,)
        whole = source(traced[index].inputs[0])
        if isinstance(traced[whole[0]].op, nodes.Pack):
            return source(traced[whole[0]].inputs[op.index])
        return (*whole, op.index)

    return source(one._index) == source(other._index)


def struct_in(whole: Type) -> StructType | None:
    """The type itself if it is a struct, its member if that is a placed struct, or None."""
    member = whole.member if isinstance(whole, FederatedType) else whole
    return member if isinstance(member, StructType) else None


def unpacked(value: Any) -> Any:
    """Replace each traced struct, placed or not, by a Python container of its fields."""
    if not isinstance(value, Value):
        is_container = containers.fields_of(value) is not None
        return containers.map_structure(unpacked, value) if is_container else value
    struct = struct_in(value.type_signature)
    if struct is None:
        return value
    return containers.build(struct.python_container, struct.field_names, map(unpacked, value))


def to_value(source: Any, expected: Type | None = None) -> Value:
    """A `Value` for a constant, a computation or a container of values.

    It is adapted to `expected` where that loses nothing. Checking the result is the caller's job.
    """
    if isinstance(source, Polymorphic) and isinstance(expected, FunctionType):
        source = source.fn_for_argument_type(expected.parameter)
    if isinstance(source, Computation):
        return emit(nodes.Function(source.body), *source.captured)
    if isinstance(source, Value):
        return _adapted(source, expected)
    fields = containers.fields_of(source)
    if fields and expected is None:
        limits.check_value(source)
    if fields is not None and not (isinstance(expected, TensorType) and _is_constant(source)):
        return _adapted(_packed(fields, containers.container_of(source), expected), expected)
    declared = (
        TensorType(expected.dtype, None) if isinstance(expected, TensorType) else infer_type(source)
    )
    if not isinstance(declared, TensorType):
        raise type_error(
            f"A dataset of type {declared} cannot be a constant of a federated computation.",
            "Pass it as an argument, or make it inside a tf_computation.",
        )
    array = to_array(source, declared)
    constant = emit(nodes.Constant(snapshot(array)))
    if is_tensor(source) or is_torch_tensor(source):
        constant._trace.frozen_kinds.add("tensorflow" if is_tensor(source) else "torch")
    return constant


def _is_constant(source: Any) -> bool:
    return not any(isinstance(leaf, Value) for leaf in containers.flatten(source))


def _packed(fields: list[containers.Field], container: type | None, expected: Type | None) -> Value:
    wanted: list[Type | None] = [None] * len(fields)
    struct = None if expected is None else struct_in(expected)
    if struct and (members := containers.members_by_name(fields, struct.field_names)) is not None:
        is_named = all(name is not None for name, _ in fields)
        names = struct.field_names if is_named else [name for name, _ in fields]
        if [name for name, _ in fields] != list(names):
            fields, container = list(zip(names, members, strict=True)), None
        wanted = list(struct)
        if isinstance(expected, FederatedType):
            wanted = [FederatedType(member, expected.placement) for member in struct]
    values = [to_value(member, hint) for (_, member), hint in zip(fields, wanted, strict=True)]
    return emit(nodes.Pack(tuple(name for name, _ in fields), container), *values)


def _adapted(value: Value, expected: Type | None) -> Value:
    """Reorder, zip or unzip a struct, if that gives it the expected type."""
    given = value.type_signature
    struct = struct_in(given)
    if expected is None or struct is None or struct_in(expected) is None:
        return value
    if expected.is_assignable_from(given):
        return value
    adapted = _packed(
        list(zip(struct.field_names, value, strict=True)), struct.python_container, expected
    )
    if isinstance(expected, FederatedType):
        try:
            adapted = emit(nodes.Intrinsic("federated_zip"), adapted)
        except TypeError:
            return value
    return adapted if expected.is_assignable_from(adapted.type_signature) else value


def apply(op: Arithmetic, *operands: Any) -> Value:
    """Record arithmetic on tensors."""
    return emit(op, *map(to_value, operands))


def _row(tensor: Value, declared: TensorType, index: Any) -> Value:
    """`tensor[index]`, where a negative index counts from the end."""
    size = declared.shape[0] if declared.shape else None
    if isinstance(index, int) and size is not None and not -size <= index < size:
        raise IndexError(f"{declared} has no row {index}")
    wide = Arithmetic("cast", text="int64")
    index, length = apply(wide, index), apply(wide, apply(Arithmetic("length"), tensor))
    return apply(Arithmetic("take"), tensor, index + apply(wide, index < 0) * length)


def _as_tensorflow_divides(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operands of a division, in which integers of 32 bits or more give a float64."""
    types = [infer_type(operand) for operand in operands]
    if not all(isinstance(x, TensorType) and x.dtype.kind in "iu" for x in types):
        return operands
    widen = Arithmetic("cast", text="float64")
    return tuple(
        apply(widen, x) if isinstance(x, Value) and found.dtype.itemsize >= 4 else x
        for x, found in zip(operands, tensor_types(StructType(types)), strict=True)
    )


def _is_number_list(source: Any) -> bool:
    leaves = containers.flatten(source)
    return type(source) in (list, tuple) and all(type(leaf) in (int, float) for leaf in leaves)


def _elementwise(op: Arithmetic, *operands: Any) -> Value:
    def on_tensors(*tensors: Any) -> Any:
        if op.name == "divide" and any(value._trace.acts_as_tensors for value in values):
            tensors = _as_tensorflow_divides(tensors)
        return apply_aligned(apply, op, *tensors)

    for operand in operands:
        limits.check_value(operand)
    values = [operand for operand in operands if isinstance(operand, Value)]
    if any(map(is_tensor, containers.flatten(operands))):
        # The tensor would be frozen into the program: a random one would never be drawn again.
        raise not_a_tensor(values[0])
    if any(map(_is_number_list, operands)) and struct_in(values[0].type_signature) is None:
        way_out = "A list is a struct here. For a tensor, write np.array([...])."
        raise mismatch("of a tensor", "a list of numbers", f"in {op.name}", way_out)
    if any(contains(infer_type(operand), FederatedType) for operand in operands):
        placed = next(x for x in operands if contains(infer_type(x), FederatedType))
        return apply(op, *[placed] * len(operands))
    trees = [unpacked(operand) for operand in operands]
    shape = next((tree for tree in trees if containers.fields_of(tree) is not None), None)
    if shape is None:
        return to_value(on_tensors(*trees))
    trees = [
        containers.map_structure(lambda _, leaf=tree: leaf, shape)
        if containers.fields_of(tree) is None
        else tree
        for tree in trees
    ]
    return to_value(containers.map_structure(on_tensors, *trees))
