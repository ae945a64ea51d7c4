"""The `python_computation` decorator."""

from __future__ import annotations

from typing import Any

from fedcontract.python import registry
from fedcontract.python.leaf import PythonLeaf
from fedcontract.tracing.computation import Computation, decorate
from fedcontract.tracing.signatures import Definition
from fedcontract.types.algebra import to_type
from fedcontract.types.source import function_line, type_error


def python_computation(*args: Any, result: Any, name: str | None = None) -> Any:
    """Make a local computation from any Python function, with the types that you declare.

    The function is not traced. Each call gives it NumPy values of its own, and checks what it
    returns against `result`. A file holds only the types and the `name`, by default the function's
    qualified name, so a process that runs the file must define the function too.

    >>> @fc.python_computation(fc.SequenceType(np.float32), result=np.float32)
    ... def median(readings):
    ...     return np.median(list(readings))
    >>> print(median.type_signature, median([1.0, 9.0, 2.5]))
    (float32* -> float32) 2.5
    """
    if name is not None and not (isinstance(name, str) and name and name.isprintable()):
        raise type_error(f"Expected printable text as the name but got {name!r:.100}.")
    result_type = to_type(result)

    def declare(definition: Definition) -> Computation:
        source = function_line(definition.function)
        own = registry.Implementation(definition, result_type, source)
        known_as = name or registry.qualified_name(definition.function)
        leaf = PythonLeaf(known_as, own.type_signature, b"", source, own)
        registry.register(known_as, own)
        return Computation(leaf, keyword=definition.keyword)

    # Types are never inferred, so to give none is to declare that there is no parameter.
    has_types = any(isinstance(arg, type) or not callable(arg) for arg in args)
    return decorate(declare, args if has_types else (*args, None))
