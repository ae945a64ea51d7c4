"""Which function a name stands for. Nothing is ever imported to find out."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from fedcontract.ir import forks
from fedcontract.ir.failures import LeafError
from fedcontract.tracing import signatures
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.signatures import Definition
from fedcontract.types.algebra import FunctionType, Type
from fedcontract.types.source import Source

Function = Callable[..., Any]


@attrs.frozen(eq=False)
class Implementation:
    """A function, with the types that were declared for it and the line where it starts."""

    definition: Definition
    result: Type
    source: Source | None = None
    is_seeded: bool = True

    @property
    def type_signature(self) -> FunctionType:
        """The declared types."""
        return FunctionType(self.definition.parameter, self.result)


# By name, and then by the function's module and qualified name.
_defined: dict[str, dict[tuple[str, str], list[Implementation]]] = {}
_defining = forks.Lock()
_override: contextvars.ContextVar[Mapping[str, Function] | None] = contextvars.ContextVar(
    "fedcontract_python_functions", default=None
)


@contextlib.contextmanager
def using(functions: Mapping[str, Function]) -> Iterator[None]:
    """Within the block, in this thread or task, Python leaves run these functions and no others.

    Each is a `python_computation`, whose type must be the leaf's, or a plain function. Their
    global random generators are left alone: whoever sent the computation chose its seed, and must
    not be able to tell what they draw.
    """
    token = _override.set(dict(functions))
    try:
        yield
    finally:
        _override.reset(token)


def register(name: str, new: Implementation) -> None:
    """Let loaded computations find a function by this name."""
    function = new.definition.function
    place = getattr(function, "__module__", ""), qualified_name(function)
    with _defining:
        known = _defined.setdefault(name, {}).setdefault(place, [])
        rivals = [old for old in known if not _replaces(function, old.definition.function, name)]
        # One rival shows that the name is ambiguous, and more would only be kept alive.
        known[:] = [*rivals[:1], new]


def find(name: str, declared: FunctionType, own: Implementation | None) -> Implementation:
    """The function that a leaf runs: an override, else the leaf's own, else the one so named."""
    functions = _override.get()
    if functions is None:
        if own is not None:
            return own
        found = _defined_as(name)
    else:
        found = attrs.evolve(_given_as(name, declared, functions), is_seeded=False)
    if not found.type_signature.is_equivalent_to(declared):
        raise LeafError(
            f"The computation needs {name!r} to have the type {declared}, but here it has "
            f"{found.type_signature}." + (f"\n  {found.source}" if found.source else "")
        )
    return found


def qualified_name(function: Function) -> str:
    """A function's name within its module, which is the same whether that is run or imported."""
    name = str(getattr(function, "__qualname__", signatures.name_of(function)))
    return name.replace(".<locals>", "").replace("<lambda>", "lambda")


def _defined_as(name: str) -> Implementation:
    with _defining:
        found = [each for known in _defined.get(name, {}).values() for each in known]
    if not found:
        raise LeafError(
            f"This process has no python_computation named {name!r}, and a file holds only the "
            "name.\n  Define it, or import the module that does, before the call."
        )
    if len(found) > 1:
        lines = "".join(f"\n  {each.source}" for each in found if each.source)
        raise LeafError(
            f"This process has different functions named {name!r}, and a file holds only the name."
            f"{lines}\n  Give each a name= of its own, and save the computation again."
        )
    return found[0]


def _given_as(
    name: str, declared: FunctionType, functions: Mapping[str, Function]
) -> Implementation:
    if name not in functions:
        raise LeafError(f"No function named {name!r} was given, only {sorted(functions)}.")
    given = functions[name]
    if not isinstance(given, Computation):
        parameters = [] if declared.parameter is None else [declared.parameter]
        definition = signatures.define(given, parameters)
        return Implementation(
            attrs.evolve(definition, parameter=declared.parameter), declared.result
        )
    implementation = getattr(given.body, "implementation", None)
    if not isinstance(implementation, Implementation):
        raise LeafError(f"{given!r}, given for {name!r}, holds no Python function.")
    return implementation


def _replaces(new: Any, old: Any, name: str) -> bool:
    """Whether a function is an older one defined again, and not another of the same name."""
    if new is old:
        return True
    if not (hasattr(new, "__code__") and hasattr(old, "__code__")):
        return False
    now, before = new.__code__, old.__code__
    if now is before:
        return list(map(id, _bound_values(new))) == list(map(id, _bound_values(old)))
    if new.__name__ == "<lambda>" and name == qualified_name(new):
        return False
    # A cell that runs again is a new file, or has the same lines.
    is_beside = (
        now.co_filename == before.co_filename and now.co_firstlineno != before.co_firstlineno
    )
    return not (is_beside and "<" in new.__qualname__)


def _bound_values(function: Any) -> Iterator[Any]:
    """The values that distinguish two functions with the same code."""
    yield getattr(function, "__self__", None)
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            yield cell
