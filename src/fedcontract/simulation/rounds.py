"""The data of a run, and one call of a process on a cohort of its clients."""

from __future__ import annotations

import copy
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from fedcontract.data.batching import are_examples, batches, rows_of, to_columns
from fedcontract.data.client_data import ClientData
from fedcontract.data.in_memory import ArrayClientData
from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.lazy_data import LazyData, OpensData
from fedcontract.executors.remote import (
    Attendance,
    LoneClientError,
    PrivateRoundError,
    QuorumError,
    Remote,
    Roster,
    roster_covered_by,
    terms_of,
)
from fedcontract.executors.turnout import Turnout
from fedcontract.ir.failures import ClientError, ClientTypeError
from fedcontract.learning.templates import LearningProcess
from fedcontract.simulation.history import Failure
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.context import current_context
from fedcontract.types.algebra import CLIENTS, FederatedType, StructType
from fedcontract.types.parts import Batches, Examples, part_types
from fedcontract.types.pytorch import is_torch, tensors_in
from fedcontract.types.source import explain, type_error

_NO_BATCHES = (
    "The process takes single examples, and no batches. Give each client arrays with a row for "
    "each example, or a dataset that is not batched."
)

_log = logging.getLogger("fedcontract")


@attrs.frozen(eq=False, slots=False)
class Source:
    """Clients' data in any form that `train` takes, and how to cut it into batches.

    A process that trains `on_examples` gets them one by one.
    """

    data: ClientData | Mapping[str, Any]
    batch_size: int | None
    epochs: int = 1
    on_examples: bool = False

    def __attrs_post_init__(self) -> None:
        if self.epochs < 1 or (self.epochs > 1 and self.batch_size is None):
            problem = f"epochs is {self.epochs}, but it must be at least 1, and needs a batch_size."
            raise ValueError(
                explain(problem, "For data in batches, use the algorithm's client_epochs.")
            )
        if isinstance(self.data, ClientData):
            return
        if not isinstance(self.data, Mapping) or not all(isinstance(key, str) for key in self.data):
            raise type_error(
                f"Expected ClientData or a mapping with str ids but got {self.data!r:.100}.",
                "For a list, pass {str(index): own for index, own in enumerate(data)}.",
            )
        if isinstance(self.data, dict):
            for client, own in self.data.items():
                if isinstance(own, Iterator):
                    raise type_error(
                        f"The data of client {client!r} is an iterator, which one round uses up.",
                        "Pass a list, a DataLoader or simulation.batches(...).",
                    )
        if self.batch_size is not None and not holds_examples(self.data):
            holder = "Clients cut their own" if self.is_live else "The mapping holds each client's"
            raise ValueError(explain(f"{holder} batches, so leave out batch_size."))
        if self.epochs > 1 and self.server is not None:
            problem = "Sites read their data once in a round, so leave out epochs."
            raise ValueError(explain(problem, "Use the algorithm's client_epochs."))

    @functools.cached_property
    def server(self) -> Roster | None:
        """The roster of the server whose clients hold the data, or None in a simulation."""
        if isinstance(self.data, Roster):
            return self.data
        # Any other mapping may have to load a value to show it.
        return _roster_in(self.data.values()) if isinstance(self.data, dict) else None

    @property
    def is_live(self) -> bool:
        """Whether the data is `server.clients` itself, whose population changes during a run."""
        return isinstance(self.data, Roster)

    def ready(self) -> Sequence[str]:
        """The population for the next round. A server first waits for enough clients."""
        return self.data.ready() if isinstance(self.data, Roster) else self.client_ids

    def absent(self, present: Sequence[str] | None = None) -> dict[str, str]:
        """Why each expected site is not `present`, if the data stands for all of a server's."""
        return (
            dict(self.server.absent(present)) if self.server is not None and self._has_all else {}
        )

    @functools.cached_property
    def _has_all(self) -> bool:
        return self.is_live or roster_covered_by(self.data) is not None

    def runs_in(self, context: ExecutionContext) -> ExecutionContext:
        """The context for a round on this data. On a server, even an empty round runs there."""
        if self.server is not None:
            context = copy.copy(context)
            context.executor = self.server.executor
        return context

    @property
    def client_ids(self) -> Sequence[str]:
        """The ids of all the clients that the data has."""
        return self.data.client_ids if isinstance(self.data, ClientData) else list(self.data)

    def check_known(self, cohort: Sequence[str]) -> None:
        """Refuse an id that the data lacks, which is a slip and no client's failure."""
        for client in () if self.is_live else cohort:
            if client not in self._known:
                raise ValueError(explain(f"The data has no client {client!r}."))

    @functools.cached_property
    def _known(self) -> frozenset[str]:
        return frozenset(self.client_ids)

    @functools.cached_property
    def _can_travel(self) -> bool:
        if isinstance(self.data, dict) and self.server is None:
            return self.batch_size is not None or all(
                isinstance(own, Batches) or is_torch(own, "DataLoader", "Dataset")
                for own in self.data.values()
            )
        return isinstance(self.data, ClientData)

    def open(self, client: str, shuffle_seed: int | None = None) -> Any:
        """One client's argument of a round, left unread if the executor can read it itself."""
        if isinstance(getattr(current_context(), "executor", None), OpensData) and self._can_travel:
            return LazyData(self, client, shuffle_seed)
        own = self.read(client, shuffle_seed)
        # The run has chosen this cohort, and records by itself who else is absent.
        return attrs.evolve(own, is_chosen=True) if isinstance(own, Remote) else own

    def read(self, client: str, shuffle_seed: int | None) -> Any:
        """One client's sequence."""
        if not isinstance(self.data, ClientData):
            own = self.data[client]
            if self.batch_size is None:
                return _one_by_one(own) if self.on_examples else own
            if isinstance(own, Remote) and own.roster is not None:  # A site draws its own order.
                roster = own.roster.in_batches(self.batch_size, shuffle=shuffle_seed is not None)
                return attrs.evolve(own, roster=roster)
            seed = None if is_torch(own, "IterableDataset") else shuffle_seed
            return batches(own, self.batch_size, epochs=self.epochs, shuffle_seed=seed)
        if self.on_examples and isinstance(self.data, ArrayClientData):
            return self.data._examples_of(client)  # A record sum reads columns.
        if self.batch_size is None:
            return self.data.sequence_for_client(client)
        return self.data.batches_for_client(
            client, self.batch_size, epochs=self.epochs, shuffle_seed=shuffle_seed
        )


def _one_by_one(own: Any) -> Any:
    """Arrays with a row for each example as a sequence of examples. Any other data is one."""
    columns = tensors_in(own) or own
    is_read = isinstance(own, Remote) or is_torch(columns, "Dataset", "DataLoader")
    return own if is_read or not are_examples(columns) else rows_of(to_columns(columns))


def holds_examples(data: Any) -> bool:
    """Whether clients' data is in single examples, which a `batch_size` applies to."""
    if isinstance(data, Roster):
        return data.cuts_batches
    if not isinstance(data, Mapping):
        return isinstance(data, ClientData)
    # Any other mapping may have to load a value to show it.
    known = data.values() if isinstance(data, dict) else itertools.islice(data.values(), 1)
    return all(
        holds_examples(own.roster) if isinstance(own, Remote) else are_examples(own)
        for own in known
    )


@attrs.frozen(eq=False)
class Outcome:
    """What came of a round: its output, the clients that took part, and the ones that failed.

    The `output` is None if too many failed. Only a deployed round has an `attendance`.
    """

    output: Any
    clients: list[str]
    failures: list[Failure]
    attendance: Attendance | None = None


def run_round(
    computation: Computation,
    argument_of: Callable[[dict[str, Any]], Any],
    source: Source,
    cohort: Mapping[str, int | None],
    round_number: int,
    *,
    context: ExecutionContext,
    raise_if_all_fail: bool,
    is_private: bool = False,
    has_fixed_size: bool = False,
    name: str = "Round",
    before_repeat: Callable[[], None] = lambda: None,
) -> Outcome:
    """Call a computation on the data of a cohort, which maps each client to its shuffle seed.

    The round goes on without the clients that fail, as far as its `Turnout` allows. If it has to
    start again for that, `before_repeat` is called first.
    """
    context, data, unreadable = source.runs_in(context), {}, dict[str, Exception]()
    for client, shuffle_seed in cohort.items():
        try:
            data[client] = source.open(client, shuffle_seed)
        except Exception as error:  # The user's loader may raise anything.
            unreadable[client] = error
    server = _roster_in(data.values()) if source.server is None else source.server
    if is_private and server is not source.server:  # Its epsilon would be that of a simulation.
        raise type_error(
            f"A private run cannot take a server's handles in a {type(source.data).__name__}.",
            "Pass server.clients itself, or dict(client_data).",
        )
    terms = terms_of(context.executor if server is None else server.executor).of_a_round(
        is_private=is_private, has_fixed_size=has_fixed_size, may_be_empty=not raise_if_all_fail
    )
    turnout = Turnout(list(cohort), terms, before_repeat)
    try:
        if unreadable:
            turnout.leave_out(unreadable)
        output = context.invoke_round(
            computation, lambda left: argument_of({x: data[x] for x in left}), turnout
        )
        clients, errors = list(turnout.left), turnout.failures
    except LoneClientError as error:
        _log.warning("%s %d is empty. %s", name, round_number, error)
        return Outcome(None, [], [], Attendance())
    except QuorumError as error:
        output, clients, errors = None, [], turnout.failures | error.failures
        if isinstance(error, PrivateRoundError):
            raise
        if raise_if_all_fail and terms.is_simulated and not turnout.left:
            everyone = _error_of_all(errors, f"{name.lower()} {round_number}")
            may_be_batches = not any(isinstance(own, Examples) for own in data.values())
            if source.on_examples and may_be_batches and all(map(_is_about_type, errors.values())):
                everyone.add_note(_NO_BATCHES)
            raise everyone from everyone.__cause__
        if raise_if_all_fail:
            raise
    for client, failure in errors.items():
        _log.warning(
            "%s %d goes on without client %r, which failed: %s", name, round_number, client, failure
        )
    failures = [Failure.of(client, round_number, failure) for client, failure in errors.items()]
    attendance = server.attendance() if server is not None and cohort else None
    return Outcome(output, clients, failures, attendance)


def _roster_in(members: Iterable[Any]) -> Roster | None:
    """The roster of the server that the handles among these values belong to."""
    return next((x.roster for x in members if isinstance(x, Remote)), None)


def _is_about_type(error: Exception) -> bool:
    return isinstance(error, TypeError) or isinstance(error.__cause__, TypeError)


def _error_of_all(errors: Mapping[str, Exception], round_name: str) -> ClientError:
    is_misfit = all(isinstance(error, TypeError) for error in errors.values())
    everyone = (ClientTypeError if is_misfit else ClientError)(list(errors.items()))
    everyone.add_note(f"Every client of {round_name} failed.")
    return everyone


def releases_reports(process: LearningProcess) -> bool:
    """Whether a round's result has clients' reports that a history may show."""
    result = process.next.type_signature.result
    if not isinstance(result, StructType) or "client_reports" not in result.field_names:
        return False
    return bool(part_types(result["client_reports"])) and "client_reports" not in process.withheld


def by_client(process: LearningProcess, outcome: Outcome, field: str) -> Any:
    """A field of a round's output by client id, even if its type is equal at all clients."""
    result, value = process.next.type_signature.result, getattr(outcome.output, field, None)
    declared = result[field] if isinstance(result, StructType) and value is not None else None
    if isinstance(declared, FederatedType) and declared.placement is CLIENTS and declared.all_equal:
        return dict.fromkeys(outcome.clients, value)
    return value


def round_argument(
    process: LearningProcess, state: Any, client_states: Any, data: dict[str, Any]
) -> tuple[Any, ...]:
    """The argument of a process's `next`, for the clients that have this data."""
    if process.initialize_client is None:
        return state, data
    return state, data, client_states.of(data)
