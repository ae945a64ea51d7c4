"""What the Message API's strategies make of sound and unsound replies."""

import copy
import random

import numpy as np
import pytest
from ml_dtypes import bfloat16

from fedcontract.flower.aggregation.models import BLOCK_ENTRIES
from fedcontract.flower.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from fedcontract.flower.grid import Grid
from fedcontract.flower.serverapp import strategy as strategies
from fedcontract.flower.serverapp.exception import AggregationError, InconsistentMessageReplies
from fedcontract.flower.serverapp.strategy import (
    Bulyan,
    FedAdagrad,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedMedian,
    FedProx,
    FedTrimmedAvg,
    FedYogi,
    Krum,
    MultiKrum,
    QFedAvg,
    strategy_utils,
)

OPTIONS = {
    FedAvg: {},
    FedProx: {"proximal_mu": 0.1},
    FedAvgM: {"server_momentum": 0.9},
    FedAdam: {},
    FedYogi: {},
    FedAdagrad: {},
    FedMedian: {},
    FedTrimmedAvg: {},
    MultiKrum: {"num_nodes_to_select": 9},
    Bulyan: {},
    QFedAvg: {"client_learning_rate": 0.5},
}
every_strategy = pytest.mark.parametrize("kind", OPTIONS)
MASK = np.triu(np.full((2, 2), -np.inf, np.float32), 1)


def record(**arrays):
    return ArrayRecord({k: x if isinstance(x, Array) else np.asarray(x) for k, x in arrays.items()})


def content(weight=1, metrics=(), **arrays):
    metrics = {"num-examples": weight, "train_loss": 1.0, **dict(metrics)}
    return RecordDict({"arrays": record(**arrays), "metrics": MetricRecord(metrics)})


def sound(**extra):
    rows = [(1, [1.0, 2.0]), (3, [2.0, 5.0]), (2, [4.0, 3.0])]
    return [content(weight, w=w, **extra) for weight, w in rows]


class Nodes(Grid):
    """Node `n` always answers with `contents[n]`."""

    push_messages = pull_messages = None

    def __init__(self, contents):
        self.contents, self.sent = contents, []

    def get_node_ids(self):
        return range(len(self.contents))

    def send_and_receive(self, messages, *, timeout=None):
        ordered = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        self.sent += ordered
        return [Message(self.contents[x.metadata.dst_node_id], reply_to=x) for x in ordered]


def make(kind, **options):
    return kind(**{"fraction_evaluate": 0, "min_train_nodes": 1} | OPTIONS.get(kind, {}) | options)


def train(strategy, contents, first=None, rounds=1):
    first = record(w=[0.0, 0.0]) if first is None else first
    return strategy.start(Nodes(contents), first, num_rounds=rounds)


def one_round(strategy, contents, first=None, number=1):
    grid, first = Nodes(contents), record(w=[0.0, 0.0]) if first is None else first
    messages = strategy.configure_train(number, first, ConfigRecord(), grid)
    return strategy.aggregate_train(number, grid.send_and_receive(messages))


def replies_of(contents):
    return [Message(x, reply_to=Message(RecordDict(), n, "train")) for n, x in enumerate(contents)]


def values(arrays):
    return {key: array.numpy().tolist() for key, array in arrays.items()}


@every_strategy
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (content(w=[9.0]), "Array 'w' has the shape (1,), but the model's has (2,)"),
        (content(w=[9.0, 9.0], x=1), "It has an array 'x', which the model lacks"),
        (content(), "It lacks the model's array 'w'"),
        (content(w=[9.0, np.nan]), "Array 'w' holds a NaN"),
        (content(w=["a", "b"]), "is no number"),
        (content(w=Array("float64", (2,), "zip", b"")), "Array 'w' cannot be read"),
        (content(-1, w=[9.0, 9.0]), "'num-examples' must be a number, 0 or more, but is -1"),
        (content(np.nan, w=[9.0, 9.0]), "0 or more, but is nan"),
        (content(10**400, w=[9.0, 9.0]), "0 or more, but is 1000"),
        (content([1], w=[9.0, 9.0]), "must be one number"),
        (RecordDict({"a": record(w=[9.0, 9.0]), "m": MetricRecord()}), "lacks 'num-examples'"),
        (RecordDict({"m": MetricRecord({"num-examples": 1})}), "exactly one ArrayRecord"),
    ],
)
def test_bad_reply_is_attributed_and_changes_neither_model_nor_metrics(kind, bad, cause):
    bad["m" if "m" in bad else "metrics"]["train_loss"] = 99.0
    got, wanted = train(make(kind), [bad, *sound()]), train(make(kind), sound())
    assert got.arrays == wanted.arrays
    assert got.train_metrics_clientapp == {1: {"train_loss": 1.0}}
    assert [(x.client_id, x.round, x.error_type) for x in got.failures] == [
        ("0", 1, "UpdateRefused")
    ]
    assert cause in got.failures[0].message


@every_strategy
def test_no_reply_of_the_right_form_ends_the_run_and_names_the_cause(kind):
    with pytest.raises(InconsistentMessageReplies, match=r"lacks 'size'.*'num-examples'"):
        train(make(kind, weighted_by_key="size"), sound())


@every_strategy
def test_replies_that_weigh_nothing_or_have_all_diverged_keep_the_model(kind, caplog):
    assert one_round(make(kind), [content(0, w=[5.0, 5.0])] * 3) == (None, None)
    assert "'num-examples' is 0 in every usable reply" in caplog.text
    assert one_round(make(kind), [content(w=[5.0, np.nan])] * 3) == (None, None)
    assert one_round(make(kind), [Error(3, "late")] * 3) == (None, None)


@every_strategy
def test_dtypes_are_kept_and_integers_take_the_nearest(kind):
    def arrays(x):
        floats = {"half": np.float16([x]), "brain": np.array([x], bfloat16), "w": np.float32(x)}
        return floats | {"count": np.int64(x), "byte": np.uint8([x]), "flag": np.array([x > 0])}

    contents = [content(50_000, **arrays(x)) for x in (100, 100, 203, 203)]
    got = train(make(kind), contents, record(**arrays(0))).arrays
    assert [(k, x.dtype, x.shape) for k, x in got.items()] == [
        (k, str(x.dtype), x.shape) for k, x in arrays(0).items()
    ]
    assert [got[key].numpy().item() for key in ("count", "byte", "flag")] == [152, 152, True]


@every_strategy
def test_arrays_are_matched_by_key_and_the_replies_are_left_intact(kind):
    first, contents = record(w=[0.0, 0.0], b=[1.0, 1.0]), sound(b=[7.0, 8.0])
    wanted = train(make(kind), contents, first, rounds=2).arrays
    contents[0] = content(1, b=[7.0, 8.0], w=[1.0, 2.0])
    before = copy.deepcopy(contents)
    got = train(make(kind), contents, first, rounds=2).arrays
    assert list(got.items()) == list(wanted.items())
    assert contents == before and values(first) == {"w": [0, 0], "b": [1, 1]}


@every_strategy
@pytest.mark.parametrize("own", [MASK, np.zeros((2, 2), np.float32)])
def test_mask_stays_and_a_node_that_diverges_beside_it_is_refused(kind, own):
    contents = [content(w=[1.0, 1.0], mask=MASK.T), *sound(mask=MASK)]
    got = train(make(kind), contents, record(w=[0.0, 0.0], mask=own))
    assert values(got.arrays) == values(train(make(kind), sound()).arrays) | {"mask": MASK.tolist()}
    assert [x.client_id for x in got.failures] == ["0"]


def test_mask_is_known_by_its_place_in_an_array_of_several_blocks():
    def masked(*places):
        array = np.ones(2 * BLOCK_ENTRIES + 3, np.float32)
        array[list(places)] = -np.inf
        return array

    contents = [content(w=masked(*x)) for x in ([-1, -2], [-1], [1], [-3], [])]
    got = train(make(FedAvg), contents, record(w=masked(-1, -2)))
    assert [x.client_id for x in got.failures] == ["2", "3"]
    np.testing.assert_array_equal(got.arrays["w"].numpy(), masked(-1, -2))


@pytest.mark.parametrize("kind", [FedAvg, FedMedian, FedAvgM])
@pytest.mark.parametrize("first", [record(), record(w=[[0.0] * 3]), record(base=[1.0], x=[2.0])])
def test_nodes_that_agree_replace_a_placeholder_or_send_other_keys(kind, first):
    got = train(make(kind), [content(odd=[7.0]), *sound()], first)
    assert got.arrays == train(make(kind), sound()).arrays
    assert [x.client_id for x in got.failures] == ["0"]


def test_one_reply_may_have_other_keys_but_not_other_shapes():
    first = record(base=[1.0], adapter=[1.0])
    got, _ = one_round(make(FedAvg), [Error(3), content(adapter=[2.0])], first)
    assert values(got) == {"adapter": [2]}
    odd = content(base=[1.0], adapter=[2.0, 2.0])
    assert one_round(make(FedAvg), [Error(3), odd], first) == (None, None)


def test_aggregation_can_be_called_by_itself():
    arrays, metrics = FedAvg().aggregate_train(1, iter(replies_of(sound())))
    assert values(arrays) == {"w": [15 / 6, 23 / 6]} and metrics == {"train_loss": 1.0}
    with pytest.raises(InconsistentMessageReplies, match="no majority"):
        FedAvg().aggregate_train(1, replies_of([content(a=1.0), content(b=1.0)]))


@pytest.mark.parametrize("kind", [FedAdam, FedYogi, FedAdagrad, FedAvgM, QFedAvg])
def test_step_needs_a_model_to_start_from(kind):
    with pytest.raises(AggregationError, match="configure_train"):
        make(kind).aggregate_train(1, replies_of(sound()))
    if kind is not FedAvgM:
        with pytest.raises(AggregationError, match="shape of array 'v'"):
            train(make(kind), sound(), record(v=[0.0, 0.0]))


def test_mean_of_many_replies_is_summed_in_double_precision():
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(21, BLOCK_ENTRIES + 5)).astype(np.float32), range(1, 22)
    contents = [content(weight, w=row) for weight, row in zip(weights, rows, strict=True)]
    got = train(make(FedAvg), contents, record(w=rows[0])).arrays["w"].numpy()
    np.testing.assert_array_equal(got, np.float32(np.average(rows, axis=0, weights=weights)))


def test_mean_of_one_shared_model_says_nothing_of_the_weights():
    shared = Array(np.random.default_rng(0).normal(size=99))
    got, _ = one_round(make(FedAvg), [content(n, w=shared) for n in range(3, 33)], record(w=shared))
    assert got["w"] == shared


def test_sum_that_overflows_is_never_committed():
    contents = [content(1e308, w=[1.0, 0.0]) for _ in range(2)]
    assert one_round(make(FedAvg), contents) == (None, None)


@pytest.mark.parametrize("scale", [5e-324, 1e300])
def test_only_the_ratios_of_the_weights_count(scale):
    contents = [content(scale * n, {"x": 1e10 * n}, w=[0.1 * n, 1e10]) for n in range(1, 21)]
    arrays, metrics = one_round(make(FedAvg), contents)
    assert [*arrays["w"], metrics["x"]] == pytest.approx([4.1 / 3, 1e10, 41e10 / 3], rel=1e-12)


@every_strategy
def test_subclass_of_any_strategy_gets_the_plain_mean_from_fedavg(kind):
    strategy = make(kind)
    strategy.configure_train(1, record(w=[0.0, 0.0]), ConfigRecord(), Nodes(sound()))
    arrays, _ = FedAvg.aggregate_train(strategy, 1, replies_of(sound()))
    assert values(arrays) == {"w": [15 / 6, 23 / 6]}


def test_optimizer_steps_from_what_a_class_behind_it_aggregates():
    class Last(FedAvg):
        def aggregate_train(self, server_round, replies):
            return replies[-1].content["arrays"], None

    class Both(FedAvgM, Last):
        pass

    assert values(train(make(Both, server_learning_rate=2), sound()).arrays) == {"w": [8, 6]}


def test_subclass_that_checks_the_replies_itself_may_allow_more_records():
    class Lenient(FedAvg):
        def _check_and_log_replies(self, replies, is_train, validate=True):
            return super()._check_and_log_replies(replies, is_train, validate=False)

    contents = sound()
    for each, key in zip(contents, "ccw", strict=True):
        each.update(more=record(**{key: [1.0]}), extra=MetricRecord(seconds=2))
    result = train(make(Lenient), contents)
    assert values(result.arrays) == {"w": [1.75, 4.25], "c": [1.0]}
    assert result.train_metrics_clientapp[1] == {"train_loss": 1, "seconds": 2}
    assert [x.message for x in result.failures] == ["Two of its ArrayRecords have the key 'w'."]


@pytest.mark.parametrize("kind", [FedAvgM, FedAdagrad, FedAdam, FedYogi, QFedAvg])
def test_server_step_follows_its_formula_and_survives_its_state_dict(kind):
    rng, x, m, v, state = np.random.default_rng(0), np.zeros(2), 0.0, 0.0, {}
    for t in range(1, 5):
        models, losses = x + rng.normal(size=(2, 2)), rng.random(2)
        rows = zip((1, 3), losses, models, strict=True)
        contents = [content(n, {"train_loss": loss}, w=w) for n, loss, w in rows]
        strategy = make(kind)
        strategy.load_state_dict(state)
        got, state = one_round(strategy, contents, record(w=x), t)[0], strategy.state_dict()
        d = (models[0] + 3 * models[1]) / 4 - x
        if kind is FedAvgM:
            x = x + (m := 0.9 * m + d)
        elif kind is FedAdagrad:
            x = x + 0.1 * d / (np.sqrt(v := v + d**2) + 1e-3)
        elif kind is FedAdam:
            m, v = 0.9 * m + 0.1 * d, 0.99 * v + 0.01 * d**2
            x = x + np.sqrt(1 - 0.99 ** (t + 1)) / (1 - 0.9 ** (t + 1)) * 0.1 * m / (v**0.5 + 1e-3)
        elif kind is FedYogi:
            m, v = 0.9 * m + 0.1 * d, v - 0.01 * d**2 * np.sign(v - d**2)
            x = x + 0.01 * m / (np.sqrt(v) + 1e-3)
        else:
            g, f = 2 * (x - models), losses + 1e-10
            x = x - f**0.1 @ g / np.sum(0.1 * f**-0.9 * (g**2).sum(1) + 2 * f**0.1)
        np.testing.assert_allclose(got["w"].numpy(), x, rtol=1e-9)


@pytest.mark.parametrize("kind", [FedAvgM, FedAdam])
def test_step_leaves_a_variance_positive(kind):
    first, trained = ({"bn.running_var": [x], "w": [x]} for x in (1.0, 0.01))
    rounds = 2 if kind is FedAvgM else 14
    found = values(train(make(kind), [content(**trained)] * 2, record(**first), rounds).arrays)
    assert found["w"][0] < 0 and found["bn.running_var"] == [0.01]


def test_integers_on_which_all_nodes_agree_keep_every_digit():
    contents = [content(n + 1, seed=[2**60 + 1], steps=[7, 2 * (n == 19)]) for n in range(20)]
    contents[-1]["metrics"]["num-examples"] = 190
    found = train(make(FedAvg), contents, record(seed=[0], steps=[0, 0])).arrays
    assert values(found) == {"seed": [2**60 + 1], "steps": [7, 1]}


def test_subclass_may_step_with_flowers_helper():
    class Momentum(strategies.FedOpt):
        def aggregate_train(self, server_round, replies):
            mean, metrics = super().aggregate_train(server_round, replies)
            _, m, _ = self._compute_deltat_and_mt(mean)
            return record(w=self.current_arrays["w"] + m["w"]), metrics

    result = train(make(Momentum, beta_1=0.5), [content(w=[4.0, 8.0])] * 2, rounds=2)
    assert values(result.arrays) == {"w": [4.0, 8.0]}


def test_momentum_steps_from_the_model_that_a_second_start_is_given():
    strategy = make(FedAvgM, server_momentum=0.0, server_learning_rate=0.5)
    assert train(strategy, sound()).arrays == train(strategy, sound()).arrays


def test_qfedavg_needs_a_loss():
    bad = [content(1, {"train_loss": loss}, w=[9.0, 9.0]) for loss in (-1.0, np.nan, [1.0])]
    got = train(make(QFedAvg), bad + sound())
    assert got.arrays == train(make(QFedAvg), sound()).arrays and len(got.failures) == 3
    with pytest.raises(AggregationError, match="'cost'"):
        train(make(QFedAvg, train_loss_key="cost"), sound())


def test_robust_rules_withstand_an_outlier():
    points = [1e6, 0.0, 1.0, 2.0, 4.5, 7.0, 12.0]
    contents = [content(1 + n, {"n": n}, w=[x]) for n, x in enumerate(points)]

    def result(kind, **options):
        arrays, metrics = one_round(make(kind, **options), contents, record(w=[0.0]))
        return arrays["w"].numpy().item(), metrics["n"]

    assert result(FedMedian) == (4.5, 4)
    assert result(FedTrimmedAvg) == (26.5 / 5, 4)
    assert result(Krum, num_malicious_nodes=1) == (2, 3)
    assert result(MultiKrum, num_malicious_nodes=1, num_nodes_to_select=2) == (30.5 / 9, 32 / 9)
    assert result(Bulyan, num_malicious_nodes=1) == (1, 70 / 20)
    last = {"selection_rule": lambda all, bad, count: copy.deepcopy(all[-count:])}
    assert result(Bulyan, num_malicious_nodes=1, **last) == (4.5, 110 / 25)
    assert one_round(make(Bulyan, num_malicious_nodes=2), contents, record(w=[0.0])) == (None, None)


@pytest.mark.parametrize(("dtype", "shared"), [(np.float32, 1e5), (np.float64, 1e12)])
def test_krum_is_not_misled_by_what_all_models_share(dtype, shared):
    contents = [content(w=dtype([shared + x])) for x in (9, 0, 3, 2, 4.5)]
    assert values(one_round(make(Krum), contents, record(w=[0.0]))[0]) == {"w": [shared + 2]}


def test_each_metric_is_the_mean_of_the_nodes_that_have_a_value(caplog):
    reports = [
        (
            1,
            {"same": 0.1, "some": 1, "auc": np.nan, "list": [1, np.nan], "ragged": [1], "no": []},
        ),
        (2, {"same": 0.1, "auc": 0.5, "list": [4, 2], "ragged": [1, 2], "huge": np.inf}),
        (3, {"same": 0.1, "some": 5, "auc": 1.0, "list": [5, 7], "ragged": 1, "huge": 1.0}),
        (0, {"same": np.nan, "idle": 1}),
    ]
    contents = [content(weight, metrics, w=[1.0, 1.0]) for weight, metrics in reports]
    got = train(FedAvg(), contents)
    wanted = {"train_loss": 1, "same": 0.1, "some": 4, "auc": 0.8, "list": [4, 5], "no": []}
    wanted |= {"huge": np.inf}
    assert got.train_metrics_clientapp == got.evaluate_metrics_clientapp == {1: wanted}
    assert values(got.arrays) == {"w": [1, 1]} and not got.failures
    assert "'auc' leaves out 1 of 3 replies" in caplog.text and "from node 0" in caplog.text
    assert "'ragged' has no mean" in caplog.text


def test_evaluation_refuses_a_bad_weight_and_needs_some_weight():
    contents = [content(-1, {"x": 9}), content(1, {"x": 1}), content(0, {"x": 5})]
    assert FedAvg().aggregate_evaluate(1, replies_of(contents))["x"] == 1
    assert FedAvg().aggregate_evaluate(1, replies_of(contents[::2])) is None
    with pytest.raises(InconsistentMessageReplies, match="evaluation"):
        FedAvg(weighted_by_key="n").aggregate_evaluate(1, replies_of(contents))


def test_metrics_function_sees_the_accepted_replies_whole():
    def firsts(contents, key):
        return MetricRecord({key: [float(x["arrays"]["w"].numpy()[0]) for x in contents]})

    got = train(make(FedAvg, train_metrics_aggr_fn=firsts), [content(w=[9.0]), *sound()])
    assert got.train_metrics_clientapp == {1: {"num-examples": [1, 2, 4]}}


def test_subclass_may_use_flowers_helpers():
    class Own(FedAvg):
        def aggregate_train(self, server_round, replies):
            usable, errors = self._check_and_log_replies(replies, is_train=True)
            contents = [reply.content for reply in usable]
            metrics = strategy_utils.aggregate_metricrecords(contents, "num-examples")
            metrics["errors"] = len(errors)
            return strategy_utils.aggregate_arrayrecords(contents, "num-examples"), metrics

    class Choosy(FedAvg):
        def _check_and_log_replies(self, replies, is_train, validate=True):
            return super()._check_and_log_replies(replies[1:], is_train, validate=False)

    wanted = train(make(FedAvg), sound()).arrays
    got = train(make(Own), [Error(3), content(w=[np.nan, 1.0]), content(v=1.0), *sound()])
    assert got.arrays == wanted and [x.client_id for x in got.failures] == ["0", "1", "2"]
    assert got.train_metrics_clientapp == {1: {"train_loss": 1.0, "errors": 1}}
    assert train(make(Choosy), [content(w=[9.0, 9.0]), *sound()]).arrays == wanted


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: FedTrimmedAvg(beta=0.5), ValueError, "under 0.5"),
        (lambda: Krum(num_malicious_nodes=-1), ValueError, "num_malicious_nodes"),
        (lambda: MultiKrum(num_nodes_to_select=0), ValueError, "num_nodes_to_select"),
        (lambda: QFedAvg(0.0), ValueError, "client_learning_rate"),
        (lambda: train(FedAvg(fraction_train=50), sound()), ValueError, "at most 1"),
        (lambda: strategies.FedXgbBagging, AttributeError, "not offered"),
        (lambda: strategies.FedXgbCyclic, AttributeError, "not offered"),
        (
            lambda: strategy_utils.aggregate_arrayrecords([content(0, w=1.0)], "num-examples"),
            AggregationError,
            "is 0 in every reply",
        ),
        (
            lambda: strategy_utils.aggregate_arrayrecords([*sound(), content()], "num-examples"),
            InconsistentMessageReplies,
            "Reply 3 .* lacks the model's array 'w'",
        ),
        (
            lambda: strategy_utils.validate_message_reply_consistency(
                [content(), content(1, {"x": 1})], "num-examples", True
            ),
            InconsistentMessageReplies,
            "lacks the key 'x'",
        ),
    ],
)
def test_bad_argument_is_named(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_fraction_is_of_the_nodes_after_the_wait_and_is_drawn_as_in_flower():
    class Filling(Nodes):
        def get_node_ids(self):
            self.contents, there = [None] * 100, super().get_node_ids()
            return there

    config, strategy = ConfigRecord(), FedProx(0.29, configrecord_key="c", proximal_mu=0.5)
    random.seed(4)
    messages = strategy.configure_train(7, record(), config, Filling([]))
    drawn = [message.metadata.dst_node_id for message in messages]
    assert drawn == random.Random(4).sample(range(100), 28)
    assert messages[0].content["c"] == config == {"proximal-mu": 0.5, "server-round": 7}
