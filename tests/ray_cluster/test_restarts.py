"""One Ray after another, a process that is forked while Ray runs, and a reloaded module."""

import os
import sys
import tempfile

import pytest
from engine.test_forks import assert_refused, run
from python_leaves.test_reloads import results_before_and_after_an_edit

from ray_cluster.support import ON_ONE_WORKER, on_ray

pytestmark = [ON_ONE_WORKER, pytest.mark.skipif(sys.platform == "win32", reason="It forks")]


def test_a_second_executor_starts_and_a_forked_process_leaves_it_alone():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as no_cluster_here:
        result, refusals = run(
            """
            import gc
            gc.disable()  # So that it is the child that would free what Ray has left behind.
            new = fc.backends.ray.RayFederatedExecutor
            new().close()
            executor = new()
            fc.framework.set_default_executor(executor)
            *refusals, _, _ = in_a_child(lambda: total([1]), new, executor.close, gc.collect)
            result = int(total([1, 2]))
            executor.close()
            print(json.dumps([result, refusals + in_a_child(new, gc.collect)[:1]]))
            """,
            env=os.environ | {"RAY_TMPDIR": no_cluster_here},
        )
    assert result == 3
    assert_refused(refusals, "Ray")


def test_actors_follow_a_reload(cluster, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    with on_ray() as executor:
        assert results_before_and_after_an_edit(executor, tmp_path, "edited_for_ray") == [2, 30]
