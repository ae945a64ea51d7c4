"""The suite fails on executors that are broken on purpose, and excuses only what is declared."""

import subprocess
import sys
import unittest

import attrs
import numpy as np
import pytest

import fedcontract as fc


class Plain(fc.framework.CompilingExecutor):
    def run_stage(self, work):
        return work.merge(chunk.run() for chunk in work.chunks())


class DropsTheLastChunk(Plain):
    def run_stage(self, work):
        return work.merge(chunk.run() for chunk in list(work.chunks())[:-1])


class CountsARetryTwice(Plain):
    def run_stage(self, work):
        results = [chunk.run() for chunk in work.chunks()]
        return work.merge([*results, *results[:1]])


class MergesOutOfOrder(Plain):
    def run_stage(self, work):
        return work.merge(chunk.run() for chunk in reversed(list(work.chunks())))


class StopsAtAHundredClients(Plain):
    def run_stage(self, work):
        totals = next(work.chunks(100)).run().totals
        return attrs.evolve(super().run_stage(work), totals=totals)


class KeepsTheFirstBroadcast(Plain):
    def __init__(self):
        self.sent = {}

    def run_stage(self, work):
        stale = self.sent.setdefault(work.stage, work.broadcasts)
        return super().run_stage(attrs.evolve(work, broadcasts=stale))


class HidesFailures(Plain):
    def run_stage(self, work):
        return attrs.evolve(super().run_stage(work), failures=[])


class DropsTotalsAfterAFailure(Plain):
    def run_stage(self, work):
        results = [chunk.run() for chunk in work.chunks()]
        whole = work.merge(results)
        first_failed = next((result for result in results if result.failures), whole)
        return attrs.evolve(whole, totals=first_failed.totals)


class LosesTracebacks(Plain):
    def run_stage(self, work):
        result = super().run_stage(work)
        failures = [(client, RuntimeError(str(error))) for client, error in result.failures]
        return attrs.evolve(result, failures=failures)


class WidensFloats(Plain):
    def run_stage(self, work):
        result = super().run_stage(work)
        totals = [x.astype(np.float64) if x.dtype == np.float32 else x for x in result.totals]
        return attrs.evolve(result, totals=totals)


class KeepsIntegersIn32Bits(Plain):
    def run_stage(self, work):
        result = super().run_stage(work)
        totals = [x.astype(np.int32).astype(x.dtype) for x in result.totals]
        return attrs.evolve(result, totals=totals)


class SelectsTheFirstField(Plain):
    def create_selection(self, source, index):
        return super().create_selection(source, 0)


class RefusesWithoutDeclaring(Plain):
    def check(self, plan):
        if "max" in plan.features:
            raise fc.framework.UnsupportedError("max")


class RefusesWithoutAName(Plain):
    unsupported = ("max",)

    def check(self, plan):
        if "max" in plan.features:
            raise fc.framework.UnsupportedError("No.")


class RefusesTooLate(Plain):
    unsupported = ("max",)

    def check(self, plan):
        pass

    def run_stage(self, work):
        if any(aggregate.kind == "max" for aggregate in work.stage.aggregates):
            raise fc.framework.UnsupportedError("max")
        return super().run_stage(work)


class MisspellsAFeature(Plain):
    unsupported = ("secure-sum",)


def outcome(factory, *cases):
    """The result of those cases of the suite whose names hold one of these words."""
    suite = type("Suite", (fc.testing.ExecutorSuite,), {"executor_factory": factory})
    loader, result = unittest.TestLoader(), unittest.TestResult()
    loader.testNamePatterns = [f"*{case}*" for case in cases]
    loader.loadTestsFromTestCase(suite).run(result)
    return result


FAULTS = [
    (DropsTheLastChunk, "sum_counts_each_client_once", "At bit: expected"),
    (CountsARetryTwice, "sum_counts_each_client_once", "At bit: expected"),
    (MergesOutOfOrder, "collect_keeps_the_order", "At [0]: expected 2 but got"),
    (StopsAtAHundredClients, "any_cohort_size", "At ['101 clients'][0]"),
    (KeepsTheFirstBroadcast, "broadcast_zip_and_map", "At [0].x[0]: expected"),
    (HidesFailures, "each_failing_client_is_named", "ClientError not raised"),
    (DropsTotalsAfterAFailure, "goes_on_without", "At [0]: expected"),
    (LosesTracebacks, "type_and_traceback", "'in _sorted' not found"),
    (WidensFloats, "test_min", "Expected type float32[3] but got float64[3]"),
    (KeepsIntegersIn32Bits, "total_that_overflows", "ComputationError not raised"),
    (SelectsTheFirstField, "structs_and_selections", "expected 2 but got 3"),
    (RefusesWithoutDeclaring, "test_max", "UnsupportedError: max"),
    (RefusesWithoutAName, "test_max", "'max' not found in 'No.'"),
    (RefusesTooLate, "before_anything_runs", "a step was run"),
    (MisspellsAFeature, "before_anything_runs", "'secure-sum' is not a feature"),
]


@pytest.mark.parametrize(("broken", "case", "message"), FAULTS, ids=[f[0].__name__ for f in FAULTS])
def test_suite_fails_on(broken, case, message):
    result = outcome(broken, case)
    [(_, report)] = result.failures + result.errors
    assert message in report
    assert outcome(Plain, case).wasSuccessful()


@pytest.mark.parametrize("base", [Plain, fc.framework.ReferenceExecutor])
def test_only_cases_that_need_a_declared_feature_are_excused(base):
    limited = type("Limited", (base,), {"unsupported": ("max", "python", "secure_sum")})
    result = outcome(limited, "test_max", "test_min", "secure", "python", "before_anything_runs")
    assert result.wasSuccessful()
    assert result.testsRun == 7
    reasons = sorted(reason.split(": ")[1] for _, reason in result.skipped)
    assert reasons == ["max.", "python.", "python.", "secure_sum.", "secure_sum."]


def test_a_suite_without_a_factory_is_an_error_and_not_a_pass():
    class Forgetful(fc.testing.ExecutorSuite):
        pass

    with pytest.raises(TypeError, match="Forgetful needs an executor_factory"):
        Forgetful.setUpClass()


ABSLTEST = """
import sys
from absl.testing import absltest

sys.modules["hypothesis"] = None
import fedcontract as fc

assert "fedcontract.testing" not in sys.modules

class Numeric(fc.framework.LocalExecutor):
    unsupported = {"tensorflow"}

class NumericTest(fc.testing.ExecutorSuite, absltest.TestCase):
    executor_factory = Numeric

assert "tensorflow" not in sys.modules
absltest.main()
"""


def test_suite_runs_from_absltest_without_hypothesis(tmp_path):
    script = tmp_path / "numeric_test.py"
    script.write_text(ABSLTEST, encoding="utf-8")
    command = [sys.executable, script, "--", "-k", "test_m", "-k", "python_leaf"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert "Ran 5 tests" in run.stderr and run.stderr.endswith("OK\n")
