"""When a call ends early, the chunks that wait for a worker do not run."""

import threading

import numpy as np
import pytest

import fedcontract as fc
from fedcontract.executors.stages import StageWork


@fc.federated_computation(fc.FederatedType(np.float32, fc.CLIENTS))
def total(values):
    return fc.federated_sum(fc.federated_map(lambda x: x + x, values))


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_merge_that_fails_cancels_them(error, monkeypatch):
    def run(chunk, **options):
        if ran:
            assert has_ended.wait(60)
        ran.append(chunk)
        return run_chunk(chunk, **options)

    def merge(work, results):
        next(results)
        raise error

    ran, has_ended, run_chunk = [], threading.Event(), StageWork.run
    monkeypatch.setattr(StageWork, "run", run)
    monkeypatch.setattr(StageWork, "merge", merge)
    executor = fc.framework.LocalExecutor(workers=1)
    context = fc.framework.ExecutionContext(executor)
    with fc.framework.use_context(context), pytest.raises(error) as held:
        total([1.0] * 64)  # A notebook, too, holds on to the last traceback.
    has_ended.set()
    executor._threads.shutdown()
    assert held.traceback and len(ran) <= 2
