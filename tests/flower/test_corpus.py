"""The strategies give the results that Flower's gave."""

import json
from pathlib import Path

import pytest
from flower.corpus import run

import fedcontract.flower as fl

CASES = json.loads(Path(run.__file__).with_name("public.json").read_text(encoding="utf-8"))["cases"]


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case_gives_the_recorded_result(case):
    run.replay(fl, case)
