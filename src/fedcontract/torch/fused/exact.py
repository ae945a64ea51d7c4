"""The arithmetic that cannot fail, and in which PyTorch has NumPy's bits."""

from __future__ import annotations

from fedcontract.compiler.plan import Step
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.types.algebra import TensorType
from fedcontract.types.parts import bytes_of

_FLOATS = {"float32", "float64"}
_NUMBERS = _FLOATS | {"int32", "int64"}
# The dtypes that each operation's result may have.
_EXACT = {
    **dict.fromkeys(("add", "subtract", "multiply", "negative"), _NUMBERS),
    **dict.fromkeys(("divide", "cast"), _FLOATS),
    "sqrt": {"float32"},
}
_BASIC = dict.fromkeys(("add", "subtract", "multiply", "divide"), _FLOATS)


def is_exact(step: Step) -> bool:
    """Whether a step is such arithmetic, on tensors of known shapes."""
    return _is_among(step, _EXACT)


def is_basic(step: Step) -> bool:
    """Whether an exact step adds, subtracts, multiplies or divides floats."""
    return _is_among(step, _BASIC)


def _is_among(step: Step, results: dict[str, set[str]]) -> bool:
    if not isinstance(step.op, Arithmetic):
        return False
    types = [slot.type for slot in (*step.inputs, *step.outputs)]
    dtypes = [x.dtype.name for x in types if isinstance(x, TensorType) and bytes_of(x) is not None]
    is_plain = len(dtypes) == len(types) and _NUMBERS.issuperset(dtypes)
    return is_plain and dtypes[-1] in results.get(step.op.name, ())
