"""One version of a client's data, as the values that a contract's parameters take."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterable
from typing import Any

from fedcontract.audit.policy import Policy
from fedcontract.data.schema import Schema
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.site_data.data_files import DataFile, for_a_round, for_study
from fedcontract.deploy.site_data.single_records import SingleRecords
from fedcontract.executors.arguments import Cohort, from_python
from fedcontract.types.algebra import Type


class DataSet:
    """A `DataFile`, a loader or a plain value, which several studies may read at once."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self._lock = threading.Lock()
        self._single: tuple[frozenset[str] | None, SingleRecords] | None = None

    def prepare(self, policy: Policy) -> None:
        """Under a budget, read the data now, so that any fault in it is raised to the operator."""
        if policy.has_budget and self.source is not None:
            self._single_records(policy)

    def bound_to(
        self,
        expected: Type,
        policy: Policy,
        schema: Schema | None,
        reading: pb.Reading,
        columns: tuple[str, ...],
    ) -> tuple[Any, dict[str, int]]:
        """One round's data as an executor holds it, for a contract that reads these columns.

        With it come the values in each column that did not fit, which only a budget lets pass.
        """
        read, misfits = None if schema else columns, collections.Counter[str]()
        if self.source is None:
            raise TaskRefused("The contract reads data, and this client was started without any.")
        if policy.has_budget:
            return self._single_records(policy).for_study(schema).bound_to(
                expected, read, misfits
            ), misfits
        shuffle = reading.shuffle if reading.HasField("shuffle") else None
        data = for_study(self.source, schema, reading.batch_size, shuffle)
        return from_python(for_a_round(data, expected, read), expected, Cohort(), "data"), misfits

    @property
    def version(self) -> str:
        """Text that tells one version of a file from another. It is empty for other data."""
        return self.source._version if isinstance(self.source, DataFile) else ""

    def own_columns(self, names: Iterable[str]) -> dict[str, str]:
        """The file's name for each of a study's columns that it calls otherwise."""
        return self.source.own_columns(names) if isinstance(self.source, DataFile) else {}

    def _single_records(self, policy: Policy) -> SingleRecords:
        with self._lock:
            if self._single is None or self._single[0] != policy.columns:
                self._single = policy.columns, SingleRecords(self.source, policy.columns)
            return self._single[1]
