"""Flower's names for privacy accounting. The numbers come from `ir.accountant`."""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from fedcontract.flower.privacy.arguments import checked, non_negative, positive
from fedcontract.ir import accountant
from fedcontract.ir.accountant import checked_delta, checked_rounds
from fedcontract.types.parts import Array

_FORMAT = {"schema_version": 1, "backend": "rdp"}


class NeighboringRelation(enum.StrEnum):
    """How two populations differ if epsilon is to hide which of them took part."""

    ADD_OR_REMOVE_ONE = "add-or-remove-one"
    REPLACE_ONE = "replace-one"


class SamplingMethod(enum.StrEnum):
    """How a round's nodes are drawn. The first two earn credit only if the draw is secret."""

    POISSON = "poisson"
    WITHOUT_REPLACEMENT = "without-replacement"
    NO_AMPLIFICATION = "no-amplification"


@dataclasses.dataclass(frozen=True)
class PrivacyConfig:
    """What an accountant assumes of each round, and optionally a budget."""

    target_delta: float
    population_size: int
    neighboring_relation: NeighboringRelation
    sampling_method: SamplingMethod
    max_epsilon: float | None = None

    def __post_init__(self) -> None:
        checked("target_delta", self.target_delta, "above 0 and below 1", lambda x: 0 < x < 1)
        checked_rounds(self.population_size, "population_size")
        if self.max_epsilon is not None:
            positive("max_epsilon", self.max_epsilon)
        swaps = SamplingMethod(self.sampling_method) is SamplingMethod.WITHOUT_REPLACEMENT
        needed = NeighboringRelation.REPLACE_ONE if swaps else NeighboringRelation.ADD_OR_REMOVE_ONE
        if self.neighboring_relation != needed:
            raise ValueError(
                f"The sampling_method '{self.sampling_method}' needs the neighboring_relation "
                f"'{needed}', but got '{self.neighboring_relation}'."
            )


@dataclasses.dataclass(frozen=True)
class GaussianPrivacyEvent:
    """A sum of clipped updates, with noise of `noise_multiplier` times the clipping norm.

    Under Poisson sampling, `sample_size` is the expected size.
    """

    noise_multiplier: float
    sample_size: int
    population_size: int

    def __post_init__(self) -> None:
        positive("noise_multiplier", self.noise_multiplier)
        size = checked_rounds(self.sample_size, "sample_size")
        if size > checked_rounds(self.population_size, "population_size"):
            raise ValueError(
                f"sample_size is {size}, which is above population_size ({self.population_size})."
            )


@dataclasses.dataclass(frozen=True)
class PrivacySpent:
    """The guarantee that holds for all releases so far, and the Rényi order that gives it."""

    epsilon: float
    delta: float
    num_releases: int
    accounting_method: str
    optimal_order: float | None = None


class PrivacyAccountant(Protocol):
    """What a strategy needs of an accountant."""

    @property
    def config(self) -> PrivacyConfig:
        """What it assumes of each round."""

    @property
    def num_releases(self) -> int:
        """How many events it has counted."""

    def compose(self, event: GaussianPrivacyEvent, count: int = 1) -> None:
        """Count an event so many times."""

    def get_epsilon(self, delta: float) -> float:
        """The epsilon of all that was counted."""

    def get_delta(self, epsilon: float) -> float:
        """The delta of all that was counted."""

    def get_privacy_spent(self, delta: float | None = None) -> PrivacySpent:
        """The guarantee at a delta, by default the config's."""

    def would_exceed(
        self, event: GaussianPrivacyEvent, max_epsilon: float | None = None, count: int = 1
    ) -> bool:
        """Whether so many more events would pass a budget, by default the config's."""

    def state_dict(self) -> dict[str, Any]:
        """What it has counted, as JSON data."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` gave."""


class RdpAccountant(PrivacyAccountant):
    """Counts events by their Rényi divergences at these `orders`. It needs the extra `privacy`.

    >>> config = PrivacyConfig(
    ...     1e-5, 1000, NeighboringRelation.ADD_OR_REMOVE_ONE, SamplingMethod.POISSON
    ... )
    >>> accountant = RdpAccountant(config)
    >>> accountant.compose(GaussianPrivacyEvent(1.0, 10, 1000), count=100)
    >>> round(accountant.get_privacy_spent().epsilon, 2)
    1.21
    """

    def __init__(self, config: PrivacyConfig, orders: tuple[float, ...] | None = None) -> None:
        accountant.accounting()  # A missing extra should stop a run before its first round.
        self._config = config
        self._orders = _checked_orders(accountant.orders() if orders is None else orders)
        self._events: collections.Counter[GaussianPrivacyEvent] = collections.Counter()

    @property
    def config(self) -> PrivacyConfig:
        return self._config

    @property
    def num_releases(self) -> int:
        return self._events.total()

    def compose(self, event: GaussianPrivacyEvent, count: int = 1) -> None:
        self._events += self._counted(event, count)

    def get_epsilon(self, delta: float) -> float:
        return self._spent(self._events, delta).epsilon

    def get_delta(self, epsilon: float) -> float:
        rdp = accountant.accounting().rdp.rdp_privacy_accountant
        epsilon = non_negative("epsilon", epsilon)
        return float(rdp.compute_delta(self._orders, self._total(self._events), epsilon)[0])

    def get_privacy_spent(self, delta: float | None = None) -> PrivacySpent:
        return self._spent(self._events, self._config.target_delta if delta is None else delta)

    def would_exceed(
        self, event: GaussianPrivacyEvent, max_epsilon: float | None = None, count: int = 1
    ) -> bool:
        budget = self._config.max_epsilon if max_epsilon is None else max_epsilon
        if budget is None:
            raise ValueError("would_exceed needs a max_epsilon, of its own or in the config.")
        after = self._spent(self._events + self._counted(event, count), self._config.target_delta)
        return after.epsilon > positive("max_epsilon", budget)

    def state_dict(self) -> dict[str, Any]:
        events = [{"event": _plain(x), "count": count} for x, count in self._events.items()]
        own = {"config": _plain(self._config), "orders": list(self._orders), "compositions": events}
        return _FORMAT | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        events: collections.Counter[GaussianPrivacyEvent] = collections.Counter()
        try:
            # A run that has spent its budget may go on with a greater one.
            config = _plain(self._config) | {"max_epsilon": state["config"]["max_epsilon"]}
            for key, own in (_FORMAT | {"config": config}).items():
                if state[key] != own:
                    raise ValueError(
                        f"The saved {key} is {state[key]!r:.300}, but this accountant's is {own!r}."
                    )
            for entry in state["compositions"]:
                events += self._counted(GaussianPrivacyEvent(**entry["event"]), entry["count"])
            self._orders, self._events = _checked_orders(state["orders"]), events
        except (KeyError, TypeError) as error:
            raise ValueError(f"This is not the state of an RdpAccountant ({error!r}).") from None

    def _counted(
        self, event: GaussianPrivacyEvent, count: int
    ) -> collections.Counter[GaussianPrivacyEvent]:
        if event.population_size != self._config.population_size:
            raise ValueError(
                f"The event's population_size is {event.population_size}, "
                f"but the config's is {self._config.population_size}."
            )
        return collections.Counter({event: checked_rounds(count, "count")})

    def _spent(self, events: Mapping[GaussianPrivacyEvent, int], delta: float) -> PrivacySpent:
        compute = accountant.accounting().rdp.compute_epsilon
        epsilon, order = compute(self._orders, self._total(events), checked_delta(delta))
        return PrivacySpent(float(epsilon), delta, sum(events.values()), "rdp", float(order))

    def _total(self, events: Mapping[GaussianPrivacyEvent, int]) -> Array:
        terms = (count * self._divergences(event) for event, count in events.items())
        return sum(terms, np.zeros(len(self._orders)))

    def _divergences(self, event: GaussianPrivacyEvent) -> Array:
        multiplier, size, population = dataclasses.astuple(event)
        if self._config.sampling_method == SamplingMethod.WITHOUT_REPLACEMENT:
            return accountant.divergences_of_a_draw(size, population, multiplier, self._orders)
        rate = size / population if self._config.sampling_method == SamplingMethod.POISSON else 1.0
        return accountant.divergences_of(rate, multiplier, self._orders)


def _checked_orders(orders: Iterable[Any]) -> tuple[float, ...]:
    if not (found := tuple(checked("An order", x, "above 1", lambda x: x > 1) for x in orders)):
        raise ValueError("An accountant needs at least one order.")
    return found


def _plain(record: PrivacyConfig | GaussianPrivacyEvent) -> dict[str, Any]:
    """A record's fields, with enums and NumPy's scalars as Python's own values."""
    return {name: np.array(x).item() for name, x in dataclasses.asdict(record).items()}
