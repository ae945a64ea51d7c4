"""`connect`: an analyst's use of a standing federation, from any machine."""

from __future__ import annotations

import os
import secrets
import threading
import weakref
from collections.abc import Collection
from types import TracebackType

from fedcontract.data.schema import Schema
from fedcontract.deploy import analysts_pb2 as pb
from fedcontract.deploy import protocol
from fedcontract.deploy.analysts.executor import Caller
from fedcontract.deploy.analysts.link import KEY_BYTES, Link
from fedcontract.deploy.analysts.roster import FarClients
from fedcontract.deploy.credentials import Credentials, chosen
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.studies.client import Studies
from fedcontract.executors.interface import Executor
from fedcontract.executors.remote import Roster
from fedcontract.executors.terms import Terms


def connect(
    address: str,
    *,
    credentials: Credentials | str | os.PathLike[str] | None = None,
    insecure: bool = False,
    name: str = "notebook",
    schema: Schema | str | os.PathLike[str] | None = None,
    quorum: float | None = None,
    min_clients: int | None = None,
    patience: float | None = 30.0,
    limits: Limits | None = None,
) -> Federation:
    """Connect to a standing server as an analyst, in a `with` block or without one.

    Pass the result's `clients` in the place of the clients' data, to a computation, to
    `fc.analytics` or to `simulation.train`. `docs/reference/analysts.md` describes each argument.
    """
    terms = Terms.chosen(quorum, min_clients)
    if not (schema is None or isinstance(schema, Schema)):
        schema = Schema.from_toml(schema)
    study = pb.Study(
        key=secrets.token_bytes(KEY_BYTES),
        name=protocol.checked_name(name),
        schema=None if schema is None else schema.to_json(),
        quorum=quorum,
        min_clients=min_clients,
    )
    credentials = chosen(credentials, insecure)
    link = Link(address, credentials, study, limits or Limits(), patience)
    try:
        analyst = link.greet()
    except BaseException:
        link.close()
        raise
    studies = Studies(address, credentials=credentials, insecure=insecure)
    return Federation(Caller(link, terms), analyst, name, schema, studies)


class Federation:
    """An analyst's connection to a standing server, which counts there as one study.

    `connect` makes one. `studies` has the analyst's submitted trainings.
    """

    def __init__(
        self, caller: Caller, analyst: str, name: str, schema: Schema | None, studies: Studies
    ) -> None:
        self.analyst, self.name, self.schema, self.studies = analyst, name, schema, studies
        self._caller, self._link = caller, caller.link
        self._clients = FarClients(caller, schema, pb.Reading())
        self._data_sets: dict[str, Roster] = {}
        # A notebook's cell that is run again must not leave its last study open.
        weakref.finalize(caller, _close_aside, self._link).atexit = False

    @property
    def clients(self) -> Roster:
        """A live mapping from the id of each connected site to a handle to its default data set.

        A call on it raises if a site fails or is `absent()`, unless `connect` had a `quorum`.
        """
        return self._clients

    def data(self, data_set: str) -> Roster:
        """Like `clients`, for the data set that each site has under this name."""
        reading = pb.Reading(data_set=protocol.checked_name(data_set))
        return self._data_sets.setdefault(data_set, FarClients(self._caller, self.schema, reading))

    @property
    def executor(self) -> Executor:
        """The executor that runs a computation on the sites that its arguments name."""
        return self._clients.executor

    def wait_for(self, clients: int | Collection[str], timeout: float | None = None) -> list[str]:
        """Wait for a number of sites, or for some by id. It returns the connected ids."""
        if isinstance(clients, str):
            raise TypeError(f"Expected a number or a list of client ids but got {clients!r}.")
        return self._clients.wait_for(clients, timeout)

    def close(self) -> None:
        """End the study, and any call that is under way. Submitted trainings go on."""
        self._link.close()

    def __enter__(self) -> Federation:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._link.is_closed else "open"
        return f"<The {state} study {self.name!r} of {self.analyst!r} at {self._link.address}>"


def _close_aside(link: Link) -> None:
    """The collector may run in any thread, even one that holds a lock of gRPC's."""
    if not link.is_closed:
        threading.Thread(target=link.close, daemon=True).start()
