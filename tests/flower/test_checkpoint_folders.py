"""A folder belongs to one Flower run: to one process at a time, and to one set of settings."""

import json
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
from flower.support import OK, client_fn_of, model, virtual

import fedcontract as fc
import fedcontract.flower as fl
from fedcontract.flower.server.strategy import FedAdam, FedAvg
from fedcontract.simulation.checkpoints import Checkpoints

CheckpointError = fc.simulation.CheckpointError


class Near(fl.server.client_proxy.ClientProxy):
    """Adds the config's `lr` in this process, which spares each run its workers."""

    get_properties = get_parameters = evaluate = None

    def fit(self, ins, timeout, group_id):
        (weights,) = fl.common.parameters_to_ndarrays(ins.parameters)
        return fl.common.FitRes(OK, model(weights + np.full(2, ins.config.get("lr", 1))), 1, {})

    def reconnect(self, *_, **__):
        pass


class NearManager(fl.server.SimpleClientManager):
    def sample(self, num_clients, min_num_clients=None, criterion=None):
        return [Near("a"), Near("b")]


class Scaled(FedAvg):
    def __init__(self, scale=1.0, *, num_rounds=0, folder="", share=1.0, **options):
        super().__init__(**options)
        self._factor, self.share = scale, share

    def configure_fit(self, *arguments):
        self.share /= 2
        return super().configure_fit(*arguments)


def strategy_of(kind=FedAvg, *arguments, first=(0.0, 0.0), **options):
    options.setdefault("evaluate_fn", lambda number, arrays, config: (arrays[0].item(0), {}))
    return kind(*arguments, initial_parameters=model(first), fraction_evaluate=0, **options)


def losses(folder, rounds, strategy, allow_changes=(), count=2, client_fn=None):
    config = fl.server.ServerConfig(rounds, checkpoint_dir=folder, allow_changes=allow_changes)
    options = {} if client_fn else {"client_manager": NearManager()}
    history = virtual(client_fn or client_fn_of(None), count, config, strategy, **options)
    return [loss for _, loss in history.losses_centralized]


def sending(config):
    return strategy_of(on_fit_config_fn=lambda number: config)


@pytest.mark.parametrize(
    ("first", "second", "difference"),
    [
        (strategy_of(FedAdam), strategy_of(FedAdam, eta=0.5), "strategy.eta is 0.1 there and 0.5"),
        (strategy_of(), strategy_of(fraction_fit=0.5), "strategy.fraction_fit is 1.0 there"),
        (strategy_of(Scaled), strategy_of(Scaled, 2.0), "strategy.scale is 1.0 there and 2.0"),
        (sending({"lr": 1}), sending({"lr": 2}), r"\[round 1\].lr is 1 there and 2 here"),
        (sending({"lr": 1}), strategy_of(), "lr is 1 there and None here"),
        (sending({"w": np.ones(2)}), sending({"w": np.zeros(2)}), "w is not the same"),
        (
            strategy_of(on_fit_config_fn=lambda number: {"lr": 0.5 ** (number - 1)}),
            strategy_of(on_fit_config_fn=lambda number: {"lr": 0.9 ** (number - 1)}),
            r"\[round 2\].lr is 0.5 there and 0.9 here",
        ),
    ],
)
def test_other_settings_are_named_and_may_be_allowed(tmp_path, first, second, difference):
    done = losses(tmp_path, 2, first)
    with pytest.raises(CheckpointError, match=difference) as raised:
        losses(tmp_path, 2, second)
    name = "strategy" if difference.startswith("strategy") else "on_fit_config_fn"
    assert f"allow_changes=['{name}']" in str(raised.value)
    assert losses(tmp_path, 3, second, [name])[:3] == done
    assert len(losses(tmp_path, 4, second)) == 5


def test_other_clients_are_named_and_a_mended_one_carries_on_if_allowed(tmp_path):
    def adding(rate, breaks_at=lambda weight: False):
        def fit(number, arrays, config, state):
            assert not breaks_at(arrays[0][0])
            return [arrays[0] + rate], 1, {}

        return client_fn_of(fit)

    with pytest.raises(fc.framework.ClientError):
        losses(tmp_path, 2, strategy_of(), client_fn=adding(1.0, lambda weight: weight == 1))
    with pytest.raises(CheckpointError, match=r"num_clients is 2 there and 3 here.\n.*rate is 1.0"):
        losses(tmp_path, 2, strategy_of(), count=3, client_fn=adding(2.0))
    mended = {"strategy": strategy_of(first=(5.0, 5.0)), "client_fn": adding(1.0)}
    with pytest.raises(CheckpointError, match=r"client_fn.code"):
        losses(tmp_path, 2, **mended)
    assert losses(tmp_path, 2, allow_changes=["client_fn"], **mended) == [0, 1, 2]


def test_other_run_config_is_named(tmp_path):
    def start(rounds, rate):
        config = fl.server.ServerConfig(rounds, checkpoint_dir=tmp_path)
        parts = fl.server.ServerAppComponents(
            config=config, strategy=strategy_of(), client_manager=NearManager()
        )
        apps = fl.server.ServerApp(server_fn=lambda _: parts), fl.client.ClientApp(print)
        run_config = {"num-server-rounds": rounds, "lr": rate}
        return fl.simulation.run_simulation(*apps, 2, run_config=run_config).losses_centralized

    assert [len(start(rounds, 0.1)) for rounds in (1, 2)] == [2, 3]
    with pytest.raises(CheckpointError, match=r"run_config.lr is 0.1 there and 0.2 here"):
        start(2, 0.2)


def stretched(total_rounds):
    return strategy_of(on_fit_config_fn=lambda number: {"lr": 1, "done": number / total_rounds})


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda n: strategy_of(Scaled, num_rounds=n, folder=f"runs/{n}"), [0, 1, 2, 3]),
        (lambda n: strategy_of(first=(n - 2.0, 0.0), inplace=n == 2), [0, 1, 2, 3]),
        (lambda n: strategy_of(first=[7.0]), [7, 8, 9, 10]),
        (lambda n, one=strategy_of(Scaled): one, [0, 1, 2, 3]),  # noqa: B008
        (lambda n: strategy_of(on_fit_config_fn=lambda _: {"at": time.time()}), [0, 1, 2, 3]),
        (lambda n: strategy_of(on_fit_config_fn=lambda r: {"lr": n if r > 2 else 1}), [0, 1, 2, 5]),
        (lambda n: sending({"rounds": n}), [0, 1, 2, 3]),
        (stretched, [0, 1, 2, 3]),
    ],
)
def test_same_run_carries_on_with_more_rounds(tmp_path, make, expected):
    losses(tmp_path, 2, make(2))
    assert losses(tmp_path, 3, make(3)) == expected


@pytest.mark.parametrize("first", [(0.0, 0.0), [0.0]])
def test_folder_that_recorded_no_settings_resumes(tmp_path, first, caplog):
    losses(tmp_path, 1, strategy_of(first=first))
    with zipfile.ZipFile(path := tmp_path / "round-000001.ckpt") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(entries["manifest.json"])
    del manifest["settings"]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (entries | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
    assert losses(tmp_path, 2, strategy_of(first=first)) == [0, 1, 2]
    assert "recorded few settings" in caplog.text


def test_unknown_change_is_refused():
    with pytest.raises(ValueError, match="names from strategy"):
        fl.server.ServerConfig(allow_changes=["eta"])


HOLDER = """
import sys
import numpy as np
import fedcontract.flower as fl

class Client(fl.client.NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + 10], 1, {}

def evaluate(number, arrays, config):
    if number == 2:
        print("waiting", flush=True)
        sys.stdin.read()
    return arrays[0].item(0), {}

fl.simulation.start_simulation(
    client_fn=lambda context: Client(),
    num_clients=2,
    ray_init_args={"num_cpus": 1},
    config=fl.server.ServerConfig(3, checkpoint_dir=sys.argv[1]),
    strategy=fl.server.strategy.FedAvg(
        initial_parameters=fl.common.ndarrays_to_parameters([np.zeros(2)]),
        fraction_evaluate=0,
        evaluate_fn=evaluate,
    ),
)
"""


def test_folder_is_locked_until_its_run_is_killed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        try:
            assert holder.stdout.readline() == "waiting\n"
            with pytest.raises(CheckpointError, match="in use by another run"):
                losses(tmp_path, 3, strategy_of())
        finally:
            holder.kill()
    assert losses(tmp_path, 3, strategy_of(), ["client_fn"]) == [0, 10, 11, 12]


def test_interrupted_run_frees_its_folder(tmp_path):
    def interrupt(number, arrays, config):
        if number == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as still_held:
        losses(tmp_path, 3, strategy_of(evaluate_fn=interrupt))
    assert losses(tmp_path, 3, strategy_of()) == [2, 3] and still_held.traceback


def test_streamed_checkpoint_is_one_of_the_ordinary_format(tmp_path):
    joined = fc.to_type(
        {
            "data": fc.TensorType(np.uint8, [None]),
            "sizes": fc.TensorType(np.int64, [None]),
            "tensor_count": np.int64,
        }
    )
    server = fc.to_type(dict.fromkeys(["model", "strategy", "history"], joined))
    losses(tmp_path / "streamed", 1, strategy_of(FedAdam))
    (tmp_path / "whole").mkdir()
    snapshot = Checkpoints(tmp_path / "streamed", server, joined).load()
    Checkpoints(tmp_path / "whole", server, joined).save(snapshot)
    resumed, unbroken = (losses(tmp_path / x, 2, strategy_of(FedAdam)) for x in ("whole", "new"))
    assert resumed == unbroken
