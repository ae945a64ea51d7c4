"""`fedcontract audit`, and what the audit imports."""

import json
import os
import re
import subprocess
import sys

import pytest
from engine.helpers import F32, clients, saved

import fedcontract as fc

LEAF = fc.python_computation(lambda x: x, F32, result=F32, name="même")
DATA = saved(
    fc.federated_computation(lambda x: fc.federated_sum(fc.federated_map(LEAF, x)), clients(F32))
)


@pytest.mark.parametrize(
    ("arguments", "status", "output", "message"),
    [
        ("contract.pb --policy open.toml", 0, "plain sum  4 B", "Accepted"),
        ("contract.pb --policy strict.toml --json", 1, '"how": "sum"', "rule python_leaves"),
        ("cut.pb", 2, "", "cut off"),
        ("contract.pb --policy absent.toml", 2, "", "absent.toml"),
    ],
)
def test_a_contract_of_python_leaves_is_judged_without_tensorflow(
    tmp_path, arguments, status, output, message
):
    files = {"contract.pb": DATA, "cut.pb": DATA[:-1], "strict.toml": b"python_leaves = []"}
    for name, content in (files | {"open.toml": "python_leaves = ['même']".encode()}).items():
        (tmp_path / name).write_bytes(content)
    command = [sys.executable, "-X", "importtime", "-m", "fedcontract", "audit", *arguments.split()]
    narrow = os.environ | {"PYTHONIOENCODING": "ascii"}
    finished = subprocess.run(
        command, capture_output=True, text=True, timeout=300, cwd=tmp_path, env=narrow
    )
    imported = set(re.findall(r"^import time:.*\| +(\S+)$", finished.stderr, re.MULTILINE))
    assert finished.returncode == status
    assert output in finished.stdout and message in finished.stderr.splitlines()[-1]
    assert "fedcontract.audit.reports" in imported and not imported & {"tensorflow", "keras"}
    if "--json" in arguments:
        assert json.loads(finished.stdout)["sha256"] == fc.audit.report(DATA).sha256


def test_the_audit_is_imported_on_first_use():
    script = (
        "import sys, fedcontract as fc; assert 'fedcontract.audit' not in sys.modules; fc.audit"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
