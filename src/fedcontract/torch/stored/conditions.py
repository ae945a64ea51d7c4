"""What some kernels trust their caller to have checked.

Given other arguments, they end the process, or return memory that they never wrote and that may
hold data which the contract was not given. So the checks run before each call, on the real sizes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fedcontract.torch.stored.graphs import items_of
from fedcontract.torch.stored.ops import Op

Given = Mapping[str, Any]

_GATES = {"gru": 3, "lstm": 4, "rnn_relu": 1, "rnn_tanh": 1}
_WINDOW = ("kernel_size", "stride", "padding", "dilation", "output_padding")
_LARGEST_WINDOW = 2**20  # Products of two or three such numbers must not overflow.
_LONGEST_RANGE = 2**60


def applies_to(op: Op) -> bool:
    """Whether `check` has anything to check."""
    if op.family in ("div", "divide"):
        return "rounding_mode" in op.parameters
    return op.family in _CONDITIONS


def reads_values(op: Op) -> bool:
    """Whether `check` may refuse tensors of the same shapes and dtypes as some that it passed."""
    return applies_to(op) and op.family in ("div", "divide")


def check(op: Op, given: Given) -> None:
    """Raise a `ValueError` unless an op is safe with these arguments and defaults."""
    if applies_to(op):
        holds, wanted = _CONDITIONS[op.family]
        if not holds(given):
            raise ValueError(f"It needs {wanted}.")


def _recurrent_fits(gates: int, given: Given) -> bool:
    sequence, states = given["input"], list(items_of(given["hx"]))
    layers, directions, weights = given["num_layers"], 1 + given["bidirectional"], given["params"]
    tensors = [sequence, *states]
    if len(states) != 1 + (gates == 4) or any(
        len(x.shape) != 3 or 0 in x.shape[2:] for x in tensors
    ):
        return False
    leading = layers * directions, sequence.shape[not given["batch_first"]]
    if not 0 < layers <= len(weights) or any(state.shape[:2] != leading for state in states):
        return False
    # An LSTM may project its cells to a narrower output.
    output, hidden, shapes = states[0].shape[2], states[-1].shape[2], list[Any]()
    for layer in range(layers):
        width, rows = directions * output if layer else sequence.shape[2], gates * hidden
        biases, projection = (
            [(rows,)] * 2 * given["has_biases"],
            [(output, hidden)] * (output != hidden),
        )
        shapes += [(rows, width), (rows, output), *biases, *projection] * directions
    is_one_dtype = len({x.dtype for x in (*tensors, *weights)}) == 1
    return is_one_dtype and [weight.shape for weight in weights] == shapes


def _attention_fits(given: Given) -> bool:
    query, key, value = (given[name].shape for name in ("query", "key", "value"))
    if min(map(len, (query, key, value))) < 2 + given["enable_gqa"]:
        return False
    return bool(key[-2] == value[-2] and 0 not in (*query[1:], *key[1:], *value[1:], key[-2]))


def _window_is_small(given: Given) -> bool:
    lists = [x for x in map(given.get, _WINDOW) if isinstance(x, list)]
    return max(map(abs, itertools.chain(*lists)), default=0) <= _LARGEST_WINDOW


def _windows_are_filled(rank: int, given: Given) -> bool:
    # The gradient of a window that holds only padding would be written outside the tensor.
    steps, sizes = list(items_of(given["dilation"])), given["self"].shape[-rank:]
    pairs = zip(steps * rank if len(steps) == 1 else steps, sizes, strict=False)
    return _window_is_small(given) and all(step <= size for step, size in pairs)


def _modes_exist(given: Given) -> bool:
    return {given["interpolation_mode"], given["padding_mode"]} <= {0, 1, 2}


def _quotient_fits(given: Given) -> bool:
    """The processor traps when the least integer is divided by -1."""
    operands = given["self"], given["other"]
    # A reader has no tensors, but PyTorch divides two literals there and then.
    if given["rounding_mode"] != "trunc" or not all(map(_holds_integers, operands)):
        return True
    dtype = torch.result_type(*operands)
    if dtype not in (torch.int32, torch.int64):  # The others are divided in a wider type.
        return True
    dividend, divisor = (torch.as_tensor(x, device="cpu").to(dtype) for x in operands)
    return not ((dividend == torch.iinfo(dtype).min) & (divisor == -1)).any()


def _holds_integers(operand: Any) -> bool:
    if isinstance(operand, torch.Tensor):
        return operand.is_cpu and not operand.is_floating_point()
    return isinstance(operand, int)


def _range_fits(given: Given) -> bool:
    start, end, step = given.get("start", 0), given["end"], given.get("step", 1)
    return bool(abs(end - start) < _LONGEST_RANGE * abs(step))


def _average_fits(given: Given) -> bool:
    return bool(given["divisor_override"] != -1 or given["self"].dtype.is_floating_point)


_SMALL = f"a window, a stride and a padding of at most {_LARGEST_WINDOW:,}"
_CONDITIONS: dict[str, tuple[Callable[[Given], bool], str]] = {
    **{
        name: (functools.partial(_recurrent_fits, gates), "weights and states that fit its input")
        for name, gates in _GATES.items()
    },
    **{
        f"max_pool{rank}d{suffix}": (
            functools.partial(_windows_are_filled, rank),
            f"{_SMALL}, and a dilation no larger than its input",
        )
        for rank in (1, 2, 3)
        for suffix in ("", "_with_indices")
    },
    **{
        f"conv{kind}{rank}d": (_window_is_small, _SMALL)
        for rank in (1, 2, 3)
        for kind in ("", "_transpose")
    },
    **dict.fromkeys(("div", "divide"), (_quotient_fits, "a quotient that fits its dtype")),
    **dict.fromkeys(
        ("avg_pool2d", "avg_pool3d"), (_average_fits, "a divisor other than -1 for integers")
    ),
    "arange": (_range_fits, "a step that reaches its end"),
    "binary_cross_entropy": (
        lambda given: given["self"].shape == given["target"].shape,
        "an input and a target of one shape",
    ),
    "grid_sampler": (_modes_exist, "one of PyTorch's three modes of each kind"),
    "scaled_dot_product_attention": (_attention_fits, "a value for each key, and no empty axis"),
}
