"""`train` counts the epsilon that the audit proves for single records, here and on a server."""

import functools
import math

import dp_accounting
import numpy as np
import pandas as pd
import pytest
import torch
from deploy.support import Federation

import fedcontract as fc
from fedcontract.learning import algorithms, blocks
from fedcontract.learning.optimizers import build_sgdm

X = np.random.default_rng(0).normal(size=(4, 20, 2)).astype(np.float32)
DATA = {name: (x, x[:, :1]) for name, x in zip("abcd", X, strict=True)}
SETTINGS = {"clip": 1.0, "sampling_rate": 0.25, "steps_per_round": 2, "expected_batch_size": 5}


@pytest.fixture(scope="module")
def model():
    module, loss = torch.nn.Linear(2, 1), torch.nn.MSELoss()
    return blocks.local_model(
        fc.learning.models.from_torch_model(module, loss=loss, input_spec=DATA["a"])
    )


def build(model, noise_multiplier=1.5, **options):
    return algorithms.build_dp_sgd_fed_avg(
        model, build_sgdm(0.1), noise_multiplier=noise_multiplier, **SETTINGS | options
    )


@pytest.fixture(scope="module")
def private(model):
    return build(model)


@pytest.fixture(scope="module")
def secure(model):
    return build(model, model_aggregator=fc.learning.secure_aggregator())


def train(process, data=DATA, **options):
    return fc.simulation.train(process, data, **{"rounds": 2, "progress": False} | options)


@functools.cache
def direct_epsilon(steps):
    step = dp_accounting.PoissonSampledDpEvent(0.25, dp_accounting.GaussianDpEvent(1.5))
    return dp_accounting.rdp.RdpAccountant().compose(step, steps).get_epsilon(1e-5)


def after(*rounds):
    return pytest.approx([direct_epsilon(2 * n) for n in rounds])


def epsilons(history):
    return list(history.series("epsilon").values())


@pytest.mark.parametrize("options", [{}, {"clients_per_round": 1}, {"sampling_rate": 0.5}], ids=str)
def test_every_round_counts_in_full_whoever_is_drawn(private, options):
    history = train(private, **options)
    assert epsilons(history) == after(1, 2)
    assert [fc.learning.PrivacyAccountant(history.privacy_spent).epsilon(1e-5)] == after(2)
    assert not [name for name in history.metric_names if name.startswith("train/")]


def test_the_run_stops_at_its_budget_and_shows_epsilon_on_the_way(private, capsys):
    budget = fc.audit.report(private.next).epsilon(1e-5, rounds=3)
    history = train(private, rounds=9, max_epsilon=budget, progress=True)
    assert len(history) == 3 and "another round" in history.stop_reason
    assert "epsilon=" in capsys.readouterr().err


def test_a_round_that_a_crash_loses_counts_again(private, tmp_path):
    def crash(history):
        if len(history) == 3:
            raise KeyboardInterrupt

    options = {"rounds": 4, "checkpoint_dir": tmp_path, "checkpoint_every": 2}
    with pytest.raises(KeyboardInterrupt):
        train(private, callbacks=[crash], **options)
    assert epsilons(train(private, **options)) == after(1, 2, 4, 5)


def test_a_run_with_a_fixed_key_resumes_exactly_and_only_with_that_key(private, tmp_path, caplog):
    options = {"clients_per_round": 2, "noise_key": 7}
    whole = train(private, **options)
    train(private, rounds=1, checkpoint_dir=tmp_path, **options)
    with pytest.raises(fc.simulation.CheckpointError, match="noise_key"):
        train(private, checkpoint_dir=tmp_path, clients_per_round=2)
    resumed = train(private, checkpoint_dir=tmp_path, **options)
    np.testing.assert_equal(resumed.weights, whole.weights)
    assert epsilons(resumed) == after(1, 2) and "by position" not in caplog.text


def test_epsilon_carries_on_from_an_earlier_run_of_the_same_kind_only(model, private):
    first = train(private)
    assert epsilons(train(private, initial_state=first.state)) == after(3, 4)
    noise = fc.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.5, 4, 1.0)
    for_clients = algorithms.build_unweighted_fed_avg(model, build_sgdm(0.1), None, None, noise)
    second = train(for_clients, batch_size=5, privacy_spent=first.privacy_spent)
    assert epsilons(second) == [math.inf] * 2


def test_a_process_without_a_proof_has_an_infinite_epsilon_and_no_budget(model, caplog):
    exact = build(model, noise_multiplier=0)
    assert epsilons(train(exact)) == [math.inf] * 2
    assert "Epsilon is infinite" in caplog.text
    with pytest.raises(ValueError, match="noise"):
        train(exact, max_epsilon=10)


def test_examples_may_come_in_any_container(private):
    x, y = DATA["a"]
    tensors = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    expected = train(private, {"a": (x, y)}, noise_key=1).weights
    for data in (
        {"a": list(zip(x, y, strict=True))},
        {"a": [x, y]},
        {"a": tensors},
        {"a": torch.utils.data.ConcatDataset([tensors])},
        fc.simulation.datasets.TestClientData({"a": (x, y)}),
    ):
        np.testing.assert_equal(train(private, data, noise_key=1).weights, expected)


def test_a_round_that_is_called_directly_takes_arrays_and_frames(model):
    (x, y), process = DATA["a"], build(model, noise_multiplier=0, sampling_rate=1.0)
    frames = fc.simulation.datasets.partition((pd.DataFrame(x, columns=["u", "v"]), y), 1)
    expected, state = train(process, {"a": (x, y)}, rounds=1).weights, process.initialize()
    found = [process.get_model_weights(process.next(state, d).state) for d in ([(x, y)], frames)]
    for weights in (*found, train(process, frames, rounds=1).weights):
        np.testing.assert_allclose(weights.trainable[0], expected.trainable[0], atol=1e-6)
    with pytest.raises(fc.framework.ClientError, match=r"\[19, 20\] rows"):
        process.next(state, [(x, y[1:])])


def test_labels_of_another_shape_are_not_blamed_on_batches(private):
    x, y = DATA["a"]
    with pytest.raises(fc.framework.ClientError, match=r"float32\[1\] but got") as caught:
        train(private, {"a": (x, y[:, 0])})
    assert "batches" not in "".join([str(caught.value), *caught.value.__notes__])


@pytest.mark.parametrize("size", [1, 5])
def test_batches_are_never_taken_for_examples(private, size):
    batches = fc.simulation.batches(DATA["a"], size)
    for own in (
        batches,
        list(batches),
        torch.utils.data.DataLoader(list(zip(*DATA["a"], strict=True)), size),
    ):
        with pytest.raises(fc.framework.ClientError, match="takes single examples"):
            train(private, {"a": own})
    with pytest.raises(ValueError, match="takes single examples"):
        train(private, batch_size=size)


def test_batch_size_is_for_an_evaluation_which_epsilon_does_not_cover(model, private, caplog):
    evaluation = algorithms.build_fed_eval(model)
    with pytest.raises(ValueError, match="evaluation reads batches"):
        train(private, evaluation=evaluation)
    history = train(private, evaluation=evaluation, batch_size=8)
    assert history[-1].metrics["eval/num_batches"] == 4 * 3
    assert epsilons(history) == after(1, 2) and "does not cover the evaluation" in caplog.text


@pytest.fixture
def federation():
    with Federation() as federation:
        federation.serve()
        yield federation


def test_sites_train_under_masks_with_noise_that_no_key_of_the_servers_fixes(
    federation, secure, tmp_path
):
    for name, (x, y) in DATA.items():
        np.savez(tmp_path / name, x=x, y=y)
        policy = fc.audit.Policy(max_epsilon=20, delta=1e-5, require_secure_aggregation=True)
        data = {name: fc.deploy.DataFile(tmp_path / f"{name}.npz")}
        federation.join(data, policy=policy, work_dir=tmp_path / name)
    one, other = (train(secure, federation.server.clients, noise_key=1) for _ in range(2))
    assert epsilons(one) == after(1, 2)
    assert one[-1].metrics["clients"] == 4 and not one[-1].metrics["secure_masking_is_simulated"]
    assert not np.array_equal(one.weights.trainable[0], other.weights.trainable[0])


def test_a_deployed_round_that_starts_again_counts_again(federation, secure):
    rows = {name: list(zip(*DATA[name], strict=True)) for name in "ab"}
    federation.join(rows | {name: ["no examples"] for name in "cd"})
    clients = federation.server.clients
    assert epsilons(train(secure, clients, rounds=1)) == after(2)
    stopped = train(secure, clients, max_epsilon=fc.audit.report(secure.next).epsilon(1e-5))
    assert len(stopped) == 0 and "had to start again" in stopped.stop_reason
    assert [entry["rounds"] for entry in stopped.privacy_spent] == [2]


def test_a_run_keeps_its_model_when_the_sites_budgets_end(federation, private, tmp_path):
    budget = fc.audit.report(private.next).epsilon(1e-5, rounds=2)
    policy = fc.audit.Policy(max_epsilon=budget + 0.01, delta=1e-5)
    federation.join({"a": list(zip(*DATA["a"], strict=True))}, policy=policy, work_dir=tmp_path)
    history = train(private, federation.server.clients, rounds=5)
    assert epsilons(history) == after(1, 2) and history.weights is not None
    assert history.stop_reason == "round 3 would pass the budget of ['a']"
    with pytest.raises(fc.deploy.QuorumError, match="max_epsilon"):
        train(private, federation.server.clients)
