"""A PyTorch module with its loss, its metrics and the type of its batches."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fedcontract.learning.models.keras_backend import check_layers
from fedcontract.learning.models.local import check_batch_type
from fedcontract.learning.models.torch import batches
from fedcontract.learning.models.torch.metrics import named_metrics
from fedcontract.learning.models.torch_layout import Layout
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.torch import tensors
from fedcontract.types.algebra import Type
from fedcontract.types.parts import in_containers, tensor_types
from fedcontract.types.source import type_error

_MADE_UP_SIZE = 2
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, torch.jit.ScriptModule)


class TorchModel:
    """What `from_torch_model` returns. Algorithms take it as `model_fn`, or from one."""

    def __init__(
        self, module: nn.Module, loss: Callable[..., Any], input_spec: Any, metrics: Any
    ) -> None:
        module = _checked(module)
        if isinstance(loss, type) or not callable(loss):
            raise type_error(
                f"Expected a loss module or a function loss(output, y), but got {loss!r:.100}.",
                "Pass one such as torch.nn.CrossEntropyLoss(), with the parentheses.",
            )
        self.loss, self.metrics = loss, named_metrics(metrics)
        self.input_spec = batches.batch_type_of(input_spec, module)
        check_batch_type(self.input_spec)
        self.module = _initialized(module, self.input_spec)

    @property
    def layout(self) -> Layout:
        """The weights of the module and the loss, as they are frozen now."""
        return Layout(self.module, self.loss)

    def to_weights(self, state_dict: Mapping[str, Any], *, strict: bool = True) -> ModelWeights:
        """Turn a `state_dict` into `ModelWeights`, as for `set_model_weights`.

        Unless `strict`, a weight that it lacks has the module's own value.
        """
        if not isinstance(state_dict, Mapping):
            problem = f"Expected a state_dict but got {type(state_dict).__name__}."
            raise type_error(problem, "Pass module.state_dict().")
        layout = self.layout
        return ModelWeights(*layout.arrays(layout.read(state_dict, strict=strict)))

    def state_dict_of(self, weights: ModelWeights) -> dict[str, torch.Tensor]:
        """A `ModelWeights` as the module's `state_dict`, whose tensors are copies."""
        state_dict: dict[str, torch.Tensor] = collections.OrderedDict()
        for weight, value in self.layout.matched(*weights).items():
            if weight.is_persistent and not weight.is_of_loss:
                state_dict |= dict.fromkeys(weight.names, value.clone())
        return state_dict


def _checked(module: Any) -> nn.Module:
    if not isinstance(module, nn.Module):
        way_out = "Pass the module itself, and not its class or a function that builds it."
        raise type_error(f"Expected a torch.nn.Module but got {module!r:.100}.", way_out)
    check_layers(module.modules())
    for inner in module.modules():
        if isinstance(inner, _WRAPPERS):
            raise type_error(
                f"Cannot trace a {type(inner).__name__}.",
                "Pass the plain module, without torch.jit or DataParallel.",
            )
    return module


def _initialized(module: nn.Module, batch_type: Type) -> nn.Module:
    """The module or, if it has lazy layers, a copy of it that has seen one batch."""
    weights = [*module.parameters(), *module.buffers()]
    if not any(map(nn.parameter.is_lazy, weights)):
        return module
    # A lazy buffer cannot copy itself, and what has values already need not be copied.
    memo = {id(x): _another(x) if nn.parameter.is_lazy(x) else x for x in weights}
    module = copy.deepcopy(module, memo)
    modes = [(inner, inner.training) for inner in module.modules()]
    made_up = [
        torch.ones(
            [size or _MADE_UP_SIZE for size in x.shape or ()],
            dtype=tensors.torch_dtype(x.dtype),
            device=weights[0].device,
        )
        for x in tensor_types(batch_type)
    ]
    with torch.no_grad():
        batches.output_and_labels(module.eval(), in_containers(batch_type, made_up))
    for inner, training in modes:
        inner.training = training
    return module


def _another(lazy: Any) -> Any:
    return type(lazy)(lazy.requires_grad, lazy.device, lazy.dtype)
