"""What import-linter cannot see: imports by a string, and imports that happen at run time."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np

import fedcontract as fc
from fedcontract.types import npy

IMPORTERS = ("import_module", "__import__")


def test_a_numpy_or_jax_program_never_has_tensorflow_imported(tmp_path):
    program = Path(__file__).with_name("without_tensorflow.py")
    done = subprocess.run(
        [sys.executable, program, tmp_path], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


def test_only_the_root_imports_the_library_by_a_string():
    """Any other call that imports by name spells out a foreign one, or is listed here."""
    root, found = Path(fc.__file__).parent, set()
    for file in root.rglob("*.py"):
        text = file.read_text(encoding="utf-8")
        if not any(name in text for name in IMPORTERS):
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORTERS):
                name = node.args[0].value if isinstance(node.args[0], ast.Constant) else "."
                if name.startswith((".", "fedcontract")):
                    found.add(file.relative_to(root).as_posix())
    assert found == {
        "__init__.py",  # Its lazy names.
        "extras.py",  # The package of an extra.
        "ir/leaves.py",  # The module that another package names in its entry point.
        "python/generators.py",  # Other libraries' classes of random generators.
    }


def test_bfloat16_is_imported_only_for_a_value_that_has_it(tmp_path):
    file = tmp_path / "halves.npy"
    with file.open("wb") as opened:
        npy.write(opened, np.full(2, 0.5, fc.TensorType("bfloat16").dtype))
    script = (
        "import sys, fedcontract.deploy; from fedcontract.types import npy\n"
        "assert 'ml_dtypes' not in sys.modules\n"
        "print(npy.view_of(open(sys.argv[1], 'rb').read()).astype(float))"
    )
    done = subprocess.run([sys.executable, "-c", script, file], capture_output=True, text=True)
    assert done.stdout == "[0.5 0.5]\n", done.stderr
