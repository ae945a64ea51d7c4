"""A kind of leaf from outside the package runs, and is saved, audited and deployed."""

import contextlib
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from deploy.support import Federation
from engine.linear_backend import DATA, F32, Linear, LinearLeaf, contract, registered

import fedcontract as fc

fc.framework.register_backend(LINEAR := Linear())


def file_of(computation):
    return fc.framework.serialize_computation(computation).SerializeToString()


@pytest.mark.usefixtures("executor")
def test_it_runs_as_traced_and_from_its_file():
    total = contract(LINEAR)
    assert total(DATA) == fc.framework.deserialize_computation(file_of(total))(DATA) == 8


def returning(result, make):
    """A computation with no parameter, of a kind whose `run` returns `make()`."""
    backend = registered("returning", {"run": lambda *_: make()})
    return fc.Computation(backend.load("f", fc.FunctionType(None, result), b""))


ONE, PAIR = np.float32(1), {"a": F32, "b": fc.TensorType(np.float32, [2])}


@pytest.mark.parametrize("make", [fc.framework.LocalExecutor, fc.framework.ReferenceExecutor])
@pytest.mark.parametrize(
    ("result", "returned", "problem"),
    [
        (PAIR, [ONE], "but got 1 parts at f's result"),
        (PAIR, np.ones(2, np.float32), "but got ndarray at f's result"),
        (PAIR, [ONE, np.ones(2)], r"float32\[2\] but got float64\[2\] at f's result.b"),
        (PAIR, [ONE, np.ones(1, np.float32)], r"but got float32\[1\] at f's result.b"),
        (np.float64, [1.0], "float64 but got .* class float"),
        (np.str_, [ONE], "str but got float32"),
        (fc.SequenceType(F32), [ONE], "but got .* class float32"),
        (fc.SequenceType(F32), [[[ONE], [np.int32(1)]]], r"but got int32 at f's result\[1\]"),
    ],
)
def test_a_result_of_another_type_fails_the_step(make, result, returned, problem):
    with (
        fc.framework.use_context(fc.framework.ExecutionContext(make())),
        pytest.raises(fc.framework.ComputationError, match=problem),
    ):
        returning(result, lambda: returned)()


def test_a_returned_sequence_can_be_read_twice():
    ones = returning(fc.SequenceType(F32), lambda: [([ONE] for _ in range(3))])

    @fc.federated_computation
    def both():
        sequence = ones()
        return fc.sequence_sum(sequence), fc.sequence_length(sequence)

    assert both() == (3, 3)


def test_a_file_whose_payload_does_not_fit_its_type_is_refused():
    forged = fc.Computation(LINEAR.load("f", fc.FunctionType(F32, F32), bytes(8)))
    with pytest.raises(fc.framework.FormatError, match="reshape"):
        fc.framework.deserialize_computation(file_of(forged))


def test_the_audit_reads_its_ops_and_columns():
    file = file_of(contract(LINEAR))
    assert fc.audit.report(file).columns == ("assets", "debts")
    assert fc.audit.admit(fc.audit.Policy(), file)(DATA) == 8
    with pytest.raises(fc.audit.PolicyError, match="columns, at column debts"):
        fc.audit.admit(fc.audit.Policy(columns=["assets"]), file)


def test_the_default_policy_refuses_a_kind_that_lists_no_ops():
    file = file_of(contract(registered("opaque", {"ops": fc.framework.Leaf.ops})))
    with pytest.raises(fc.audit.PolicyError, match="opaque:unlisted is not known to be pure"):
        fc.audit.admit(fc.audit.Policy(), file)
    assert fc.audit.admit(fc.audit.Policy(extra_ops=["opaque:unlisted"]), file)(DATA) == 8


def test_it_is_deployed():
    with Federation() as federation:
        federation.serve(quorum=None)
        assert contract(LINEAR)(federation.join(DATA)) == 8


def test_a_kind_in_a_file_is_never_imported():
    file = file_of_kind("json")
    with pytest.raises(fc.framework.FormatError, match=r"(?s)kind .* 'json'.*register_backend"):
        fc.framework.deserialize_computation(file)
    with pytest.raises(fc.audit.PolicyError, match="rule format"):
        fc.audit.admit(fc.audit.Policy.open(), file)


PLUGIN = """
import fedcontract as fc

class Leaf(fc.framework.Leaf):
    kind = "plugged"
    verify = run = lambda *_: None

class Backend(fc.framework.Backend):
    kind, load = "plugged", staticmethod(Leaf)

fc.framework.register_backend(Backend())
"""


def install(folder, kind, module, text):
    """Lay out a package with an entry point for a kind, as an installer would."""
    (folder / f"{module}.py").write_text(text)
    (info := folder / f"{module}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[fedcontract.backends]\n{kind} = {module}\n")


def file_of_kind(kind):
    leaf = type("Leaf", (LinearLeaf,), {"kind": kind})("f", fc.FunctionType(F32, F32), bytes(4))
    return file_of(fc.Computation(leaf))


def test_the_command_finds_an_installed_kind_and_still_refuses_its_unlisted_ops(tmp_path):
    install(tmp_path, "plugged", "plugin", PLUGIN)
    (file := tmp_path / "contract").write_bytes(file_of_kind("plugged"))
    (policy := tmp_path / "policy.toml").write_text("min_cohort = 2")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-m", "fedcontract", "audit", file, "--policy", policy]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False
    )
    assert done.returncode == 1 and "plugged:unlisted is not known to be pure" in done.stderr


def test_an_installed_module_is_imported_only_for_its_own_unregistered_kind(tmp_path, monkeypatch):
    install(tmp_path, "linear", "rival", "")
    monkeypatch.syspath_prepend(tmp_path)
    fc.framework.deserialize_computation(file_of_kind("linear"))
    with pytest.raises(fc.framework.FormatError, match="Unknown kind"):
        fc.framework.deserialize_computation(file_of_kind("rival"))
    assert "rival" not in sys.modules


@pytest.mark.parametrize(
    ("modules", "problem"),
    [
        ({"first": "", "second": ""}, "installed as first and second"),
        ({"broken": "raise OSError('a path')"}, "broken, whose import raised OSError"),
        ({"forgetful": ""}, "forgetful, which does not register it"),
    ],
)
def test_a_faulty_installation_is_named(tmp_path, monkeypatch, modules, problem):
    for module, text in modules.items():
        install(tmp_path, "faulty", module, text)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(fc.audit.PolicyError, match=problem) as refusal:
        fc.audit.admit(fc.audit.Policy.open(), file_of_kind("faulty"))
    assert "a path" not in str(refusal.value)


def test_a_kind_belongs_to_one_class_which_may_be_defined_again():
    for kind in ("linear", "tensorflow", "jax", "python"):
        with pytest.raises(ValueError, match=f"'{kind}' is taken by"):
            registered(kind)
    earlier = contract(registered("again"))
    registered("again", {"run": lambda self, parts, seed: [np.asarray(1, np.float32)]})
    assert (earlier(DATA), fc.framework.deserialize_computation(file_of(earlier))(DATA)) == (8, 2)


def test_a_backend_cannot_ignore_the_declared_type():
    backend = registered("fixed", trace=lambda x, _: x.load("f", fc.FunctionType(F32, F32), b""))
    with pytest.raises(TypeError, match=r"take float64, but .* \(float32 -> float32\)"):
        backend.computation(lambda x: x, np.float64)


def test_mistakes_in_registering_are_named():
    with pytest.raises(TypeError, match="an instance of a Backend"):
        fc.framework.register_backend(Linear)
    with pytest.raises(TypeError, match="one word as the kind"):
        registered("two words")
    with pytest.raises(ValueError, match="register_backend"):
        contract(type("Forgotten", (Linear,), {"kind": "forgotten"})())


def test_it_goes_to_worker_processes_or_is_refused_with_the_cause():
    doubled = fc.python_computation(lambda x: 2 * x, F32, result=F32, name="doubled_in_a_worker")
    with (
        contextlib.closing(fc.framework.LocalExecutor(workers=1)) as executor,
        fc.framework.use_context(fc.framework.ExecutionContext(executor)),
    ):
        assert contract(registered("travelling"), doubled)(DATA) == 16
        with pytest.raises(TypeError, match=r"kind 'locked' cannot go to a worker.*lock"):
            contract(registered("locked", lock=threading.Lock()), doubled)(DATA)


def test_it_adopts_its_own_sequences():
    class Countdown:
        start = 3

    def adopt(self, value, expected, where):
        if isinstance(value, Countdown):
            return [[np.asarray(x, np.int32)] for x in range(value.start, 0, -1)]
        return None

    registered("counting", adopt=adopt)
    total = fc.federated_computation(lambda x: fc.sequence_sum(x), fc.SequenceType(np.int32))
    assert (total(Countdown()), total([4, 5])) == (6, 9)


class TensorsOnly(fc.framework.Machine):
    def constant(self, array):
        return array

    def arithmetic(self, op, *operands):
        return op.evaluate(*operands)

    def leaf(self, leaf, parts, seed):
        return leaf.run(parts, seed)

    def fold(self, *_):
        raise fc.framework.NotFusableError("it has a sequence")

    transform = unstack = fold


class Looping(fc.framework.Fuser):
    def __init__(self):
        self.compiled = 0

    def compile(self, stage, layout):
        self.compiled += 1
        return lambda chunk: fc.framework.ClientLoop(chunk, TensorsOnly()).run()


class Declining(fc.framework.Fuser):
    def compile(self, stage, layout):
        raise fc.framework.NotFusableError("it is too small")


class OneChunk(fc.framework.CompilingExecutor):
    """Keeps what a stage gave for the whole cohort."""

    def run_stage(self, work):
        self.result = work.run()
        return self.result


@pytest.mark.parametrize("failing", [[], [0], [7], [2, 3, 6], list(range(8))])
def test_a_fuser_compiles_once_and_only_failed_clients_run_step_by_step(failing):
    looping, executor = Looping(), OneChunk()
    doubled = registered("fusing", fusers=lambda *_: [Declining(), looping]).computation(
        lambda x: 2 * x, F32
    )

    @fc.federated_computation(fc.FederatedType(F32, fc.CLIENTS))
    def both(values):
        each = fc.federated_map(doubled, values)
        return fc.federated_sum(each), each

    with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
        both([1.0])
        with fc.framework.Profile() as profile, contextlib.suppress(fc.framework.ClientError):
            both([np.inf if at in failing else float(at) for at in range(8)])

    result, stage = executor.result, ("both", "client stage 1")
    expected = [None if at in failing else 2 * at for at in range(8)]
    assert [client for client, _ in result.failures] == list(map(str, failing))
    assert all("An infinite term" in str(error) for _, error in result.failures)
    assert result.outputs[0].fetch() == expected
    assert result.totals == [sum(filter(None, expected))]
    assert profile.counts[*stage, "run clients one by one"] == len(failing)
    assert looping.compiled == 1 and "not fused: it is too small" in profile.notes[stage]
