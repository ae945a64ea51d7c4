import re
import subprocess
import sys

import numpy as np
import pytest

import fedcontract as fc
from fedcontract.cli import digits


def run(*arguments, python_options=(), cwd=None):
    command = [sys.executable, *python_options, "-m", "fedcontract", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, cwd=cwd)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, "demo"),
        (["--version"], 0, f"fedcontract {fc.__version__}\n"),
        (["demo", "--help"], 0, "--rounds"),
        ([], 2, "required: COMMAND"),
        (["dmeo"], 2, "invalid choice: 'dmeo'"),
        (["demo", "--rounds=-1"], 2, "expected a whole number from 0 up, but got '-1'"),
        (["demo", "--seed=x"], 2, "expected a whole number from 0 up, but got 'x'"),
        (["demo", "--fast"], 2, "unrecognized arguments: --fast"),
    ],
)
def test_help_and_usage_errors_come_without_tensorflow(arguments, status, message):
    finished = run(*arguments, python_options=["-X", "importtime"])
    imported = set(re.findall(r"^import time:.*\| +(\S+)$", finished.stderr, re.MULTILINE))
    assert finished.returncode == status
    assert message in (finished.stderr if status else finished.stdout)
    assert "fedcontract" in imported
    assert not imported & {"tensorflow", "keras"}


def test_demo_learns_the_digits_from_any_folder(tmp_path):
    finished = run("demo", cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    accuracy = re.fullmatch(r"test accuracy (0\.9\d\d)", finished.stdout.splitlines()[-1])
    assert accuracy and float(accuracy[1]) >= 0.93, finished.stdout
    assert "100%" in finished.stderr
    assert not list(tmp_path.iterdir())


def test_demo_clients_have_skewed_labels_and_no_test_image():
    clients, test = digits.split(30, np.random.default_rng(0))
    held = {image.tobytes() for client in clients for image in client["x"]}
    unseen = {image.tobytes() for image in test["x"]}
    assert held.isdisjoint(unseen)
    assert len(held) + len(unseen) == 1797
    assert max(len(set(client["y"])) for client in clients) <= 4
    assert set(test["y"]) == set(range(10))
