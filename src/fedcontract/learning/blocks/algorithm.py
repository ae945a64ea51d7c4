"""What the author of an algorithm writes: a client's step and, if need be, the server's."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

from fedcontract import arrays
from fedcontract.learning.blocks.local_layers import LocalLayers
from fedcontract.learning.blocks.training import Client, Trained
from fedcontract.learning.models.local import LocalModel, check_local
from fedcontract.tracing.value import to_value
from fedcontract.types.source import type_error


class ClientWeighting(enum.Enum):
    """How much each client counts in a mean."""

    UNIFORM = 1
    NUM_EXAMPLES = 2


@attrs.frozen(kw_only=True, eq=False)
class Update:
    """A move of the trainable weights, which knows its direction.

    Make one with `Update.between(before=..., after=...)`, or with `Update(gradient=...)` for a move
    against a gradient. It can be multiplied and divided by a scalar.
    """

    gradient: Any = attrs.field(converter=to_value)
    """The weights before the move minus those after it: what the server's optimizer descends."""

    __array_ufunc__ = None  # So that a NumPy number times an update reaches `__rmul__`.

    @classmethod
    def between(cls, *, before: Any, after: Any) -> Update:
        """The move between two `ModelWeights`, or two lists of trainable weights."""
        start, end = (to_value(getattr(x, "trainable", x)) for x in (before, after))
        return cls(gradient=start - end)

    @property
    def change(self) -> Any:
        """The weights after the move minus those before it."""
        return -self.gradient

    def __mul__(self, factor: Any) -> Update:
        return self._scaled(operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Update:
        return self._scaled(operator.truediv, divisor)

    def _scaled(self, scale: Callable[[Any, Any], Any], scalar: Any) -> Update:
        scaled = [scale(x, arrays.cast(scalar, arrays.type_of(x).dtype)) for x in self.gradient]
        return Update(gradient=scaled)


def check_class(value: Any, kind: type, where: str, way_out: str) -> None:
    """Refuse what a step returned, or a part of it, unless it is of the right class."""
    if not isinstance(value, kind):
        raise type_error(f"Expected type {kind.__name__} {where} but got {value!r:.100}.", way_out)


def _is_a(kind: type, way_out: str) -> Any:
    def check(record: Any, field: Any, value: Any) -> None:
        check_class(value, kind, f"as the {field.name} of {type(record).__name__}", way_out)

    return check


_SAY_THE_DIRECTION = (
    "A bare tree does not say which way it points. "
    "Pass Update.between(before=..., after=...) or Update(gradient=...)."
)


@attrs.frozen(eq=False)
class ClientOutput:
    """What a client's step returns.

    `update` goes to the aggregator. `trained` gives the round its metrics, the client's number of
    examples and its non-trainable weights. `state` stays on the client until its next round.

    `extra_sum` and `extra_mean` are further trees of numbers. The server's step gets their sum over
    the clients, and their mean with the same client weights as the updates have.
    """

    update: Update = attrs.field(validator=_is_a(Update, _SAY_THE_DIRECTION))
    trained: Trained = attrs.field(validator=_is_a(Trained, "Pass what blocks.train returns."))
    state: Any = attrs.field(default=(), kw_only=True)
    extra_sum: Any = attrs.field(default=(), kw_only=True)
    extra_mean: Any = attrs.field(default=(), kw_only=True)


class Server(NamedTuple):
    """What the server has when the clients' outputs are aggregated.

    `weights` are the `ModelWeights` that the round began with, and `update` is the aggregate of the
    clients' updates. `state` is what the server's step kept from the last round.
    """

    weights: Any
    update: Update
    state: Any
    extra_sum: Any
    extra_mean: Any
    round_number: Any


@attrs.frozen(eq=False)
class ServerOutput:
    """What the server's step returns: the update for its optimizer, and its new state."""

    update: Update = attrs.field(validator=_is_a(Update, _SAY_THE_DIRECTION))
    state: Any = attrs.field(default=(), kw_only=True)


@attrs.frozen(eq=False)
class Algorithm:
    """A learning algorithm, which `build_process` turns into a `LearningProcess`.

    - `client_step` runs on each client. `server_step` runs after the aggregation, and if there is
      none, the aggregated update goes straight to the server's optimizer.
    - `client_state` and `server_state` are the first values of the two states, if there are any.
    - The weights of `local_layers` never leave a client, and the server's copies never change.
    - With `on_examples`, a client's data is a sequence of single examples and not of batches. The
      round then sends no metrics and no count of examples.
    - `settings` name what the steps were built with. A checkpoint compares them, and the `name`.
    """

    name: str
    model: LocalModel = attrs.field(validator=lambda _, __, model: check_local(model))
    client_step: Callable[[Client], ClientOutput] = attrs.field()
    server_step: Callable[[Server], ServerOutput] | None = None
    client_state: Any = attrs.field(default=None, kw_only=True)
    server_state: Any = attrs.field(default=None, kw_only=True)
    local_layers: LocalLayers | None = attrs.field(default=None, kw_only=True)
    on_examples: bool = attrs.field(default=False, kw_only=True)
    settings: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)

    @property
    def shared_positions(self) -> list[int]:
        """The positions of the trainable weights whose updates are sent to the server."""
        local = self.local_layers.positions.trainable if self.local_layers else ()
        return [at for at in range(len(self.model.initial_weights.trainable)) if at not in local]


@attrs.frozen(kw_only=True)
class Options:
    """The keywords that every training algorithm takes. See `docs/guides/algorithms.md`."""

    client_weighting: ClientWeighting
    seed: int = 0
    report_client_metrics: bool = False
    report_client_updates: bool = False
    release_statistics: bool = False
    metrics_aggregator: Any = None
    extra_mean_aggregator: Any = None

    @classmethod
    def of(cls, weighting: ClientWeighting, keywords: Mapping[str, Any]) -> Options:
        """The options among a builder's further keywords. Any other is refused by name."""
        if not isinstance(weighting, ClientWeighting):
            raise type_error(
                f"Expected a ClientWeighting as client_weighting but got {weighting!r:.100}.",
                "Pass learning.ClientWeighting.NUM_EXAMPLES or .UNIFORM.",
            )
        known = list(attrs.fields_dict(cls))[1:]
        if unknown := [name for name in keywords if name not in known]:
            raise type_error(
                f"The algorithm takes no keyword {unknown[0]!r}.",
                f"Beside its own parameters, it takes {', '.join(known)}.",
            )
        return cls(client_weighting=weighting, **keywords)
