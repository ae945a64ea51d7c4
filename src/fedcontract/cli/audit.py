"""`fedcontract audit`: what a saved computation would disclose."""

from __future__ import annotations

import argparse
import os
import pathlib
import sys

from fedcontract import audit
from fedcontract.audit.admission import admit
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


def run(options: argparse.Namespace) -> int:
    """Print the report, and then any verdict to standard error. Returns the exit status."""
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    try:
        policy = None if options.policy is None else audit.Policy.from_toml(options.policy)
        data = files.contents(options.file)
        report = audit.report(data)
    except (OSError, ValueError) as error:
        print(f"fedcontract audit: {printable(str(error))}", file=sys.stderr)
        return _UNREADABLE
    # The file's names may not fit the terminal's encoding, and a crash would pass for a refusal.
    encoding = sys.stdout.encoding or "utf-8"
    text = report.to_json() if options.json else str(report)
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    if policy is not None:
        try:
            admit(policy, data)
        except audit.PolicyError as refusal:
            print(refusal, file=sys.stderr)
            return _REFUSED
        print(f"Accepted by the policy in {options.policy}.", file=sys.stderr)
    return 0
