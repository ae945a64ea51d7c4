"""After a module is edited and loaded again, clients run its new code."""

import contextlib
import importlib
import sys

from engine.helpers import I32, call_on, mapped

import fedcontract as fc


def results_before_and_after_an_edit(executor, folder, name):
    file = folder / f"{name}.py"
    file.write_text("def scale(x): return 2 * x")
    module = importlib.import_module(name)
    program = mapped(fc.python_computation(lambda x: module.scale(x), I32, result=I32))
    before = call_on(executor, program, [1])
    file.write_text("def scale(x): return 30 * x")
    importlib.reload(module)
    try:
        return before + call_on(executor, program, [1])
    finally:
        del sys.modules[name]


def test_workers_follow_a_reload(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.closing(fc.framework.LocalExecutor(workers=1)) as executor:
        assert results_before_and_after_an_edit(executor, tmp_path, "edited") == [2, 30]
