"""A site holds all its studies to one budget, whatever becomes of its process and its files."""

import argparse
import collections
import contextlib
import json
import runpy
import shutil
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
from deploy import contracts
from deploy.support import TESTS, causes, events, eventually, tampering

import fedcontract as fc
from fedcontract.audit import Policy
from fedcontract.audit.budget import Budget
from fedcontract.cli import budget, client
from fedcontract.deploy.participation import ledger
from fedcontract.executors.remote import Remote

SAVED = Path(__file__).with_name("saved")
NUMBERS = contracts.clients(fc.SequenceType(np.float64))
DELTA, DATA = 1e-6, [0.5] * 20


def noisy_total(noise_multiplier, sampling_rate=1.0):
    mechanism = {"clip": 1.0, "noise_multiplier": noise_multiplier, "sampling_rate": sampling_rate}
    return fc.federated_computation(
        lambda data: fc.federated_sum(fc.sequence_record_sum(data, lambda x: x, **mechanism)),
        NUMBERS,
    )


def epsilon(*sums, orders=None):
    """By the accountant itself, for sums that are each `(rate, multiplier, count)`."""
    accountant = dp_accounting.rdp.RdpAccountant(orders)
    for rate, noise, count in sums:
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        accountant.compose(event, count)
    return accountant.get_epsilon(DELTA)


def enough_for(*sums):
    return Policy(max_epsilon=epsilon(*sums) + 1e-9, delta=DELTA)


TOTAL, THREE_ROUNDS = noisy_total(5.0), enough_for((1.0, 5.0, 3))


def start(federation, folder, policy=THREE_ROUNDS, name="a", **options):
    """A server of its own, with one client on this folder."""
    federation.serve(**options)
    return federation.join({name: DATA}, work_dir=folder, policy=policy)


def answers(site, contract=TOTAL):
    try:
        return bool(np.isfinite(contract(site)))
    except fc.deploy.QuorumError as error:
        if "rule max_epsilon" not in str(error):
            raise
        return False


def test_two_studies_share_the_budget_and_stop_before_it_is_passed(federation, tmp_path):
    policy, sampled = enough_for((1.0, 5.0, 2), (0.1, 4.0, 2)), noisy_total(4.0, 0.1)
    first = start(federation, tmp_path, policy)
    assert [answers(first), answers(first, sampled)] == [True, True]
    (tmp_path / "log.jsonl").unlink()
    second = start(federation, tmp_path, policy)
    assert [answers(second), answers(second), answers(first)] == [True, False, False]
    assert [answers(second, sampled), answers(second, sampled)] == [True, False]
    status = fc.deploy.budget_status(tmp_path, policy)
    assert status.noisy_sums == {(1.0, 5.0): 2, (0.1, 4.0): 2}
    assert status.epsilon == pytest.approx(epsilon((1.0, 5.0, 2), (0.1, 4.0, 2)), rel=1e-12)
    assert (status.rounds, status.unproved_rounds) == (4, 0)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({(0.01, 0.8): 70}, {(0.01, 0.8): 630}),
        ({(0.01, 0.8): 70, (1.0, 30.0): 1}, {(0.01, 0.8): 630, (1.0, 30.0): 9}),
        ({(1.0, 900.0): 1}, {(1.0, 2.0): 1, (1.0, 7.0): 3}),
    ],
)
def test_repeats_and_sums_without_sampling_stop_where_the_accountant_does(first, later):
    sums = collections.Counter(first) + collections.Counter(later)
    exact = epsilon(*((*event, count) for event, count in sums.items()))
    assert Budget(exact + 1e-12, DELTA, first).allows(sums)
    assert not Budget(exact - 1e-12, DELTA, first).allows(sums)
    assert Budget(exact, DELTA, first).used(sums) == pytest.approx(1)


def test_a_server_cannot_move_the_order_after_it_has_seen_an_answer(federation, tmp_path):
    """Each contract fits as the first, but the second needs a lower order than the first fixes."""
    policy, steep = Policy(max_epsilon=3.0, delta=DELTA), noisy_total(0.7, 0.01)
    assert epsilon((1.0, 5.0, 1), (0.01, 0.7, 1)) < 3 < epsilon((0.01, 0.7, 1), orders=[8.9])
    assert answers(start(federation, tmp_path / "one", policy))
    assert not answers(start(federation, tmp_path / "one", policy), steep)
    site = start(federation, tmp_path / "other", policy)
    assert [answers(site, steep), answers(site)] == [True, True]


def test_a_contract_without_a_proof_is_refused_and_costs_nothing(federation, tmp_path):
    site = start(federation, tmp_path)
    assert not answers(site, noisy_total(0.0))
    assert not events(tmp_path, "sent")
    assert fc.deploy.budget_status(tmp_path, THREE_ROUNDS).epsilon == 0


@pytest.mark.parametrize("policy", [Policy(), THREE_ROUNDS])
def test_a_site_answers_with_noise_if_all_its_records_fail(federation, tmp_path, policy):
    federation.serve()
    assert answers(federation.join({"a": [np.nan]}, work_dir=tmp_path, policy=policy))


def test_a_repeated_call_has_new_noise_and_counts_again(federation, tmp_path, monkeypatch):
    tampering(monkeypatch, "a", "work", lambda work: setattr(work, "call", "same"))
    site = start(federation, tmp_path)
    assert len({TOTAL(site) for _ in range(3)}) == 3
    assert not answers(site)


def test_nothing_leaves_if_the_ledger_cannot_be_written(federation, tmp_path, monkeypatch):
    site, write = start(federation, tmp_path), ledger._write

    def disk_is_full(path, spent):
        if spent.noisy_sums:
            raise OSError(28, "No space left on device")
        write(path, spent)

    monkeypatch.setattr(ledger, "_write", disk_is_full)
    with pytest.raises(fc.deploy.QuorumError, match="OSError"):
        TOTAL(site)
    assert not events(tmp_path, "sent")


def test_clients_on_one_folder_cannot_both_spend_whatever_their_ids(federation, tmp_path):
    sites = [start(federation, tmp_path, enough_for((1.0, 5.0, 10)), name) for name in "aab"]
    assert sum(federation.threads.map(answers, sites * 6)) == 10


def test_a_site_out_of_budget_leaves_before_a_secure_sum_begins(federation, tmp_path):
    @fc.federated_computation(NUMBERS)
    def sites_above_zero(data):
        sums = fc.sequence_record_sum(data, lambda x: 1.0, clip=1.0, noise_multiplier=5.0)
        flags = fc.federated_map(lambda x: fc.arrays.cast(x > 0, np.int32), sums)
        return fc.federated_secure_sum(flags, 1)

    federation.serve()
    for name, rounds in {"a": 1, "b": 1, "c": 2, "d": 2}.items():
        policy = enough_for((1.0, 5.0, rounds))
        federation.join({name: [1.0] * 100}, work_dir=tmp_path / name, policy=policy)
    assert [sites_above_zero(federation.server.clients) for _ in range(2)] == [4, 2]


def test_what_ran_before_the_budget_was_set_is_counted_or_named(federation, tmp_path, caplog):
    site = start(federation, tmp_path, Policy())
    assert [answers(site), answers(site), answers(site, noisy_total(0.0))] == [True] * 3
    site = start(federation, tmp_path)
    assert [answers(site), answers(site)] == [True, False]
    assert "Rounds that ran without a budget: 3." in caplog.text


@pytest.mark.parametrize(("version", "sums", "unproved"), [(1, 0, 3), (2, 2, 1)])
def test_a_saved_ledger_opens(federation, tmp_path, version, sums, unproved):
    shutil.copy(SAVED / f"ledger_v{version}.json", tmp_path / "ledger.json")
    site = start(federation, tmp_path)
    assert sum(answers(site) for _ in range(4)) == 3 - sums
    status = fc.deploy.budget_status(tmp_path, THREE_ROUNDS)
    assert (status.rounds, status.unproved_rounds) == (6 - sums, unproved)
    assert len(json.loads((tmp_path / "ledger.json").read_text())["unmasked"]) == 2 - version


@pytest.mark.parametrize(
    ("deleted", "policy"),
    [
        (["ledger.json"], THREE_ROUNDS),
        (["ledger.json", "id.txt"], Policy()),
        (["ledger.json", "id.txt", "log.jsonl"], THREE_ROUNDS),
    ],
)
def test_a_lost_ledger_is_never_made_again(federation, tmp_path, deleted, policy):
    assert answers(start(federation, tmp_path))
    for name in deleted:
        (tmp_path / name).unlink()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"ledger\.json is missing"):
            federation.start("a", DATA, work_dir=tmp_path, policy=policy).result(30)


def test_the_size_of_an_earlier_state_cannot_be_tried_out(federation, tmp_path):
    """Without a budget, the right size is the only one that does not fail."""

    def keeping(size, change):
        @fc.federated_computation(NUMBERS, contracts.clients((np.float64, [size])))
        def step(data, client_states):
            sums = fc.sequence_record_sum(data, lambda x: x, clip=1.0, noise_multiplier=50.0)
            return {"total": fc.federated_sum(sums), "client_states": change(client_states)}

        return step

    site = start(federation, tmp_path, Policy())
    store = keeping(None, lambda own: fc.federated_map(lambda x: x + 1, own))
    token = store(site, {"a": np.zeros(3)})["client_states"]["a"].token

    def fits(site, size):
        try:
            return bool(keeping(size, lambda own: own)(site, {"a": Remote(token)}))
        except fc.deploy.QuorumError as error:
            if "StateError" not in str(error):
                raise
            return False

    assert [fits(site, 2), fits(site, 3)] == [False, True]
    site = start(federation, tmp_path)
    assert [fits(site, 2), fits(site, 3)] == [False, False]


def test_a_lowered_count_stops_the_site(federation, tmp_path):
    site, file = start(federation, tmp_path), tmp_path / "ledger.json"
    assert answers(site) and answers(site)
    file.write_text(file.read_text().replace('"count": 2', '"count": 1'))
    with pytest.raises(fc.deploy.QuorumError) as caught:
        TOTAL(site)
    assert causes(caught.value.failures) == {"a": "LedgerError"}
    with pytest.raises(ValueError, match="is damaged"):
        fc.deploy.budget_status(tmp_path, THREE_ROUNDS)


def test_a_budget_needs_a_folder_and_keeps_its_errors(federation, tmp_path):
    federation.serve()
    with pytest.raises(ValueError, match="A budget needs a work_dir"):
        federation.start("a", DATA, policy=THREE_ROUNDS).result(30)
    sharing = federation.start("a", DATA, policy=THREE_ROUNDS, work_dir=tmp_path, share_errors=True)
    with pytest.raises(ValueError, match="cannot go with share_errors"):
        sharing.result(30)


def command(module, *line):
    module.configure(parser := argparse.ArgumentParser())
    module.run(parser.parse_args(list(map(str, line))))


def test_the_commands_keep_one_budget_and_show_it(federation, tmp_path, monkeypatch, capsys):
    (policy := tmp_path / "etc/policy.toml").parent.mkdir()
    policy.write_text("max_epsilon = 3\ndelta = 1e-6\n")
    np.savez(data := tmp_path / "data.npz", DATA)
    monkeypatch.chdir(tmp_path)
    server = federation.serve()
    line = [server.address, "--insecure", "--patience=0", "--policy", policy, "--data", data]
    with contextlib.closing(server):
        end = federation.threads.submit(command, client, *line, "--id", "a")
        eventually(lambda: server.clients or (end.done() and end.result()))
        assert answers(server.clients)
    end.result(30)

    folder, spent = policy.with_name("fedcontract-client-a"), epsilon((1.0, 5.0, 1))
    command(budget, folder, "--policy", policy)
    used = (fc.audit.noise_multiplier_of(3, DELTA, count=1) / 5) ** 2
    summary = f"Epsilon spent: {spent:.4g} of 3, at a delta of 1e-06. Budget used: {used:.1%}."
    assert capsys.readouterr().out.startswith(summary)
    command(budget, folder, "--policy", policy, "--json")
    assert json.loads(capsys.readouterr().out)["noisy_sums"] == [
        {"sampling_rate": 1.0, "noise_multiplier": 5.0, "count": 1}
    ]
    with pytest.raises(FileNotFoundError, match="is no work folder"):
        command(budget, tmp_path, "--policy", policy)
    with pytest.raises(ValueError, match="fedcontract-client-a has spent some of a budget"):
        command(client, *line, "--id", "b")
    folder.rename(tmp_path / folder.name)
    with pytest.raises(ValueError, match="must be found from wherever the client starts"):
        command(client, *line, "--id", "a")


def test_a_site_killed_at_random_moments_keeps_to_its_budget(tmp_path):
    trial = runpy.run_path(str(TESTS.parent / "benchmarks/killed_site.py"))
    kills, received, status = trial["run"](tmp_path, kills=4, seed=0)
    assert kills >= 2
    assert all(count <= status.noisy_sums.get(event, 0) for event, count in received.items())
    assert 0 < trial["epsilon_of"](received) <= trial["MAX_EPSILON"]
    assert 0.95 * trial["MAX_EPSILON"] < status.epsilon <= trial["MAX_EPSILON"]


@fc.federated_computation(contracts.clients(fc.SequenceType(np.int32)))
def counts(data):
    cells = np.arange(3, dtype=np.int32)
    return fc.federated_sum(fc.sequence_record_sum(data, lambda x: fc.arrays.equal(x, cells)))


@pytest.mark.parametrize(
    ("policy", "expected"),
    [(None, [np.nan, 6, 0]), (Policy(min_records=2), [5, 6, 0]), (Policy(min_records=4), None)],
)
def test_a_small_cell_reaches_the_server_as_withheld(federation, policy, expected):
    federation.serve()
    sites = federation.join({"a": [0, 0, 1, 1, 1], "b": [0, 0, 0, 1, 1, 1]}, policy=policy)
    np.testing.assert_array_equal(counts(sites), expected or [np.nan, np.nan, 0])


@pytest.mark.parametrize(("share", "expected"), [(1.0, np.nan), (-1.0, -0.5)])
def test_a_withheld_or_negative_divisor_is_no_bad_weight(federation, share, expected):
    @fc.federated_computation(NUMBERS)
    def mean(data):
        total, count = fc.federated_sum(fc.sequence_record_sum(data, lambda x: (x, share)))
        return fc.federated_map(lambda a, b: a / fc.arrays.cast(b, np.float64), (total, count))

    federation.serve(quorum=None)
    sites = federation.join({"a": DATA, "b": DATA[: 2 if share > 0 else 3]})
    np.testing.assert_array_equal(mean(sites), expected)
