"""The weights of the layers that stay on the clients."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any

import attrs

from fedcontract.learning import trees
from fedcontract.learning.models.local import LocalModel, check_local
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.types.source import explain, type_error

_MOST_LISTED = 40


@attrs.frozen
class LocalLayers:
    """The positions of the local weights, among the trainable ones and among the others."""

    positions: ModelWeights

    @classmethod
    def of(cls, model: LocalModel, names: str | Iterable[str]) -> LocalLayers:
        """The weights of the layers with the given names, or of the given classes by name."""
        check_local(model)
        if model.layers is None:
            raise type_error("Only a Keras, PyTorch or JAX model has layers to keep on clients.")
        wanted = {names} if isinstance(names, str) else set(names)
        known = set().union(*model.layers.trainable, *model.layers.non_trainable)
        if not wanted or not wanted <= known:
            problem = (
                f"The model has no layer with weights that is called {sorted(wanted - known)}."
            )
            raise ValueError(explain(problem, _advice(wanted - known, known)))

        def positions(owners_by_weight: Iterable[set[str]]) -> list[int]:
            return [at for at, owners in enumerate(owners_by_weight) if owners & wanted]

        return cls(ModelWeights(*map(positions, model.layers)))

    def picked_from(self, weights: Any) -> ModelWeights:
        """The local weights, taken from all the weights of the model."""
        return ModelWeights(*map(trees.picked, weights, self.positions))

    def put_into(self, weights: Any, own: Any) -> ModelWeights:
        """All weights, with a client's own in place of the local ones."""
        return ModelWeights(*map(trees.replaced, weights, self.positions, own))


def _advice(unknown: set[str], known: set[str]) -> str:
    if len(known) <= _MOST_LISTED:
        return f"It has {sorted(known)}."
    name = min(map(str, unknown), default="")
    return f"Its nearest names are {difflib.get_close_matches(name, sorted(known), 5, 0)}."
