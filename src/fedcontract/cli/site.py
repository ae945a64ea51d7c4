"""`fedcontract site`: serve a federation by a site's file, or check that file."""

from __future__ import annotations

import argparse
import logging
import pathlib
import signal
import threading

from fedcontract.cli import shared, stopping
from fedcontract.escaping import printable

SUMMARY = "run a site that stays up, with the data, policy and approvals in its TOML file"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    add, path = parser.add_argument, pathlib.Path
    add("file", type=path, metavar="FILE", help="the site's settings, in TOML")
    add("--check", action="store_true", help="check the file and read the data, with no server")
    add("--schema", type=path, metavar="FILE", help="check the data against this schema, in TOML")


def run(options: argparse.Namespace) -> int:
    """Serve until SIGTERM or Ctrl-C. A check exits with 1 if it finds a fault."""
    from fedcontract import deploy

    if options.check or options.schema:
        return _check(options.file, options.schema)
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        # It may interrupt this very thread while that holds the event's lock.
        threading.Thread(target=_stop, args=[stop], daemon=True).start()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    with shared.quick_thread_switches():
        deploy.run_site(options.file, stop)
    return 0


def _stop(stop: threading.Event) -> None:
    logging.getLogger("fedcontract").info("The site is stopping.")
    stop.set()
    stopping.exit_soon(0)


def _check(file: pathlib.Path, schema_file: pathlib.Path | None) -> int:
    from fedcontract.data.schema import Schema
    from fedcontract.deploy.site import checking, running
    from fedcontract.deploy.site.settings import Settings

    settings = Settings.read(file)
    schema = Schema.from_toml(schema_file) if schema_file else None
    running.ready(settings)
    print(*map(printable, checking.summary(settings)), sep="\n")
    faults = {name: checking.faults_of(settings, name, schema) for name in settings.data}
    for name, found in faults.items():
        verdict = "has faults" if found else "fits the schema" if schema else "can be read"
        default = " (the default)" if name == settings.default_data else ""
        print(f"The data set {name}{default} {verdict}.")
        for line in "\n".join(found).splitlines():
            print(f"  {printable(line)}")
    return int(any(faults.values()))
