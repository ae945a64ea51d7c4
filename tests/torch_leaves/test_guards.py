"""What must neither be frozen in silence, nor end the process, nor reach another thread."""

import concurrent.futures

import numpy as np
import pytest
import torch
from engine.helpers import call_on
from torch.nn import functional as F
from torch_leaves.leaves import ROWS, assert_close, rows, stored

import fedcontract as fc
from fedcontract.framework import ComputationError


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_the_least_integer_over_minus_one_is_a_result_or_a_failed_step(dtype):
    least, vector = np.iinfo(dtype).min, fc.TensorType(dtype, [2])
    others = stored(lambda x, y: (x // y, x % y, x.fmod(y)), vector, vector)
    assert_close(others([least, 7], [-1, -2]), list(np.array([[least, -4], [0, -1], [0, 1]])))
    for divide in (torch.div, torch.Tensor.divide_):
        cut = stored(lambda x, y: divide(x, y, rounding_mode="trunc"), vector, vector)  # noqa: B023
        assert cut([least, 7], [2, -1]).tolist() == [least // 2, -7]
        with pytest.raises(ComputationError, match="needs a quotient that fits"):
            cut([least, 7], [-1, 2])


def test_a_divisor_may_become_minus_one_by_a_cast():
    cut = stored(lambda x: x.div(2**32 - 1, rounding_mode="trunc"), (np.int32, [1]))
    with pytest.raises(ComputationError, match="needs a quotient that fits"):
        cut([-(2**31)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.avg_pool2d(x.long()[None], 1, divisor_override=-1),
        lambda x: torch.arange(0, -(2**63), -1),
    ],
)
def test_other_ops_do_not_divide_by_minus_one_either(function):
    with pytest.raises(ValueError, match="It needs"):
        fc.torch.computation(function, ROWS)


@pytest.mark.parametrize(
    ("function", "right", "other"),
    [
        (lambda x: x * len(x.chunk(4)), 8, 3),
        (lambda x: x * len(x.split(1000)), 3, 1001),
        (lambda x: x * x[1000:].nbytes, 3, 1001),
    ],
)
def test_a_count_that_python_read_is_checked(function, right, other):
    computation = stored(function)
    assert_close(computation(rows(right)), function(torch.from_numpy(rows(right))))
    with pytest.raises(ComputationError, match="branches on a size"):
        computation(rows(other))


def test_a_layout_that_python_read_is_checked():
    computation = stored(lambda x: x * 2 if x.T.is_contiguous() else x)
    assert_close(computation(rows(1)), 2 * rows(1))
    with pytest.raises(ComputationError, match=r"is_contiguous\(\) was traced as True"):
        computation(rows(2))


def with_a_fallback(x):
    try:
        return x / x.max().item()
    except RuntimeError:
        return x


def with_a_scratch_array(x):
    scale = torch.from_numpy(array := np.ones(4, np.float32))
    array[0] = 2
    return x * scale


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (with_a_fallback, r"(?s)cannot read a tensor's values.*x\.max\(\)\.item\(\)"),
        (with_a_scratch_array, "changed through NumPy"),
        (lambda x: torch.ones(4).numpy().fill(2) or x, "read-only"),
        (lambda x: x * x.untyped_storage().nbytes(), "cannot know a tensor's untyped_storage"),
        (lambda x: torch.manual_seed(0) and x @ torch.randn(4), r"fc\.torch\.manual_seed"),
    ],
)
def test_what_the_graph_would_lose_is_refused(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fc.torch.computation(function, ROWS)


def test_the_seed_of_a_called_computation_does_not_fix_its_callers_noise():
    @fc.torch.computation(np.int64)
    def mask(seed):
        fc.torch.manual_seed(seed)
        return torch.rand(8)

    noisy = fc.torch.computation(lambda seed: (mask(seed), torch.randn(8, dtype=float)), np.int64)
    first, second = noisy(1), noisy(1)
    assert_close([first[0], second[0]], [mask(1)] * 2)
    assert (first[1] != second[1]).all()
    assert_close(call_on(fc.framework.ReferenceExecutor(eager=True), noisy, 1)[0], mask(1))
    given = [np.int64(1)], np.int64(2)
    assert_close(noisy.body.run_eagerly(*given), noisy.body.run(*given))


def settings():
    try:
        torch.distributions.Normal(0.0, -1.0)
    except ValueError:
        return torch.compiler.is_compiling(), "checked"
    return torch.compiler.is_compiling(), "unchecked"


def test_a_trace_changes_nothing_for_other_threads_or_after_an_error():
    seen = []

    def failing(x):
        with concurrent.futures.ThreadPoolExecutor(1) as other:
            seen.append((settings(), other.submit(settings).result()))
        return x.sum().item()

    with pytest.raises(TypeError, match="cannot read"):
        fc.torch.computation(failing, ROWS)
    assert seen == [((True, "unchecked"), (False, "checked"))]
    assert settings() == (False, "checked")
