"""Calls and runs on clients that keep their data."""

import json

import numpy as np
import pytest
from deploy import contracts
from deploy.contracts import clients, server
from deploy.support import events

import fedcontract as fc

NUMBERS = {"north": 1, "south": 10, "zoë 3": 100}


def test_a_handle_runs_the_call_on_its_server(federation):
    federation.serve()
    federation.join(NUMBERS)
    handles = federation.server.clients
    assert list(handles) == sorted(NUMBERS) and "west" not in handles
    assert contracts.total(handles) == 111
    assert contracts.total(handles.of(["north", "zoë 3"])) == 101
    assert contracts.total(handles.sample(2, seed=0)) in (11, 101, 110)
    assert contracts.total({}) == 0


def test_two_stages_share_what_stays_on_the_client(federation):
    federation.serve()
    handles = federation.join({"a": 1.0, "b": 2.0, "c": 6.0})
    assert contracts.variance(handles) == pytest.approx(np.var([1, 2, 6]))


def test_a_loader_is_called_when_the_client_joins_and_for_each_round(federation):
    federation.serve(contracts=[contracts.total])
    handles = federation.join({"a": iter(range(5, 9)).__next__})
    assert [contracts.total(handles), contracts.total(handles)] == [6, 7]


def test_own_data_goes_with_values_that_the_server_sends_to_each(federation):
    @fc.federated_computation(clients(np.int64), clients(np.int64))
    def dot(own, factors):
        return fc.federated_sum(fc.federated_map(lambda a, b: a * b, (own, factors)))

    federation.serve(contracts=[dot])
    federation.join({"a": 2, "b": 3})
    assert dot(federation.server.clients, {"b": 100, "a": 10}) == 320


def test_several_parameters_bind_to_the_fields_of_the_data(federation):
    @fc.federated_computation(clients(np.float32), clients(np.float32))
    def mean(values, weights):
        return fc.federated_mean(values, weights)

    federation.serve()
    handles = federation.join({"a": {"weights": 3, "values": 0}, "b": (4.0, 1.0)})
    assert mean(handles, handles) == 1


def test_state_stays_on_the_clients_and_the_run_equals_a_simulation(federation, tmp_path):
    federation.serve()
    for number, client in enumerate(NUMBERS):
        federation.join({client: NUMBERS[client]}, work_dir=tmp_path / str(number))
    options = {"rounds": 12, "clients_per_round": 2, "seed": 3, "progress": False}
    deployed = fc.simulation.train(contracts.ledger(), federation.server.clients, **options)
    simulated = fc.simulation.train(contracts.ledger(), NUMBERS, **options)
    assert deployed.series("added") == simulated.series("added")
    assert [x.clients for x in deployed] == [x.clients for x in simulated]
    assert {tuple(x["types"]) for x in events(tmp_path / "0", "sent")} == {("int64",)}
    assert set(deployed.series("bytes_up").values()) == {2 * (2 + 8)}
    assert len(list((tmp_path / "0" / "states").iterdir())) <= 8
    with pytest.raises(TypeError, match="on their own machines"):
        contracts.ledger().next(0, NUMBERS, deployed.client_states.of(NUMBERS))


def test_state_that_the_server_works_out_last_is_sent_to_stay(federation):
    @fc.federated_computation(clients(np.int64), clients(np.int64))
    def remember(numbers, client_states):
        both = fc.federated_sum(fc.federated_map(lambda a, b: a + b, (numbers, client_states)))
        kept = fc.federated_map(lambda x, n: x + 0 * n, (fc.federated_broadcast(both), numbers))
        return {"total": both, "client_states": kept}

    federation.serve()
    handles = federation.join({"a": 1, "b": 2})
    first = remember(handles, {"a": 0, "b": 0})
    assert (first["total"], remember(handles, first["client_states"])["total"]) == (3, 9)


def test_a_run_takes_given_cohorts_and_no_more_clients_than_there_are(federation):
    federation.serve(grace=0)
    federation.join(NUMBERS)
    handles, options = federation.server.clients, {"rounds": 2, "progress": False}
    given = [["south"], ["north", "away"]]
    history = fc.simulation.train(contracts.ledger(), handles, sampling=given, **options)
    assert [x.clients for x in history] == [("south",), ("north",)]
    assert [(x.client_id, x.error_type) for x in history.failures] == [("away", "Disconnected")]
    history = fc.simulation.train(contracts.ledger(), handles, clients_per_round=50, **options)
    assert history.series("clients") == {1: 3, 2: 3}


def test_values_travel_in_chunks(federation):
    @fc.federated_computation(server((np.float32, [40, 50])), clients(np.float32))
    def scaled(matrix, factors):
        products = fc.federated_map(lambda m, f: m * f, (fc.federated_broadcast(matrix), factors))
        return fc.federated_sum(products)

    limits = fc.deploy.Limits(chunk_bytes=333)
    federation.serve(limits=limits)
    handles = federation.join({"a": 1.0, "b": 2.0}, limits=limits)
    matrix = np.arange(2000, dtype=np.float32).reshape(50, 40).T
    np.testing.assert_array_equal(scaled(matrix, handles), 3 * matrix)


def test_status_counts_clients_rounds_bytes_and_failures(federation):
    federation.serve()
    handles = federation.join({"good": 1, "bad": 7.5})
    contracts.total(handles)
    status = fc.deploy.server_status(federation.server.address, insecure=True)
    assert (status.rounds_started, status.rounds_finished, status.bytes_up) == (1, 1, 10)
    assert [(x.id, x.answers, x.failures) for x in status.clients] == [
        ("bad", 0, 1),
        ("good", 1, 0),
    ]
    assert [(x.client, x.round, x.type) for x in status.incidents] == [("bad", 1, "TypeError")]
    assert "round 1, bad: TypeError" in str(status)


@pytest.mark.parametrize("share_errors", [False, True])
def test_the_text_of_an_exception_stays_unless_the_client_opts_in(
    federation, tmp_path, share_errors
):
    def load():
        raise KeyError("patient 0042")

    federation.serve()
    federation.join({"a": 1})
    federation.join({"b": load}, work_dir=tmp_path, share_errors=share_errors)
    history = fc.simulation.train(
        contracts.ledger(), federation.server.clients, rounds=1, progress=False
    )
    (failure,) = history.failures
    assert (failure.client_id, failure.round, failure.error_type) == ("b", 1, "KeyError")
    assert ("0042" in failure.message + failure.traceback) == share_errors
    assert ("in load" in failure.traceback) == share_errors
    assert "0042" in json.dumps(events(tmp_path, "failed"))


def test_data_of_another_type_is_refused_when_the_client_joins(federation):
    federation.serve(contracts=[contracts.total])
    with pytest.raises(TypeError, match="Expected type int64 but got float"):
        federation.start("a", 1.5).result(60)
    assert [(x.client, x.type) for x in federation.server.status().incidents] == [
        ("a", "TypeError")
    ]


def test_closing_dismisses_the_clients(federation):
    federation.serve()
    end = federation.start("a", 1)
    federation.server.wait_for(["a"], timeout=60)
    with pytest.raises(TimeoutError, match="lacks 'b'"):
        federation.server.wait_for(["a", "b"], timeout=0)
    federation.server.close()
    assert end.result(60) is None


def test_a_second_process_under_one_id_replaces_the_first(federation):
    federation.serve()
    first = federation.start("a", 1)
    federation.server.wait_for(1)
    federation.start("a", 2)
    with pytest.raises(ConnectionError, match="Another process"):
        first.result(60)
    assert contracts.total(federation.server.clients) == 2
