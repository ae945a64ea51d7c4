"""A client of a federation: it dials the server, and does the tasks that its policy allows."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedcontract.audit.policy import Policy
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import protocol
from fedcontract.deploy.connection import Connection
from fedcontract.deploy.credentials import Credentials, chosen
from fedcontract.deploy.participation.client_context import ClientContext, Rules
from fedcontract.deploy.participation.client_loop import ClientLoop
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.site_data.data_files import DataFile
from fedcontract.deploy.status import Status, status_in
from fedcontract.extras import require
from fedcontract.python import registry

_STATUS_SECONDS = 10.0

_log = logging.getLogger("fedcontract")

Folder = str | os.PathLike[str]


def run_client(
    address: str,
    data: Any = None,
    *,
    credentials: Credentials | Folder | None = None,
    insecure: bool = False,
    client_id: str | None = None,
    policy: Policy | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    check: Callable[[str], None] | None = None,
    work_dir: Folder | None = None,
    share_errors: bool = False,
    patience: float | None = None,
    stop: threading.Event | None = None,
    limits: Limits | None = None,
) -> None:
    """Take part in a federation until its server dismisses the client, or `stop` is set.

    `data` is this client's member of the contract's data parameter, a function that returns it for
    each round, a `DataFile`, or a file's path. `docs/reference/server-and-client.md` has each
    argument.
    """
    credentials, limits = chosen(credentials, insecure), limits or Limits()
    client_id = own_id(client_id, credentials)
    if not isinstance(policy, Policy | None):
        raise TypeError(f"Expected a Policy but got {policy!r:.100}. Use Policy.from_toml(path).")
    policy = policy or Policy()
    check_budget_can_hold(policy, work_dir, share_errors)
    if policy.max_rounds and work_dir is None:
        _log.warning("Without a work_dir, the count for max_rounds ends with this client.")
    context = ClientContext.open(
        None if work_dir is None else Path(work_dir).absolute(),
        client_id,
        lambda: rules,
        policy=policy,
        max_payload_bytes=limits.max_payload_bytes,
    )
    context.credentials, context.share_errors = credentials, share_errors
    data = DataFile(data) if isinstance(data, str | os.PathLike) else data
    rules = Rules.fixed(policy, data, check)
    order = data._order if isinstance(data, DataFile) else ""
    connection = Connection(address, credentials, client_id, limits, patience, order)
    with contextlib.nullcontext() if functions is None else registry.using(functions):
        ClientLoop(context).run(connection, (stop or threading.Event()).is_set)


def check_budget_can_hold(policy: Policy, work_dir: Folder | None, share_errors: bool) -> None:
    """Refuse the options that would defeat a policy's budget, if it has one."""
    if not policy.has_budget:
        return
    if work_dir is None:
        raise ValueError("A budget needs a work_dir, or each start would renew it.")
    if share_errors:
        raise ValueError("A budget cannot go with share_errors, since an error may quote a record.")
    require("dp_accounting", "privacy")  # Or else each round would fail for the lack of it.


def server_status(
    address: str, *, credentials: Credentials | Folder | None = None, insecure: bool = False
) -> Status:
    """Ask a running server for its status, as an operator or with its own credentials."""
    connection = Connection(address, chosen(credentials, insecure), None, Limits(), patience=0)
    with contextlib.closing(connection):
        ask = lambda: connection.call("Inspect", pb.Nothing(), _STATUS_SECONDS)  # noqa: E731
        return status_in(connection.retrying(ask))


def own_id(declared: str | None, credentials: Credentials | None) -> str:
    """The id that a client declares, or else the name in its certificate."""
    holder = None if credentials is None else credentials.holder
    if holder is not None and holder.role != "site":
        raise ValueError(f"These are the credentials of {holder}. A client needs its own.")
    if declared is None:
        if holder is None:
            raise ValueError("A client with no certificate needs a client_id (--id).")
        return protocol.checked_id(holder.name)
    return protocol.checked_id(declared)
