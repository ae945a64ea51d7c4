"""Where each parameter and buffer of a PyTorch module stands in the lists of `ModelWeights`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import nn

from fedcontract.fingerprints.arrays import sealed_if_large
from fedcontract.learning.models.files import WeightNames
from fedcontract.learning.models.roles import ends_with_roles
from fedcontract.torch import tensors
from fedcontract.types import containers
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

_TRAINED, _OF_LOSS = 1, 2
_SAME_MODULE = "Build the same module as the one that was trained."


@attrs.define(eq=False)
class Weight:
    """A parameter or a buffer. A tied one has several `names`, and several `places` that hold it.

    `layers` has the paths and the class names of the modules that it is in.
    """

    tensor: torch.Tensor
    is_of_loss: bool
    names: list[str] = attrs.field(factory=list)
    places: list[tuple[dict[str, Any], str]] = attrs.field(factory=list)
    layers: set[str] = attrs.field(factory=set)
    is_persistent: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_trained(self) -> bool:
        return isinstance(self.tensor, nn.Parameter) and self.tensor.requires_grad


class Layout:
    """The weights of a module, and of a loss that has parameters, each once.

    Two lists do not say which parameters were frozen, and layers of one shape could change places
    unnoticed. So unless the shapes are all there is to know, the non-trainable weights end with the
    `roles`: a number for each weight, which says if it is trained and if it is the loss's.
    """

    def __init__(self, module: nn.Module, loss: Any = None) -> None:
        found: dict[int, Weight] = {}
        _collect(found, module, is_loss=False)
        if isinstance(loss, nn.Module) and any(id(x) not in found for x in loss.parameters()):
            _collect(found, loss, is_loss=True)
        self.weights = list(found.values())
        self.trainable = [x for x in self.weights if x.is_trained]
        self.others = [x for x in self.weights if not x.is_trained]
        is_plain = not any(x.is_of_loss for x in self.weights) and not any(
            isinstance(x.tensor, nn.Parameter) for x in self.others
        )
        self.roles = [] if is_plain else [np.array(list(map(_role, self.weights)), np.int8)]

    def arrays(self, values: Mapping[Weight, Any] | None = None) -> tuple[list[Array], list[Array]]:
        """Copies of the trainable weights and of the others, or of the `values` given for them."""

        def array(weight: Weight) -> Array:
            value = (values or {}).get(weight, weight.tensor)
            _check_has_values(weight.name, value)
            return tensors.to_array(value.detach().to(weight.tensor.dtype))

        others = [sealed_if_large(array(x).copy()) for x in self.others]
        return [array(x).copy() for x in self.trainable], others + self.roles

    def names_in(self, module: nn.Module) -> WeightNames:
        """The keys of the module's `state_dict`, each with its position in the two lists."""
        place = {id(x.tensor): at for at, x in enumerate([*self.trainable, *self.others])}
        state = module.state_dict(keep_vars=True)
        positions = {name: place[id(x)] for name, x in state.items() if id(x) in place}
        # A hook of `state_dict` may put copies in the place of weights.
        for weight in self.weights:
            for name in weight.names:
                if name in state and not weight.is_of_loss:
                    positions.setdefault(name, place[id(weight.tensor)])
        return WeightNames("torch", positions)

    def read(self, state_dict: Mapping[str, Any], *, strict: bool) -> dict[Weight, torch.Tensor]:
        """The values that a `state_dict` has for these weights."""
        by_name = {name: weight for weight in self.weights for name in weight.names}
        given = {name: x for name, x in state_dict.items() if not name.endswith("_extra_state")}
        if unknown := [name for name in given if name not in by_name]:
            problem = f"The state_dict has {_some(unknown)}, which the module does not have."
            raise ValueError(explain(problem, f"The module has {_some(list(by_name))}."))
        values: dict[Weight, torch.Tensor] = {}
        for name, member in given.items():
            weight, value = by_name[name], _as_tensor(member)
            _check_shape(weight, value)
            if weight in values and not torch.equal(values[weight], value):
                problem = f"The weights {weight.names} are tied, but differ in the state_dict."
                raise ValueError(explain(problem, "Leave out all of them but one."))
            values[weight] = value
        needed = [x for x in self.weights if x.is_persistent and not x.is_of_loss]
        if strict and (missing := [x.name for x in needed if x not in values]):
            way_out = "To keep the module's own values for those, pass strict=False."
            raise ValueError(explain(f"The state_dict lacks {_some(missing)}.", way_out))
        return values

    def matched(self, trainable: Any, others: Any) -> dict[Weight, torch.Tensor]:
        """The value of each weight in two lists, whichever of these parameters are frozen now."""
        lists = [list(map(_as_tensor, containers.flatten(x))) for x in (others, trainable)]
        own = [x for x in self.weights if not x.is_of_loss]
        roles = _roles_in(*lists)
        if roles is None:
            roles = [_TRAINED] * len(lists[1]) + [0] * len(lists[0])
        if (count := sum(not role & _OF_LOSS for role in roles)) != len(own):
            problem = f"The module has {len(own)} parameters and buffers, but {count} are given."
            raise ValueError(explain(problem, _SAME_MODULE))
        if len(self.weights) not in (len(own), len(roles)):
            counts = f"{len(self.weights) - count} weights, but {len(roles) - count} are given"
            raise ValueError(explain(f"The loss has {counts}.", "Use the same loss."))
        remaining = list(map(iter, lists))
        values = [next(remaining[role & _TRAINED]) for role in roles]
        matched = dict(zip(self.weights, values, strict=False))
        for weight, value in matched.items():
            _check_shape(weight, value)
        return matched

    def assign(self, trainable: Any, others: Any) -> None:
        """Copy two lists into the weights: all of them, or none."""
        matched = self.matched(trainable, others)
        if empty := [x.name for x in matched if x.tensor.is_meta]:
            way_out = 'Call module.to_empty(device="cpu") first.'
            raise ValueError(explain(f"{_some(empty)} has no memory to hold a value.", way_out))
        with torch.no_grad():
            for weight, value in matched.items():
                target: Any = weight.tensor
                if nn.parameter.is_lazy(target):
                    target.materialize(value.shape)
                # A constant buffer may be an expanded one, which cannot be written to.
                if not torch.equal(target, value := value.to(target.device, target.dtype)):
                    target.copy_(value)


def _collect(found: dict[int, Weight], root: nn.Module, *, is_loss: bool) -> None:
    """Add a module's parameters and then its buffers, in the order of `named_parameters`."""
    for kind in ("_parameters", "_buffers"):
        for path, module, layers in _walk(root, "loss." * is_loss, set()):
            for key, tensor in getattr(module, kind).items():
                if tensor is not None:
                    weight = found.setdefault(id(tensor), Weight(tensor, is_loss))
                    weight.places.append((getattr(module, kind), key))
                    if weight.is_of_loss == is_loss:
                        weight.names.append(path + key)
                        weight.layers |= layers | {path + key} | ({"loss"} if is_loss else set())
                        weight.is_persistent |= key not in module._non_persistent_buffers_set


def _walk(
    module: nn.Module, path: str, layers: set[str]
) -> Iterator[tuple[str, nn.Module, set[str]]]:
    yield path, module, layers
    for name, child in module._modules.items():
        if child is not None:
            kind = nn.utils.parametrize.type_before_parametrizations(child)
            yield from _walk(child, f"{path}{name}.", layers | {path + name, kind.__name__})


def _role(weight: Weight) -> int:
    return _TRAINED * weight.is_trained + _OF_LOSS * weight.is_of_loss


def _roles_in(others: Sequence[torch.Tensor], trainable: Sequence[Any]) -> list[int] | None:
    """The roles at the end of the non-trainable weights, if they are there."""
    if not (others and ends_with_roles([*trainable, *others])):
        return None
    roles: list[int] = others[-1].tolist()
    return roles if sum(role & _TRAINED for role in roles) == len(trainable) else None


def _as_tensor(value: Any) -> torch.Tensor:
    return value if isinstance(value, torch.Tensor) else tensors.to_tensor(value, tensors.CPU)


def _check_shape(weight: Weight, value: torch.Tensor) -> None:
    if not nn.parameter.is_lazy(weight.tensor) and weight.tensor.shape != value.shape:
        shapes = f"{tuple(weight.tensor.shape)}, not {tuple(value.shape)}"
        raise ValueError(explain(f"The module's {weight.name} has shape {shapes}.", _SAME_MODULE))


def _check_has_values(name: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        way_out = "Load the module's weights first or, if it is lazy, call it once."
        raise ValueError(explain(f"The module's {name} has no values yet.", way_out))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
