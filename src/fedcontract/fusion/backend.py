"""Backends: one for each kind of leaf, registered by that kind."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from fedcontract.compiler.plan import ClientStage
from fedcontract.fusion.driver import Fuser
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import KINDS, Leaf, kind_named
from fedcontract.tracing.computation import Computation, decorate
from fedcontract.tracing.signatures import Definition
from fedcontract.types.algebra import FunctionType, SequenceType
from fedcontract.types.parts import Elements
from fedcontract.types.source import explain, type_error


class Backend(abc.ABC):
    """A framework as a kind of leaf. A subclass sets `kind` and supplies `load`.

    The `Leaf` that it returns checks itself, lists its ops and runs. All else here is optional.
    Import the framework inside the methods, so that registering the backend costs nothing.
    """

    kind: ClassVar[str]

    @abc.abstractmethod
    def load(self, name: str, type_signature: FunctionType, payload: bytes) -> Leaf:
        """A leaf from its stored form. The payload is not trusted, so leave it to `Leaf.verify`."""

    def trace(self, definition: Definition) -> Leaf:
        """A leaf from a Python function and the type of its parameter."""
        raise type_error(f"The backend of the kind {self.kind!r} does not trace functions.")

    def computation(self, *args: Any) -> Any:
        """The decorator of this kind, which takes what `tf_computation` takes."""
        kind_named(self.kind)  # Leaves of a kind that is not registered could be saved but not run.
        return decorate(self._define, args)

    def _define(self, definition: Definition) -> Computation:
        leaf = self.trace(definition)
        if leaf.type_signature.parameter != definition.parameter:
            raise type_error(
                f"{definition.name} is declared to take {definition.parameter}, but "
                f"the backend of the kind {self.kind!r} made a leaf of type {leaf.type_signature}.",
                "Declare a type that the backend supports.",
            )
        return Computation(leaf, keyword=definition.keyword)

    def fusers(self, stage: ClientStage) -> Sequence[Fuser]:
        """The ways to compile a stage whose leaves are all of this kind, the fastest first."""
        return ()

    def vectorizer(self) -> Fuser | None:
        """A way to run a whole cohort at once, which the local executor uses on an accelerator."""
        return None

    def device_name(self) -> str | None:
        """Where this process runs the leaves, as "CPU" or "GPU:0". None if each leaf chooses."""
        return None

    def share_cores(self) -> None:  # noqa: B027
        """Prepare a worker process that shares its machine with others. It may be called again."""

    def divide_threads(self, chunks: int) -> Callable[[], None]:
        """A function that a thread of the local executor calls before each chunk of a stage.

        It limits the framework's threads, so that this many chunks can run side by side.
        """
        return lambda: None

    def adopt(self, value: Any, expected: SequenceType, where: str) -> Elements | None:
        """An argument as a sequence, if it is one of the framework's own datasets.

        Every backend is asked, so this must not import the framework for any other value.
        """
        return None

    def is_tensor(self, value: Any) -> bool:
        """Whether `arrays` should give this operand to `arithmetic`. It must import nothing."""
        return False

    def arithmetic(self, op: Arithmetic, *operands: Any) -> Any:
        """The result of a function of `arrays` on the framework's own tensors."""
        raise type_error(f"The backend of the kind {self.kind!r} cannot compute {op.name}.")


def register_backend(backend: Backend) -> None:
    """Let this process trace, load and run leaves of the backend's kind.

    A kind that is taken is refused, unless its class is being defined again, as in a notebook.
    """
    if not isinstance(backend, Backend):
        raise type_error(f"Expected an instance of a Backend but got {backend!r:.100}.")
    kind = getattr(backend, "kind", None)
    if not (isinstance(kind, str) and kind.isidentifier()):
        raise type_error(f"Expected one word as the kind of {_class_of(backend)} but got {kind!r}.")
    if (owner := _class_of(KINDS.get(kind, backend))) != _class_of(backend):
        problem = f"The kind {kind!r} is taken by {owner}."
        raise ValueError(explain(problem, "Give the backend a kind of its own."))
    KINDS[kind] = backend


def backend_of(kind: str) -> Backend:
    """The backend that is registered for a kind."""
    backend = kind_named(kind)
    assert isinstance(backend, Backend)
    return backend


def backends() -> list[Backend]:
    """Every registered backend."""
    return [backend for backend in list(KINDS.values()) if isinstance(backend, Backend)]


def _class_of(backend: object) -> str:
    return f"{type(backend).__module__}.{type(backend).__qualname__}"
