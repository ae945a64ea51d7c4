"""A profile says where the time of calls went, and why a stage was not fused."""

import time

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc

STAGE = ("total", "client stage 1")


def total_of(function):
    @fc.federated_computation(fc.FederatedType(np.float32, fc.CLIENTS))
    def total(values):
        return fc.federated_sum(fc.federated_map(function, values))

    return total


def profiled(computation, executor):
    context = fc.framework.ExecutionContext(executor)
    with fc.framework.use_context(context), fc.framework.Profile() as profile:
        computation([1.0, 2.0, 3.0])
        computation([4.0, 5.0, 6.0])
    executor.close()
    return profile


def test_it_counts_each_part_of_a_call():
    total = total_of(fc.tf_computation(lambda x: 2 * x, np.float32))
    profile = profiled(total, fc.framework.LocalExecutor(workers=1))
    total([1.0])

    assert profile.counts["total",] == profile.counts[STAGE] == 2
    parts = [profile.counts[*STAGE, name] for name in ("build graph", "run graph", "merge")]
    assert parts == [1, 6, 4]
    assert not any("not fused" in line for line in str(profile).splitlines())
    assert str(profile).splitlines()[1].startswith("  check arguments")


def test_time_is_put_where_it_was_spent():
    class Slow(fc.framework.CompilingExecutor):
        def run_stage(self, work):
            time.sleep(0.05)
            return work.run()

    profile = profiled(total_of(lambda x: 2 * x), Slow())
    inside = sum(seconds for path, seconds in profile.seconds.items() if len(path) == 2)
    assert 0.1 <= profile.seconds[STAGE] <= inside <= profile.seconds["total",]


def printing(x):
    tf.print(x)
    return x


@pytest.mark.parametrize(
    ("leaf", "fuse", "reason"),
    [
        (None, True, "it has no leaves"),
        (printing, True, "it prints"),
        (tf.square, False, "fuse=False"),
    ],
)
def test_it_says_each_time_why_a_stage_was_not_fused(leaf, fuse, reason):
    function = fc.tf_computation(lambda x: leaf(x), np.float32) if leaf else lambda x: 2 * x
    profile = profiled(total_of(function), fc.framework.LocalExecutor(fuse=fuse))

    ((text, count),) = profile.notes[STAGE].items()
    assert text.startswith(f"not fused: {reason}") and text in str(profile)
    assert count == profile.counts[*STAGE, "run clients one by one"] == 6
