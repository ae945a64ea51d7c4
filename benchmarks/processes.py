"""Running a benchmark in its own process, so that it shares no cache or memory with another."""

import contextlib
import itertools
import json
import pathlib
import re
import subprocess
import sys
from collections.abc import Sequence

import psutil

SAMPLE_SECONDS = 0.05
# Finding the workers means reading about every process on the machine, so it is done less often.
SAMPLES_PER_SEARCH = 10


def measure(script: str, *arguments: str, python: Sequence[str] = (sys.executable,)) -> dict:
    """Run a script of this folder, and return the JSON that it prints last.

    `peak_pss_mib` is added: the peak proportional set size of its process and workers together.
    """
    command = [*python, pathlib.Path(__file__).with_name(script), *arguments]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    root, peak = psutil.Process(process.pid), Peak()
    for sample in itertools.count():
        with contextlib.suppress(subprocess.TimeoutExpired):
            output, errors = process.communicate(timeout=SAMPLE_SECONDS)
            break
        if sample % SAMPLES_PER_SEARCH == 0:
            family = [root, *root.children(recursive=True)]
        peak.sample(family)
    if process.returncode:
        sys.exit(f"{script} failed with status {process.returncode}:\n{errors}")
    result = json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
    result["peak_pss_mib"] = peak.proportional // 2**20
    print(json.dumps(result), flush=True)
    return result


class Peak:
    """The peak proportional set size (PSS) of some processes, in bytes.

    To find a PSS, Linux walks the pages of a process while it holds the lock on its memory map,
    which stalls the process. The resident size is a mere counter. So that is what is watched, and
    the pages are walked only when it passes its record by 1%, which steady rounds seldom do.
    """

    def __init__(self) -> None:
        self.resident = self.proportional = 0

    def sample(self, family: list[psutil.Process]) -> None:
        sizes = {}
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes[process.pid] = process.memory_info().rss
        if (resident := sum(sizes.values())) > 1.01 * self.resident:
            proportional = sum(itertools.starmap(_proportional, sizes.items()))
            self.resident, self.proportional = resident, max(self.proportional, proportional)


def _proportional(pid: int, resident: int) -> int:
    """A resident size less the shares of other processes, so a peak counts though it has passed."""
    try:
        rollup = pathlib.Path(f"/proc/{pid}/smaps_rollup").read_text()
    except (FileNotFoundError, ProcessLookupError):  # The process has ended.
        return 0
    kib = dict(re.findall(r"^(Rss|Pss): +(\d+) kB", rollup, re.MULTILINE))
    return resident - 1024 * (int(kib["Rss"]) - int(kib["Pss"])) if kib else 0
