"""A forked process runs what it can, refuses the rest at once, and leaves its parent alone."""

import json
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")

PRELUDE = '''
import gc, json, multiprocessing, os, subprocess, sys, time
import numpy as np
import fedcontract as fc

forking = multiprocessing.get_context("fork")
NUMBERS = fc.FederatedType(np.int32, fc.CLIENTS)
total = fc.federated_computation(fc.federated_sum, NUMBERS)


def at_clients(leaf):
    return fc.federated_computation(lambda x: fc.federated_map(leaf, x), NUMBERS)


def in_a_child(*jobs):
    """What each job returns in one forked process, or its error."""
    ours, theirs = forking.Pipe()

    def run():
        for job in jobs:
            try:
                theirs.send(np.asarray(job()).tolist())
            except RuntimeError as error:
                theirs.send(str(error))

    child = forking.Process(target=run, daemon=True)
    child.start()
    answers = [ours.recv() if ours.poll(60) else sys.exit("The child hangs.") for _ in jobs]
    child.join(60)
    assert child.exitcode == 0
    return answers
'''


def run(script, **options):
    """What a script prints last, as JSON. The process of the tests has started every runtime."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def assert_refused(messages, cause):
    assert all(cause in message and '"spawn"' in message for message in messages), messages


@pytest.fixture(scope="module")
def without_frameworks():
    return run(
        """
        executor = fc.framework.LocalExecutor(workers=1)
        fc.framework.set_default_executor(executor)
        pids = at_clients(fc.python_computation(lambda x: os.getpid(), np.int32, result=np.int64))
        roll = fc.python_computation(lambda: np.random.randint(2**62), result=np.int64)

        def seeded():
            with fc.framework.use_context(fc.framework.ExecutionContext(executor, seed=1)):
                return int(roll())

        seen = {"total": int(total([1, 2])), "before": int(pids([0])[0])}
        jobs = lambda: total([1, 2]), lambda: pids([0])[0], roll, seeded, executor.close
        seen["children"] = [in_a_child(*jobs) for _ in range(2)]
        if not (exiting := os.fork()):
            sys.exit()  # Unlike a child of multiprocessing, it runs what waits for the exit.
        os.waitpid(exiting, 0)
        seen |= {"after": int(pids([0])[0]), "roll": int(roll()), "seeded": seeded()}

        idle = forking.Process(target=time.sleep, args=[60], daemon=True)
        idle.start()
        kills = []
        subprocess.Popen.kill = lambda self: self.poll() is None and kills.append(self.terminate())
        executor.close()
        print(json.dumps(seen | {"killed": len(kills)}))
        """
    )


def test_a_child_has_threads_and_workers_of_its_own(without_frameworks):
    seen = without_frameworks
    totals, workers, *_ = zip(*seen["children"], strict=True)
    assert totals == (3, 3)
    assert len({seen["before"], *workers}) == 3


def test_the_parents_worker_outlives_children_and_ends_unforced_beside_one(without_frameworks):
    assert without_frameworks["after"] == without_frameworks["before"]
    assert without_frameworks["killed"] == 0


def test_children_repeat_numbers_only_under_a_seed(without_frameworks):
    _, _, rolls, seeded, _ = zip(*without_frameworks["children"], strict=True)
    assert len({without_frameworks["roll"], *rolls}) == 3
    assert set(seeded) == {without_frameworks["seeded"]}


@pytest.mark.parametrize(("package", "name"), [("tensorflow", "TensorFlow"), ("jax", "JAX")])
def test_a_framework_works_in_a_child_until_the_parent_has_started_it(package, name):
    early, (plain, *late) = run(
        f"""
        import {package}

        define = lambda: fc.{package}.computation(lambda x: 2 * x, np.int32)
        early = in_a_child(lambda: at_clients(define())([1, 2]))
        double = define()
        doubled = at_clients(double)
        doubled([1, 2])
        late = in_a_child(lambda: total([1, 2]), define, lambda: double(1), lambda: doubled([1]))
        if "{package}" == "tensorflow":  # The model must not even be built.
            late += in_a_child(lambda: fc.learning.algorithms.build_fed_sgd(sys.exit))
        assert doubled([3] * 8) == [6] * 8

        def drop():  # A child may free what it inherited, which has threads of the parent.
            global double, doubled
            del double, doubled
            return gc.collect() + gc.collect()

        in_a_child(drop)
        print(json.dumps([early, late]))
        """
    )
    assert (early, plain) == ([[2, 4]], 3)
    assert_refused(late, f"forked after {name} had started")
