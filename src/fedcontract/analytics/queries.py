"""Contracts that add up what each site computes from its rows, and the sites that run them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.fixed_point import secure_total_of_digits
from fedcontract.analytics.cells import is_known, or_zero, stacked
from fedcontract.analytics.variables import Aspects, Variable
from fedcontract.data.schema import Schema
from fedcontract.data.schema.clients import SchemaClients
from fedcontract.data.tables.clients import Table
from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.remote import QuorumError, Remote, Roster, roster_covered_by
from fedcontract.ir.failures import ClientError
from fedcontract.tracing.context import current_context, use_context
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_secure_sum,
    federated_sum,
    federated_which,
)
from fedcontract.types import containers
from fedcontract.types.algebra import CLIENTS, SERVER, FederatedType, SequenceType, Type, to_type
from fedcontract.types.source import explain, type_error
from fedcontract.types.values import infer_type

# A secure sum has a fixed point. With these, it keeps 16 digits of numbers from 1e-35 to 1e50.
_DIGITS, _SCALE = 8, 2.0**128
_MOST_LISTED = 10

_Simulated = Table | SchemaClients


@attrs.frozen
class Coverage:
    """The sites, and the number of their rows, on which a result rests."""

    sites: tuple[str, ...]
    rows: int
    # "over" if some rows were withheld from the count, and "about" if it has noise.
    qualifier: str = ""

    def __str__(self) -> str:
        more = len(self.sites) - _MOST_LISTED
        names = ", ".join(self.sites[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)
        count = f"{len(self.sites):,} site" + "s" * (len(self.sites) != 1)
        return f"{self.qualifier} {self.rows:,} rows at {count}: {names}".lstrip()


@attrs.frozen(eq=False)
class Sums:
    """The sites' answers, added up. Each field has the containers of one site's answer."""

    # The total over the sites that did not withhold an element, and how many did.
    disclosed: Any
    withheld: Any
    # The sites that withheld anything. A secure sum does not show them.
    withholders: tuple[str, ...] = ()

    @property
    def total(self) -> Any:
        """The total over all sites, with NaN for each element that any of them withheld."""
        return containers.map_structure(
            lambda total, count: np.where(count > 0, np.nan, total)[()],
            self.disclosed,
            self.withheld,
        )

    @property
    def is_complete(self) -> bool:
        """Whether nothing was withheld."""
        return not any(np.any(count) for count in containers.flatten(self.withheld))


class Sites:
    """A table's clients or a federation's, which stay the same from one round to the next."""

    def __init__(self, data: Any, min_records: int | None) -> None:
        self._data: _Simulated | dict[str, Remote] = _pinned(data)
        self._min_records, self._has_answered = min_records, False
        if min_records is not None and min_records < 1:
            raise ValueError(explain(f"min_records must be at least 1, but is {min_records}."))
        if min_records is not None and not isinstance(data, _Simulated):
            problem = "min_records is for a simulation. A real site sets it in its own policy."
            raise ValueError(explain(problem))

    @property
    def ids(self) -> tuple[str, ...]:
        """The sites' ids."""
        return tuple(self._data.client_ids if isinstance(self._data, _Simulated) else self._data)

    @property
    def schema(self) -> Schema | None:
        """The schema under which the sites read their tables, if their study has one."""
        data = self._data
        holder = data if isinstance(data, _Simulated) else next(iter(data.values())).roster
        return getattr(holder, "schema", None)

    def call(self, contract: Callable[..., Any], declared: Type, *others: Any) -> Any:
        """Run a contract whose first parameter is the sites' rows."""
        if isinstance(self._data, _Simulated):
            with self._simulation():
                return contract(self._data, *others)
        try:
            result = contract(self._data, *others)
        except ClientError as error:
            error.add_note(f"The sites were asked for rows of the type {declared}.")
            raise
        roster = next(iter(self._data.values())).roster
        failures = roster.attendance().failures if roster is not None else {}
        lost = [(site, error) for site, error in failures.items() if site in self._data]
        if lost and self._has_answered:
            reason = "Every round of an analysis must cover the same sites, so start it again."
            raise QuorumError(lost, reason)
        self._data = {site: x for site, x in self._data.items() if site not in failures}
        self._has_answered = True
        return result

    @contextlib.contextmanager
    def _simulation(self) -> Iterator[None]:
        context = current_context()
        if self._min_records is not None and isinstance(context, ExecutionContext):
            context = context.derive(min_records=self._min_records)
        with use_context(context):
            yield


class Query:
    """The sum over sites of `at_site(rows)`, or of `at_site(rows, given)` if it is called with one.

    `at_site` gives float tensors in containers, with NaN for what the site withholds.
    """

    def __init__(
        self,
        sites: Sites,
        at_site: Callable[..., Any],
        variables: Iterable[Variable | Aspects],
        *,
        secure: bool,
    ) -> None:
        self._sites, self._at_site, self._secure = sites, at_site, secure
        self._row = to_type({variable.name: variable.declared for variable in variables})
        self._contracts: dict[tuple[Type, ...], Any] = {}

    def __call__(self, *given: Any) -> Sums:
        """Run one round."""
        sums = self._sites.call(self.contract(*given), self._row, *given)
        names = tuple(site.decode() for site in sums.get("withholders", ()))
        return Sums(sums["sums"], sums["withheld"], names)

    def contract(self, *given: Any) -> Any:
        """The computation that a call with these arguments runs."""
        types = tuple(map(infer_type, given))
        if types not in self._contracts:
            self._contracts[types] = self._traced(types)
        return self._contracts[types]

    def _traced(self, types: tuple[Type, ...]) -> Any:
        def answer(rows: Any, *given: Any) -> dict[str, Any]:
            own = arrays.map_structure(_wide, self._at_site(rows, *given))
            withheld = arrays.map_structure(lambda x: arrays.cast(~is_known(x), np.int32), own)
            return {"sums": arrays.map_structure(or_zero, own), "withheld": withheld}

        def alone(rows: Any) -> Any:
            return self._added(federated_map(lambda own: answer(own), rows))

        def with_given(rows: Any, given: Any) -> Any:
            both = rows, federated_broadcast(given)
            return self._added(federated_map(lambda own, given: answer(own, given), both))

        contract = with_given if types else alone
        contract.__name__ = self._at_site.__name__
        rows = FederatedType(SequenceType(self._row), CLIENTS)
        return federated_computation(contract, rows, *(FederatedType(x, SERVER) for x in types))

    def _added(self, answers: Any) -> dict[str, Any]:
        if not self._secure:
            totals = federated_sum(answers)
            withholders = federated_which(federated_map(withholds_any, answers["withheld"]))
            return {"sums": totals.sums, "withheld": totals.withheld, "withholders": withholders}
        scaled = federated_map(lambda own: _scaled(own, _SCALE), answers["sums"])
        total = secure_total_of_digits(scaled, _DIGITS, "A site's sum, times 2**128,")
        return {
            "sums": federated_map(lambda sums: _scaled(sums, 1 / _SCALE), total),
            "withheld": federated_secure_sum(answers["withheld"], 1),
        }


def _wide(x: Any) -> Any:
    return arrays.cast(x, np.float64)


def _scaled(sums: Any, factor: float) -> Any:
    return arrays.map_structure(lambda x: x * factor, sums)


def withholds_any(flags: Any) -> Any:
    return arrays.max(stacked(arrays.flatten(flags))) > 0


def _pinned(data: Any) -> _Simulated | dict[str, Remote]:
    if isinstance(data, _Simulated):
        return data
    if (roster := data if isinstance(data, Roster) else roster_covered_by(data)) is not None:
        data = roster.whole()
        if not data:
            raise QuorumError([], "No client is connected. Wait for them with server.wait_for.")
    if isinstance(data, Mapping) and data and all(isinstance(x, Remote) for x in data.values()):
        return dict(data)
    raise type_error(
        f"Expected a table's clients or a federation's but got {type(data).__name__}.",
        "Pass the result of from_table(table, client_column), or server.clients.",
    )
