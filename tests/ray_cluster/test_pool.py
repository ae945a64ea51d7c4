"""Budgets, the size of the pool, and what is and is not tried again."""

import gc
import importlib.util
import os
import random
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import frozen_run
import numpy as np
import psutil
import pytest
import ray
from engine import linear_backend
from python_leaves.test_reloads import results_before_and_after_an_edit

import fedcontract as fc
from fedcontract.executors import code_cache
from ray_cluster.support import (
    clients,
    each,
    is_first,
    meet,
    on,
    on_ray,
    summed,
    this_node,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(scope="module")
def light(_nodes):
    """An executor whose actors never import TensorFlow, and so are cheap to lose."""
    with on_ray({"memory": 2**30}) as executor:
        yield executor


def noisy_sum(wait):
    """A sum of floats that shows any change in the order of its terms, their seeds or `hash`."""

    def draw(n):
        wait(n)
        return np.random.normal(hash(str(n)) % 5, size=50) * 10.0 ** (n % 7)

    return summed(draw, result=fc.TensorType(np.float32, [50]))


def test_one_or_four_workers_give_the_local_bits(tmp_path):
    def shuffle(n):
        if meeting.exists():
            meet(meeting, 4)
        time.sleep(random.SystemRandom().uniform(0, 0.001))

    meeting, total, results = tmp_path / "meeting", noisy_sum(shuffle), []
    cohorts = [list(range(size)) for size in (1000, 101, 37)]

    def run(executor):
        with on(executor, seed=3):
            results.append([total(cohort).tobytes() for cohort in cohorts])

    run(fc.framework.LocalExecutor(workers=1))
    with on_ray({"GPU": 1}) as one:
        run(one)
    meeting.mkdir()
    with on_ray({"slot": 1}) as four:
        run(four)
    assert results[0] == results[1] == results[2]
    assert len(list(meeting.iterdir())) == 4


@pytest.mark.parametrize("size", [37, 100, 170])
def test_quick_stage_in_pieces_that_straddle_subtrees_gives_the_local_bits(
    light, size, monkeypatch
):
    """From its second call, a stage this quick is cut in two: at 19, 50 and 85 chunks."""
    monkeypatch.setattr("fedcontract.executors.ray.dispatch._QUICK_SECONDS", 3600)
    total, results = noisy_sum(lambda n: None), []
    for executor in (light, fc.framework.LocalExecutor(workers=1)):
        with on(executor, seed=3):
            results.append([total(list(range(size))).tobytes() for _ in range(2)])
    assert results[0] == results[1]


def test_budgets_are_held_and_the_servers_share_runs_no_client(tmp_path):
    def report(n):
        meet(tmp_path, 3)
        held = ray.get_runtime_context().get_assigned_resources()
        return os.getpid(), held["GPU"], os.environ["CUDA_VISIBLE_DEVICES"]

    clients_report = each(report, result=(np.int64, np.float64, np.str_))
    server_report = fc.python_computation(
        lambda: ray.get_runtime_context().get_assigned_resources()["GPU"], result=np.float64
    )
    with on_ray({"GPU": 0.25}, server_resources={"GPU": 0.2}):
        pids, shares, devices = map(set, zip(*clients_report(list(range(64))), strict=True))
        assert server_report() == 0.2
        assert ray.available_resources()["GPU"] < 0.25
    assert (len(pids), shares, devices) == (3, {0.25}, {b"0"})
    assert not [pid for pid in pids if is_running(pid)]
    assert ray.is_initialized()


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"client_resources": {"CPU": 2}}, ValueError, "No node can meet client_resources"),
        ({"client_resources": {"memory": 2**31}}, ValueError, "nodes have .*'memory'"),
        ({"server_resources": {"TPU": 1}}, ValueError, "No node can meet server_resources"),
        ({"client_resources": {"GPU": 1}, "server_resources": {"GPU": 0.5}}, ValueError, "no room"),
        ({"client_resources": {"num_cpus": 1}}, ValueError, 'Write resources as {"CPU"'),
        ({"client_resources": {"CPU": 0}}, ValueError, "asks for nothing"),
        ({"client_resources": {"CPU": -1}}, ValueError, "at least 0.0001"),
        ({"client_resources": {"CPU": float("nan")}}, ValueError, "finite"),
        ({"client_resources": {"GPU": 1.5}}, ValueError, "whole number"),
        ({"client_resources": {"memory": "2G"}}, TypeError, "'memory': '2G'"),
        ({"server_resources": 2}, TypeError, "Expected a dict"),
        ({"start_timeout": 0}, ValueError, "start_timeout"),
    ],
)
def test_impossible_budget_is_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        fc.backends.ray.RayFederatedExecutor(**options)


def test_resources_that_others_hold_end_in_an_error_and_not_a_hang(light):
    with on(light):
        assert summed(lambda n: n)([1, 2]) == 3
    with (
        on_ray(server_resources={"memory": 2**30}, start_timeout=0.5),
        pytest.raises(TimeoutError, match="No Ray actor with the server's"),
    ):
        summed(lambda n: n)([1, 2])


def test_clients_exception_is_not_retried_and_keeps_its_type_and_traceback(light, tmp_path):
    def inspect_reading(n):
        with (tmp_path / "calls").open("a") as calls:
            calls.write("x")
        return {1: 1}[int(n)]

    with on(light), pytest.raises(fc.framework.ClientError, match="'south'") as caught:
        summed(inspect_reading)({"north": 1, "south": 2, "east": 1})
    assert (tmp_path / "calls").read_text() == "xxx"
    assert isinstance(caught.value.__cause__, KeyError)
    assert "in inspect_reading" in "".join(traceback.format_exception(caught.value))


def test_lost_worker_is_replaced_and_the_bits_are_the_same(light, tmp_path, caplog):
    def crash_once(n):
        if n == 90 and is_first(tmp_path / "crashed"):
            os._exit(1)

    total, cohort = noisy_sum(crash_once), list(range(100))
    with on(light, seed=0):
        survived = total(cohort)
    assert "A Ray worker was lost" in caplog.text
    with on(fc.framework.LocalExecutor(workers=1), seed=0):
        assert survived.tobytes() == total(cohort).tobytes()


def test_lost_server_and_outputs_lost_between_stages_are_made_again(light, tmp_path, caplog):
    own = each(lambda n: (n * n, os.getpid()), result=(np.int32, np.int64))

    @fc.python_computation(np.int64, result=np.int32)
    def sabotage(worker):
        if is_first(tmp_path / "server"):
            os._exit(1)
        if is_first(tmp_path / "worker"):
            psutil.Process(int(worker)).kill()
        return 1

    @fc.federated_computation(clients(np.int32))
    def two_stages(values):
        squares, pids = own(values)
        one = fc.federated_broadcast(fc.federated_map(sabotage, fc.federated_max(pids)))
        return fc.federated_sum(fc.federated_map(lambda a, b: a + b, (squares, one)))

    with on(light):
        assert two_stages(list(range(20))) == sum(n * n + 1 for n in range(20))
    assert caplog.text.count("A call on Ray runs again") == 2


@pytest.fixture
def stored(monkeypatch):
    """The id of each array of 1 MiB or more that this process puts in the object store."""
    large, put = [], ray.put

    def counting(value):
        reference = put(value)
        if getattr(value, "nbytes", 0) >= 2**20:
            large.append(reference.hex().encode())
        return reference

    monkeypatch.setattr(ray, "put", counting)
    return large


def test_frozen_array_is_stored_once_and_outlives_a_worker(light, stored, tmp_path, caplog):
    def crash_once():
        if (tmp_path / "now").exists() and is_first(tmp_path / "crashed"):
            os._exit(1)
        return 0

    next_round, table = frozen_run.lookup(crash_once), frozen_run.table_of(2)
    with on(light):
        for _ in range(3):
            table, total, _ = next_round(table, range(4))
            assert (total, len(stored)) == (8, 1)
            (tmp_path / "now").touch()
        assert "A Ray worker was lost" in caplog.text


def test_frozen_arrays_that_change_leave_the_store(light, stored):
    next_round = frozen_run.lookup()
    with on(light):
        for value in (6, 7, 8):
            assert next_round(frozen_run.table_of(value), range(4))[1] == 4 * value
    counts = ray._private.worker.global_worker.core_worker.get_all_reference_counts
    wait_until(lambda: [x in counts() for x in stored] == [False, False, True])


def test_frozen_constant_stays_here_and_is_stored_once_for_the_server(light, stored):
    with on(light):
        table = frozen_run.lookup()(frozen_run.table_of(5), [0])[0]
        tensor = fc.TensorType(np.float32, table.shape)
        greatest = fc.python_computation(lambda x: x.max(), tensor, result=np.float32)
        initialize = fc.federated_computation(lambda: (table, greatest(table)))
        for _ in range(2):
            found, value = initialize()
            assert (found is table, value, len(stored)) == (True, 5, 1)


def test_client_that_always_kills_its_worker_is_named(light):
    with on(light):
        with pytest.raises(RuntimeError, match=r"workers in turn died .* client 'poison'"):
            summed(lambda n: os._exit(1))({"poison": 0})
        assert summed(lambda n: n)([1, 2]) == 3


def test_pool_follows_a_node_that_joins_in_mid_stage(cluster, light, tmp_path):
    """The stage starts with one worker, whose clients wait until there are two."""

    def node_after_meeting(n):
        meet(tmp_path, 2)
        return this_node()

    def call():
        with on(light):
            return each(node_after_meeting, result=np.str_)(list(range(4)))

    cluster.kill_other()
    with ThreadPoolExecutor(1) as thread:
        nodes = thread.submit(call)
        wait_until(lambda: any(tmp_path.iterdir()))
        cluster.restore_other()
    assert {node.decode() for node in nodes.result()} == {
        cluster.head.node_id,
        cluster.other.node_id,
    }


def test_state_follows_its_client_from_worker_to_worker(light, tmp_path):
    def visit(name, diary):
        meet(tmp_path, 2)
        return diary + name, os.getpid()

    leaf = fc.python_computation(visit, np.str_, np.str_, result=(np.str_, np.int64))
    step = fc.federated_computation(
        lambda names, diaries: fc.federated_map(leaf, (names, diaries)), *[clients(np.str_)] * 2
    )
    diaries, workers = dict.fromkeys("abc", b""), set()
    with on(light):
        for cohort in ("ab", "ba", "ca"):
            for path in tmp_path.iterdir():
                path.unlink()
            visited = step({x: x for x in cohort}, {x: diaries[x] for x in cohort})
            diaries |= {x: diary for x, (diary, _) in visited.items()}
            workers.add(visited["a"][1])
    assert diaries == {"a": b"aaa", "b": b"bb", "c": b"c"}
    assert len(workers) == 2


def test_function_sees_its_variables_as_they_are_at_each_call(light):
    settings = {"factor": 2}
    scale = fc.python_computation(lambda n: n * settings["factor"], np.int32, result=np.int32)
    twice = fc.federated_computation(
        lambda x: fc.federated_map(scale, fc.federated_sum(fc.federated_map(scale, x))),
        clients(np.int32),
    )
    with on(light):
        assert twice([1, 1]) == 8
        settings["factor"] = 3
        assert twice([1, 1]) == 18


def test_class_of_a_module_that_was_loaded_from_its_path_goes_along(light, tmp_path, monkeypatch):
    path = tmp_path / "records.py"
    path.write_text("import typing\nclass Row(typing.NamedTuple):\n    x: object\n")
    spec = importlib.util.spec_from_file_location("records_by_path", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    rows = clients(fc.SequenceType(module.Row(np.int32)))
    lengths = fc.federated_computation(lambda data: fc.sequence_length(data), rows)
    with on(light):
        assert lengths([[module.Row(1)] * 2, []]) == [2, 0]


def test_kind_of_leaf_from_outside_goes_along(light):
    with on(light):
        assert (
            linear_backend.contract(linear_backend.registered("on_ray"))(linear_backend.DATA) == 8
        )


def test_function_that_cannot_travel_is_named_with_its_variable(light):
    lock = threading.Lock()
    with on(light), pytest.raises(TypeError, match=r"cannot be sent .* uses 'lock'"):
        summed(lambda n: n + lock.locked())([1])


def test_driver_gets_no_more_for_a_larger_cohort_and_stores_a_broadcast_once(light, monkeypatch):
    model = fc.TensorType(np.float32, [50_000])

    @fc.federated_computation(fc.FederatedType(model, fc.SERVER), clients(np.float32))
    def spread(weights, scales):
        """Two stages, with a model for each client kept between them."""
        own = fc.federated_map(lambda w, x: w * x, (fc.federated_broadcast(weights), scales))
        least = fc.federated_broadcast(fc.federated_min(own))
        return fc.federated_sum(fc.federated_map(lambda a, b: a - b, (own, least)))

    def counting(name, measured):
        original = getattr(ray, name)

        def counted(argument, **options):
            result = original(argument, **options)
            sizes[name] += len(cloudpickle.dumps(measured(argument, result)))
            return result

        monkeypatch.setattr(ray, name, counted)

    weights = np.ones(50_000, np.float32)
    with on(light):
        spread(weights, [1.0])  # The first call also stores the plan.
        counting("get", lambda argument, result: result)
        counting("put", lambda argument, result: argument)
        for size in (20, 500):
            sizes = {"get": 0, "put": 0}
            assert spread(weights, np.arange(size, dtype=np.float32))[0] == sum(range(size))
            assert {name: n // weights.nbytes for name, n in sizes.items()} == {"get": 2, "put": 2}


def test_constants_and_small_arithmetic_cost_no_call_on_ray(light, monkeypatch):
    @fc.federated_computation(fc.FederatedType(np.int32, fc.SERVER))
    def labelled(n):
        return fc.federated_value("next", fc.SERVER), fc.federated_map(lambda x: x + 1, n)

    monkeypatch.setattr(ray, "get", lambda *_, **__: pytest.fail("Ray was asked."))
    with on(light):
        assert labelled(1) == (b"next", 2)


def test_driver_packs_fixed_code_once_and_keeps_no_copy_of_it(light, monkeypatch):
    pack, made = code_cache.pack, []

    def noting(code):
        made.append(weakref.ref(packed := pack(code)))
        return packed

    monkeypatch.setattr(code_cache, "pack", noting)
    total = fc.federated_computation(fc.federated_sum, fc.FederatedType(np.float32, fc.CLIENTS))
    with on(light):
        assert total([1.0, 2.0]) == 3
        count = len(made)
        assert total([3.0, 4.0]) == 7
    gc.collect()
    assert len(made) == count > 0
    assert all(packed() is None for packed in made)


def test_actors_follow_a_reload(light, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert results_before_and_after_an_edit(light, tmp_path, "edited_for_ray") == [2, 30]


def test_closed_executor_says_so():
    with on_ray() as executor:
        executor.close()
        with pytest.raises(RuntimeError, match="is closed"):
            summed(lambda n: n)([1])
