"""Packed sequences, written with listed ops.

PyTorch's own kernels trust the `batch_sizes` that they are given, and its recurrent layers read
them in Python. Here a layer runs on the padded batch, and each sequence is read up to its length.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from fedcontract.torch.tracing.stand_ins import StandIn, refuse

Tensor = torch.Tensor


class _Packing(NamedTuple):
    """The `lengths` of the sequences, and the step and the sequence of each packed row."""

    lengths: Tensor
    places: tuple[Tensor, ...]


class Kernels:
    """What `torch.nn.utils.rnn` calls to pack and to pad."""

    @staticmethod
    def _pack_padded_sequence(padded: Tensor, lengths: Any, batch_first: bool) -> Any:
        if not any(isinstance(x, StandIn) for x in (padded, lengths)):
            return torch._pack_padded_sequence(padded, lengths, batch_first)
        padded = padded.transpose(0, 1) if batch_first else padded
        if lengths.shape != padded.shape[1:2]:
            raise ValueError("pack_padded_sequence needs one length for each sequence.")
        fit = (lengths > 0) & (lengths <= padded.shape[0])
        torch._assert_async(fit.all(), "A length to pack is below 1, or longer than the batch.")
        is_sorted = (lengths == lengths.sort(descending=True).values).all()
        torch._assert_async(is_sorted, "The lengths must decrease, unless enforce_sorted=False.")
        is_real = torch.arange(padded.shape[0])[:, None] < lengths
        batch_sizes: Any = is_real.sum(1)[is_real[:, 0]]
        batch_sizes.packing = _Packing(lengths, places := is_real.nonzero().unbind(1))
        return padded[places], batch_sizes

    @staticmethod
    def _pad_packed_sequence(
        rows: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, steps: int
    ) -> Any:
        if not any(isinstance(x, StandIn) for x in (rows, batch_sizes)):
            return torch._pad_packed_sequence(rows, batch_sizes, batch_first, fill, steps)
        lengths, places = _packing_of(batch_sizes)
        padded = rows.new_full((steps, lengths.shape[0], *rows.shape[1:]), fill)
        padded = padded.index_put(places, rows)
        return padded.transpose(0, 1) if batch_first else padded, lengths.clone()


def taking_packed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The `forward` of a recurrent layer, but it takes a packed sequence that is traced."""

    @functools.wraps(forward)
    def either(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        is_traced = isinstance(input, PackedSequence) and isinstance(input.data, StandIn)
        return (_run_packed if is_traced else forward)(self, input, hx)

    return either


def _packing_of(batch_sizes: Any) -> _Packing:
    if not isinstance(packing := getattr(batch_sizes, "packing", None), _Packing):
        refuse(
            "These batch_sizes do not come from pack_padded_sequence in the traced function.",
            "Pass the padded batch and its lengths, and pack them in the function.",
        )
    return packing


def _run_packed(module: Any, packed: PackedSequence, hx: Any) -> Any:
    module._update_flat_weights()
    module.check_input(packed.data, packed.batch_sizes)
    lengths, places = _packing_of(packed.batch_sizes)
    steps, is_lstm = packed.batch_sizes.shape[0], module.mode == "LSTM"
    sequence, _ = Kernels._pad_packed_sequence(packed.data, packed.batch_sizes, False, 0, steps)
    directions = 1 + module.bidirectional
    count = module.num_layers * directions
    if hx is None:
        widths = [module.proj_size or module.hidden_size, *[module.hidden_size] * is_lstm]
        states = [sequence.new_zeros(count, lengths.shape[0], width) for width in widths]
    else:
        hx = module.permute_hidden(hx, packed.sorted_indices)
        states = list(hx) if is_lstm else [hx]
        if any(state.shape[:2] != (count, lengths.shape[0]) for state in states):
            raise ValueError(f"The first states need {count} layers, and a row for each sequence.")

    each, finals = len(module._flat_weights) // count, []
    for layer in range(module.num_layers):
        if layer and module.dropout:
            sequence = functional.dropout(sequence, module.dropout, module.training)
        outputs = []
        for direction in range(directions):
            at = layer * directions + direction
            given = _reversed(sequence, lengths) if direction else sequence
            weights = module._flat_weights[at * each : (at + 1) * each]
            output, *final = _one_way(
                module, given, lengths, [x[at, None] for x in states], weights
            )
            outputs.append(_reversed(output, lengths) if direction else output)
            finals.append(final)
        sequence = torch.cat(outputs, 2)
    last = tuple(map(torch.stack, zip(*finals, strict=True)))
    hidden = module.permute_hidden(last if is_lstm else last[0], packed.unsorted_indices)
    return PackedSequence(sequence[places], *packed[1:]), hidden


def _reversed(sequence: Tensor, lengths: Tensor) -> Tensor:
    """Each sequence from its end to its start, with the padding still after it."""
    steps = (lengths - 1 - torch.arange(sequence.shape[0])[:, None]).clamp(min=0)
    return sequence[steps, torch.arange(lengths.shape[0])]


def _one_way(
    module: Any, sequence: Tensor, lengths: Tensor, first: list[Tensor], weights: list[Tensor]
) -> Sequence[Tensor]:
    """The outputs of one layer in one direction, and its states at each sequence's end."""
    is_lstm, options = module.mode == "LSTM", (module.bias, 1, 0.0, module.training, False, False)
    layer = getattr(torch, module.mode.lower())
    output = layer(sequence, first if is_lstm else first[0], weights, *options)[0]
    hidden = output[lengths - 1, torch.arange(lengths.shape[0])]
    if not is_lstm:
        return output, hidden
    # The op gives the cell only after the padding. But the outputs give every step's gates, and a
    # cell is the sum of what each step added, times the forget gates of the later steps.
    biases = weights[2:4] if module.bias else (None, None)
    before = torch.cat([first[0], output]).narrow(0, 0, sequence.shape[0])
    gates = functional.linear(sequence, weights[0], biases[0])
    gates = gates + functional.linear(before, weights[1], biases[1])
    admit, forget, new, _ = gates.chunk(4, 2)
    is_real = (torch.arange(sequence.shape[0])[:, None] < lengths)[..., None]
    added = torch.cat([first[1], (admit.sigmoid() * new.tanh()).where(is_real, 0)])
    logs = torch.cat([functional.logsigmoid(forget).where(is_real, 0), torch.zeros_like(first[1])])
    return output, hidden, (added * logs.flip(0).cumsum(0).flip(0).exp()).sum(0)
