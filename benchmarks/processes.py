"""Running a benchmark in its own process, so that it shares no cache or memory with another."""

import contextlib
import json
import pathlib
import subprocess
import sys
from collections.abc import Sequence

import psutil


def measure(script: str, *arguments: str, python: Sequence[str] = (sys.executable,)) -> dict:
    """Run a script of this folder, and return the JSON that it prints last.

    `with_workers_mib` is added: the most that it and its workers were seen to hold together.
    """
    command = [*python, pathlib.Path(__file__).with_name(script), *arguments]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    peak, output = 0, None
    while output is None:
        try:
            output, errors = process.communicate(timeout=1)
        except subprocess.TimeoutExpired:
            peak = max(peak, _resident_mib(process.pid))
    if process.returncode:
        sys.exit(f"{script} failed with status {process.returncode}:\n{errors}")
    result = json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
    result["with_workers_mib"] = max(peak, result.get("peak_mib", 0))
    print(json.dumps(result), flush=True)
    return result


def _resident_mib(pid: int) -> int:
    total, root = 0, psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total // 2**20
