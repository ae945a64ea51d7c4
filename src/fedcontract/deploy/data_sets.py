"""One version of a client's data, as the values that a contract's parameters take."""

from __future__ import annotations

import threading
from typing import Any

from fedcontract.audit.policy import Policy
from fedcontract.deploy.data_files import for_a_round
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.single_records import SingleRecords
from fedcontract.executors.arguments import Cohort, from_python
from fedcontract.types.algebra import Type


class DataSet:
    """A `DataFile`, a loader or a plain value, which several studies may read at once."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self._lock = threading.Lock()  # A file parses its columns when they are first asked for.
        self._single: tuple[frozenset[str] | None, SingleRecords] | None = None

    def prepare(self, policy: Policy) -> None:
        """Under a budget, read the data now, so that any fault in it is raised to the operator."""
        if policy.has_budget and self.source is not None:
            self._single_records(policy)

    def bound_to(self, expected: Type, policy: Policy) -> Any:
        """One round's data of this type, as an executor holds it."""
        if self.source is None:
            raise TaskRefused("The contract reads data, and this client was started without any.")
        with self._lock:
            if policy.has_budget:
                return self._single_records(policy).bound_to(expected)
            return from_python(for_a_round(self.source, expected), expected, Cohort(), "data")

    def _single_records(self, policy: Policy) -> SingleRecords:
        if self._single is None or self._single[0] != policy.columns:
            self._single = policy.columns, SingleRecords(self.source, policy.columns)
        return self._single[1]
