"""Assigning rows to clients by a scheme, and reassigning them to match another data set."""

from __future__ import annotations

import logging
import operator
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from fedcontract.data.in_memory import RowClientData
from fedcontract.data.partitions.class_labels import Labels
from fedcontract.data.partitions.schemes import BY_CHANCE, BY_CLASS, check, dealt
from fedcontract.types.parts import Array
from fedcontract.types.source import explain


@attrs.frozen
class Recipe:
    """A scheme with its arguments, which together decide each client's share of each class."""

    scheme: str
    num_clients: int
    seed: Any = attrs.field(eq=repr)
    options: Mapping[str, Any]

    def owners(self, count: int, labels: Labels | None) -> Array:
        """The client of each example. A class that is not in `labels.classes` is spread evenly."""
        clients, random = self.num_clients, np.random.default_rng(self.seed)
        if labels is None:
            return BY_CHANCE[self.scheme](count, clients, random, **self.options)
        owners, groups = np.empty(count, np.int64), labels.rows_by_class()
        shares = BY_CLASS[self.scheme](labels.classes, clients, random, **self.options)
        for name, own in zip(labels.classes, shares, strict=True):
            if (rows := groups.pop(name, None)) is not None:
                owners[random.permutation(rows)] = dealt(len(rows), own)
        for rows in groups.values():
            owners[random.permutation(rows)] = dealt(len(rows), np.ones(clients))
        return owners

    def with_absent_classes(self, labels: Labels) -> Labels:
        """The labels to use when some class numbers have no example.

        Such classes keep their shares, unless the clients have too few places for all classes.
        """
        absent = sorted(set(labels.classes) - set(labels.found), key=str)
        if not absent or self.scheme == "dirichlet":
            return labels
        seats = self.num_clients * self.options.get("labels_per_client", len(labels.classes))
        if seats < len(labels.classes):
            return attrs.evolve(labels, classes=labels.found)
        logging.getLogger("fedcontract").warning(
            "No example has the labels %s, and the clients that would hold them get fewer. "
            "If there are no such classes, pass classes=%s.",
            *(absent, labels.found),
        )
        return labels

    def check_enough(self, count: int, labels: Labels | None) -> None:
        """Refuse a set too small to give the clients what the scheme promises them."""
        clients = self.num_clients
        check(count >= clients, f"{count} examples are too few for {clients} clients.")
        if self.scheme == "shards":
            wanted = self.options["shards_per_client"]
            check(
                1 <= operator.index(wanted) <= count // clients,
                f"shards_per_client is {wanted}, but {count} examples among {clients} "
                f"clients allow from 1 to {count // clients}.",
            )
        elif self.scheme == "labels" and labels is not None:
            random, groups = np.random.default_rng(self.seed), labels.rows_by_class()
            shares = BY_CLASS[self.scheme](labels.classes, clients, random, **self.options)
            for name, own in zip(labels.classes, shares, strict=True):
                size, holders = len(groups.get(name, ())), own.sum()
                check(
                    not 0 < size < holders,
                    f"The label {name} has {size} examples, too few for the {holders} clients "
                    "that would hold it. Lower num_clients or labels_per_client.",
                )


@attrs.frozen(eq=False)
class Deal:
    """How a set was partitioned. Its clients keep this as `_deal`.

    `folder_classes` are the names for which the labels stand, if they cannot be coded anew.
    """

    recipe: Recipe
    count: int
    labels: Labels | None
    folder_classes: tuple[str, ...] = ()

    def clients(self, rows: RowClientData) -> RowClientData:
        """Deal the rows to clients, which are named "0", "1" and so on."""
        ids = [str(client) for client in range(self.recipe.num_clients)]
        data = rows._dealt(ids, self.recipe.owners(self.count, self.labels))
        data._deal = self
        return data

    def matched(self, data: RowClientData, other: Deal) -> RowClientData:
        """Deal `data` again over the classes of the other deal, if both have the same recipe."""
        for mine, theirs in zip(self.folder_classes, other.folder_classes, strict=False):
            if mine != theirs:
                problem = f"One label is the class {mine!r} in one set and {theirs!r} in the other."
                way_out = (
                    "Give both folders the same subfolders, even if some are empty. "
                    "Or partition the folders themselves, and apply the rest with preprocess."
                )
                raise ValueError(explain(problem, way_out))
        if self.recipe != other.recipe or self.labels is None or other.labels is None:
            return data
        labels = self.labels.among(other.labels)
        return data if labels is self.labels else attrs.evolve(self, labels=labels).clients(data)
