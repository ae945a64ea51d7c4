"""Running a benchmark in its own process, so that it shares no cache or memory with another."""

import json
import pathlib
import subprocess
import sys


def measure(script: str, *arguments: str, python: str = sys.executable) -> dict:
    """Run a script of this folder, and return the JSON that it prints last."""
    command = [python, pathlib.Path(__file__).with_name(script), *arguments]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{script} failed with status {finished.returncode}:\n{finished.stderr}")
    line = finished.stdout.splitlines()[-1]
    print(line, flush=True)
    return json.loads(line)
