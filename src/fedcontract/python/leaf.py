"""A Python function as a leaf. What is stored is its name and its declared type."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs

from fedcontract.fusion.backend import Backend, register_backend
from fedcontract.ir.failures import LeafError
from fedcontract.ir.leaves import Leaf, Reach
from fedcontract.python import generators, registry, values
from fedcontract.python.registry import Implementation
from fedcontract.types.algebra import FunctionType
from fedcontract.types.source import Source, user_line


@attrs.frozen(eq=False, slots=False)
class PythonLeaf(Leaf):
    """A leaf with an empty payload. A leaf from a file has no `implementation` of its own."""

    kind: ClassVar[str] = "python"
    _is_type_safe: ClassVar[bool] = True
    implementation: Implementation | None = attrs.field(default=None, repr=False)
    # Why the name meant nothing in the process that sent the leaf here.
    refusal: str = attrs.field(default="", repr=False)

    # Nothing shows what a function does, so it may draw random numbers, and it may print.
    @property
    def is_random(self) -> bool:
        return True

    @property
    def has_effects(self) -> bool:
        return True

    def ops(self) -> Mapping[str, Reach]:
        """No ops: the code is the site's own, and its policy allows the function by name."""
        return {}

    def verify(self) -> None:
        if self.payload or not self.name:
            raise ValueError(f"The Python leaf {self.name!r} must have a name and no payload.")

    def resolve(self) -> Implementation:
        """The function that the leaf runs here and now."""
        if self.refusal:
            raise LeafError(self.refusal)
        return registry.find(self.name, self.type_signature, self.implementation)

    def run(self, parts: Sequence[Any], seed: Any) -> list[Any]:
        found = self.resolve()
        parameter = found.definition.parameter
        argument = None if parameter is None else values.to_argument(parameter, parts)
        with generators.seeded(seed) if found.is_seeded else contextlib.nullcontext():
            try:
                result = found.definition.run(argument)
                return values.from_result(result, found.result)
            except Exception as error:
                # A mismatch names the line that is running, but the mistake is in the function.
                message = str(error).replace(f"\n  {user_line()}", "")
                line = _line_of(error, found.source)
                raise LeafError(f"{type(error).__name__}: {message}{line}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        # The name means to a worker what it means here, whatever the worker has imported.
        fields = self.name, self.type_signature, self.payload, self.source
        try:
            return PythonLeaf, (*fields, self.resolve())
        except LeafError as error:
            return PythonLeaf, (*fields, None, str(error))


class PythonBackend(Backend):
    """Python functions are declared and not traced, and have no graph to fuse."""

    kind = PythonLeaf.kind

    def load(self, name: str, type_signature: FunctionType, payload: bytes) -> Leaf:
        return PythonLeaf(name, type_signature, payload)


register_backend(PythonBackend())


def _line_of(error: Exception, start: Source | None) -> str:
    """The innermost line of a traceback in the function's own file, or else its first line."""
    if start is None:
        return ""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == start.file]
    return f"\n  {Source(start.file, lines[-1]) if lines else start}"
