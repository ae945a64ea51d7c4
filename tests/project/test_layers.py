"""What import-linter cannot see: imports by a string, and imports that happen at run time."""

import subprocess
import sys
from pathlib import Path


def test_a_numpy_or_jax_program_never_has_tensorflow_imported(tmp_path):
    program = Path(__file__).with_name("without_tensorflow.py")
    done = subprocess.run(
        [sys.executable, program, tmp_path], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
