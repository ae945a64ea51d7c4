"""The IR's arithmetic has NumPy's meaning on PyTorch's tensors, for every dtype."""

import numpy as np
import pytest
import torch

from fedcontract.ir.arithmetic import OPERATIONS, Arithmetic
from fedcontract.torch.arithmetic import apply
from fedcontract.torch.tensors import to_array, to_tensor
from fedcontract.types.dtypes import DTYPE_NAMES, to_dtype
from fedcontract.types.values import infer_type

NUMBERS = [to_dtype(name) for name in DTYPE_NAMES if name != "str"]
SEED = np.asarray(-12345, np.int64)


def edges(dtype):
    """Values of a dtype, among them those at which frameworks tend to differ."""
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        near = [high // 2, high // 2 + 1, high - 1, high, low, *([-1, -7] if low else [5, 6])]
        return np.array([0, 1, 2, 3, 7, *near], dtype)
    specials = [9, -9, 4] if dtype.kind == "c" else [np.inf, -np.inf, np.nan]
    return np.array([0, 1, -1, 0.5, 1.5, 2.5, -2.5, 3, 7, *specials]).astype(dtype)


def cases(name, dtype):
    """The operation with its options and operands. Some of them fail, and some are ill-typed."""
    x, op = edges(dtype), Arithmetic(name)
    matrix, small = x.reshape(3, 4), np.arange(12).astype(dtype).reshape(3, 4)
    match name:
        case "sum" | "min" | "max" | "all":
            ops = [Arithmetic(name, axes) for axes in [(), (0,), (1,), (0, 1)]]
            return [(op, y) for op in ops for y in (matrix, small, small[:0])]
        case "cast":
            source = x if dtype.kind in "biu" else small
            return [(Arithmetic(name, text=target.name), source) for target in NUMBERS]
        case "reshape":
            return [(Arithmetic(name, (2, -1)), x)]
        case "where":
            return [(op, np.arange(12) % 3 == 0, x, x[:, None])]
        case "take":
            return [(op, matrix, np.array(at, np.int8)) for at in (2, [[0, 2]], [], [3], [-1])]
        case "matmul":
            return [(op, small, small.T)]
        case "searchsorted" if dtype.kind != "c":
            ordered = x[np.argsort(x.astype(object if dtype.kind in "iu" else float))]
            return [(op, ordered, x), (op, ordered[:0], x)]
        case "arange":
            return [(op, np.asarray(count, np.int32)) for count in (-1, 3)]
        case "mix_seed":
            return [(op, SEED, x)]
        case "random_uniform":
            return [(Arithmetic(name, (2, 3)), SEED)]
        case "require":
            return [(Arithmetic(name, text="no"), np.asarray(ok), x) for ok in (True, False)]
    if len(OPERATIONS[name].operands) == 1:
        return [(op, matrix)]
    return [(op, x, x[::-1]), *((op, x[:, None], y) for y in (x, x[1:], x[:5]))]


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_what_numpy_gives_and_fails_where_it_fails(name):
    compared = 0
    for op, *operands in (case for dtype in NUMBERS for case in cases(name, dtype)):
        try:
            op.infer(*map(infer_type, operands))
        except TypeError:
            continue
        tensors = [to_tensor(x.copy()) for x in operands]
        try:
            expected = op.evaluate(*operands)
        except (ArithmeticError, IndexError, ValueError):
            with pytest.raises(ValueError, match=r"zero|negative|bounds|overflows|^no$"):
                apply(op, *tensors)
            continue
        found, compared = to_array(apply(op, *tensors)), compared + 1
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (op, operands)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(found, expected, f"{op} {operands}")
        else:
            tolerance = 1e-2 if expected.dtype.itemsize == 2 else 1e-6
            wide = complex if expected.dtype.kind == "c" else float
            np.testing.assert_allclose(found.astype(wide), expected.astype(wide), tolerance)
    assert compared


def test_arrays_may_stand_beside_tensors_and_gradients_flow():
    x = torch.tensor([1.0, -4.0], requires_grad=True)
    scaled = apply(Arithmetic("multiply"), np.float32([2, 3]), x)
    whole = apply(Arithmetic("floor_divide"), x, np.float32(2))
    total = apply(Arithmetic("sum"), scaled + whole) + apply(Arithmetic("max"), x)
    assert torch.autograd.grad(total, x)[0].tolist() == [3, 3]
