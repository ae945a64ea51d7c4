"""One pass of a module and its loss over a batch, with traced tensors in place of the weights.

The user's own module runs, and not a copy, because a loss or a hook may refer to it. Whatever the
pass changes in it is put back.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from fedcontract.learning.models.torch import batches, metrics, modes
from fedcontract.learning.models.torch.model import TorchModel
from fedcontract.learning.models.torch.python_state import Change, Snapshot
from fedcontract.learning.models.torch.watching import LossCall, Watch
from fedcontract.learning.models.torch_layout import Weight
from fedcontract.torch.tracer import are_written
from fedcontract.torch.tracing.stand_ins import refuse
from fedcontract.types import containers
from fedcontract.types.values import infer_type


class Outcome(NamedTuple):
    """What a pass gives.

    `objective` is what is minimised, and `loss` its mean over the `rows`. `measures` has a sum and
    a count for each metric. `losses` are the calls of PyTorch's own losses. `renewed` has the new
    values of the weights that the pass wrote to, and `changes` what it did to Python objects.
    """

    objective: torch.Tensor
    loss: torch.Tensor
    rows: torch.Tensor
    measures: list[tuple[torch.Tensor, torch.Tensor]]
    losses: list[LossCall]
    renewed: dict[Weight, torch.Tensor]
    changes: list[Change]


def run_forward(
    model: TorchModel,
    stand_ins: Mapping[Weight, torch.Tensor],
    batch: Any,
    *,
    training: bool,
    after: Sequence[Change] = (),
) -> Outcome:
    """Run a pass, as the first one or `after` the changes that another has made."""
    roots = {
        type(model.module).__name__: model.module,
        "loss": model.loss,
        "metrics": model.metrics,
    }
    original = Snapshot(roots)
    try:
        for weight, stand_in in stand_ins.items():
            _put(weight, stand_in.requires_grad_(weight.is_trained))
        watch = Watch({id(weight.tensor): x for weight, x in stand_ins.items()})
        with watch:
            for module in (model.module, model.loss):
                if isinstance(module, nn.Module):
                    modes.set_mode(module, training=training)
        for change in after:
            change.make_again()
        prepared = Snapshot(roots)
        with watch:
            computed = _compute(model, batch, watch)
        if training:
            _check_still_frozen(stand_ins)
        return Outcome(*computed, _take_renewed(stand_ins), prepared.changes())
    finally:
        original.restore()


def _compute(model: TorchModel, batch: Any, watch: Watch) -> tuple[Any, Any, Any, Any, Any]:
    tensors = [x.requires_grad_(False) for x in containers.flatten(batch)]
    output, y = batches.output_and_labels(model.module, batch)
    rows = tensors[0].new_full((), batches.count_examples(tensors[0], y), dtype=torch.int64)
    in_module = watch.take_losses()
    objective = model.loss(output, y)
    losses = watch.take_losses() or in_module
    if not (isinstance(objective, torch.Tensor) and objective.is_floating_point()):
        found = getattr(objective, "dtype", type(objective).__name__)
        way_out = "Return the mean over the batch, and do not call .item()."
        refuse(f"Expected a tensor of floats as the loss but got {found}.", way_out)
    is_sum = _is_sum(model.loss, objective, losses)
    objective = objective.mean() if objective.ndim else objective
    with torch.no_grad():
        loss = objective.detach().float()
        measures = [
            metrics.measured(name, metric, output, y, losses, rows)
            for name, metric in model.metrics.items()
        ]
        return objective, loss / rows if is_sum else loss, rows, measures, losses


def _is_sum(loss: Any, objective: torch.Tensor, calls: Sequence[LossCall]) -> bool:
    reductions = [call.arguments["reduction"] for call in calls if call.result is objective]
    return "sum" in [*reductions, getattr(loss, "reduction", None)]


def _put(weight: Weight, tensor: torch.Tensor) -> None:
    for holder, key in weight.places:
        holder[key] = tensor


def _check_still_frozen(stand_ins: Mapping[Weight, torch.Tensor]) -> None:
    for weight, stand_in in stand_ins.items():
        is_frozen = isinstance(weight.tensor, nn.Parameter) and not weight.is_trained
        if is_frozen and stand_in.requires_grad:
            refuse(
                f"The module unfreezes its parameter {weight.name} when it is trained.",
                "Unfreeze it before the process is built, as by calling the module's train().",
            )


def _take_renewed(stand_ins: Mapping[Weight, torch.Tensor]) -> dict[Weight, torch.Tensor]:
    """The weights that were written to or assigned. Their stand-ins are put back."""
    renewed, written = {}, are_written(list(stand_ins.values()))
    for (weight, old), is_written in zip(stand_ins.items(), written, strict=True):
        new, *tied = (holder.get(key) for holder, key in weight.places)
        if new is old and not is_written and all(x is old for x in tied):
            continue
        if weight.is_trained:
            refuse(
                f"The module changes its parameter {weight.name} when it is called, "
                "as an Embedding with max_norm does. Only the optimizer may.",
                "Compute with a changed copy of it, or use torch.nn.utils.parametrize.",
            )
        if any(x is not new for x in tied):
            refuse(
                f"The module assigns to only some of the tied buffers {weight.names}.",
                "Change the buffer in place, as with copy_.",
            )
        if new is None or _described(new) != _described(old):
            refuse(
                f"The module replaces its buffer {weight.name}, which is {_described(old)}, "
                f"with {_described(new)}.",
                "Keep its dtype and its shape, since the clients' values are averaged.",
            )
        renewed[weight] = new.detach()
        _put(weight, old)
    return renewed


def _described(tensor: torch.Tensor | None) -> str:
    return "None" if tensor is None else str(infer_type(tensor))
