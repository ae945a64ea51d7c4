"""Leaves: the local computations that a numerical framework runs, and the core cannot see into."""

from __future__ import annotations

import abc
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar, Literal

import attrs

from fedcontract.extras import require
from fedcontract.ir import forks
from fedcontract.types.algebra import FederatedType, FunctionType, Type, contains
from fedcontract.types.source import Source, type_error

# Found by name, so that a framework is imported only when a computation needs it.
_KINDS = ("tensorflow", "jax", "python")

# What an op inside a leaf can touch, besides its own inputs.
Reach = Literal["pure", "files", "network", "process", "memory", "unknown"]


def kind_module(kind: str, name: str) -> ModuleType:
    """A module of the package that implements a kind of leaf."""
    if kind not in _KINDS:
        raise ValueError(f"Unknown kind of local computation {kind!r}.")
    forks.check_runtime(kind)
    if kind == "jax":
        require("jax", "jax")
    moved = {
        "tensorflow.fusion": "fused.stage",
        "tensorflow.ops": "stored.ops",
        "jax.fusion": "vectorize.stage",
    }
    return importlib.import_module(f"fedcontract.{kind}.{moved.get(f'{kind}.{name}', name)}")


def check_local(checked: Type, name: str) -> None:
    """Refuse a type that a leaf cannot take or return."""
    if contains(checked, FederatedType, FunctionType):
        raise type_error(
            f"Expected type with no placement or function in it but got {checked} "
            f"in the local computation {name}.",
            "Declare the member's type, and apply the computation with federated_map.",
        )


@attrs.frozen(eq=False, slots=False)
class Leaf(abc.ABC):
    """A local computation, stored in the form that its framework gives it."""

    kind: ClassVar[str]
    name: str
    type_signature: FunctionType
    payload: bytes = attrs.field(repr=False)
    source: Source | None = None

    def __attrs_post_init__(self) -> None:
        for side in self.type_signature.children():
            check_local(side, self.name)

    @property
    @abc.abstractmethod
    def is_random(self) -> bool:
        """Whether the result depends on the seed that `run` is given."""

    @abc.abstractmethod
    def verify(self) -> None:
        """Raise a `ValueError` or `TypeError` unless the payload has the declared type."""

    @abc.abstractmethod
    def run(self, parts: Sequence[Any], seed: Any) -> list[Any]:
        """The parts of the result, given those of the argument and an int64 seed."""


def stored_leaf(kind: str, name: str, type_signature: FunctionType, payload: bytes) -> Leaf:
    """A leaf from its stored form. Until `verify`, its type is a claim and no runtime has it."""
    leaf: Leaf = kind_module(kind, "leaf").LEAF(name, type_signature, payload)
    return leaf
