"""Where Keras' own `.weights.h5` file would have each of a model's weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.saving.saving_lib import H5IOStore, _save_state

from fedcontract.learning.models.files import Merged, WeightNames
from fedcontract.learning.models.keras.state import layers_in
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.types import containers

_LORA_ATTRIBUTES = ("_{}", "lora_{}_a", "lora_{}_b")


class _Recorder(H5IOStore):  # type: ignore[misc]
    """A store with no file, which notes what each layer saves, and under which path."""

    def __init__(self) -> None:
        self.entries: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
        return self.entries.setdefault(f"{path}/vars".lstrip("/"), {})


def weight_names(model: keras.Model) -> WeightNames:
    """The names in Keras' file or, if the weights alone do not make that file, their paths."""
    variables = containers.flatten(ModelWeights.from_model(model))
    try:
        return WeightNames("keras", _positions(model, variables))
    except Exception as error:  # A layer may save in any way, and the model still trains.
        reason = f"Keras' own file cannot be made from its weights: {error}"
        return WeightNames.by_paths((x.path for x in variables), reason)


def _positions(model: keras.Model, variables: list[Any]) -> dict[str, int | Merged]:
    place = {id(x): at for at, x in enumerate(variables)}
    adapted = [x for x in layers_in(model) if getattr(x, "lora_enabled", False)]
    merged = {x.base: x for x in (_merged(layer, place) for layer in adapted)}
    recorder = _Recorder()
    with _without_lora(adapted):
        # Keras' own walk names the layers, by rules that no public function gives.
        _save_state(
            model,
            weights_store=recorder,
            assets_store=None,
            inner_path="",
            visited_saveables={id(getattr(model, "optimizer", None))},
        )
    positions: dict[str, int] = {}
    for group, saved in recorder.entries.items():
        for key, value in saved.items():
            if id(value) not in place:
                raise ValueError(f"{group}/{key} is not a weight.")
            positions[f"{group}/{key}"] = place[id(value)]
    covered = {*positions.values(), *(at for x in merged.values() for at in (x.a, x.b))}
    if lost := [x.path for at, x in enumerate(variables) if at not in covered]:
        raise ValueError(f"it would lack {lost[0]}.")
    return {name: merged.get(at, at) for name, at in positions.items()}


def _merged(layer: Any, place: dict[int, int]) -> Merged:
    if layer.quantization_mode is not None:
        raise ValueError(f"{layer.name} has both LoRA and quantized weights.")
    kind = "kernel" if hasattr(layer, "lora_kernel_a") else "embeddings"
    base, a, b = (place[id(getattr(layer, x.format(kind)))] for x in _LORA_ATTRIBUTES)
    return Merged(base, a, b, float(layer.lora_alpha / layer.lora_rank))


@contextlib.contextmanager
def _without_lora(layers: list[Any]) -> Iterator[None]:
    """Have the layers save their base weights, and not new tensors with the factors added."""
    try:
        for layer in layers:
            layer.lora_enabled = False
        yield
    finally:
        for layer in layers:
            layer.lora_enabled = True
