"""An app on sites: from a shell over mutual TLS, its state, and what a site refuses."""

import contextlib
import hashlib
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from deploy.support import eventually
from flower.support import Gathering, Scripted, add_own_number, free_address, model

import fedcontract as fc
import fedcontract.flower as fl
from fedcontract.audit import Policy, PolicyError
from fedcontract.deploy.connection import Connection
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.serving import relay, turns
from fedcontract.flower.app import (
    ArrayRecord,
    ConfigRecord,
    Message,
    MetricRecord,
    RecordDict,
)
from fedcontract.flower.blobs import FileBytes, Spool
from fedcontract.flower.client.site import Site, check_policy
from fedcontract.flower.contracts import AppName
from fedcontract.flower.fleet import Call
from fedcontract.flower.launch.folder import AppFolder
from fedcontract.flower.server.edge import EdgeFleet
from fedcontract.flower.serverapp.strategy import FedAvg
from fedcontract.flower.wire.envelopes import NOTHING, Envelope
from fedcontract.python import registry

PROJECT = """
[project]
name = "walk"
version = "1.0"

[tool.flwr.app.components]
serverapp = "walk:server"
clientapp = "walk:client"

[tool.flwr.app.config]
step = 1.0
"""
APP = """
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client, server = ClientApp(), ServerApp()

@client.train()
def train(message, context):
    number, own = context.node_config["partition-id"], context.state.setdefault("n", MetricRecord())
    own["calls"] = own.get("calls", 0) + 1
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    weights += context.run_config["step"] * own["calls"] * number
    metrics = MetricRecord({"num-examples": 1 + 2 * number})
    return Message(RecordDict({"a": ArrayRecord([weights]), "m": metrics}), reply_to=message)

@server.main()
def main(grid, context):
    result = FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([np.arange(2.0)]), 3)
    print(result.arrays.to_numpy_ndarrays()[0].tolist())
"""
POLICY = 'python_leaves = ["flower.app.walk"]\nallow_as_is = true\nallow_variable_size = true\n'
STANDING_SITE = """
address = "{}"
insecure = true
id = "north"
data.unused.path = "unused.npz"
policy = {{python_leaves = ["flower.fit"], allow_as_is = true, allow_variable_size = true}}
"""
OPEN = Policy.open(python_leaves=["*"])


@pytest.fixture
def start(tmp_path):
    def start(line):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "fedcontract", "flower", *line.split()]
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, **pipes))
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        yield start


def test_folder_gives_the_simulations_result_over_mutual_tls(start, tmp_path):
    def ended(process, status=0):
        printed, logged = process.communicate(timeout=120)
        assert process.returncode == status, logged
        return logged if status else printed

    (tmp_path / "pyproject.toml").write_text(PROJECT)
    (tmp_path / "walk.py").write_text(APP)
    authority, address = fc.deploy.Authority(tmp_path / "certs"), free_address()
    authority.issue_server(["127.0.0.1"])
    for name in ("north", "south"):
        authority.issue_client(name)
    site = f"site --server {address} --credentials certs/clients/"
    server = start(f"serve --credentials certs/server --address {address} -c step=0.5")
    simulation = start("run --num-supernodes 2 -c step=0.5")

    lines = ended(start(f"{site}north"), status=1).partition("--policy:\n")[2]
    assert lines.split() == POLICY.split()
    (tmp_path / "policy.toml").write_text(lines)
    sites = [
        start(f"{site}{name} --policy policy.toml --node-config partition-id={number}")
        for number, name in enumerate(["north", "south"])
    ]
    results = [json.loads(ended(x).splitlines()[-1]) for x in (server, simulation)]
    assert results == [[2.25, 3.25]] * 2  # Three quarters of 0.5 * (1 + 2 + 3).
    assert [ended(x) for x in sites] == ["", ""]
    log = (tmp_path / "fedcontract-client-south" / "log.jsonl").read_text().splitlines()
    assert [x["name"] for x in map(json.loads, log) if x["event"] == "round"] == ["walk 1.0"] * 3


@pytest.mark.parametrize(
    ("rules", "rule"),
    [
        ({"max_epsilon": 3.0, "delta": 1e-6}, "max_epsilon"),
        ({"require_secure_aggregation": True}, "require_secure_aggregation"),
        ({"only_record_sums": True}, "only_record_sums"),
        ({"columns": ["age"]}, "columns"),
        ({"min_cohort": 2}, "min_cohort"),
        ({"hashes": []}, "hashes"),
    ],
)
def test_rule_that_an_app_cannot_keep_to_refuses_it(rules, rule):
    with pytest.raises(PolicyError) as refusal:
        check_policy(Policy.open(python_leaves=["flower.app.walk"], **rules), AppName("walk"))
    assert refusal.value.rule == rule


@pytest.mark.parametrize("theirs", [AppName("walk", "1.1"), AppName("run", "1.0")])
@pytest.mark.parametrize("leaves", [["*"], ["flower.app.walk"]])
def test_site_refuses_another_app_or_version(theirs, leaves):
    site = Site(AppName("walk", "1.0"), fl.clientapp.ClientApp(), {})
    policy = Policy.open(python_leaves=leaves)
    with fc.deploy.Server("127.0.0.1:0", insecure=True, contracts=[theirs.contract]) as server:
        with pytest.raises(ValueError, match=rf"{theirs.name}.*(?s:.*)'walk 1\.0'"):
            site.serve(server.address, client_id="north", policy=policy, insecure=True)
        assert [x.state for x in server.status().clients] == ["refusing"]


def counting_app():
    """Counts its calls in its state, and then fails or waits if the message says so."""
    app = fl.clientapp.ClientApp()

    def count(message, context):
        own = context.state.setdefault("own", MetricRecord({"calls": 0}))
        own["calls"] += 1
        if problem := message.content["config"].get("raise"):
            raise KeyError(problem)
        metrics = MetricRecord({"num-examples": 1, **own})
        return Message(RecordDict({**message.content, "metrics": metrics}), reply_to=message)

    app.train()(count)
    app.query()(count)
    return app


def serve(address, main, **options):
    app = fl.server.ServerApp()
    app.main()(main)
    fl.server.start_server(server_address=address, server_app=app, min_clients=1, **options)


def join(address, **options):
    options = {"client_app": counting_app(), "client_id": "north", "max_wait_time": 20} | options
    fl.client.start_client(server_address=address, **options)


def ask(grid, **config):
    content = RecordDict({"config": ConfigRecord(config)})
    (reply,) = grid.send_and_receive([Message(content, grid.get_node_ids()[0], "query")])
    return reply.error if reply.has_error() else reply.content["metrics"]["calls"]


@pytest.mark.parametrize("share_errors", [False, True])
def test_state_is_of_one_run_and_a_failure_leaves_no_trace(share_errors, tmp_path):
    def main(grid, context):
        answers.append([ask(grid), ask(grid, **{"raise": "a patient"}), ask(grid), ask(grid)])

    answers = []
    with ThreadPoolExecutor(1) as threads:
        for address in (free_address(), free_address()):
            ended = threads.submit(join, address, share_errors=share_errors, work_dir=tmp_path)
            serve(address, main)
            ended.result()
    for first, error, *others in answers:
        assert [first, *others] == [1, 2, 3]
        assert (error.code, error.failure.error_type) == (2, "KeyError")
        assert ("a patient" in error.reason) == share_errors
    assert len(list((tmp_path / "states").iterdir())) == 4  # Each run leaves its last two.


@pytest.mark.parametrize("keeps_folder", [True, False])
def test_round_that_is_repeated_after_a_crash_starts_from_the_same_state(keeps_folder, tmp_path):
    def run(work_dir, crashes_in=None):
        def evaluate(server_round, arrays):
            if server_round == crashes_in:
                raise KeyboardInterrupt

        def main(grid, context):
            alone = {"min_train_nodes": 1, "min_available_nodes": 1, "fraction_evaluate": 0}
            first = FedAvg(**alone).start(grid, ArrayRecord([np.zeros(1)]), 1).arrays
            between.append(ask(grid))
            results.append(FedAvg(**alone).start(grid, first, 5, evaluate_fn=evaluate))

        site, stop = Site(AppName(), counting_app(), {}), threading.Event()
        own = {"client_id": "north", "work_dir": tmp_path / work_dir, "stop": stop}
        with ThreadPoolExecutor(1) as threads, contextlib.ExitStack() as stack:
            stack.callback(stop.set)
            threads.submit(site.serve, address, policy=OPEN, insecure=True, **own)
            serve(address, main, checkpoint_dir=tmp_path / "run", allow_changes=["evaluate_fn"])

    address, results, between = free_address(), [], []
    with pytest.raises(KeyboardInterrupt):
        run("work", crashes_in=4)
    run("work" if keeps_folder else "new")
    calls = [x["calls"] for x in results[-1].train_metrics_clientapp.values()]
    lost = [x.round for x in results[-1].failures if "lost the run's context.state" in x.message]
    assert (calls, lost) == (([3, 4, 5, 6, 7], []) if keeps_folder else ([3, 4, 5], [4, 5]))
    assert (between == [2, 2]) == keeps_folder


def test_run_config_must_have_the_keys_of_the_sites_copy(tmp_path):
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    site = Site(AppName(), counting_app(), {}, AppFolder.read(tmp_path).run_config)
    address, errors = free_address(), []
    with ThreadPoolExecutor(1) as threads:
        own = {"client_id": "north", "policy": OPEN, "insecure": True, "patience": 20}
        threads.submit(site.serve, address, **own)
        serve(address, lambda grid, _: errors.append(ask(grid)), run_config={"stride": 1})
    assert "does not fit this site's app. There is no key 'stride'" in errors[0].reason


def test_classic_app_starts_with_all_its_sites_and_has_the_run_config():
    def client_fn(context):
        assert context.run_config == {"lr": 0.1}
        return Scripted(context, add_own_number)

    address, app = free_address(), fl.clientapp.ClientApp(client_fn)
    strategy = Gathering(initial_parameters=model(np.zeros(2)))
    with ThreadPoolExecutor(3) as threads:
        for number in range(3):
            own = {"client_id": str(number), "node_config": {"partition-id": number}}
            threads.submit(join, address, client_app=app, **own)
        history = fl.server.start_server(
            server_address=address,
            server_app=fl.server.ServerApp(strategy=strategy),
            run_config={"lr": 0.1},
            min_clients=3,
        )
    assert history.metrics_distributed_fit["ids"] == [(1, ["0", "1", "2"])]
    assert history.losses_distributed == [(1, 1.0)]


def test_classic_strategy_that_wants_more_sites_than_are_enrolled_raises(tmp_path):
    authority = fc.deploy.Authority(tmp_path)
    authority.issue_server(["127.0.0.1"])
    authority.issue_client("north")
    files = tuple(tmp_path / "server" / x for x in ("ca.pem", "cert.pem", "key.pem"))
    with pytest.raises(ValueError, match="waits for 2 clients, but the run has 1"):
        fl.server.start_server(
            server_address="127.0.0.1:0",
            strategy=fl.server.strategy.FedAvg(initial_parameters=model(np.zeros(2))),
            certificates=files,
            require_client_certificates=True,
        )


@contextlib.contextmanager
def fleet_of(functions, **options):
    """A fleet of sites whose method `fit` is each one's function, and the event that ends them."""
    stop = threading.Event()
    with (
        ThreadPoolExecutor(len(functions)) as threads,
        fc.deploy.Server("127.0.0.1:0", insecure=True, **options) as server,
    ):
        for name, function in functions.items():
            own = {"client_id": name, "functions": {"flower.fit": function}, "stop": stop}
            threads.submit(fc.deploy.run_client, server.address, insecure=True, policy=OPEN, **own)
        try:
            server.wait_for(len(functions), timeout=30)
            yield EdgeFleet(server), server, stop
        finally:
            stop.set()


def test_slow_site_holds_up_no_other_and_its_call_can_be_withdrawn():
    def slow(envelope):
        began.set()
        assert released.wait(30)
        return envelope

    began, released = threading.Event(), threading.Event()
    with fleet_of({"slow": slow, "quick": lambda envelope: envelope}) as (fleet, server, _):
        send, last = fleet.sender(), NOTHING._replace(fields=b"last")
        withdrawn = send(Call("slow", "fit", NOTHING))
        late, kept = (
            send(Call("slow", "fit", NOTHING, timeout=0.1)),
            send(Call("slow", "fit", last)),
        )
        assert send(Call("quick", "fit", last)).result(30).fields == b"last"
        assert began.wait(30) and withdrawn.cancel()
        assert late.result(30).record.message == "It gave no answer in 0.1 s."
        released.set()
        assert kept.result(30).fields == b"last"
        assert [x.answers for x in server.status().clients] == [1, 1]


def test_site_that_is_gone_is_a_failure():
    with fleet_of({"north": lambda envelope: envelope}, grace=0.1) as (fleet, _, stop):
        assert fleet.nodes() == {int(hashlib.sha256(b"north").hexdigest()[:14], 16): "north"}
        stop.set()
        while fleet.nodes():
            stop.wait(0.01)
        reply = fleet.sender()(Call("north", "fit", NOTHING, server_round=3)).result(30)
    assert (reply.record.error_type, reply.record.round) == ("Disconnected", 3)


def test_tensors_go_from_a_file_and_replies_share_one():
    class Watched(Spool):
        def read(self, offset, size):
            reads.append(size)
            return super().read(offset, size)

    reads, data = [], np.random.default_rng(0).bytes(2**20 + 5)
    sent = Envelope([Watched().add([data]), b"", b"small"], b"{}", [b"attached"])
    with fleet_of(dict.fromkeys("abc", lambda envelope: envelope)) as (fleet, *_):
        replies = [reply for _, reply in fleet.run([Call(x, "fit", sent) for x in "abc"])]
    for reply in replies:
        assert [*map(bytes, reply.tensors), *reply.attachments] == [
            data,
            b"",
            b"small",
            b"attached",
        ]
    assert len({tensor.source for reply in replies for tensor in reply.tensors}) == 1
    assert max(reads) == fc.deploy.Limits().chunk_bytes


def test_model_that_the_server_cannot_read_is_no_sites_failure():
    lost = NOTHING._replace(tensors=[FileBytes(Spool(), 0, 100)])
    with (
        fleet_of({"north": lambda envelope: envelope}) as (fleet, *_),
        pytest.raises(OSError, match="has been cut short"),
    ):
        fleet.sender()(Call("north", "fit", lost)).result(30)


def test_answer_whose_tensor_is_cut_short_is_refused(monkeypatch):
    def submit(connection, head, payload, _, submit=Connection.submit):
        return submit(connection, head, Payload([bytes(payload)[:100]]))

    monkeypatch.setattr(Connection, "submit", submit)
    with fleet_of({"north": lambda envelope: envelope}) as (fleet, *_):
        reply = fleet.sender()(Call("north", "fit", NOTHING._replace(tensors=[bytes(200)])))
        assert reply.result(30).is_refusal
    assert reply.result().record.message == "The payload ends before its values do."


def test_large_downloads_take_turns_but_slow_links_hold_up_nobody(monkeypatch):
    class Slow(Spool):
        def read(self, offset, size):
            if offset == 0:  # No download ends before all have begun.
                began.append((time.monotonic(), size))
                together.wait(30)
            return super().read(offset, size)

    began, together, names = [], threading.Barrier(6), list("abcdef")
    monkeypatch.setattr(turns, "_BYTES_A_STEP", 2**15)
    sent = NOTHING._replace(tensors=[Slow().add([bytes(2**21)])])
    with fleet_of(dict.fromkeys(names, lambda _: NOTHING)) as (fleet, *_):
        started = time.monotonic()
        replies = [reply for _, reply in fleet.run([Call(x, "fit", sent) for x in names])]
    assert [reply.fields for reply in replies] == [NOTHING.fields] * 6
    starts, chunks = zip(*began, strict=True)
    assert max(starts) - started >= 0.3  # The five before it are 320 steps ahead of the pace.
    assert sorted(chunks) == [2**15] * 3 + [2**18] * 3


def test_call_waits_for_an_officer(tmp_path, monkeypatch):
    def run_site():
        with registry.using({"flower.fit": lambda envelope: envelope}):
            fc.deploy.run_site(file, stop)

    monkeypatch.setattr(relay, "_OFFER_SECONDS", 0.05)
    np.savez(tmp_path / "unused.npz", 1)
    stop, file = threading.Event(), tmp_path / "site.toml"
    with ThreadPoolExecutor(1) as threads, fc.deploy.Server("127.0.0.1:0", insecure=True) as server:
        file.write_text(STANDING_SITE.format(server.address))
        threads.submit(run_site)
        try:
            server.wait_for(1, timeout=30)
            future = EdgeFleet(server).sender()(Call("north", "fit", NOTHING))
            eventually(lambda: server.status().studies[0].state == "waiting")
            assert not future.done()
            (request,) = fc.deploy.Approvals(file).waiting()
            fc.deploy.Approvals(file).approve(request.id)
            assert future.result(30).fields == NOTHING.fields
        finally:
            stop.set()
