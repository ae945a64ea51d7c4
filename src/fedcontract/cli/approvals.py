"""`fedcontract approvals`: a site's officer sees what waits, reads its audit, and decides."""

from __future__ import annotations

import argparse
import os
import pathlib
import sys
from typing import TYPE_CHECKING

from fedcontract.escaping import as_word, printable

if TYPE_CHECKING:
    from fedcontract.deploy.site.requests import ApprovalRequest

SUMMARY = "list the contracts that wait at this site, read their audits, and decide on them"

_ACTIONS = {
    "list": "the requests that wait (the default)",
    "show": "who asks for what, and the contract's audit",
    "check": "read the data, and say where it does not fit the request's schema",
    "approve": "let it run",
    "reject": "refuse it",
    "withdraw": "take an approval back",
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    add, actions = parser.add_argument, "; ".join(f"{x}: {y}" for x, y in _ACTIONS.items())
    add("file", type=pathlib.Path, metavar="FILE", help="the site's settings, in TOML")
    add("action", nargs="?", choices=_ACTIONS, default="list", metavar="ACTION", help=actions)
    add("ids", nargs="*", metavar="ID", help="requests, as the list shows them")
    add("--all", action="store_true", help="list those that have a decision too")
    add("--reason", default="", metavar="TEXT", help="for reject and withdraw; the analyst sees it")


def run(options: argparse.Namespace) -> int:
    """Carry out the action. A check exits with 1 if it finds a fault."""
    from fedcontract.deploy import Approvals

    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    action, approvals, status = options.action, Approvals(options.file), 0
    if (action == "list") == bool(options.ids):
        raise ValueError("list takes no ID." if options.ids else f"Give the ID to {action}.")
    if options.reason and action not in ("reject", "withdraw"):
        raise ValueError("--reason is for reject and withdraw.")
    if action == "list":
        listed = approvals.requests() if options.all else approvals.waiting()
        _print(_table(listed) or "No request waits for approval.")
    # A mistyped id is found before anything is decided.
    for request in [approvals.find(each) for each in options.ids]:
        if action == "show":
            _print(approvals.audit(request.id) + "\n")
        elif action == "check":
            lines = "\n".join(approvals.misfits(request.id)).splitlines()
            _print("\n".join(map(printable, lines)) or "The data fits.")
            status |= bool(lines)
        elif action == "approve":
            _print(_table([approvals.approve(request.id)]))
        else:
            decide = approvals.reject if action == "reject" else approvals.withdraw
            _print(_table([decide(request.id, options.reason)]))
    return status


def _table(requests: list[ApprovalRequest]) -> str:
    from fedcontract.deploy.site.approvals import shown_time
    from fedcontract.deploy.site.requests import SHORT_ID
    from fedcontract.deploy.status import table

    rows = []
    for x in requests:
        names = (as_word(name) if name else "-" for name in (x.analyst, x.study_name, x.name))
        cells = [x.id[:SHORT_ID], x.state, shown_time(x.asked), x.data_set, *names]
        rows.append((cells, {"columns": ", ".join(map(as_word, x.columns))}))
    heading = ["id", "state", "asked", "data set", "analyst", "study", "contract"]
    return table(heading, "<" * len(heading), rows)


def _print(text: str) -> None:
    """A name may not fit the terminal's encoding, and must not hide the rest of the list."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
