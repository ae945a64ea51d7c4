import re
import subprocess
import sys

import numpy as np
import pytest

import fedcontract as fc
from fedcontract.cli import digits
from fedcontract.cli.main import main


def run(*arguments, python_options=(), cwd=None):
    command = [sys.executable, *python_options, "-m", "fedcontract", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, cwd=cwd)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--version"], 0, f"fedcontract {fc.__version__}\n"),
        ([], 2, "required: COMMAND"),
        (["demo", "--rounds=-1"], 2, "expected a whole number from 0 up, but got '-1'"),
        (["demo", "--seed=x"], 2, "expected a whole number from 0 up, but got 'x'"),
        (["demo", "--fast"], 2, "unrecognized arguments: --fast"),
    ],
)
def test_help_and_usage_errors_say_what_is_expected(
    arguments, status, message, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["fedcontract", *arguments])
    with pytest.raises(SystemExit) as ended:
        main()
    printed = capsys.readouterr()
    assert ended.value.code == status
    assert message in (printed.err if status else printed.out)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [(["--help"], 0, "demo"), (["demo", "--help"], 0, "--rounds"), (["dmeo"], 2, "choice: 'dmeo'")],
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
