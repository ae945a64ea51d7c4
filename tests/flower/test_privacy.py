"""The wrappers and mods for differential privacy: what one node can do, and what hides it."""

import json
import math
import random
import re

import dp_accounting
import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import integrate, stats

import fedcontract as fc
import fedcontract.flower as fl
from fedcontract.flower.aggregation.models import BLOCK_ENTRIES
from fedcontract.flower.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from fedcontract.flower.client import mod as classic_mods
from fedcontract.flower.client.node import answer
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod
from fedcontract.flower.serverapp import (
    GaussianPrivacyEvent,
    Grid,
    NeighboringRelation,
    PrivacyConfig,
    RdpAccountant,
    SamplingMethod,
    ServerApp,
)
from fedcontract.flower.serverapp import strategy as strategies
from fedcontract.flower.serverapp.exception import (
    AggregationError,
    InconsistentMessageReplies,
    PrivacyBudgetExhausted,
)
from fedcontract.flower.simulation import run_simulation
from fedcontract.flower.wire import classic

FedAvg = strategies.FedAvg
ServerFixed = strategies.DifferentialPrivacyServerSideFixedClipping
ClientFixed = strategies.DifferentialPrivacyClientSideFixedClipping
ServerAdaptive = strategies.DifferentialPrivacyServerSideAdaptiveClipping
ClientAdaptive = strategies.DifferentialPrivacyClientSideAdaptiveClipping
# Noise that makes a round private by the wrappers' rules, and still leaves its numbers readable.
FAINT = 1e-12
# The deviation of so many draws is within 3% of the truth, but for once in 10^16 times.
MANY = 40_000


def record(**arrays):
    return ArrayRecord({key: Array(np.asarray(x)) for key, x in arrays.items()})


def content(weight=1, metrics=(), **arrays):
    metrics = MetricRecord({"num-examples": weight, **dict(metrics)})
    return RecordDict({"arrays": record(**arrays), "metrics": metrics})


def fixed(reply):
    return lambda message, context: Message(reply, reply_to=message)


def adding(step, weight=1, mod=None):
    """A node that adds `step` to the array "w"."""

    def train(message, context):
        trained = content(weight, w=message.content["arrays"]["w"].numpy() + step)
        return Message(trained, reply_to=message)

    return train if mod is None else lambda message, context: mod(message, context, train)


failing = fixed(Error(2, "No data."))


class Nodes(Grid):
    push_messages = pull_messages = None

    def __init__(self, *nodes):
        self.nodes, self.asked = nodes, 0

    def get_node_ids(self):
        return range(len(self.nodes))

    def send_and_receive(self, messages, *, timeout=None):
        replies = [self.nodes[x.metadata.dst_node_id](x, Context()) for x in messages]
        self.asked += len(replies)
        return replies


def inner(kind=FedAvg, **options):
    return kind(**{"fraction_evaluate": 0, "min_train_nodes": 1} | options)


def run(strategy, *nodes, rounds=1, **model):
    return strategy.start(Nodes(*nodes), record(**model or {"w": np.zeros(2)}), rounds)


def weights(result, key="w"):
    return result.arrays[key].numpy()


def through(mod, sent, reply, config=None):
    config = ConfigRecord({"clipping_norm": 1.0} if config is None else config)
    instruction = Message(RecordDict({"arrays": sent, "config": config}), 1, "train")
    return mod(instruction, Context(), fixed(reply))


def accountant(population, budget=None, method=SamplingMethod.NO_AMPLIFICATION, **options):
    swaps = method is SamplingMethod.WITHOUT_REPLACEMENT
    relation = NeighboringRelation("replace-one" if swaps else "add-or-remove-one")
    return RdpAccountant(PrivacyConfig(1e-5, population, relation, method, budget), **options)


def epsilon_of(multiplier, rounds, sampling_rate):
    ledger = [{"noise_multiplier": multiplier, "sampling_rate": sampling_rate, "rounds": rounds}]
    return fc.learning.PrivacyAccountant(ledger).epsilon(1e-5)


# What one node can do


@pytest.mark.parametrize("multiplier", [0, FAINT])
@pytest.mark.parametrize(
    ("kind", "mod"), [(ServerFixed, None), (ClientFixed, fixedclipping_mod), (ClientFixed, None)]
)
def test_each_node_counts_once_and_is_clipped_even_without_its_mod(kind, mod, multiplier):
    nodes = adding([30, 40], 9900, mod), adding([0.3, 0], 50, mod), adding(0, 50, mod)
    result = run(kind(inner(), multiplier, 1.0, 3), *nodes)
    np.testing.assert_allclose(weights(result), [0.9 / 3, 0.8 / 3])


@pytest.mark.parametrize(("asked", "step"), [(2, 2 / 4), (4, 1), (8, 1)])
def test_divisor_is_num_sampled_clients_unless_more_are_asked(asked, step):
    first = np.eye(1, MANY)[0]
    result = run(ServerFixed(inner(), 1e-6, 2.0, 4), *[adding(first)] * asked, w=np.zeros(MANY))
    assert weights(result)[0] == pytest.approx(step, abs=1e-5)
    assert weights(result)[1:].std() == pytest.approx(1e-6 * 2 / 4, rel=0.03)


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        (failing, "No data"),
        (fixed(content(w=[np.nan, 0])), "NaN"),
        (fixed(content(w=[-np.inf, 0])), "infinity"),
        (fixed(content(w=[1e200, 0])), "so large"),
        (fixed(content(w=[1.0])), "shape"),
        (fixed(content(v=[1.0, 1])), "'[vw]'"),
        (fixed(content(w=[1j, 1])), "complex128"),
        (fixed(content(-1, w=[1.0, 1])), "num-examples"),
        (fixed(RecordDict({"arrays": record(w=[1.0, 1])})), "MetricRecord"),
    ],
)
def test_unusable_nodes_add_nothing_and_cannot_outvote_another(odd, reason):
    result = run(ServerFixed(inner(), FAINT, 1.0, 4), odd, odd, odd, adding([0.4, 0.8]))
    np.testing.assert_allclose(weights(result), [0.1, 0.2])
    assert sorted(x.client_id for x in result.failures) == ["0", "1", "2"]
    assert all(re.search(reason, x.message) for x in result.failures)


def test_node_without_examples_adds_nothing():
    result = run(ServerFixed(inner(), FAINT, 1.0, 2), adding(9, weight=0), adding(0.5))
    np.testing.assert_allclose(weights(result), 0.25)
    assert not result.failures


def test_without_noise_an_error_skips_the_round():
    strategy, grid = ServerFixed(inner(), 0, 1.0, 2), Nodes(failing, adding(1))
    messages = strategy.configure_train(1, record(w=[0.0]), ConfigRecord(), grid)
    assert strategy.aggregate_train(1, grid.send_and_receive(messages)) == (None, None)


def test_node_may_not_be_asked_twice():
    class Twice(FedAvg):
        def configure_train(self, *arguments):
            return 2 * list(super().configure_train(*arguments))

    with pytest.raises(ValueError, match="twice"):
        run(ServerFixed(inner(Twice), 1, 1.0, 4), adding(1), adding(1))


def test_misspelt_weight_and_placeholder_are_named():
    with pytest.raises(InconsistentMessageReplies, match="'count'"):
        run(ServerFixed(inner(weighted_by_key="count"), 1, 1.0, 2), adding(1), adding(1))
    with pytest.raises(AggregationError, match="no floating-point array"):
        run(ServerFixed(inner(), 1, 1.0, 2), adding(1), adding(1), w=[0, 0])


def test_counters_and_masks_stay_and_keys_match_by_name():
    model = {"a": np.float32([0, -np.inf]), "b": np.float32([0, 0]), "count": np.int64(7)}
    trained = content(count=np.int64(500), b=[0.0, 4], a=[3.0, -np.inf])
    at_server = run(ServerFixed(inner(), FAINT, 1.0, 2), *[fixed(trained)] * 2, **model).arrays
    at_node = through(fixedclipping_mod, record(**model), trained).content["arrays"]
    for arrays in at_server, at_node:
        assert [x.dtype for x in arrays.values()] == ["float32", "float32", "int64"]
        np.testing.assert_allclose(arrays["a"].numpy(), [0.6, -np.inf], 1e-6)
        np.testing.assert_allclose(arrays["b"].numpy(), [0, 0.8], 1e-6, 1e-9)
        assert arrays["count"].numpy() == 7


def test_integer_array_that_a_node_trains_is_refused():
    reply = through(fixedclipping_mod, record(w=[0.0], b=[0]), content(w=[1.0], b=[0.5]))
    assert "'b' has the dtype float64, but the model's has int64" in reply.error.reason


# The noise


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.complex64])
def test_every_number_gets_its_own_noise(dtype):
    model = np.zeros(2 * BLOCK_ENTRIES, dtype)
    node = fixed(content(w=model))
    noisy = weights(run(ServerFixed(inner(), 3, 0.5, 2), node, node, w=model))
    assert noisy.dtype == dtype
    numbers = noisy.view(noisy.real.dtype).astype(float)
    assert numbers.std() == pytest.approx(3 * 0.5 / 2, rel=0.03)
    assert abs(np.corrcoef(numbers.reshape(2, -1))[0, 1]) < 0.04


def test_noise_follows_no_seed():
    def draws():
        random.seed(0), np.random.seed(0)
        local = through(LocalDpMod(1, 1, 1, 1e-5), record(w=np.zeros(4)), content(w=np.zeros(4)))
        central = run(ServerFixed(inner(), 1, 1.0, 2), adding(0), adding(0))
        return weights(central), local.content["arrays"]["w"].numpy()

    assert not any(map(np.array_equal, draws(), draws()))


def test_noise_does_not_overflow_a_narrow_dtype():
    model = np.full(100, 65504, np.float16)
    result = run(ServerFixed(inner(), 1e4, 1.0, 2), *[fixed(content(w=model))] * 2, w=model)
    assert np.isfinite(weights(result)).all()
    assert weights(result).min() < 65504


def test_noise_leaves_a_variance_positive():
    model = {"bn.running_var": np.ones(100), "log_var": np.ones(100)}
    result = run(ServerFixed(inner(), 10, 1.0, 2), *[fixed(content(**model))] * 2, **model)
    assert weights(result, "bn.running_var").min() == 0.25
    assert weights(result, "log_var").min() < 0


# The strategy inside


def test_accountant_refuses_a_strategy_that_chooses_its_own_replies():
    class Choosy(FedAvg):
        def _check_and_log_replies(self, replies, is_train, validate=True):
            return replies[:1], []

    with pytest.raises(ValueError, match="No epsilon is known for Choosy"):
        ServerFixed(Choosy(), 1.0, 1.0, 2, accountant=accountant(2))


def test_optimizer_steps_from_the_noisy_mean():
    adam = inner(strategies.FedAdam)
    result = run(ServerFixed(adam, 2, 1.0, 2), adding(0), adding(0), w=np.zeros(MANY))
    mean = adam.m_t["w"] / (1 - adam.beta_1)
    assert mean.std() == pytest.approx(1, rel=0.03)
    replay = run(inner(strategies.FedAdam), adding(mean), adding(mean), w=np.zeros(MANY))
    np.testing.assert_allclose(weights(result), weights(replay))


def test_subclass_sees_only_the_noisy_mean_and_the_metrics():
    class Watching(FedAvg):
        def aggregate_train(self, server_round, replies):
            self.seen = [x.content["arrays"]["w"].numpy() for x in replies]
            return super().aggregate_train(server_round, replies)

    nodes = [fixed(content(n, {"loss": float(n)}, w=[n, 0.0])) for n in (1, 6)]
    result = run(ServerFixed(watching := inner(Watching), 1, 1.0, 2), *nodes)
    np.testing.assert_array_equal(watching.seen, [weights(result)] * 2)
    assert result.train_metrics_clientapp[1]["loss"] == pytest.approx(37 / 7)
    with pytest.raises(ValueError, match="No epsilon is known for Watching"):
        ServerFixed(watching, 1, 1.0, 2, accountant=accountant(2))


@pytest.mark.parametrize(
    "name", ["FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "Bulyan", "QFedAvg"]
)
def test_rule_that_is_no_mean_is_refused_with_noise(name):
    rule = getattr(strategies, name)(*[0.1] * (name == "QFedAvg"))
    with pytest.raises(ValueError, match=f"{name} takes no mean"):
        ServerFixed(rule, 1, 1.0, 100)


def test_median_gets_the_clipped_models_without_noise():
    nodes = adding([30, 40]), adding([0.1, 0.9]), adding([0.7, 0])
    result = run(ServerFixed(inner(strategies.FedMedian), 0, 1.0, 3), *nodes)
    np.testing.assert_allclose(weights(result), [0.6, 0.8])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ServerFixed(FedAvg(), math.nan, 1, 2),
        lambda: ServerFixed(FedAvg(), 1, math.inf, 2),
        lambda: ServerFixed(FedAvg(), 1, 1, 0),
        lambda: ServerFixed(fl.server.strategy.FedAvg(), 1, 1, 2),
        lambda: ServerFixed(FedAvg(), 0, 1, 2, accountant=accountant(2)),
        lambda: ServerFixed(FedAvg(), 1, 1, 2, accountant=accountant(9, 1, SamplingMethod.POISSON)),
        lambda: ServerAdaptive(FedAvg(), 1, 10),
        lambda: ServerAdaptive(FedAvg(), 1, 100, target_clipped_quantile=1.5),
        lambda: LocalDpMod(1, 1, 0, 1e-5),
        lambda: LocalDpMod(1, 1, 1, 1.25),
        lambda: GaussianPrivacyEvent(1, 5, 4),
        lambda: PrivacyConfig(1e-5, 9, NeighboringRelation.REPLACE_ONE, SamplingMethod.POISSON),
        lambda: accountant(9, orders=(1.0,)),
        lambda: accountant(9).compose(GaussianPrivacyEvent(1, 2, 8)),
        lambda: accountant(9).load_state_dict(accountant(8).state_dict()),
        lambda: accountant(9).load_state_dict({}),
    ],
)
def test_settings_that_give_no_privacy_are_refused(make):
    with pytest.raises(ValueError, match=r"\w+ \w+"):
        make()


# Adaptive clipping

both_sides = pytest.mark.parametrize(
    ("kind", "mod"), [(ServerAdaptive, None), (ClientAdaptive, adaptiveclipping_mod)]
)


@both_sides
def test_norm_rises_if_every_update_is_clipped(kind, mod):
    strategy = kind(inner(), 0, 2)
    result = run(strategy, *[adding([50, 0], mod=mod)] * 2, rounds=3)
    assert strategy.clipping_norm == pytest.approx(0.1 * math.exp(0.3))
    assert weights(result)[0] == pytest.approx(0.1 * (1 + math.exp(0.1) + math.exp(0.2)))


@both_sides
@pytest.mark.parametrize(("start", "target", "low"), [(0.1, 0.75, 3), (50, 0.25, 1)])
def test_norm_settles_at_the_target_quantile(kind, mod, start, target, low):
    strategy = kind(inner(), 0, 4, start, target, clip_norm_lr=0.8)
    run(strategy, *(adding([norm, 0], mod=mod) for norm in (1, 2, 3, 4)), rounds=15)
    assert low <= strategy.clipping_norm < low + 1


def test_noise_is_split_and_sized_for_the_norm_that_clipped():
    strategy = ServerAdaptive(inner(), 1.2, 2, 1.0, clip_norm_lr=3, clipped_count_stddev=1.0)
    assert strategy.noise_multiplier == pytest.approx(1.5)  # 1 / 1.2² = 1 / 1.5² + 1 / 2²
    result = run(strategy, adding(0), adding(0), w=np.zeros(MANY))
    assert weights(result).std() == pytest.approx(1.5 / 2, rel=0.03)


def test_count_has_noise_and_the_metric_shows_only_that_count():
    nodes = [adding(step, mod=adaptiveclipping_mod) for step in (0, 50)]
    strategy = ClientAdaptive(inner(), 0.01, 2, clipped_count_stddev=0.05)
    result = run(strategy, *nodes, rounds=150)
    shares = np.array([x["norm_bit"] for x in result.train_metrics_clientapp.values()])
    assert shares.std() == pytest.approx(0.05 / 2, rel=0.4)
    assert strategy.clipping_norm == pytest.approx(0.1 * math.exp(0.2 * (shares - 0.5).sum()))


def test_adaptive_wrapper_needs_the_mod_and_does_not_trust_it():
    with pytest.raises(AggregationError, match="adaptiveclipping_mod"):
        run(ClientAdaptive(inner(), 0, 2), adding(1), adding(1))
    strategy, liar = ClientAdaptive(inner(), 0, 2), fixed(content(1, {"norm_bit": 0}, w=[9.0, 0]))
    np.testing.assert_allclose(weights(run(strategy, liar, liar)), [0.1, 0])
    assert strategy.clipping_norm == pytest.approx(0.1 * math.exp(0.1))


# Accounting


@pytest.mark.parametrize(
    ("nodes", "population", "rate"), [(2, 2, 1.0), (4, 4, None), (2, 4, None), (4, 2, None)]
)
def test_noise_counts_for_half_unless_every_node_takes_part(nodes, population, rate):
    fedavg = inner(fraction_train=2 / nodes)
    strategy = ServerFixed(fedavg, 3, 1.0, 2, accountant=accountant(population))
    run(strategy, failing, *[adding(1)] * (nodes - 1), rounds=3)
    spent = strategy.privacy_spent()
    assert (spent.epsilon, spent.num_releases) == (pytest.approx(epsilon_of(3, 3, rate)), 3)


def test_budget_ends_the_run_before_the_nodes_train():
    counter, grid = accountant(2, budget=epsilon_of(3, 2, 1.0) + 0.01), Nodes(adding(1), adding(1))
    with pytest.raises(PrivacyBudgetExhausted, match="max_epsilon"):
        ServerFixed(inner(), 3, 1.0, 2, accountant=counter).start(grid, record(w=[0.0]), 5)
    assert (counter.num_releases, grid.asked) == (2, 4)


def test_accounted_run_neither_skips_a_round_nor_changes_its_cohort():
    strategy = ServerFixed(inner(), 1, 1.0, 2, accountant=accountant(3))
    with pytest.raises(AggregationError, match="Round 1 gives no model"):
        run(strategy, failing, failing)
    with pytest.raises(ValueError, match="asks 3 nodes"):
        run(strategy, *[adding(1)] * 3)
    assert strategy.privacy_spent().num_releases == 0


def test_accountant_gives_the_librarys_numbers_and_restores_them():
    event = GaussianPrivacyEvent(1.5, 10, 1000)
    first, second = (accountant(1000, budget, SamplingMethod.POISSON) for budget in (1, 2))
    assert first.get_epsilon(1e-5) == 0
    first.compose(event, 100)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert (epsilon := second.get_epsilon(1e-5)) == pytest.approx(epsilon_of(1.5, 100, 0.01))
    assert second.get_delta(epsilon) == pytest.approx(1e-5)
    assert [x.would_exceed(event, count=2000) for x in (first, second)] == [True, False]
    assert first.num_releases == second.num_releases == 100


def test_swapping_a_node_moves_the_sum_by_two_norms():
    counter = accountant(10, method=SamplingMethod.WITHOUT_REPLACEMENT, orders=(2.0, 4.0))
    counter.compose(GaussianPrivacyEvent(2, 10, 10))
    divergences = [order * 2**2 / (2 * 2**2) for order in (2, 4)]
    expected = dp_accounting.rdp.compute_epsilon([2, 4], divergences, 1e-5)
    spent = counter.get_privacy_spent()
    assert (spent.epsilon, spent.optimal_order) == pytest.approx(expected)


def test_state_holds_the_norm_the_count_and_the_inner_state():
    def pair():
        momentum = [inner(strategies.FedAvgM, server_momentum=0.9) for _ in range(2)]
        counted = ServerFixed(momentum[0], 1, 1.0, 2, accountant=accountant(2))
        return counted, ServerAdaptive(momentum[1], 0, 2)

    for old, new in zip(pair(), resumed := pair(), strict=True):
        run(old, adding(1), adding(1), rounds=2)
        new.load_state_dict(old.state_dict())
        np.testing.assert_equal(new.strategy.momentum_vector, old.strategy.momentum_vector)
    assert resumed[0].privacy_spent().num_releases == 2
    assert resumed[1].clipping_norm == pytest.approx(0.1 * math.exp(0.2))
    uncounted = ServerFixed(inner(), 1, 1.0, 2).state_dict()
    with pytest.raises(ValueError, match="saved rounds had none"):
        resumed[0].load_state_dict(uncounted)


def test_round_that_a_crash_has_lost_counts_twice(tmp_path):
    client = ClientApp()

    @client.train(mods=[fixedclipping_mod])
    def train(message, context):
        arrays = ArrayRecord([x + 5 for x in message.content["arrays"].to_numpy_ndarrays()])
        reply = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
        return Message(reply, reply_to=message)

    def attempt(counter, crash_at=None):
        def evaluate(server_round, arrays):
            seen[server_round] = arrays["0"].numpy().item()
            if server_round == crash_at:
                raise KeyboardInterrupt

        server, strategy = ServerApp(), ClientFixed(inner(), 1e-6, 1.0, 2, accountant=counter)
        first = ArrayRecord([np.zeros(1)])
        server.main()(lambda grid, context: strategy.start(grid, first, evaluate_fn=evaluate))
        options = {"checkpoint_dir": tmp_path, "allow_changes": ["evaluate_fn"]}
        run_simulation(server, client, 2, backend_config={"init_args": {"num_cpus": 1}}, **options)

    seen = {}
    with pytest.raises(KeyboardInterrupt):
        attempt(accountant(2), crash_at=2)
    attempt(counter := accountant(2))
    assert (counter.num_releases, seen[3]) == (4, pytest.approx(3, abs=1e-4))


# The mods


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
@pytest.mark.parametrize("steps", [0.6, 40.6])
def test_rounding_keeps_an_update_within_the_norm(dtype, steps):
    sent = np.ones(100, dtype)
    spacing = float(np.nextafter(sent[0], dtype(2))) - 1
    config = {"clipping_norm": 10 * steps * spacing}
    reply = through(fixedclipping_mod, record(w=sent), content(w=sent + sent), config)
    clipped = reply.content["arrays"]["w"].numpy()
    assert clipped.dtype == dtype
    np.testing.assert_array_equal(clipped.astype(float), 1 + int(steps) * spacing)


@pytest.mark.parametrize(("trained", "bit"), [([1, 2], 0), ([1.1, 2.3], 0), ([1, 9], 1)])
def test_mod_leaves_a_small_update_and_the_apps_own_records_alone(trained, bit):
    own = content(w=np.float32(trained))
    reply = through(adaptiveclipping_mod, record(w=np.float32([1, 2])), own).content
    assert reply["metrics"]["norm_bit"] == bit
    assert (reply["arrays"] == own["arrays"]) != bit
    assert own == content(w=np.float32(trained))


def test_app_that_trains_the_instructions_record_is_clipped_too():
    def train(message, context):
        message.content["arrays"]["w"] = Array(np.array([30.0, 40]))
        return Message(message.content, reply_to=message)

    instruction = Message(RecordDict({"arrays": record(w=np.zeros(2))}), 1, "train")
    reply = LocalDpMod(1, 0, 1, 1e-5)(instruction, Context(), train)
    np.testing.assert_allclose(reply.content["arrays"]["w"].numpy(), [0.6, 0.8])


@pytest.mark.parametrize(
    ("reply", "config", "reason"),
    [
        (content(w=[1.0]), {}, "no 'clipping_norm'"),
        (content(w=[1.0]), {"clipping_norm": math.inf}, "finite"),
        (content(v=[1.0]), None, "'"),
        (content(w=[math.nan]), None, "NaN"),
        (RecordDict({"a": record(w=[1.0]), "b": record(w=[1.0])}), None, "there are 2"),
    ],
)
def test_mod_answers_an_error_for_what_it_cannot_clip(reply, config, reason):
    error = through(fixedclipping_mod, record(w=[0.0]), reply, config).error
    assert error.code == 6
    assert reason in error.reason


@pytest.mark.parametrize("epsilon", [0.5, 8, 9, 50])
def test_local_noise_is_flowers_or_else_the_least_that_holds(epsilon):
    def delta(stddev):  # By its definition, for two updates that are 1 apart.
        def excess(x):
            return stats.norm.pdf(x, 1, stddev) - math.exp(epsilon) * stats.norm.pdf(x, 0, stddev)

        start = 0.5 + epsilon * stddev**2
        return integrate.quad(excess, start, start + 9 * stddev)[0]

    zeros, classic = np.zeros(MANY), math.sqrt(2 * math.log(1.25 / 1e-5)) / epsilon
    reply = through(LocalDpMod(1, 2, epsilon, 1e-5), record(w=zeros), content(w=zeros))
    stddev = reply.content["arrays"]["w"].numpy().std() / 2
    assert (delta(classic) > 1e-5) == (epsilon > 8.4)
    if epsilon < 8.4:
        assert stddev == pytest.approx(classic, rel=0.03)
    else:
        assert delta(1.03 * stddev) < 1e-5 < delta(0.97 * stddev)


@pytest.mark.parametrize("kind", ["train", "train.default", "evaluate", "query"])
def test_no_message_that_looks_classic_gets_arrays_past_a_mod(kind):
    sent = RecordDict({"arrays": record(w=[0.0]), "evaluateins.config": ConfigRecord()})
    reply = LocalDpMod(1, FAINT, 1, 1e-5)(Message(sent, 1, kind), Context(), adding(50))
    assert reply.has_error() or reply.content["arrays"]["w"].numpy() == pytest.approx([1])


class Classic(fl.client.NumPyClient):
    def get_parameters(self, config):
        return [np.array([30.0, 40])]

    def fit(self, parameters, config):
        return self.get_parameters({}), 5, {}

    def evaluate(self, parameters, config):
        return 0.25, 5, {}


def classic_call(mod, method, *fields):
    takes, gives = classic.METHODS[method]
    app = ClientApp(lambda context: Classic().to_client(), mods=[mod])
    return classic.decode(
        answer(app, method, classic.encode(takes(*fields), takes), Context()), gives
    )


@pytest.mark.parametrize(
    ("mod", "metrics"),
    [
        (classic_mods.fixedclipping_mod, {}),
        (classic_mods.adaptiveclipping_mod, {"norm_bit": 1}),
        (classic_mods.LocalDpMod(1, FAINT, 1, 1e-5), {}),
    ],
)
def test_mods_work_around_a_classic_client(mod, metrics):
    zeros = fl.common.ndarrays_to_parameters([np.zeros(2)])
    result = classic_call(mod, "fit", zeros, {"clipping_norm": 1})
    np.testing.assert_allclose(fl.common.parameters_to_ndarrays(result.parameters), [[0.6, 0.8]])
    assert (result.num_examples, result.metrics) == (5, metrics)
    assert classic_call(mod, "evaluate", zeros, {}).loss == 0.25


def test_local_mod_does_not_give_a_classic_clients_model_away():
    with pytest.raises(RuntimeError, match="initial_parameters"):
        classic_call(LocalDpMod(1, 1, 1, 1e-5), "get_parameters", {})
