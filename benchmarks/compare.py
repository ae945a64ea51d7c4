"""Time FedAvg in fedcontract and in the other simulators, on the same work.

The entrants take turns, because a machine's speed drifts. Each result is saved at once, so the same
command carries on where it stopped. The report covers all the results that have been saved.
"""

import argparse
import itertools
import pathlib
import sys

import comparison
import peers
from entrants import BASELINES, ENTRANTS, OURS, PEERS
from processes import measure
from races import Race
from workloads import LANGUAGE_MODELS, WORKLOADS

BUILD = pathlib.Path(__file__).parents[1] / "build" / "benchmarks"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, path = parser.add_argument, pathlib.Path
    add("--text", type=path, help="a plain text, whose next letter the language models predict")
    add("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    add("--peers", nargs="*", default=PEERS, choices=PEERS)
    add("--baselines", nargs="*", default=["loop", "tf-data"], choices=BASELINES)
    add("--turns", type=int, default=3, help="how often to run each (%(default)s)")
    add("--folder", type=path, default=BUILD, help="for the peers' environments")
    add("--results", type=path, default=BUILD / "results", help="a folder for results and chart")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--fresh", action="store_true", help="first drop the saved results of these workloads")
    mode("--report", action="store_true", help="run nothing, and report the saved results")
    options = parser.parse_args()
    if options.turns < 1:
        parser.error("--turns must be at least 1")
    readers = [name for name in options.workloads if name in LANGUAGE_MODELS]
    if readers and not options.report and not (options.text and options.text.is_file()):
        parser.error(f"--text must name a file, for {' and '.join(readers)}")
    return options


def run(race: Race, options: argparse.Namespace) -> None:
    """Run the turns that the race lacks."""
    chosen = {*OURS, *options.peers, *options.baselines}
    names = [name for name in ENTRANTS if name in chosen and ENTRANTS[name].command(race.workload)]
    text = [str(options.text)] if race.workload in LANGUAGE_MODELS else []
    pythons = {name: peers.interpreter(name, options.folder) for name in names if name in PEERS}
    for turn, name in itertools.product(range(options.turns), names):
        if race.is_due(name, turn):
            command, python = ENTRANTS[name].command(race.workload), pythons.get(name)
            race.add(name, measure(*command, *text, python=python or [sys.executable]))


def main(options: argparse.Namespace) -> None:
    races = {name: Race(name, options.results) for name in WORKLOADS}
    if not options.report:
        options.results.mkdir(parents=True, exist_ok=True)
        if options.fresh:
            for name in options.workloads:
                races[name].clear()
        for name in options.workloads:
            run(races[name], options)
    if not (saved := [race for race in races.values() if race.turns]):
        sys.exit(f"There are no results in {options.results}.")
    print(comparison.tables(saved))
    comparison.draw(saved, options.results / "speed.svg")
    if mismatches := [sentence for race in saved for sentence in race.mismatches()]:
        sys.exit("\n".join(mismatches))


if __name__ == "__main__":
    main(parse())
