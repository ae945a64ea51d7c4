"""Reading an app's folder and its flags, and importing it, all in this process."""

import logging
import os
import pkgutil
import re
import sys
import types

import pytest
from flower.folders import PYPROJECT, app_folder, files_in

import fedcontract.flower as fl
from fedcontract.flower.launch import alias
from fedcontract.flower.launch.federation import Federation
from fedcontract.flower.launch.folder import AppFolder

FEDERATIONS = """
[tool.flwr.federations]
default = "small"
small.options.num-supernodes = 4
sites.address = "example.org:9093"

[tool.flwr.federations.large]
options.num-supernodes = 50
options.backend.client-resources = { num-cpus = 4096, num-gpus = 0.5 }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return AppFolder.read(app_folder(tmp_path_factory.mktemp("app"), tables=FEDERATIONS))


@pytest.mark.parametrize(
    ("arguments", "changed"),
    [
        ([], {}),
        (["""rounds=5 lr=1e-3 name="a b=c" """], {"rounds": 5, "lr": 0.001, "name": "a b=c"}),
        (["model.depth=2", "model.width=3"], {"model.depth": 2, "model.width": 3}),
        (["rounds=5 rounds=6", "lr=2.0", "lr=3"], {"rounds": 6, "lr": 3}),
        (["rounds = 5\n lr =.5 name= b"], {"rounds": 5, "lr": 0.5, "name": "b"}),
        (["'model.depth'=2 is-quick=True"], {"model.depth": 2, "is-quick": True}),
        (["name=second rounds=0.5"], {"name": "second", "rounds": 0.5}),
        (["name=a b  c"], {"name": "a b  c"}),
        (["name=007"], {"name": "007"}),
        (["name="], {"name": ""}),
        (["name=best.toml"], {"name": "best.toml"}),
        ([r"name='C:\new' note=it's"], {"name": r"C:\new", "note": "it's"}),
        (["note=0.5"], {"note": 0.5}),
    ],
)
def test_run_config_is_the_defaults_with_the_changes(folder, arguments, changed):
    defaults = {"rounds": 2, "lr": 0.1, "name": "first", "note": "", "is-quick": False}
    expected = defaults | {"model.depth": 1, "model.width": 8} | changed
    assert repr(folder.run_config(arguments)) == repr(expected)


def test_run_config_from_a_file_and_from_pairs_after_it(folder, tmp_path):
    (file := tmp_path / "lr=2.toml").write_text("lr = 2\r\n[model]\r\ndepth = 3", "utf-8-sig")
    config = folder.run_config([str(file), "lr=4"])
    assert (config["lr"], config["model.depth"], config["model.width"]) == (4, 3, 8)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["round=3"], "There is no key 'round'. Did you mean rounds?"),
        (["is_quick=true"], "Did you mean is-quick?"),
        ({"epochs": 3}, "There is no key 'epochs'"),
        (["rounds=three"], "rounds must be a number, as its default 2 is, but is 'three'"),
        (["rounds=true"], "rounds must be a number"),
        (["rounds='3'"], "rounds must be a number"),
        (["lr=0,5"], "but is '0,5'"),
        (["lr=[1,2]"], "lr must be a number"),
        (["lr=1#2"], "lr must be a number"),
        (["is-quick=1"], "is-quick must be true or false"),
        ({"name": 3}, "name must be text"),
        ({"note": [3]}, "note must be"),
        (["rounds"], "Cannot read 'rounds'"),
        (["lr=1 rounds 3"], "Cannot read 'rounds 3'"),
        (["name=a rounds 3"], "Cannot read 'rounds 3'"),
        (["name= lr=3"], "name has no value"),
        (["name='a"], "Cannot read"),
        (["name='a',lr=3"], "Cannot read"),
        (["name=\u201ca\u201d"], "Cannot read"),
        ([r'name="C:\data"'], "Put text with a backslash in single quotes"),
    ],
)
def test_run_config_that_would_be_misread_is_refused(folder, overrides, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        folder.run_config(overrides)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('name = "tally"', "", "[project] needs a name"),
        ('"1.2"', "1.2", "[project] needs a version"),
        ("clientapp", "client", "[tool.flwr.app.components] needs a clientapp"),
        ("server:app", "server.app", 'serverapp must be like "package.module:app"'),
        ("width = 8", "width = [8]", "model.width"),
        ("lr = 0.1", "lr = 0,1", "at line 16"),
    ],
)
def test_a_fault_in_pyproject_is_named(tmp_path, old, new, message):
    (tmp_path / "pyproject.toml").write_text(PYPROJECT.replace(old, new), encoding="utf-8")
    with pytest.raises(ValueError, match=f"pyproject.toml: .*{re.escape(message)}"):
        AppFolder.read(tmp_path)


def test_nodes_come_from_flags_then_federation_config_then_the_table(folder):
    table = folder.federations
    assert Federation.of({}) == Federation(2, None, {"num_cpus": 1, "num_gpus": 0}, {}, False)
    assert Federation.of({}, "local").num_nodes == 2
    assert Federation.of(table).num_nodes == 4
    for key in ("num-supernodes", "num_supernodes", "options.num-supernodes"):
        assert Federation.of(table, None, [f"{key}=7"]).num_nodes == 7
    assert Federation.of(table, None, ["num-supernodes=7"], {"num-supernodes": 9}).num_nodes == 9
    assert Federation.of(table | {"default": "sites"}, flags={"num-supernodes": 3}).num_nodes == 3
    changes = ["client-resources-num-cpus=2 init-args-num-cpus=4 backend='ray' verbose=true"]
    resources = {"num_cpus": 2, "num_gpus": 0.5}
    assert Federation.of(table, "large", changes) == Federation(
        50, "ray", resources, {"num_cpus": 4}, True
    )
    assert Federation.of(table, "large", ray_address="auto").init_args["address"] == "auto"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("large", "", "Each node asks for 4096 CPUs.*--client-cpus 1"),
        ("sites", "num-supernodes=3", "fedcontract flower serve"),
        ("smal", "", "Did you mean small"),
        (None, "num-supernodes=0", "a whole number from 1 up"),
        (None, "num-supernodes=2.5", "a whole number from 1 up"),
        (None, "num-supernode=2", "Did you mean num-supernodes"),
        (None, "client-resources-num-cpus=nan", "a number from 0 up"),
        (None, "backend=spark", "local or ray"),
        ("large", "backend=local", "no GPUs"),
    ],
)
def test_a_federation_that_cannot_run_says_why(folder, name, changes, message):
    with pytest.raises(ValueError, match=message):
        Federation.of(folder.federations, name, [changes])


def test_each_of_flowers_modules_is_ours_and_the_real_one_comes_back(monkeypatch):
    real, datasets = types.ModuleType("flwr"), types.ModuleType("flwr_datasets")
    monkeypatch.setitem(sys.modules, "flwr", real)
    monkeypatch.setitem(sys.modules, "flwr_datasets", datasets)
    with alias.installed():
        assert pkgutil.resolve_name("flwr") is fl
        assert pkgutil.resolve_name("flwr_datasets") is datasets
        for name in ("app.message", "serverapp.strategy.strategy_utils", "common.logger"):
            module = pkgutil.resolve_name(f"flwr.{name}:")
            assert module is sys.modules[f"fedcontract.flower.{name}"]
            assert module.__spec__.name == f"fedcontract.flower.{name}"
    assert {name: x for name, x in sys.modules.items() if re.match(r"flwr\b", name)} == {
        "flwr": real
    }


def test_flowers_logger_is_ours_for_the_run():
    real = logging.getLogger("flwr")
    with alias.installed():
        assert logging.getLogger("flwr") is fl.common.logger.FLOWER_LOGGER
    assert logging.getLogger("flwr") is real is not fl.common.logger.FLOWER_LOGGER


def test_loading_leaves_nothing_behind_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def state():
        lists = map(list, (sys.path, sys.meta_path, sys.path_hooks))
        return *lists, dict(os.environ), files_in(tmp_path), "tally" in sys.modules

    folders = [AppFolder.read(app_folder(tmp_path / x, f"return {x!r}")) for x in "ab"]
    before = state()
    for folder, said in zip(folders, "ab", strict=True):
        with folder.imported():
            assert isinstance(folder.load_server_app(), fl.serverapp.ServerApp)
            assert isinstance(folder.load_client_app(), fl.clientapp.ClientApp)
            assert sys.modules["tally.client"].say(0, None) == said
        assert state() == before


def test_package_may_lie_in_src(tmp_path):
    path = app_folder(tmp_path)
    (path / "src").mkdir()
    (path / "tally").rename(path / "src" / "tally")
    with (folder := AppFolder.read(path)).imported():
        assert isinstance(folder.load_client_app(), fl.clientapp.ClientApp)
    assert "tally" not in sys.modules and str(path / "src") not in sys.path


@pytest.mark.parametrize(
    ("server", "kind", "message"),
    [
        ("import abacus", ImportError, "No module named 'abacus'. Install .* lists abacus>=3.$"),
        ("import flwr.superlink.db", ImportError, "flwr.superlink is not offered"),
        ("import tally.typo", ImportError, "^No module named 'tally.typo'$"),
        ("", ImportError, "names tally.server:app, but .* has no app"),
        ("from tally.client import app", TypeError, "Expected a ServerApp as tally.server:app"),
        (None, ImportError, "names the module tally.server, which is not in"),
    ],
)
def test_an_app_that_cannot_be_loaded_says_why(tmp_path, server, kind, message):
    folder = AppFolder.read(app_folder(tmp_path, server=server or ""))
    if server is None:
        (folder.path / "tally/server.py").unlink()
    with folder.imported(), pytest.raises(kind, match=message):
        folder.load_server_app()
