"""Leaves: the local computations that a numerical framework runs, and the core cannot see into."""

from __future__ import annotations

import abc
import importlib.metadata
import pickle
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol

import attrs
import cloudpickle
import numpy as np

from fedcontract.ir import forks
from fedcontract.ir.shares import Shares
from fedcontract.types.algebra import FederatedType, FunctionType, TensorType, Type, contains
from fedcontract.types.dtypes import STRING
from fedcontract.types.mismatch import fields_by_path, mismatch
from fedcontract.types.parts import Listed, part_types
from fedcontract.types.source import Source, explain, type_error
from fedcontract.types.values import describe, to_array

# What an op inside a leaf can touch, besides its own inputs.
Reach = Literal["pure", "files", "network", "process", "memory", "unknown"]

_FIX_RUN = "Leaf.run must return a list of parts, with exactly the declared types."


def check_local(checked: Type, name: str) -> None:
    """Refuse a type that a leaf cannot take or return."""
    if contains(checked, FederatedType, FunctionType):
        raise type_error(
            f"Expected type with no placement or function in it but got {checked} "
            f"in the local computation {name}.",
            "Declare the member's type, and apply the computation with federated_map.",
        )


def check_numeric(parameter: Type, name: str, framework: str) -> None:
    """Refuse a parameter unless it has only tensors of numbers, each of a known rank."""
    check_local(parameter, name)
    for part in part_types(parameter):
        if not isinstance(part, TensorType):
            way_out = "Take one element, and apply it with sequence_reduce or sequence_map."
        elif part.dtype == STRING:
            way_out = f"{framework} has no strings. Encode them as numbers first."
        elif part.shape is None:
            way_out = "Give its rank, as in [None, None]."
        else:
            continue
        raise type_error(f"The {framework} computation {name} cannot take {part}.", way_out)


@attrs.frozen(eq=False, slots=False)
class Leaf(abc.ABC):
    """A local computation. A file holds its `kind`, `name`, `type_signature` and `payload`.

    A subclass supplies `verify` and `run`. Values come as *parts*: the tensors and sequences of a
    struct in order, each tensor a NumPy array, and each sequence an iterable of lists of parts.
    """

    kind: ClassVar[str]
    # True for a kind that cannot return a wrong type, and so need not pay for `checked`.
    _is_type_safe: ClassVar[bool] = False
    name: str
    type_signature: FunctionType
    payload: bytes = attrs.field(repr=False)
    source: Source | None = None

    def __attrs_post_init__(self) -> None:
        for side in self.type_signature.children():
            check_local(side, self.name)

    @abc.abstractmethod
    def verify(self) -> None:
        """Raise a `ValueError` or `TypeError` unless the payload has the declared type."""

    @abc.abstractmethod
    def run(self, parts: Sequence[Any], seed: Any) -> list[Any]:
        """The parts of the result, given those of the argument, and an int64 seed if it is random.

        Several threads may call it at once, and it must not write to the parts.
        """

    def run_eagerly(self, parts: Sequence[Any], seed: Any) -> list[Any]:
        """Like `run`, but for a debugger: it runs the Python function, if the leaf has kept it."""
        return self.run(parts, seed)

    @property
    def records_at_once(self) -> int:
        """The greatest `count` for `for_records`: a power of two, which no record may influence.

        More records share the cost of a call, but a noisy sum then leaves more of its rows empty.
        """
        return 32

    def for_records(
        self, varying: tuple[bool, ...], count: int
    ) -> Callable[[Sequence[Any], Any, Any], Sequence[Shares]] | None:
        """Like `run`, but for `count` records at once, or None if they must run one by one.

        The function takes `(parts, seeds, rows)`. The `varying` parts and the seeds have `count`
        rows, and each result has one for each of the indices in `rows`. The others are filling.
        No record may affect another's result. This is asked for each sum, so keep what is compiled.
        """
        return None

    def checked(self, results: Sequence[Any]) -> Sequence[Any]:
        """What `run` returned, or a `TypeError` if that is not the declared result."""
        if self._is_type_safe:
            return results
        return _checked_parts(results, self.type_signature.result, f"{self.name}'s result")

    @property
    def is_random(self) -> bool:
        """Whether `run` needs a seed."""
        return False

    @property
    def has_effects(self) -> bool:
        """Whether the leaf must run even if nothing reads its result."""
        return False

    def ops(self) -> Mapping[str, Reach]:
        """Every op in the payload, with what it can reach. This is asked before `verify`.

        By default the whole leaf counts as one unknown op, which a policy must allow by name.
        """
        return {f"{self.kind}:unlisted": "unknown"}

    def unread_parts(self) -> Collection[int]:
        """The positions of the parts of the argument that the leaf is known not to read."""
        return ()

    def stable_payload(self) -> bytes:
        """The payload without what differs each time that the same code is traced."""
        return self.payload

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process has not run the user's script, so it may not know the kind yet.
        kind = kind_named(self.kind)
        try:
            cloudpickle.dumps(kind)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise type_error(
                f"The backend of the kind {self.kind!r} cannot go to a worker process: {error}.",
                "Define it in a module that workers can import, and keep no such object on it.",
            ) from error
        return _arrived, (kind, self.name, self.type_signature, self.payload, self.source)


def _checked_parts(parts: Any, declared: Type, path: str) -> list[Any]:
    fields = list(fields_by_path(declared, path))
    if not isinstance(parts, list | tuple) or len(parts) != len(fields):
        got = f"{len(parts)} parts" if isinstance(parts, list | tuple) else type(parts).__name__
        raise mismatch(declared, got, f"at {path}", _FIX_RUN)
    return [_checked_part(part, *field) for part, field in zip(parts, fields, strict=True)]


def _checked_part(part: Any, path: str, declared: Type) -> Any:
    if isinstance(declared, TensorType):
        if isinstance(part, np.ndarray | np.generic):
            # Numbers are not converted, since the leaf has then computed in another dtype.
            if declared.dtype in (part.dtype, STRING):
                return to_array(part, declared, f"at {path}")
            raise mismatch(declared, describe(part), f"at {path}", _FIX_RUN)
    elif isinstance(part, Iterable):
        # It is read now, because a generator would be empty the second time.
        (element,) = declared.children()
        return Listed([_checked_parts(x, element, f"{path}[{at}]") for at, x in enumerate(part)])
    raise mismatch(
        declared, f"an object of the class {type(part).__name__}", f"at {path}", _FIX_RUN
    )


class Kind(Protocol):
    """The part of a `Backend` that the reader of files and the tracer use."""

    kind: ClassVar[str]

    @property
    def trace(self) -> Callable[..., Leaf]:
        """Makes a leaf from the definition of a Python function."""

    def load(self, name: str, type_signature: FunctionType, payload: bytes) -> Leaf:
        """Makes a leaf from its stored form."""


KINDS: dict[str, Kind] = {}  # Filled by `register_backend`.
_ENTRY_POINTS = "fedcontract.backends"


def kind_named(kind: str) -> Kind:
    """The backend for a kind of leaf: the registered one, or else that of an installed package."""
    if kind not in KINDS:
        _import_installed(kind)
    forks.check_runtime(kind)
    return KINDS[kind]


def _import_installed(kind: str) -> None:
    """Import the module that an installed package names for a kind, which must register it."""
    # The kind may come from a stranger's file. It only selects among the site's entry points.
    offers = importlib.metadata.entry_points(group=_ENTRY_POINTS, name=kind)
    modules = sorted({offer.module for offer in offers})
    if not modules:
        problem = f"Unknown kind of local computation {kind!r:.100}."
        way_out = (
            f"This process has backends for {', '.join(sorted(KINDS))}. Install or import the "
            "package that adds the kind, or pass its backend to framework.register_backend."
        )
        raise ValueError(explain(problem, way_out))
    problem = f"The kind {kind!r} is installed as {' and '.join(modules)}"
    if len(modules) > 1:
        raise ValueError(explain(f"{problem}.", "Uninstall all but one, or import one first."))
    try:
        importlib.import_module(modules[0])
    except Exception as error:
        # A site tells the server why it refuses a file, so the error's own text is left out.
        problem += f", whose import raised {type(error).__name__}."
        raise ValueError(explain(problem, "Import it in Python to see why.")) from error
    if kind not in KINDS:
        problem += ", which does not register it."
        raise ValueError(explain(problem, "Call framework.register_backend in that module."))


def _arrived(kind: Kind, name: str, type_: FunctionType, data: bytes, source: Source) -> Leaf:
    KINDS[kind.kind] = kind
    return attrs.evolve(kind.load(name, type_, data), source=source)
