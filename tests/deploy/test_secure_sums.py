"""Secure sums between real processes, what the server sees of them, and what a client refuses."""

import io
import itertools
import math

import numpy as np
import pytest
from deploy import contracts
from deploy.contracts import clients, secure_total, vector_of
from deploy.support import causes, events, eventually, tampering

import fedcontract as fc
from fedcontract.deploy import payloads
from fedcontract.deploy.secure import crypto, graph, sharing
from fedcontract.deploy.serving.tasks import TaskQueue


def test_processes_give_the_exact_sum_whoever_dies_at_whichever_step(
    federation, authority, tmp_path
):
    server = federation.serve(
        credentials=authority.issue_server(["127.0.0.1"]), grace=0, quorum=0.1
    )
    names, processes = [str(number) for number in range(6)], {}

    def total_with(deaths):
        for name in names:
            (plan := tmp_path / f"{name}.plan").write_text(deaths.get(name, ""))
            if name not in processes:
                own = authority.issue_client(name)
                processes[name] = federation.spawn_client(
                    name, int(name), is_vector=True, plan=plan, credentials=own
                )
        server.wait_for(names, timeout=120)
        try:
            return secure_total(server.clients)
        finally:
            for name in deaths:
                assert processes.pop(name).wait(30) == 1

    for deaths in [
        {},
        {"0": "advertise", "1": "share"},
        {"2": "work", "3": "unmask"},
        {"4": "work", "5": "work"},
        dict.fromkeys("012", "work"),  # That is more than a third, so the others start again.
    ]:
        counted = [name for name in names if deaths.get(name) in (None, "unmask")]
        expected = sum(vector_of(int(name)) for name in counted)
        np.testing.assert_array_equal(total_with(deaths), expected)
    with pytest.raises(fc.deploy.QuorumError, match="Too few sound shares"):
        total_with(dict.fromkeys("345", "unmask"))


def test_a_third_may_drop_from_a_sparse_graph(federation):
    size = 99
    assert graph.shape_for(size).degree < size - 1
    federation.serve()
    too_large = np.full(contracts.VECTOR.shape, 1001)
    handles = federation.join({str(n): vector_of(n) if n % 3 else too_large for n in range(size)})
    expected = sum(vector_of(n) for n in range(size) if n % 3)
    np.testing.assert_array_equal(secure_total(handles), expected)


def test_all_the_sums_of_a_stage_cover_the_same_clients_and_none_wraps(federation):
    @fc.federated_computation(clients(np.int64))
    def sums(n):
        small = fc.federated_map(lambda n: n % 256, n)
        secure = fc.federated_secure_sum(n, np.int64(2**61)), fc.federated_secure_sum(small, 255)
        return *secure, fc.federated_sum(small)

    numbers = {"a": 2**61 - 1, "b": 2**61 - 1, "c": 2**61 - 1}
    federation.serve()
    assert sums(federation.join(numbers | {"past": 2**62})) == sums(numbers)
    federation.join(dict.fromkeys("defg", 0))
    with pytest.raises(fc.framework.ComputationError, match="could pass 64 bits"):
        sums(federation.server.clients)


def test_after_too_many_drop_outs_nothing_is_unmasked_and_a_new_sum_starts(federation, tmp_path):
    federation.serve(quorum=0.1)
    federation.join({"a": vector_of(0)}, work_dir=tmp_path)
    federation.join({"b": vector_of(1), "c": None, "d": None})
    found = secure_total(federation.server.clients)
    np.testing.assert_array_equal(found, vector_of(0) + vector_of(1))
    with pytest.raises(fc.deploy.QuorumError, match="needs 2 clients, and has 1"):
        secure_total(federation.server.clients.of(["a"]))
    assert [x["step"] for x in events(tmp_path, "sent")] == [
        *["advertise", "share", "work"] * 2,
        "unmask",
    ]


@pytest.fixture
def received(monkeypatch):
    """Every answer that the server is handed, by client."""
    answers, deliver = {}, TaskQueue.deliver

    def record(queue, client, task_id, answer):
        answer.seek(0)
        answers.setdefault(client, []).append(answer.read())
        return deliver(queue, client, task_id, answer)

    monkeypatch.setattr(TaskQueue, "deliver", record)
    return answers


def looks_uniform(answer):
    """A chi-squared test of each byte of the numbers, which noise fails once in a billion runs."""
    (rows,) = payloads.decode(io.BytesIO(answer), [fc.TensorType(np.uint8, [4096, 2])])
    counts = [np.bincount(column, minlength=256) for column in rows.T]
    return all(((each - 16) ** 2 / 16).sum() < 430 for each in counts)


def test_a_masked_vector_is_noise_and_new_in_each_round(federation, received):
    federation.serve()
    handles = federation.join({name: vector_of(0) for name in "abc"})
    for _ in range(2):
        np.testing.assert_array_equal(secure_total(handles), 3 * vector_of(0))
    masked = [answer for answers in received.values() for answer in answers[2::4]]
    assert len(set(masked)) == 6 and all(map(looks_uniform, masked))
    everything = b"".join(itertools.chain(*received.values()))
    assert not any(vector_of(0)[:8].astype(x).tobytes() in everything for x in ("u2", "i4", "i8"))


def test_with_the_masks_turned_off_it_is_not(federation, received, monkeypatch):
    monkeypatch.setattr(crypto, "_add_stream", lambda *_: None)
    federation.serve()
    secure_total(federation.join({name: vector_of(0) for name in "abc"}))
    assert not looks_uniform(received["a"][2])


def swap_a_key(share):
    share.neighbours[0].mask_key = crypto.public_key(bytes(range(32)))


@pytest.mark.parametrize(
    ("step", "change", "reason"),
    [
        ("unmask", lambda x: x.dropped.append("b"), "both kinds of share of 'b'"),
        ("unmask", lambda x: x.survivors.remove("a"), "must keep"),
        ("unmask", lambda x: x.survivors.__delitem__(slice(1, None)), "the threshold is 3"),
        ("work", lambda x: x.letters.Clear(), "the threshold is 3"),
        ("work", lambda x: setattr(x, "call", "another"), "no keys for this secure sum"),
        ("share", lambda x: x.neighbours.pop(), "3 distinct neighbours"),
        ("share", swap_a_key, "not genuine. The keys do not bear"),
    ],
)
def test_a_client_refuses_a_step_that_would_expose_a_value(
    federation, authority, monkeypatch, step, change, reason
):
    tampering(monkeypatch, "a", step, change)
    federation.serve(credentials=authority.issue_server(["127.0.0.1"]))
    for name in "abcd":
        federation.join({name: vector_of(0)}, credentials=authority.issue_client(name))
    secure_total(federation.server.clients)
    (incident,) = federation.server.status().incidents
    assert (incident.client, incident.type) == ("a", "TaskRefused") and reason in incident.message


def test_a_neighbour_from_another_authority_is_refused(
    federation, authority, monkeypatch, tmp_path
):
    forger = fc.deploy.Authority(tmp_path / "forger")

    def invent(share):
        credentials = fc.deploy.Credentials.load(forger.issue_client(share.neighbours[0].client))
        crypto.sign(share.neighbours[0], crypto.context_of(share.sum), credentials)

    tampering(monkeypatch, "a", "share", invent)
    federation.serve(credentials=authority.issue_server(["127.0.0.1"]))
    for name in "abc":
        federation.join({name: vector_of(0)}, credentials=authority.issue_client(name))
    secure_total(federation.server.clients)
    assert "issued by another authority" in federation.server.status().incidents[0].message


def test_a_round_is_unmasked_once_also_across_a_restart(federation, monkeypatch, tmp_path):
    server = federation.serve()
    federation.join({"a": vector_of(0)}, work_dir=tmp_path)
    handles = server.clients.of(["a", "b", "c"])
    federation.join({"b": vector_of(0), "c": vector_of(0)})
    sum_ids = []
    tampering(
        monkeypatch, "a", "advertise", lambda x: x.CopyFrom((sum_ids.append(x), sum_ids[0])[1])
    )
    secure_total(handles)
    for restarts in (1, 2):
        np.testing.assert_array_equal(secure_total(handles), 2 * vector_of(0))
        assert "helped to unmask this sum" in str(server.clients.attendance().failures["a"])
        federation.start("a", vector_of(0), work_dir=tmp_path)
        eventually(lambda n=restarts: len(events(tmp_path, "connected")) == n + 1)


def test_a_policy_sets_the_smallest_cohort_also_after_drop_outs(federation):
    federation.serve()
    policy = fc.audit.Policy(require_secure_aggregation=True, min_cohort=4)
    federation.join({name: vector_of(0) for name in "abc"} | {"d": None}, policy=policy)
    with pytest.raises(fc.deploy.QuorumError) as caught:
        secure_total(federation.server.clients)
    assert causes(caught.value.failures) == dict.fromkeys("abc", "PolicyError") | {
        "d": "TaskRefused"
    }


def test_a_later_stage_can_use_a_secure_sum(federation):
    @fc.federated_computation(clients(np.int32))
    def above_a_third(n):
        total = fc.federated_broadcast(fc.federated_secure_sum(n, 100))
        flags = fc.federated_map(
            lambda n, total: fc.arrays.cast(3 * n > total, np.int32), (n, total)
        )
        return fc.federated_secure_sum(flags, 1)

    federation.serve()
    assert above_a_third(federation.join({"a": 50, "b": 40, "c": 1})) == 2


def chance_of(marked, others, drawn, counts):
    ways = sum(math.comb(marked, n) * math.comb(others - marked, drawn - n) for n in counts)
    return ways / math.comb(others, drawn)


@pytest.mark.parametrize("size", [100, 1000, 10**5])
def test_the_graph_meets_the_bounds_of_bell_et_al(size):
    def holds(k, t):
        exposed = chance_of(size // 10, size - 1, k, range(t, k + 1)) + (1 / 10 + 1 / 3) ** (k / 2)
        stranded = chance_of(size - 1 - size // 3, size - 1, k, range(t + 1))
        return size * exposed < 2**-40 and size * stranded < 2**-30

    shape = graph.shape_for(size)
    assert holds(shape.degree, shape.threshold)
    assert not any(holds(shape.degree - 2, t) for t in range(shape.degree - 1))
    assert graph.shape_for(size**2).degree <= 2 * shape.degree  # As a logarithm does.


@pytest.mark.parametrize("size", [2, 3, 4, 50, 101])
def test_being_neighbours_is_mutual(size):
    neighbours = graph.neighbours_in([str(n) for n in range(size)])
    assert all(x in neighbours[peer] for x, peers in neighbours.items() for peer in peers)
    assert {len(set(peers) - {x}) for x, peers in neighbours.items()} == {
        graph.shape_for(size).degree
    }


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    secret = bytes([255] * 32)
    shares = list(enumerate(sharing.split(secret, 5, 3)))
    for count in (2, 3):
        results = {sharing.combine(dict(x)) for x in itertools.combinations(shares, count)}
        assert results == {secret} if count == 3 else secret not in results
