"""A recurrent layer whose weights are the same in all lanes, with a gradient for each lane's own.

PyTorch's fused kernels add up the gradients of a batch, so the steps are written out here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedcontract.torch.lanes.mapping import outside
from fedcontract.torch.stored import ops
from fedcontract.torch.stored.graphs import items_of

# Takes the input's share of the gates, the output's share and the states. It gives the next states.
_Cell = Callable[..., list[Tensor]]


def unroll(
    usual: ops.Op,
    sequence: Tensor,
    states: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    _rate: float,  # A layer that drops out comes here one layer at a time, from `draws`.
    _train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """What `lstm`, `gru`, `rnn_tanh` or `rnn_relu` gives."""
    directions, finals = 1 + bidirectional, list[list[Tensor]]()
    each = len(weights) // (layers * directions)
    with outside() as lanes:
        flow = lanes.rows(sequence)
        flow = flow.transpose(1, 2) if batch_first else flow  # Lane, step, row, feature.
        for layer in range(layers):
            outputs = []
            for direction in range(directions):
                at = layer * directions + direction
                own = [lanes.rows(weight) for weight in weights[at * each : (at + 1) * each]]
                output, final = _run(
                    _CELLS[usual.family],
                    flow.flip(1) if direction else flow,
                    [lanes.rows(state)[:, at] for state in items_of(states)],
                    *(own if has_biases else [*own[:2], None, None, *own[2:]]),
                )
                outputs.append(output.flip(1) if direction else output)
                finals.append(final)
            flow = torch.cat(outputs, -1)
        last = [torch.stack(column, 1) for column in zip(*finals, strict=True)]
        return list(map(lanes.lanes, [flow.transpose(1, 2) if batch_first else flow, *last]))


def _run(
    cell: _Cell,
    flow: Tensor,
    states: list[Tensor],
    for_input: Tensor,
    for_output: Tensor,
    input_bias: Tensor | None,
    output_bias: Tensor | None,
    projection: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer: its outputs, and its last states."""
    from_input = _Steps(for_input, input_bias, flow.shape[1:3]).of_all(flow)
    from_output = _Steps(for_output, output_bias, flow.shape[1:3])
    project = None if projection is None else _Steps(projection, None, flow.shape[1:3])
    outputs = []
    for given in from_input.unbind(1):
        states = cell(given, from_output.of_next(states[0]), *states)
        if project:
            states[0] = project.of_next(states[0])
        outputs.append(states[0])
    return torch.stack(outputs, 1), states


class _Steps:
    """A dense layer for each step. The gradient of its weights is one product for all steps.

    The products use the first lane's weights, without a gradient. What is added to each is the bias
    and a zero, by way of which autograd brings the steps' gradients together.
    """

    def __init__(self, weights: Tensor, biases: Tensor | None, sizes: Sequence[int]) -> None:
        self._matrix, self._inputs = weights[0].detach().T, list[Tensor]()
        apply: Any = _Gathering.apply
        self._added = apply(weights, self._inputs, sizes)
        if biases is not None:
            self._added = self._added + biases[:, None, None]
        self._each = self._added.unbind(1)

    def of_all(self, inputs: Tensor) -> Tensor:
        self._inputs.append(inputs.detach())
        result: Tensor = inputs @ self._matrix + self._added
        return result

    def of_next(self, inputs: Tensor) -> Tensor:
        added: Tensor = self._each[len(self._inputs)]
        self._inputs.append(inputs.detach()[:, None])
        return inputs @ self._matrix + added


class _Gathering(torch.autograd.Function):
    """Gives zeros. `inputs` is filled before the gradient is asked for."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, inputs: list[Tensor], sizes: Sequence[int]) -> Tensor:
        ctx.inputs = inputs
        return weights.new_zeros(()).expand(len(weights), *sizes, weights.shape[1])

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> Any:
        return slopes[0].flatten(1, 2).mT @ torch.cat(ctx.inputs, 1).flatten(1, 2), None, None


def _lstm(given: Tensor, recurring: Tensor, _: Tensor, memory: Tensor) -> list[Tensor]:
    admit, keep, candidate, emit = (given + recurring).chunk(4, -1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * memory.tanh(), memory]


def _gru(given: Tensor, recurring: Tensor, output: Tensor) -> list[Tensor]:
    new, old = given.chunk(3, -1), recurring.chunk(3, -1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return [candidate + keep * (output - candidate)]


_CELLS: dict[str, _Cell] = {
    "gru": _gru,
    "lstm": _lstm,
    "rnn_relu": lambda given, recurring, _: [(given + recurring).relu()],
    "rnn_tanh": lambda given, recurring, _: [(given + recurring).tanh()],
}
