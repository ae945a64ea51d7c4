"""The strategies and some whole programs give the results that Flower's gave."""

import json
import re
from pathlib import Path

import pytest
from flower.corpus import run
from flower.near import NearFleet

import fedcontract.flower as fl
from fedcontract.flower.server.server_app import run_app

CORPUS = Path(run.__file__).parent
CASES = json.loads((CORPUS / "public.json").read_text(encoding="utf-8"))["cases"]
APPS = sorted((CORPUS / "apps").glob("*.py"))
# The others' nodes run in this process, since starting workers is most of what a program costs.
ON_WORKERS = {"lifespan_and_grid", "classic_mods"}


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case_gives_the_recorded_result(case):
    run.replay(fl, case)


def approximate(value):
    if isinstance(value, dict):
        return {key: approximate(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(approximate, value))
    return pytest.approx(value, rel=1e-4, abs=1e-5) if isinstance(value, float) else value


@pytest.mark.parametrize("app", APPS, ids=[app.stem for app in APPS])
def test_program_prints_the_recorded_result(app, monkeypatch, capsys):
    def run_near(server_app, client_app, num_supernodes, **_):
        run_app(server_app, NearFleet(client_app, num_supernodes), {})

    if app.stem not in ON_WORKERS:
        monkeypatch.setattr(fl.simulation, "run_simulation", run_near)
    source = re.sub(r"(?m)^from flwr\b", "from fedcontract.flower", app.read_text(encoding="utf-8"))
    exec(compile(source, app, "exec"), {"__name__": "__main__"})
    (printed,) = re.findall(r"(?m)^RESULT (.*)", capsys.readouterr().out)
    recorded = json.loads(app.with_suffix(".json").read_text(encoding="utf-8"))
    assert json.loads(printed) == approximate(recorded)
