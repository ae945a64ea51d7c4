"""Random ops that draw from a generator of their call's own, so that threads share nothing.

PyTorch's dropout takes no generator, so it is written out here, with the layers that hold it.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fedcontract.torch.stored import listed, ops

Tensor = torch.Tensor

_SELU = 1.7580993408473766  # Minus the value at which SELU saturates.
_WORDS = slice(3, 3 + 624)  # Where the twister's words lie in the state of a CPU's generator.


def generator_for(seed: Any, device: torch.device) -> torch.Generator:
    """A generator whose stream depends on all 64 bits of a seed."""
    generator = torch.Generator(device).manual_seed(int(seed))
    if device.type == "cpu":  # There, `manual_seed` keeps only 32 of them.
        state = generator.get_state()
        stream = hashlib.shake_128(int(seed).to_bytes(8, "little", signed=True))
        words = state.numpy().view(np.int64)[_WORDS]
        words[:] = np.frombuffer(stream.digest(4 * len(words)), "<u4")
        generator.set_state(state)
    return generator


def seeded(op: ops.Op) -> Callable[..., Any]:
    """A function that takes what a random op takes, and a `generator` by keyword."""
    if op.family in listed.RECURRENT:
        return functools.partial(_recurrent, op.function)
    if op.family == "scaled_dot_product_attention":
        return _attention
    if op.family in listed.DROPOUT:
        return functools.partial(_dropout_op, op)
    # The overload that takes a generator is picked by the call.
    overloads: Callable[..., Any] = getattr(torch.ops.aten, op.name.partition(".")[0])
    return overloads


def _kept(like: Tensor, rate: float, generator: Any, shape: Any = None) -> Tensor:
    if not 0 <= rate <= 1:
        raise ValueError(f"A rate of dropout must be between 0 and 1, but got {rate}.")
    mask = torch.empty_like(like) if shape is None else like.new_empty(shape)
    if callable(generator):  # It stands for those of many clients, and fills the mask itself.
        filled: Tensor = generator(mask, 1 - rate)
        return filled
    return mask.bernoulli_(1 - rate, generator=generator)


def _dropout(tensor: Tensor, rate: float, generator: Any) -> Tensor:
    return tensor * _kept(tensor, rate, generator).div_(1 - rate or 1)


def _dropout_op(op: ops.Op, tensor: Tensor, rate: float, _: bool, *, generator: Any) -> Tensor:
    shape = (*tensor.shape[:2], *[1] * (tensor.ndim - 2)) if "feature" in op.family else None
    kept = _kept(tensor, rate, generator, shape)
    multiply = tensor.mul_ if op.is_in_place else tensor.mul
    if "alpha" not in op.family or rate == 1:
        return multiply(kept.div_(1 - rate or 1))
    # Klambauer et al. (2017): what is dropped saturates, and the mean and the variance stay.
    scale = 1 / math.sqrt((1 - rate) * (1 + rate * _SELU**2))
    return multiply(kept * scale).add_((kept - 1 + rate) * (_SELU * scale))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    rate: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    generator: Any,
) -> Tensor:
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    query, key, value = query.to(wide), key.to(wide), value.to(wide)
    if enable_gqa:
        heads = query.shape[-3]
        key, value = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        later = scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
        scores = scores + later
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = torch.ops.aten._safe_softmax(scores, -1)  # Zero for a row that is masked whole.
    return (_dropout(weights, rate, generator) @ value).to(dtype)


def _recurrent(
    function: Any,
    sequence: Tensor,
    states: Any,
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    rate: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    generator: Any,
) -> list[Tensor]:
    """One layer at a time, with dropout between them."""
    each, directions, finals = len(weights) // layers, 1 + bidirectional, []
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    for layer in range(layers):
        rows = slice(layer * directions, (layer + 1) * directions)
        sequence, *final = function(
            _dropout(sequence, rate, generator) if layer else sequence,
            states[rows] if isinstance(states, Tensor) else [state[rows] for state in states],
            weights[layer * each : (layer + 1) * each],
            *(has_biases, 1, 0.0, train, bidirectional, False),
        )
        finals.append(final)
    sequence = sequence.transpose(0, 1) if batch_first else sequence
    return [sequence, *map(torch.cat, zip(*finals, strict=True))]
