"""What tells one PyTorch model from another with the same shapes, for a checkpoint to compare."""

from __future__ import annotations

from typing import Any

from torch import nn

from fedcontract.learning.models.torch.model import TorchModel
from fedcontract.learning.models.torch.modes import held_in_eval


def settings_of(model: TorchModel) -> dict[str, Any]:
    """The model's modules by their paths, and its loss."""
    held, loss = set(held_in_eval(model.module)), model.loss
    return {
        "modules": {
            path or "self": _of_module(module) | ({"mode": "eval"} if module in held else {})
            for path, module in model.module.named_modules()
        },
        "loss": _of_module(loss) if isinstance(loss, nn.Module) else getattr(loss, "__name__", ""),
    }


def _of_module(module: nn.Module) -> dict[str, Any]:
    # PyTorch's own layers list their settings, such as a dropout's rate, as constants.
    values = {name: vars(module).get(name) for name in getattr(module, "__constants__", ())}
    plain = {name: x for name, x in values.items() if isinstance(x, int | float | str | tuple)}
    if own := dict(module.named_parameters(recurse=False)):
        plain["frozen"] = tuple(name for name, x in own.items() if not x.requires_grad)
    return {"class": type(module).__name__, **{name: str(x) for name, x in plain.items()}}
