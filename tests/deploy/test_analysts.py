"""A call through `connect` does what it does on a `Server`, and shows nothing of a site's input."""

import gc
import traceback

import numpy as np
import pytest
from deploy import contracts
from deploy.consortium import Consortium
from deploy.contracts import clients, server
from deploy.support import causes, events, eventually

import fedcontract as fc
from fedcontract.deploy.analysts.link import Link
from fedcontract.executors.remote import LoneClientError, PrivateRoundError, rule_of
from fedcontract.fingerprints.settings import digest
from fedcontract.simulation.rounds import Source, run_round
from fedcontract.simulation.settings.data import data_settings
from fedcontract.tracing.context import current_context

NUMBERS = {"a": 1, "b": 10, "c": 100}
BAD = 0.5  # It is no integer, so its site fails at its work.
LEDGER = contracts.ledger()


@fc.federated_computation(clients(np.int64))
def secure_total(numbers):
    return fc.federated_secure_sum(numbers, np.int64(1000))


@fc.federated_computation(clients(np.float64))
def noisy_total(numbers):
    total = fc.federated_sum(numbers)
    return fc.federated_map(lambda a, b: a + b, (total, fc.federated_noise(total)))


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    with Consortium(tmp_path_factory.mktemp("analysts"), grace=0.2) as consortium:
        consortium.enrol(NUMBERS)
        consortium.enrol({"bad": BAD, "worse": BAD})
        consortium.enrol({"strict": 1000}, policy=fc.audit.Policy(min_cohort=9))
        yield consortium


@pytest.fixture
def far(consortium):
    with consortium.connect() as far:
        yield far


@pytest.fixture
def asked(monkeypatch):
    """The kind of each question, with the bytes that went up with it and came down."""
    seen, attempt = [], Link._attempt

    def noted(link, question, payload, before_repeat):
        answer, data = attempt(link, question, payload, before_repeat)
        seen.append((question.WhichOneof("kind"), payload.size, answer.payload_bytes))
        return answer, data

    monkeypatch.setattr(Link, "_attempt", noted)
    return seen


def round_on(call, data, **options):
    options = {"context": current_context(), "raise_if_all_fail": True} | options
    return run_round(call, dict, Source(data, None), dict.fromkeys(data), 1, **options)


def train(data, rounds, **options):
    return fc.simulation.train(LEDGER, data, rounds=rounds, progress=False, **options)


def test_calls_give_what_they_give_in_simulation(far):
    sites = far.clients.of(NUMBERS)
    assert (contracts.total(sites), secure_total(sites)) == (111, 111)
    assert contracts.variance(sites) == pytest.approx(np.var([1, 10, 100]))
    assert far.clients.attendance().bytes_up > 0


def test_values_of_every_form_arrive_and_come_back(far):
    record = [("name", np.str_), ("rows", fc.TensorType(np.float32, [None, 2]))]

    @fc.federated_computation(
        server(record), clients(np.int64), clients(fc.SequenceType(np.int64)), np.bool_
    )
    def mixed(own, numbers, lists, flag):
        sums = fc.federated_map(lambda x, xs: x * fc.sequence_sum(xs), (numbers, lists))
        return fc.federated_sum(sums), own, flag, fc.federated_broadcast(own.name)

    own, lists = ("é", np.ones((3, 2), np.float32)), {"a": [1, 2], "b": [], "c": [4]}
    expected = mixed(own, NUMBERS, lists, True)
    with fc.framework.use_context(fc.framework.ExecutionContext(far.executor)):
        fc.testing.assert_values_equal(mixed(own, NUMBERS, lists, True), expected)
    assert expected[0] == 403
    assert mixed(own, far.clients.of(NUMBERS), {x: [1, 2] for x in NUMBERS}, True)[0] == 333


def test_a_query_on_all_sites_takes_two_round_trips_and_sends_its_contract_once(consortium, asked):
    with consortium.connect(quorum=0.5) as far:
        assert [contracts.total(far.clients) for _ in range(2)] == [111, 111]
        failures = far.clients.attendance().failures
    assert [(kind, up > 0) for kind, up, _ in asked] == [
        *[("whole", False), ("call", True)],
        *[("whole", False), ("call", False)],
    ]
    assert causes(failures) == {"bad": "TypeError", "strict": "PolicyError", "worse": "TypeError"}
    assert rule_of(failures["strict"]) == "min_cohort"


def test_a_frozen_value_goes_up_once_and_never_comes_down(far, asked):
    table = np.arange(100_000, dtype=np.float32)

    @fc.federated_computation(server(fc.TensorType(np.float32, table.shape)), clients(np.float32))
    def look_up(table, numbers):
        pairs = fc.federated_broadcast(table), numbers
        return table, fc.federated_sum(fc.federated_map(lambda t, x: fc.arrays.max(t) + x, pairs))

    for shift in (0, 0, 1):
        kept, total = look_up(table + shift, far.clients.of(["a", "b"]))
        assert total == 2 * (table[-1] + shift) + 11 and np.array_equal(kept, table + shift)
    assert [(up // table.nbytes, down // table.nbytes) for _, up, down in asked] == [
        (1, 0),
        (0, 0),
        (1, 0),
    ]


def test_failures_come_back_as_they_do_on_a_server(far):
    with pytest.raises(fc.deploy.QuorumError, match="would cover only 3 of 6") as caught:
        contracts.total(far.clients)
    assert set(caught.value.failures) == {"bad", "worse", "strict"}
    assert far.clients.attendance().failures.keys() == caught.value.failures.keys()
    with pytest.raises(LoneClientError):
        secure_total(far.clients.of(["a"]))
    with pytest.raises(PrivateRoundError, match="min_cohort"):
        round_on(contracts.total, far.clients.of([*NUMBERS, "strict"]), is_private=True)
    with pytest.raises(TypeError, match="Only client_states takes state"):
        LEDGER.next(0, far.clients.of(NUMBERS), far.clients.of(NUMBERS))
    with pytest.raises(TimeoutError, match="'nobody'"):
        far.wait_for(["a", "nobody"], timeout=0)
    with pytest.raises(ValueError, match="two data sets"):
        LEDGER.next(0, far.clients.of(NUMBERS), far.data("other").of(NUMBERS))


def test_a_round_goes_on_without_a_site_and_reports_that_it_starts_again(far, consortium):
    sites, repeats = far.clients.of(["a", "b", "bad", "worse"]), []
    done = round_on(secure_total, sites, before_repeat=lambda: repeats.append(1))
    assert (done.output, done.clients, repeats) == (11, ["a", "b"], [1])
    assert [(x.client_id, x.error_type) for x in done.failures] == [
        ("bad", "TypeError"),
        ("worse", "TypeError"),
    ]
    before = len(events(consortium.folder / "a", "round"))
    with pytest.raises(ZeroDivisionError):
        round_on(secure_total, sites, before_repeat=lambda: 1 / 0)
    assert contracts.total(far.clients.of(["b", "c"])) == 110
    assert len(events(consortium.folder / "a", "round")) == before + 1


def test_the_server_refuses_a_contract_by_its_own_policy_even_with_no_sites(far):
    collect = fc.federated_computation(lambda x: fc.federated_collect(x), clients(np.int64))
    with fc.framework.use_context(fc.framework.ExecutionContext(far.executor)):
        for sites in (far.clients.of(NUMBERS), []):
            with pytest.raises(fc.audit.PolicyError) as caught:
                collect(sites)
            assert caught.value.rule == "allow_as_is"


@pytest.mark.parametrize("sites", [["a"], ["a", "bad"], ["a", "nobody"]])
def test_no_result_covers_one_site_alone(consortium, sites):
    with consortium.connect(quorum=0.1) as far:
        with pytest.raises(fc.deploy.QuorumError, match="min_cohort is 2"):
            contracts.total(far.clients.of(sites))
        with pytest.raises(PrivateRoundError, match="min_cohort is 2"):
            round_on(contracts.total, far.clients.of(sites), is_private=True)


def test_a_training_that_is_likely_to_draw_one_site_alone_does_not_begin(far, asked):
    with pytest.raises(ValueError, match=r"chance of 61%.*min_cohort of 2"):
        train(far.clients.of(NUMBERS), 2, sampling_rate=0.5)
    assert "call" not in [kind for kind, *_ in asked]


def test_no_argument_singles_a_site_out(far):
    mean = fc.federated_computation(
        lambda x, weights: fc.federated_mean(x, weights), clients(np.float32), clients(np.float32)
    )
    sites = far.clients.of(["a", "b"])
    assert mean(sites, {"a": 2.0, "b": 2.0}) == 5.5
    states = LEDGER.next(0, sites, {"a": 0, "b": 0}).client_states
    assert LEDGER.next(0, sites, states | {"b": 0}).state == 2 + 10  # As if b were new.
    for call in (
        lambda: mean(sites, {"a": 1.0, "b": 0.0}),
        lambda: contracts.total(sites | {"b": 0}),
        lambda: LEDGER.next(0, sites, {"a": 0, "b": -1}),
        lambda: LEDGER.next(0, sites | {"b": 0}, states),
    ):
        with pytest.raises(fc.audit.PolicyError, match="single one site out"):
            call()


def test_a_contract_that_needs_enormous_tensors_at_the_server_is_refused(far):
    def spread(count, size):
        def at_the_server(seed):
            drawn = [fc.arrays.random_uniform(seed + n, [size]) for n in range(count)]
            return [fc.arrays.max(x) for x in drawn]

        return fc.federated_computation(
            lambda x: fc.federated_map(at_the_server, fc.federated_sum(x)), clients(np.int64)
        )

    assert len(spread(5, 10)(far.clients.of(NUMBERS))) == 5
    for call in (spread(1, 2**50), spread(2**6, 2**30)):
        with pytest.raises(fc.deploy.LimitReached, match="max_working_bytes"):
            call(far.clients.of(NUMBERS))


def test_the_server_draws_the_noise(far):
    sites = far.clients.of(NUMBERS)
    seeded = fc.framework.ExecutionContext(far.executor, seed=1)
    totals = set()
    for data in (sites, sites, [], []):
        with fc.framework.use_context(seeded.derive(seed=1)):
            totals.add(float(noisy_total(data)))
    assert len(totals) == 4
    with pytest.raises(ValueError, match="noise_key cannot be fixed"):
        train(sites, 1, noise_key=1)


def test_no_error_quotes_what_a_site_has_sent(tmp_path):
    @fc.federated_computation(clients(np.int64))
    def negative_weights(numbers):
        values = fc.federated_map(lambda x: fc.arrays.cast(x, np.float32), numbers)
        return fc.federated_mean(values, fc.federated_map(lambda x: -x, values))

    def quote(number):
        raise KeyError(int(number))

    quoting = fc.python_computation(quote, np.int64, result=np.int64, name="quote")

    @fc.federated_computation(clients(np.int64))
    def at_the_server(numbers):
        return fc.federated_map(quoting, fc.federated_max(numbers))

    @fc.federated_computation(clients(np.int64))
    def in_an_aggregate(numbers):
        steps = lambda _, x: quoting(x), lambda a, b: a + b, lambda total: total
        return fc.federated_aggregate(numbers, np.int64(0), *steps)

    policy = fc.audit.Policy(allow_custom_aggregates=True, python_leaves=["quote"])
    with Consortium(tmp_path, policy=policy) as consortium:
        consortium.enrol({"a": 73131, "b": 73132}, policy=policy)
        far = consortium.connect()
        for call in (negative_weights, at_the_server, in_an_aggregate):
            with pytest.raises(fc.framework.ComputationError) as here:
                call(consortium.server.clients)
            assert "7313" in str(here.value)
            with pytest.raises(fc.framework.ComputationError, match="stay at the server") as there:
                call(far.clients)
            shown = [there.value, *far.clients.attendance().failures.values()]
            assert "7313" not in "".join(x for e in shown for x in traceback.format_exception(e))


def test_an_error_in_the_contracts_own_words_is_shown(far):
    @fc.federated_computation(clients(np.int8))
    def small_total(numbers):
        return fc.federated_sum(numbers)

    there = fc.framework.use_context(fc.framework.ExecutionContext(far.executor))
    with there, pytest.raises(fc.framework.ComputationError, match=r"overflow.*int8"):
        small_total({"a": 100, "b": 100})


def test_sites_keep_the_states_that_an_analyst_holds_and_few_others(far, consortium, tmp_path):
    sites = far.clients.of(["b", "c"])
    files = consortium.folder / "c" / "states"
    before = len(list(files.glob("*")))
    kept = LEDGER.next(0, sites, dict.fromkeys(sites, 0)).client_states
    states = kept
    for _ in range(12):
        states = LEDGER.next(0, sites, states).client_states
    assert len(list(files.glob("*"))) - before == 1 + 8
    assert LEDGER.next(0, sites, kept).state == 2 * 110


def test_a_training_resumes_from_its_checkpoint_on_a_new_connection(consortium, tmp_path):
    for rounds in (2, 4):
        with consortium.connect(name=f"part {rounds}") as far:
            history = train(far.clients.of(NUMBERS), rounds, checkpoint_dir=tmp_path)
            shown = consortium.studies()[far.name]
    assert history.state == train(NUMBERS, 4).state == 1110
    assert (shown.analyst, shown.round, shown.metrics["added"]) == ("ann", 4, 444)
    refusal = pytest.raises(fc.simulation.CheckpointError, match=r"client_data\.data_set")
    with consortium.connect() as far, refusal:
        train(far.data("other").of(NUMBERS), 5, checkpoint_dir=tmp_path)


def test_a_checkpoints_digest_of_handles_asks_the_server_nothing(far, asked):
    settings = data_settings(Source(far.clients.of(["a"]), None), "d", is_private=False)
    assert asked == []
    assert settings["d.content"] == digest([""])  # Earlier releases have stored this.


def test_a_connection_says_what_it_is_and_closes_when_it_is_dropped(consortium):
    far = fc.deploy.connect(consortium.server.address, credentials=consortium.analyst("bob"))
    assert repr(far) == f"<The open study 'notebook' of 'bob' at {consortium.server.address}>"
    sites = far.data("held-out")
    del far
    gc.collect()
    assert repr(sites) == (
        "<the data set 'held-out' of 6 connected sites: a, b, bad, c, strict, worse>"
    )
    assert "notebook" in consortium.studies()
    del sites
    gc.collect()
    eventually(lambda: not consortium.studies())
