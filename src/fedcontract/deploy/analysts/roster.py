"""A server's sites, as an analyst on another machine sees them."""

from __future__ import annotations

import logging
import math
import numbers
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedcontract.data.schema import Schema
from fedcontract.deploy import analysts_pb2 as pb
from fedcontract.deploy.analysts.errors import EXPECTED
from fedcontract.deploy.analysts.executor import AnalystExecutor, Caller
from fedcontract.deploy.column_orders import Order, Orders, clash
from fedcontract.deploy.payloads import Payload
from fedcontract.executors.remote import Attendance, Remote, Roster, listed

# One step of a program reads a roster several times, which is worth one question at most.
_FRESH_SECONDS = 0.2
_MOST_NAMED = 10

_log = logging.getLogger("fedcontract")


class FarClients(Roster):
    """The sites of a standing server, as holders of one of their data sets."""

    cuts_batches = True

    def __init__(self, caller: Caller, schema: Schema | None, reading: pb.Reading) -> None:
        self.executor, self.schema = AnalystExecutor(caller, reading), schema
        self.data_set = reading.data_set
        self._caller, self._reading = caller, reading
        self._batched: dict[tuple[int, bool], Roster] = {}
        self._roll, self._called_at = pb.Roll(), -math.inf
        self._held: Orders = {}
        self._last_told: Mapping[str, str] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._fresh_roll().present)

    def __repr__(self) -> str:
        data = f"the data set {self.data_set!r}" if self.data_set else "the data"
        if self._caller.link.is_closed:
            return f"<{data} of the sites of a closed connection>"
        sites = list(self)
        more = f" and {len(sites) - _MOST_NAMED:,} more" * (len(sites) > _MOST_NAMED)
        names = f": {', '.join(sites[:_MOST_NAMED])}{more}" * bool(sites)
        return f"<{data} of {len(sites):,} connected site{'s' * (len(sites) != 1)}{names}>"

    def in_batches(self, batch_size: int, *, shuffle: bool) -> Roster:
        if (key := (batch_size, shuffle)) not in self._batched:
            if not (isinstance(batch_size, numbers.Integral) and 0 < batch_size < 2**31):
                raise ValueError(f"batch_size must be at least 1, but is {batch_size!r:.100}.")
            reading = pb.Reading(data_set=self.data_set, batch_size=batch_size, shuffle=shuffle)
            self._batched.setdefault(key, FarClients(self._caller, self.schema, reading))
        return self._batched[key]

    def absent(self, present: Collection[str] | None = None) -> dict[str, str]:
        roll = self._fresh_roll()
        here = set(roll.present if present is None else present)
        return {site: why for site, why in sorted(roll.reasons.items()) if site not in here}

    def whole(self, present: Collection[str] | None = None) -> dict[str, Remote]:
        sites = None if present is None else pb.Sites(ids=present)
        roll = self._call_roll(pb.Question(whole=pb.Whole(present=sites)))
        handle = Remote(roster=self, absent=self.attendance().failures, is_chosen=True)
        return dict.fromkeys(roll.present if present is None else present, handle)

    def ready(self) -> list[str]:
        roll = self._call_roll(pb.Question(ready={}))
        if clash(_orders_in(roll), self._held):
            raise ValueError("The sites now list other x, y or classes than in the earlier rounds.")
        if (absent := self.absent(roll.present)) and absent != self._last_told:
            _log.warning("The run goes on without %s.", listed(absent))
        self._last_told = absent
        return list(roll.present)

    def wait_for(self, wanted: int | Collection[str], timeout: float | None) -> list[str]:
        """Wait for a number of sites, or for some by id. It returns the connected ids."""
        if isinstance(wanted, Collection):
            wait = pb.WaitFor(sites=pb.Sites(ids=wanted), timeout_seconds=timeout)
        else:
            wait = pb.WaitFor(count=wanted, timeout_seconds=timeout)
        return list(self._call_roll(pb.Question(wait_for=wait)).present)

    def columns(self) -> Orders:
        return {**_orders_in(self._fresh_roll()), **self._held}

    def hold_to(self, columns: Mapping[str, Sequence[str]]) -> None:
        self._held = {name: Order(*order) for name, order in columns.items()}

    def expect(self, client_ids: Iterable[str]) -> None:
        self._caller.link.known_sites |= set(client_ids)

    def attendance(self) -> Attendance:
        return self._caller.attendance()

    def min_cohort(self) -> int:
        return self._fresh_roll().min_cohort

    def note_progress(self, done: int, target: int, metrics: Mapping[str, Any]) -> None:
        plain = {name: float(x) for name, x in metrics.items() if isinstance(x, numbers.Real)}
        progress = pb.Progress(round=done, target=target, metrics=plain)
        self._caller.link.tell(pb.Question(progress=progress))

    def conclude(self, process: Any, history: Any) -> None:
        helpers, self._caller.helpers = self._caller.helpers, set()
        # A private run's history names nobody.
        sites = helpers & ({site for done in history for site in done.clients} or helpers)
        if not sites:
            return
        try:
            with tempfile.TemporaryDirectory() as folder:
                path = process.save_model(history, Path(folder, "model"))
                file = path.read_bytes()
            model = pb.Model(file_name=path.name, round=len(history), sites=pb.Sites(ids=sites))
            answer, _ = self._caller.ask(pb.Question(model=model), Payload([file]))
        except (OSError, *EXPECTED) as error:  # The history must not be lost over this.
            _log.warning("The sites were not sent the final model. %s", error)
        else:
            if missed := sorted(sites.difference(answer.reached.ids)):
                _log.warning("The final model did not reach %s.", ", ".join(map(repr, missed)))

    def _fresh_roll(self) -> pb.Roll:
        is_fresh = time.monotonic() - self._called_at < _FRESH_SECONDS
        return self._roll if is_fresh else self._call_roll(pb.Question(roll={}))

    def _call_roll(self, question: pb.Question) -> pb.Roll:
        question.reading.CopyFrom(self._reading)
        roll = self._caller.ask(question)[0].roll
        self.expect([*roll.present, *roll.reasons])
        self._roll, self._called_at = roll, time.monotonic()
        return roll


def _orders_in(roll: pb.Roll) -> Orders:
    return {name: Order(x.digest, x.text) for name, x in roll.columns.items()}
