"""Finding NaN in the values of a step."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from fedcontract.ir.failures import ComputationError
from fedcontract.ir.walk import Origin
from fedcontract.types.algebra import FunctionType, Type
from fedcontract.types.dtypes import kind_of
from fedcontract.types.mismatch import fields_by_path
from fedcontract.types.parts import Listed, Records, Rows, parts_of

Result = TypeVar("Result")


class NanError(ComputationError):
    """The first NaN of a call. It is not a `ClientError`, so that a simulation stops at it."""

    @classmethod
    def of(cls, origin: Origin, where: str, came_in: str | None) -> NanError:
        """The error for a NaN at `where` in a step's result. `came_in` is one in its argument."""
        blame = f"It came in with the {came_in}." if came_in else "The step's argument has none."
        line = f"\n  {origin.source}" if origin.source else ""
        return cls(f"In {origin}: the first NaN is in the {where}. {blame}{line}")

    def at_client(self, client: str) -> NanError:
        """A copy of this error that names the client."""
        return NanError(f"Client {client!r} has a NaN. {self}")


def holds_nan(value: Any) -> bool:
    """Whether a value has a NaN. A dataset is not read to find out."""
    if isinstance(value, tuple | list | Listed | Records | Rows):
        return any(map(holds_nan, value))
    is_number = isinstance(value, np.ndarray | np.generic) and kind_of(value.dtype) in "fc"
    return is_number and bool(np.isnan(value).any())


def refuse_nan(
    origin: Origin, argument: Any, result: Result, signature: FunctionType | None = None
) -> Result:
    """A step's result, unless it has a NaN. With a signature, the error names the field."""
    if where := _first_path(result, signature and signature.result, "result"):
        came_in = _first_path(argument, signature and signature.parameter, "argument")
        raise NanError.of(origin, where, came_in)
    return result


def _first_path(value: Any, declared: Type | None, root: str) -> str | None:
    if not holds_nan(value):
        return None
    if declared is None:
        return root
    pairs = zip(fields_by_path(declared, root), parts_of(value), strict=True)
    return next(path for (path, _), part in pairs if holds_nan(part))
