"""The gradient of a PyTorch model on one example."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedcontract.learning.models import examples
from fedcontract.learning.models.torch.forward import run_forward
from fedcontract.learning.models.torch.model import TorchModel
from fedcontract.learning.models.torch.watching import LossCall, divides_by_weights
from fedcontract.learning.models.torch_layout import Layout
from fedcontract.torch import computation, gradients
from fedcontract.tracing.computation import Computation
from fedcontract.types import containers
from fedcontract.types.algebra import Type

_BATCH_OF_ONE = (
    "The model gets each example as a batch of one. If it calls squeeze(), which drops that axis "
    "too, name the axis, as in squeeze(-1)."
)


def trace_example_gradient(model: TorchModel, layout: Layout, weights_type: Type) -> Computation:
    """The leaf from weights and an example to gradients. Dropout draws from the leaf's own seed."""

    def example_gradient(weights: Any, example: Any) -> Any:
        trainable, others = map(list, weights)
        stand_ins = dict(zip(layout.trainable + layout.others, trainable + others, strict=False))
        batch = containers.map_structure(lambda x: x.detach().unsqueeze(0), example)
        try:
            outcome = run_forward(model, stand_ins, batch, training=True)
        except Exception as error:
            if not isinstance(error, examples.MixingError):
                error.add_note(_BATCH_OF_ONE)
            raise
        _check_losses(outcome.losses)
        return gradients(
            outcome.objective, [x if x.requires_grad else x.detach() for x in trainable]
        )

    # Only a call shows a layer's input and its mode, which a module's own `train` may set.
    with contextlib.ExitStack() as hooks:
        for name, layer in model.module.named_modules():
            if isinstance(layer, _BatchNorm | nn.RNNBase | nn.MultiheadAttention):
                check = functools.partial(_check_layer, name)
                hooks.enter_context(layer.register_forward_pre_hook(check))
        leaf: Computation = computation(
            example_gradient, weights_type, examples.example_type(model.input_spec)
        )
    return leaf


def _check_layer(name: str, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
    if isinstance(layer, _BatchNorm):
        if layer.training or layer.running_mean is None:
            examples.refuse_layer(layer, name)
    elif inputs and not layer.batch_first and getattr(inputs[0], "ndim", 0) == 3:
        steps, rows, _ = inputs[0].shape
        if steps == 1 and rows > 1:
            way_out = "It takes the examples of a batch for steps. Give it batch_first=True."
            examples.refuse_layer(layer, name, way_out)


def _check_losses(calls: list[LossCall]) -> None:
    for call in filter(divides_by_weights, calls):
        if call.arguments["target"].numel() == 1:
            examples.refuse_weighted_mean(call.function.__name__, "sum")
