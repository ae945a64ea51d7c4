"""The models of one round: which of them are accepted, and their mean."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import attrs

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.layouts import Layout, Reference
from fedcontract.flower.aggregation.mean import RunningMean, check_weight
from fedcontract.flower.aggregation.models import Model, is_blank, is_same

_Sender = TypeVar("_Sender")
_NO_MAJORITY = "Its shapes are {!s:.200}, and no majority has the same."


class Update(NamedTuple, Generic[_Sender]):
    """An accepted model and its weight. The model is empty if it went into the pool's mean."""

    sender: _Sender
    model: Model
    weight: float


@attrs.frozen
class Verdict(Generic[_Sender]):
    """Who was accepted, in the order of arrival, and why each of the others was refused.

    `layout` is None if the server has no model, and the clients' models have no majority.
    """

    accepted: list[Update[_Sender]]
    refused: list[tuple[_Sender, str]]
    mean: Model | None
    layout: Layout | None
    reference: Reference

    @property
    def senders(self) -> list[_Sender]:
        """Those who were accepted."""
        return [update.sender for update in self.accepted]

    @property
    def models(self) -> list[Model]:
        """The accepted models, if the pool kept them."""
        return [update.model for update in self.accepted]

    def admits(self, model: Model) -> bool:
        """Whether an aggregate fits the layout too, since a sum of finite terms may overflow."""
        return not _objection(self.layout, self.reference.layout_of(model))


class Pool(Generic[_Sender]):
    """Takes the clients' models one at a time. `known` is the server's model, if it has one.

    Whether that is a placeholder shows only at the end, so each layout has a mean of its own. With
    `keeps_models` there is no mean, and a model of weight 0 is checked like any other.
    """

    def __init__(self, known: Model | None, *, keeps_models: bool = False) -> None:
        self._reference, self._keeps_models = Reference(known), keeps_models
        # Each update with its layout, or why it is refused, or None if it counts for nothing.
        self._entries: list[tuple[Update[_Sender], Layout | str | None]] = []
        self._layouts: dict[Layout, Layout] = {}
        self._means = collections.defaultdict[Layout, RunningMean](RunningMean)
        self._orders = collections.defaultdict[Layout, set[tuple[Any, ...]]](set)
        self._votes, self._backers = collections.Counter[Layout](), 0

    def add(self, sender: _Sender, weight: Any, read: Callable[[], Model]) -> None:
        """Take the model that `read` gives. It may raise `UpdateRefused`."""
        try:
            weight = check_weight(weight)
            model = read() if weight or self._keeps_models else None
        except UpdateRefused as error:
            self._entries.append((Update(sender, {}, 0), str(error)))
            return
        layout = None if model is None else self._count(model, weight)
        kept = model if model and self._keeps_models else {}
        self._entries.append((Update(sender, kept, weight), layout))

    def close(self, sampled: int = 0, available: int = 0) -> Verdict[_Sender]:
        """Judge the models, given how many clients were sampled, and of how many."""
        known = self._reference.model
        may_be_one = sampled == 1 and (available == 1 or is_blank(known))
        if isinstance(next(iter(known), None), str):
            # Other names are a choice and no accident, such as to send adapters alone.
            may_be_one |= all(x.shapes.keys() != known.keys() for x in self._votes)
        layout = self._reference.agreed_layout(self._votes, self._backers, may_be_one=may_be_one)
        objections = {found: _objection(layout, found) for found in self._layouts}
        mean, orders = RunningMean(), set[tuple[Any, ...]]()
        for found in (x for x, objection in objections.items() if not objection):
            mean.merge(self._means[found])
            orders |= self._orders[found]
        order = min(orders, default=())
        if len(orders) > 1 and known.keys() == set(order):
            order = tuple(known)
        accepted, refused = [], []
        for update, outcome in self._entries:
            if objection := objections[outcome] if isinstance(outcome, Layout) else outcome:
                refused.append((update.sender, objection))
            else:
                accepted.append(update._replace(model=_ordered(update.model, order)))
        result = mean.result()
        result = result and _ordered(result, order)
        return Verdict(accepted, refused, result, layout, self._reference)

    def _count(self, model: Model, weight: float) -> Layout:
        found = self._reference.layout_of(model)
        layout = self._layouts.setdefault(found, found)  # Thousands of clients share one.
        self._orders[layout].add(tuple(model))
        if weight and model:
            self._votes[layout] += 1
            if layout.shapes == self._reference.layout.shapes:
                self._backers += not is_same(model, self._reference.model)
        if not (self._keeps_models or layout.fault):
            self._means[layout].add(model, weight)
        return layout


def _objection(agreed: Layout | None, found: Layout) -> str:
    if agreed is None:
        return _NO_MAJORITY.format(dict(found.shapes))
    try:
        agreed.check(found)
    except UpdateRefused as error:
        return str(error)
    return ""


def _ordered(model: Model, order: tuple[Any, ...]) -> Model:
    return model and {key: model[key] for key in order}
