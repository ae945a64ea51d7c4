"""`fedcontract audit`: what a saved computation would disclose."""

from __future__ import annotations

import argparse
import os
import pathlib
import sys

from fedcontract import audit
from fedcontract.audit.admission import admit
from fedcontract.audit.views import USUAL_DELTA
from fedcontract.data.schema import Schema
from fedcontract.escaping import printable
from fedcontract.ir import files

SUMMARY = "report what a saved computation would disclose, without running it"

_REFUSED, _UNREADABLE = 1, 2


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    parser.add_argument("file", type=pathlib.Path, metavar="FILE", help="a saved computation")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--policy",
        type=pathlib.Path,
        metavar="FILE",
        help=f"a policy in TOML; the exit status is {_REFUSED} if it refuses the computation",
    )
    parser.add_argument(
        "--schema",
        type=pathlib.Path,
        metavar="FILE",
        help="the study's schema in TOML, which shows the columns behind x and y",
    )
    parser.add_argument(
        "--delta",
        type=float,
        metavar="NUMBER",
        help=f"state epsilon at this delta (default: the policy's, or else {USUAL_DELTA:g})",
    )
    parser.add_argument(
        "--rounds", type=int, default=1, metavar="N", help="state the epsilon of N calls"
    )


def run(options: argparse.Namespace) -> int:
    """Print the report, and then any verdict to standard error. Returns the exit status."""
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    try:
        policy = None if options.policy is None else audit.Policy.from_toml(options.policy)
        schema = None if options.schema is None else Schema.from_toml(options.schema)
        data = files.contents(options.file)
        report = audit.report(data, schema=schema)
        usual = getattr(policy, "delta", None) or USUAL_DELTA
        view = report.to_json if options.json else report.to_text
        text = view(delta=usual if options.delta is None else options.delta, rounds=options.rounds)
    except (OSError, ValueError) as error:
        print(f"fedcontract audit: {printable(str(error))}", file=sys.stderr)
        return _UNREADABLE
    # The file's names may not fit the terminal's encoding, and a crash would pass for a refusal.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    if policy is not None:
        try:
            admit(policy, data, schema)
        except audit.PolicyError as refusal:
            print(refusal, file=sys.stderr)
            return _REFUSED
        print(f"Accepted by the policy in {options.policy}.", file=sys.stderr)
    return 0
