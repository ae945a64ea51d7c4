"""`fedcontract flower run`, as a user types it."""

import contextlib
import gzip
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from flower.folders import SERVER, app_folder, files_in

COMMAND = [sys.executable, "-m", "fedcontract", "flower", "run"]
ONE_WORKER = ["--federation-config", "init-args-num-cpus=1"]
QUICKSTART = Path(__file__).parents[2] / "examples" / "flower_quickstart"


def run(*arguments, **options):
    command = [*COMMAND, *arguments, *ONE_WORKER]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, **options)


def test_flwr_is_ours_in_each_process_of_the_run_and_the_folder_stays_as_it_was(tmp_path):
    say = """
    import concurrent.futures, multiprocessing, subprocess
    from tally import helper

    if node == 0:
        os._exit(3)  # The next node gets a new worker.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        in_child = pool.submit(helper.package).result()
    other = [sys.executable, "-I", "-c", "import os; print(sorted(os.environ.values()))"]
    is_leaked = "the app" in subprocess.run(other, capture_output=True, text=True).stdout
    return helper.package(), in_child, is_leaked, context.run_config["name"], os.getcwd()
    """
    helper = "import flwr.app\ndef package(): return flwr.app.__name__"
    folder = app_folder(tmp_path, say, helper=helper)
    (real := tmp_path / "installed" / "flwr").mkdir(parents=True)
    (real / "__init__.py").write_text("raise SystemExit('The real Flower was imported.')")
    path = os.pathsep.join(filter(None, [str(real.parent), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""}
    before = files_in(folder)

    done = run("the app", "--stream", "-c", "rounds=1", "-c", "name=b", cwd=tmp_path, env=variables)

    assert done.returncode == 0, done.stderr
    ours = "fedcontract.flower.app"
    assert "exited with code 3" in done.stdout
    assert done.stdout.splitlines()[-1] == str((ours, ours, False, "b", str(tmp_path)))
    assert files_in(folder) == before


def test_a_classic_app_resumes_and_refuses_another_run_config(tmp_path):
    server = """
    import flwr as fl, numpy as np

    def server_fn(context):
        strategy = fl.server.strategy.FedAvg(
            initial_parameters=fl.common.ndarrays_to_parameters([np.zeros(1)]),
            fraction_evaluate=0,
            evaluate_fn=lambda number, arrays, config: print(number, arrays[0].item()),
        )
        config = fl.server.ServerConfig(context.run_config["rounds"])
        return fl.server.ServerAppComponents(strategy=strategy, config=config)

    app = fl.server.ServerApp(server_fn=server_fn)
    """
    client = """
    import flwr as fl

    def client_fn(context):
        class Client(fl.client.NumPyClient):
            def fit(self, parameters, config):
                step = context.node_config["partition-id"] * context.run_config["lr"]
                return [parameters[0] + step], 1, {}

        return Client().to_client()

    app = fl.client.ClientApp(client_fn)
    """
    folder = app_folder(tmp_path, server=server, client=client)
    flags = ["--nodes", "3", "--checkpoint-dir", tmp_path / "saved", "-c"]
    assert run(*flags, "rounds=1 lr=1", cwd=folder).stdout == "0 0.0\n1 1.0\n"
    refused = run(*flags, "lr=2", cwd=folder)
    assert refused.returncode == 1
    assert "run_config.lr is 1 there and 2 here" in refused.stderr
    assert "--allow-changes" in refused.stderr and "Traceback" not in refused.stderr
    assert run(*flags, "lr=2", "--allow-changes", "run_config", cwd=folder).stdout == "2 3.0\n"


@pytest.mark.parametrize(
    ("modules", "shown"),
    [
        ({"server": SERVER + "    int('x')"}, 'server.py", line 13, in main'),
        ({"client": "\ndef broken(:"}, 'client.py", line 2'),
    ],
)
def test_an_apps_error_shows_its_own_line_first_and_fails_the_command(tmp_path, modules, shown):
    done = run(app_folder(tmp_path, **modules))
    assert done.returncode == 1
    assert next(line for line in done.stderr.splitlines() if "File" in line).endswith(shown)


def test_a_seed_repeats_what_nodes_draw(tmp_path):
    folder = app_folder(tmp_path, "import random\nreturn random.random()")
    first, second = (run(folder, "--seed", "7").stdout.split() for _ in range(2))
    assert first == second and len(set(first)) == 4


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGINT to send.")
def test_ctrl_c_ends_a_busy_worker(tmp_path, request):
    # A shell starts a background job with the signal ignored, and the command would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    folder = app_folder(tmp_path, "print(os.getpid())\ntime.sleep(600)")
    command = [sys.executable, "-u", *COMMAND[1:], folder, *ONE_WORKER]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as process,
        contextlib.ExitStack() as end,
    ):
        end.callback(process.kill)
        worker = psutil.Process(int(process.stdout.readline()))
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert not worker.is_running()


def test_the_quickstart_learns_and_saves_its_model(tmp_path):
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 2, (10, 7, 7)).repeat(4, 1).repeat(4, 2) * 200
    for split, count in (("train", 600), ("t10k", 100)):
        labels = rng.integers(0, 10, count)
        images = patterns[labels] + rng.integers(0, 50, (count, 28, 28))
        for name, header, values in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
            data = gzip.compress(bytes(header) + values.astype(np.uint8).tobytes(), 1)
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(data)

    done = run(QUICKSTART, "-c", "data-dir=. batch-size=16 learning-rate=0.03", cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    history = json.loads((tmp_path / "outputs/history.json").read_text())
    assert history["central"]["0"]["accuracy"] < 0.3 < 0.9 < history["central"]["3"]["accuracy"]
    assert history["evaluate"]["3"]["accuracy"] > 0.9
    assert (tmp_path / "outputs/model.pt").stat().st_size > 4 * 44_426
