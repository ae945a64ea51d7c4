"""An unchanged app of the Message API carries on from its checkpoints, bit for bit."""

import collections
import dataclasses
import functools
import random
import subprocess
import sys
import threading
import tracemalloc

import attrs
import numpy as np
import pytest
from flower.near import counting_app, run_near, zeros

import fedcontract as fc
from fedcontract.flower.app import ConfigRecord, Message, MetricRecord, RecordDict
from fedcontract.flower.serverapp import strategy as strategies
from fedcontract.flower.serverapp.strategy import FedAdam, FedAvg, FedAvgM

CheckpointError = fc.simulation.CheckpointError


class Stop(BaseException):
    pass


class Nodes:
    """Counts the nodes' calls, and stops the run at one of them. Node 1 fails in round 2."""

    def __init__(self, stop_at=None):
        self.calls, self.stop_at = 0, stop_at

    def __call__(self, number, message):
        self.calls += 1
        if self.calls == self.stop_at:
            raise Stop
        if (number, message.content.get("config", {}).get("server-round")) == (1, 2):
            raise OSError("the disk is gone")


def run(main, folder=None, stop_at=None, seed=0, **options):
    """What main returns, the next random numbers, and how many calls the nodes got."""
    random.seed(seed), np.random.seed(seed)
    nodes = Nodes(stop_at)
    found = run_near(main, counting_app(nodes), checkpoint_dir=folder, **{"count": 4} | options)
    return (found, random.random(), np.random.random()), nodes.calls


def check_resumes(main, folder, stops):
    """Stop a run after each of these numbers of calls in turn, and compare it with a whole one."""
    whole, calls = run(main)
    for stop_at in stops:
        with pytest.raises(Stop):
            run(main, folder, stop_at)
    resumed, last_calls = run(main, folder)
    assert resumed == whole and 0 < last_calls < calls
    assert run(main, folder)[0] == whole
    return whole[0]


def rounds_of(make, rounds=4, **options):
    return lambda grid, context: make().start(grid, zeros(), rounds, **options)


@dataclasses.dataclass
class Patience:
    waited: int = 0


class Restless(FedAdam):
    """Has all kinds of changing attributes, and no `state_dict` of its own."""

    def __init__(self, history, rate=0.5):
        super().__init__(fraction_train=0.5, fraction_evaluate=0.5)
        self.history, self.rate, self.patience = history, rate, Patience()
        self.numbers, self.lock = np.random.default_rng(5), threading.Lock()
        self.seen = collections.defaultdict(lambda: 7)

    def configure_train(self, server_round, arrays, config, grid):
        self.grid, self.eta = grid, self.eta * 0.9
        self.patience.waited += 1
        config["rate"] *= self.rate + self.numbers.random() + np.random.random()
        config["rate"] += sum(self.seen.values()) + self.patience.waited
        config.pop("first", None)
        if server_round == 1:
            self.first, self.config = arrays, config
        self.config["drift"] = self.first["0"].numpy().sum() + server_round
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        for reply in replies:
            self.seen[reply.metadata.src_node_id] += 1
        self.history.append((server_round, {len(replies)}, np.float32(self.eta), b"\xff"))
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize(
    "make",
    [
        lambda: FedAvgM(0.5, server_momentum=0.9),
        lambda: strategies.FedYogi(fraction_train=0.5),
        lambda: strategies.DifferentialPrivacyServerSideAdaptiveClipping(
            FedAdam(fraction_train=0.25, min_train_nodes=1), 0.0, 1, clipped_count_stddev=0.0
        ),
    ],
)
def test_built_in_strategy_resumes(make, tmp_path):
    def mean(number, arrays):
        return MetricRecord({"mean": arrays["0"].numpy().mean()})

    result = check_resumes(rounds_of(make, evaluate_fn=mean), tmp_path, [8, 9])
    assert result.failures and len(result.evaluate_metrics_serverapp) == 5


def test_attributes_configs_and_the_servers_state_resume(tmp_path):
    def main(grid, context):
        history, config = [], ConfigRecord({"rate": 1.0, "first": True})

        def note(number, arrays):
            context.state["best"] = arrays if number < 2 else context.state["best"]

        result = Restless(history).start(grid, zeros(), 4, train_config=config, evaluate_fn=note)
        return result, history, config, context.state

    _, history, config, state = check_resumes(main, tmp_path, [6, 7])
    assert len(history) == 4 and "first" not in config and state["best"] != zeros()


class Judge:
    def __init__(self):
        self.best, self.patience = 0.0, Patience()

    def __call__(self, number, arrays, *, log, numbers):
        self.patience.waited += 1
        self.best = max(self.best, numbers.random())
        log.append(number)
        return MetricRecord({"best": self.best, "waited": self.patience.waited, "log": log[:]})


@pytest.mark.parametrize("take", [lambda judge: judge, lambda judge: judge.__call__])
def test_objects_and_arguments_that_evaluate_fn_changes_resume(take, tmp_path):
    def main(grid, context):
        judge = functools.partial(take(Judge()), log=[], numbers=np.random.default_rng(1))
        return FedAvg(fraction_evaluate=0.0).start(grid, zeros(), 3, evaluate_fn=judge)

    assert check_resumes(main, tmp_path, [10]).evaluate_metrics_serverapp[3]["waited"] == 4


def test_outer_arrays_are_saved_only_if_they_change(tmp_path):
    def main(grid, context):
        test_data, sums = np.ones(2**17), {"all": np.zeros(1)}
        alias = sums["all"]

        def note(number, arrays):
            sums["all"] += number * test_data[0]

        FedAvg(fraction_evaluate=0.0).start(grid, zeros(), 3, evaluate_fn=note)
        return alias.item()

    assert check_resumes(main, tmp_path, [10]) == 6
    assert max(x.stat().st_size for x in tmp_path.rglob("*")) < 2**19


def test_outer_variables_class_attributes_and_slots_resume(tmp_path):
    def main(grid, context):
        best, first, curve, cache = 0.0, None, {"means": []}, None

        @attrs.define(init=False)
        class Slotted(FedAvg):
            calls: int
            __init__, rounds = FedAvg.__init__, []

            def configure_train(self, server_round, arrays, config, grid):
                self.calls = getattr(self, "calls", 0) + 1
                self.rounds.append(server_round)
                config["rate"] = 3 - self.calls - len(self.rounds)
                return FedAvg.configure_train(self, server_round, arrays, config, grid)

        def note(number, arrays):
            nonlocal best, first, cache
            cache = cache or threading.Lock()
            first = arrays.to_numpy_ndarrays() if number == 1 else first
            curve["means"].append(arrays["0"].numpy().mean())
            best = max(best, curve["means"][-1])
            return MetricRecord({"best": best})

        result = Slotted().start(grid, zeros(), 3, evaluate_fn=lambda n, x: note(n, x))
        return result, first[0].tolist(), curve

    result, first, curve = check_resumes(main, tmp_path, [18])
    assert result.evaluate_metrics_serverapp[3]["best"] == first[0] > curve["means"][-1]


def counts(grid):
    replies = grid.send_and_receive(Message(RecordDict(), x, "query") for x in grid.get_node_ids())
    return [reply.content["metrics"]["count"] for reply in replies]


def two_stages(grid, context, first_rounds=2):
    before = counts(grid)
    first = FedAvg(0.5, 0).start(grid, zeros(), context.run_config.get("warm-up", first_rounds))
    between = counts(grid)
    second = FedAdam(fraction_train=0.5, fraction_evaluate=0).start(grid, first.arrays, 3)
    return before, first, between, second, counts(grid)


@pytest.mark.parametrize("stop_at", [7, 10, 13, 16, 20])
def test_mains_own_messages_count_once(tmp_path, stop_at):
    assert check_resumes(two_stages, tmp_path, [stop_at])[0] == [1, 1, 1, 1]


def test_later_call_begins_afresh_if_an_earlier_one_gets_more_rounds(tmp_path):
    def longer(grid, context):
        return two_stages(grid, context, first_rounds=3)

    short = run(two_stages, tmp_path)[0]
    assert run(longer, tmp_path)[0] == run(longer)[0] != short


def test_loop_of_single_rounds_resumes_and_goes_on(tmp_path):
    def main(grid, context):
        strategy, results = Restless([]), [fc.flower.serverapp.strategy.Result(zeros())]
        config = ConfigRecord({"rate": 1.0})
        for _ in range(context.run_config.get("num-server-rounds", 3)):
            results.append(strategy.start(grid, results[-1].arrays, 1, train_config=config))
        return results

    check_resumes(main, tmp_path / "stopped", [7])
    run(main, tmp_path, run_config={"num-server-rounds": 2})
    assert run(main, tmp_path, run_config={"num-server-rounds": 3}) == (run(main)[0], 4)


def test_same_objects_may_be_run_again(tmp_path):
    def main_on(strategy, config):
        return lambda grid, context: strategy.start(grid, zeros(), 3, train_config=config)

    def fresh():
        return main_on(Restless([]), ConfigRecord({"rate": 1.0}))

    with pytest.raises(Stop):
        run(same := fresh(), tmp_path, 5)
    assert run(same, tmp_path, allow_changes=["strategy", "train_config"])[0] == run(fresh())[0]


def fedavg(rate=1, rounds=2, size=2, kind=FedAvg, scale=1, **options):
    def main(grid, context):
        config, strategy = ConfigRecord({"rate": rate}), kind(fraction_evaluate=0, **options)
        return strategy.start(grid, zeros(size), rounds, 60, config, None, lambda *_: {"x": scale})

    return main


@pytest.mark.parametrize(
    ("main", "options", "name", "difference"),
    [
        (fedavg(fraction_train=0.5), {}, "strategy", "fraction_train is 1.0 there and 0.5 here"),
        (fedavg(rate=2), {}, "train_config", "rate is 1 there and 2 here"),
        (fedavg(scale=2), {}, "evaluate_fn", "scale is 1 there and 2 here"),
        (fedavg(), {"count": 3}, "num_nodes", "num_nodes is 4 there and 3 here"),
        (fedavg(), {"run_config": {"warmup-rounds": 7}}, "run_config", "is 5 there and 7 here"),
    ],
)
def test_other_settings_are_named_and_may_be_allowed(tmp_path, main, options, name, difference):
    (first, *_), _ = run(fedavg(), tmp_path, run_config={"warmup-rounds": 5})
    with pytest.raises(CheckpointError, match=difference) as raised:
        run(main, tmp_path, **options)
    assert raised.value.changes == (name,)
    assert run(main, tmp_path, allow_changes=[name], **options)[0][0] == first


def test_allowed_change_takes_effect(tmp_path):
    run(fedavg(rounds=1), tmp_path)
    main = fedavg(rate=0, fraction_train=0.25, min_train_nodes=1)
    (result, *_), calls = run(main, tmp_path, allow_changes=["train_config", "strategy"])
    assert calls == 1 and result.arrays["0"].numpy().tolist() == [2.5, 2.5]


@pytest.mark.parametrize(
    ("main", "text"),
    [
        (fedavg(rounds=1), "2 rounds, and this one has only 1"),
        (fedavg(size=3), "other arrays than initial_arrays"),
        (fedavg(kind=FedAdam), "the strategy FedAvg, and this is FedAdam"),
        (lambda grid, context: run(fedavg(), grid.checkpoint_dir), "in use by another run"),
    ],
)
def test_another_run_is_refused(tmp_path, main, text):
    run(fedavg(), tmp_path)
    with pytest.raises(CheckpointError, match=text):
        run(main, tmp_path)


def test_unknown_change_is_refused(tmp_path):
    with pytest.raises(ValueError, match="names from strategy, train_config"):
        run(fedavg(), tmp_path, allow_changes=["rate"])


@pytest.mark.parametrize(
    ("first", "change", "path"),
    [
        (lambda: None, lambda x, replies: replies, r"strategy.own\[0\], a Message"),
        (lambda: (x for x in "abc"), lambda x, replies: next(x) and x, "own, a generator"),
        (bytearray, lambda x, replies: x.append(1) or x, "own, a bytearray"),
        (list, lambda x, replies: [*x, Patience()], "a Patience"),
    ],
)
def test_state_that_cannot_be_saved_is_named_at_once(tmp_path, first, change, path):
    class Keeping(FedAvg):
        def __init__(self):
            super().__init__()
            self.own = first()

        def aggregate_train(self, server_round, replies):
            self.own = change(self.own, replies)
            return super().aggregate_train(server_round, replies)

    class Declared(Keeping):
        def state_dict(self):
            return {}

    with pytest.raises(CheckpointError, match=f"{path} .* define state_dict"):
        run(rounds_of(Keeping, 1), tmp_path)
    run(rounds_of(Declared, 1), tmp_path)


def test_pytorch_module_and_optimizer_of_a_strategy_resume(tmp_path):
    torch = pytest.importorskip("torch")

    class Learning(FedAvg):
        def __init__(self):
            super().__init__(fraction_evaluate=0)
            self.net = torch.nn.Linear(1, 1)
            self.momentum = torch.zeros(1, 1)

        def configure_train(self, server_round, arrays, config, grid):
            self.net(torch.rand(1)).sum().backward()
            self.momentum += self.net.weight.grad
            self.net.weight.data -= self.momentum
            self.net.zero_grad()
            config["rate"] = self.net.weight.item()
            return super().configure_train(server_round, arrays, config, grid)

    check_resumes(rounds_of(lambda: torch.manual_seed(0) and Learning()), tmp_path, [10])


def test_privacy_of_a_round_that_was_not_saved_still_counts(tmp_path):
    class Spending(FedAvg):
        rounds = 0

        def aggregate_train(self, server_round, replies):
            self.rounds += 1
            return super().aggregate_train(server_round, replies)

        def _spent(self):
            return self.rounds

        def _restore_spent(self, spent):
            self.rounds = spent

    def main(grid, context):
        (strategy := Spending()).start(grid, zeros(), 2)
        return strategy.rounds

    for stop_at in 5, 13:  # In the evaluations of rounds 1 and 2.
        with pytest.raises(Stop):
            run(main, tmp_path, stop_at)
    assert run(main, tmp_path)[0][0] == 4


def test_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    main = fedavg(rounds=3, size=10_000)
    whole = run(main, tmp_path)[0]
    data = bytearray((path := tmp_path / "start-1" / "round-000003.ckpt").read_bytes())
    data[data.index(whole[0].arrays["0"].data[-64:]) + 70_000] ^= 1
    path.write_bytes(data)
    assert run(main, tmp_path) == (whole, 4)


def test_saving_makes_no_copy_of_the_model(tmp_path):
    def main(grid, context):
        arrays = zeros(2**21)
        tracemalloc.start()
        try:
            FedAvg(0, 0).start(grid, arrays, 1)
            return tracemalloc.get_traced_memory()[1] / arrays.count_bytes()
        finally:
            tracemalloc.stop()

    assert run(main, tmp_path)[0][0] < 0.3


APP = """
import random, sys
import numpy as np
from fedcontract.flower.app import ArrayRecord, Message, MetricRecord, RecordDict
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.serverapp import ServerApp
from fedcontract.flower.serverapp.strategy import FedAdam
from fedcontract.flower.simulation import run_simulation

client, server = ClientApp(), ServerApp()

@client.train()
def train(message, context):
    speed = context.state["speed"] = context.state.get("speed", 0) + np.random.normal(size=20_000)
    arrays = ArrayRecord([message.content["arrays"]["0"].numpy() + STEP * speed])
    metrics = MetricRecord({"num-examples": 1 + context.node_id, "draw": random.random()})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

def pause(number, arrays):
    if number == 3:
        print("in round 3", flush=True)
        sys.stdin.read()

@server.main()
def main(grid, context):
    first = ArrayRecord([np.zeros(20_000)])
    strategy = FedAdam(fraction_train=0.7, fraction_evaluate=0)
    results.append(strategy.start(grid, first, 4, evaluate_fn=pause))

def run(folder, seed, step=0.5):
    global STEP, results
    STEP, results = step, []
    random.seed(seed)
    run_simulation(server, client, 3, None, {"init_args": {"num_cpus": 1}}, checkpoint_dir=folder)
    return results[0]
"""
SECOND = """
try:
    run(sys.argv[1], 1, step=0.25)
except Exception as error:
    print(error)
print("Same:", run(sys.argv[1], 1) == run(None, 0))
"""


def test_killed_simulation_ends_as_the_unbroken_one_does(tmp_path):
    command = [sys.executable, "-c", f"{APP}run(sys.argv[1], 0)", tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as first:
        try:
            assert first.stdout.readline() == "in round 3\n"
        finally:
            first.kill()
    command[2] = APP + SECOND
    second = subprocess.run(command, input="", capture_output=True, text=True, check=True)
    assert "client_app.train.default.STEP is 0.5 there and 0.25 here" in second.stdout
    assert "Same: True" in second.stdout and "Carrying on after round 2." in second.stderr
