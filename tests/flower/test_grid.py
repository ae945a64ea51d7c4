"""The grid of a simulation: replies, lost workers, timeouts and nodes that do not exist."""

import ctypes
import gc
import itertools
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from clocks import Clock
from deploy.support import eventually

from fedcontract.flower import fleet, fleet_grid
from fedcontract.flower.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.serverapp import ServerApp
from fedcontract.flower.simulation import run_simulation, virtual

pytestmark = pytest.mark.usefixtures("warm_workers")


def client_app():
    """Does as its config says, counts its messages, and returns the arrays plus its number."""
    app = ClientApp()

    @app.query()
    def obey(message, context):
        config, state = message.content["config"], context.state
        state["count"] = state.get("count", 0) + 1
        time.sleep(config.get("sleep", 0))
        if "exit" in config:
            os._exit(config["exit"])
        if "crash" in config:
            ctypes.string_at(0)
        if "lose" in config:  # As if the disk were full when the reply is written.
            (folder,) = Path(config["lose"]).iterdir()
            folder.rename(folder.with_name("lost"))
        if "raise" in config:
            raise OSError(config["raise"])
        arrays = [x + context.node_id for x in message.content["arrays"].to_numpy_ndarrays()]
        metrics = MetricRecord({"count": state["count"], "draw": random.random()})
        content = RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics})
        return Message(content, reply_to=message)

    return app


def ask(node, arrays=None, ttl=None, **config):
    content = RecordDict({"config": ConfigRecord(config), "arrays": arrays or ArrayRecord()})
    return Message(content, node, "query", ttl=ttl)


def on_grid(main, nodes=3, workers=1, app=None, **options):
    """What `main(grid)` returns in a simulation."""
    server, results = ServerApp(), []
    server.main()(lambda grid, context: results.append(main(grid)))
    backend = {"init-args": {"num-cpus": workers}}
    run_simulation(server, app or client_app(), nodes, backend_config=backend, **options)
    return results.pop()


def counts(replies):
    return {x.metadata.src_node_id: x.content["metrics"]["count"] for x in replies}


def test_node_that_kills_its_worker_or_raises_is_one_failed_node():
    def main(grid):
        orders = [ask(0), ask(1, exit=7), ask(2, **{"raise": "no disk"}), ask(3)]
        return grid.send_and_receive(orders), grid.send_and_receive(map(ask, range(4)))

    (first, died, raised, last), again = on_grid(main, nodes=4)
    assert counts([first, last]) == {0: 1, 3: 1} and counts(again) == {0: 2, 1: 1, 2: 1, 3: 2}
    assert (died.error.code, died.error.failure.client_id) == (8, "1")
    assert "exited with code 7" in died.error.reason
    assert (raised.error.code, raised.metadata.src_node_id) == (2, 2)
    assert "Node 2 failed. OSError: no disk" in raised.error.reason
    assert "raise OSError(config" in raised.error.failure.traceback


@pytest.mark.skipif(sys.platform == "win32", reason="There the crash is an OSError.")
def test_crash_shows_the_apps_line_and_a_disk_error_is_no_nodes_failure(monkeypatch, tmp_path):
    def main(grid):
        (crashed,) = grid.send_and_receive([ask(0, crash=True)])
        assert "SIGSEGV" in crashed.error.reason and " in obey" in crashed.error.reason
        grid.send_and_receive([ask(1, ArrayRecord([np.zeros(2**14)]), lose=str(tmp_path))])

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(OSError, match=r"Cannot keep large arrays in .*fedcontract-nodes.*TMPDIR"):
        on_grid(main)


def test_state_counts_only_if_its_reply_does(monkeypatch):
    def main(grid):
        first = grid.send_and_receive([ask(0)])
        (expired,) = grid.send_and_receive([ask(0, ttl=0.05, sleep=0.1)])
        return counts(first), expired.error.code, counts(grid.send_and_receive([ask(0)]))

    monkeypatch.setattr(fleet.Fleet, "_watch", lambda self: None)  # The reply is there first.
    assert on_grid(main) == ({0: 1}, 3, {0: 2})


def test_one_node_takes_its_messages_in_turn_and_each_reply_is_pulled_once(caplog):
    def main(grid):
        ids = grid.push_messages([ask(0, sleep=0.1), ask(0), ask(99)]) + grid.push_messages(
            [ask(0)]
        )
        replies = []
        while len(replies) < 3:
            replies += grid.pull_messages(ids[len(replies) :])
            time.sleep(0.01)
        assert [x.metadata.reply_to_message_id for x in replies] == ids
        assert [x.error.code for x in grid.pull_messages(ids)] == [3, 3, 3]
        return [x.content["metrics"] for x in replies]

    metrics = on_grid(main, workers=2)
    assert [x["count"] for x in metrics] == [1, 2, 3] and len({x["draw"] for x in metrics}) == 3
    assert "there is no node 99" in caplog.text


def test_node_that_hangs_costs_only_its_own_reply(monkeypatch):
    def main(grid):
        grid.send_and_receive([ask(0), ask(1)])  # Both workers start.
        in_time = grid.send_and_receive([ask(0, sleep=3600), ask(1), ask(2)], timeout=300)
        expired, other = grid.send_and_receive([ask(0, ttl=300, sleep=3600), ask(1, ttl=300)])
        monkeypatch.setattr(virtual, "_GRACE_SECONDS", 0)
        return counts(in_time), expired.error.code, counts([other, *grid.stream([ask(0)])])

    def settle(future, outcome):
        """Each time limit passes with the last reply that can come."""
        fleet.settle(future, outcome)
        if future.call.method == "message" and next(replies) in (4, 5):
            clock.advance(301)

    clock, replies = Clock(monkeypatch, fleet, fleet_grid), itertools.count(1)
    monkeypatch.setattr(virtual, "settle", settle)
    monkeypatch.setattr(virtual, "_GRACE_SECONDS", 600)
    assert on_grid(main, workers=2) == ({1: 2, 2: 1}, 3, {0: 2, 1: 3})


def assert_emptied(folder):
    """A thread of the run may hold on to its files for a moment longer."""
    eventually(lambda: gc.collect() >= 0 and not any(folder.iterdir()))


def test_files_of_a_stream_are_few_and_go_with_their_arrays(monkeypatch, tmp_path):
    def main(grid):
        model, most = ArrayRecord([np.zeros(2**14)]), 0
        for reply in grid.stream(ask(node, model) for node in range(40)):
            assert reply.content["arrays"]["0"].numpy()[-1] == reply.metadata.src_node_id
            eventually(lambda most=most: most or len(list(tmp_path.glob("*/*"))) >= 4)
            time.sleep(0.01)  # Unchecked, the workers would run ahead meanwhile.
            most = max(most, len(list(tmp_path.glob("*/*"))))
        return most, reply

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(fleet, "_WAITING_BYTES", 2**17)
    most, last = on_grid(main, nodes=40)
    assert 4 <= most <= 12 and last.content["arrays"]["0"].numpy()[0] == 39
    del last
    assert_emptied(tmp_path)


KILLED = """
import os
import fedcontract.flower as fl
server = fl.serverapp.ServerApp()
server.main()(lambda grid, context: os._exit(9))
fl.simulation.run_simulation(server, fl.clientapp.ClientApp(), 1)
"""


def test_folder_of_a_killed_run_is_removed_and_that_of_a_live_one_is_not(monkeypatch, tmp_path):
    def main(grid):
        (own,) = tmp_path.iterdir()
        killed = subprocess.run([sys.executable, "-c", KILLED])
        assert killed.returncode == 9 and own.exists() and len(list(tmp_path.iterdir())) == 2

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    on_grid(main)
    on_grid(lambda grid: None)
    assert_emptied(tmp_path)


def test_waiting_for_nodes_that_do_not_exist_is_an_error(monkeypatch):
    def poll(grid):
        while len(grid.get_node_ids()) < 4:
            time.sleep(0.01)

    monkeypatch.setattr(fleet_grid, "_LONG_SECONDS", 0.1)
    with pytest.raises(ValueError, match="keeps waiting for more nodes, but the simulation has 3"):
        on_grid(poll)
    with pytest.raises(ValueError, match="waits for 4 nodes, but the run has 3"):
        on_grid(lambda grid: grid.wait_for_nodes(4))


def test_variable_that_cannot_reach_a_worker_is_named():
    app, lock = ClientApp(), threading.Lock()
    app.query()(lambda message, context: lock)
    with pytest.raises(TypeError, match="which uses 'lock'"):
        on_grid(lambda grid: grid.send_and_receive([ask(0)]), app=app)


def test_lifespan_surrounds_main_even_if_that_raises():
    server, steps = ServerApp(), []

    @server.lifespan()
    def lifespan(context):
        steps.append(context.run_config["name"])
        yield
        steps.append("after")

    server.main()(lambda grid, context: steps.append(grid.run.run_id == context.run_id) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_simulation(server, client_app(), 1, run_config={"name": "before"})
    assert steps == ["before", True, "after"]
