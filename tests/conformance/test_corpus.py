"""Programs written for TensorFlow Federated give the results that it gave."""

import json
import sys
from pathlib import Path

import pytest
from conformance.corpus import run

import fedcontract as fc

CORPUS = Path(run.__file__).parent


def collect():
    for topic in sorted((CORPUS / "cases").glob("[!_]*.py")):
        cases = run.load_cases(topic)
        expected = json.loads(run.recorded(topic).read_text(encoding="utf-8"))
        # A case with no record, or a record with no case, is collected too, and fails.
        for name in cases | expected:
            yield pytest.param(topic, cases, expected, name, id=f"{topic.stem}-{name}")


sys.path.append(str(CORPUS))  # Cases import `support` and `fixtures`, as they do under run.py.


@pytest.mark.parametrize(("topic", "cases", "expected", "name"), list(collect()))
def test_case_gives_the_recorded_result(executor, topic, cases, expected, name):
    got = run.normalise(cases[name](fc), fc)
    assert list(run.differences(got, expected[name], *run.tolerances(topic))) == []
