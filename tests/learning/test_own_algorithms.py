"""An algorithm of a user's own: its hooks, its states, its extra values and its mistakes."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax_leaves.conftest import _compile_quickly  # noqa: F401
from learning.papers import DATA, START, flat, history_of, model_in, slope
from learning_support import assert_close, assert_identical, examples, size_of

import fedcontract as fc
from fedcontract import aggregators, arrays
from fedcontract.learning import ClientWeighting, blocks, trees
from fedcontract.learning.blocks import ClientOutput, ServerOutput, Update

SGD = fc.learning.optimizers.build_sgdm(0.1)
UNIFORM = {"client_weighting": ClientWeighting.UNIFORM}
EVERYONE = [list(DATA)]


def trained_and_update(model, client, **hooks):
    trained = blocks.train(model, SGD, client, **hooks)
    return trained, Update.between(before=client.weights, after=trained.weights)


@pytest.mark.parametrize("framework", ["keras", "tensorflow", "jax"])
def test_a_term_in_the_loss_a_changed_gradient_both_states_and_extra_values(framework):
    model = model_in(framework)

    def client_step(client):
        def term(w):
            distance = trees.squared_norm(w - client.weights.trainable)
            return client.server_state["pull"] * arrays.log(1 + distance) + arrays.sum(w[1] ** 4)

        def damped(gradient, w):
            return gradient / (1 + client.state)

        trained, update = trained_and_update(model, client, loss_term=term, adjust_gradient=damped)
        steps = trained.tally.num_batches
        return ClientOutput(update, trained, state=client.state + 1, extra_mean=steps, extra_sum=1)

    def server_step(server):
        state = {"pull": server.state["pull"] + server.extra_mean}
        return ServerOutput(server.update / server.extra_sum, state=state)

    cohorts = [["client0", "client1"], ["client2", "client0"], ["client2"]]
    x, pull, visits = START, 1.0, dict.fromkeys(DATA, 0)
    for cohort in cohorts:
        models, sizes = [], [size_of(DATA[client]) for client in cohort]
        for client in cohort:
            w = x
            for batch in DATA[client]:
                term = 2 * pull * (w - x) / (1 + (w - x) @ (w - x)) + [0, 0, 0, 4] * w**3
                w = w - 0.1 * (slope(w, batch) + term) / (1 + visits[client])
            models.append(w)
            visits[client] += 1
        x = x + (np.average(models, 0, sizes) - x) / len(cohort)
        pull += np.average([len(DATA[client]) for client in cohort], 0, sizes)

    algorithm = blocks.Algorithm(
        "own", model, client_step, server_step, client_state=0, server_state={"pull": 1.0}
    )
    history = history_of(blocks.build_process(algorithm), cohorts=cohorts)
    assert_close(flat(history.weights), x)
    assert_close(history.state.client_work["shared"]["pull"], pull)
    assert history.client_states == visits


def remembering(kind="extra_mean", **options):
    """FedAvg whose server keeps the aggregate of each client's mean label."""
    model = model_in("keras")

    def client_step(client):
        trained, update = trained_and_update(model, client)
        total = fc.sequence_reduce(client.data, 0.0, lambda x, batch: x + arrays.sum(batch.y))
        return ClientOutput(update, trained, **{kind: total / trained.tally.num_examples})

    def server_step(server):
        return ServerOutput(server.update, state=getattr(server, kind))

    algorithm = blocks.Algorithm("own", model, client_step, server_step, server_state=0.0)
    return blocks.build_process(algorithm, **UNIFORM, **options)


LABELS = [np.concatenate([batch["y"] for batch in own]).mean() for own in DATA.values()]


def first_round(process, data, **options):
    context = fc.framework.ExecutionContext(fc.framework.ReferenceExecutor(), **options)
    with fc.framework.use_context(context):
        return process.next(process.initialize(), data)


def remembered(process, data, **options):
    return first_round(process, data, **options).state.client_work["shared"]


def with_labels(label):
    batch = examples(3, 0) | {"y": np.full((3, 1), label, np.float32)}
    return DATA | {"other": fc.simulation.batches(batch, 3)}


def private(multiplier, clip, **options):
    fixed = aggregators.DifferentiallyPrivateFactory.gaussian_fixed
    return fixed(multiplier, 4, clip, **options)


@pytest.mark.parametrize(("kind", "combine"), [("extra_mean", np.mean), ("extra_sum", np.sum)])
def test_beside_a_secure_aggregator_an_extra_value_leaves_only_in_secure_sums(kind, combine):
    secure = fc.learning.secure_aggregator(zeroing=False, clipping=False)
    process = remembering(kind, model_aggregator=secure)
    assert {upload.how for upload in fc.audit.report(process.next).uploads} == {"secure_sum"}
    assert_close(remembered(process, DATA), combine(LABELS))


def test_a_private_extra_mean_is_clipped_gets_noise_and_is_accounted():
    process = remembering(
        model_aggregator=private(3.0, 0.1), extra_mean_aggregator=private(4.0, 2.0)
    )
    assert process.privacy.noise_multiplier == pytest.approx((3**-2 + 4**-2) ** -0.5)
    assert process.withheld == ()

    def with_noise(key, data):
        return remembered(process, data, noise_key=key)

    assert_close(with_noise(0, with_labels(1e4)) - with_noise(0, DATA), 2.0 / 4)
    assert with_noise(0, DATA) != with_noise(1, DATA)


def test_private_and_secure_aggregators_leave_nothing_unmasked():
    process = remembering(
        model_aggregator=private(1.0, 0.1, secure=True),
        extra_mean_aggregator=private(1.0, 2.0, secure=True),
    )
    assert {upload.how for upload in fc.audit.report(process.next).uploads} == {"secure_sum"}
    assert process.privacy.noise_multiplier == pytest.approx(2**-0.5)
    assert 0 < history_of(process, cohorts=EVERYONE)[0].metrics["epsilon"] < np.inf


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("extra_sum", {}, "an exact sum beside the updates, which the noise does not cover"),
        ("extra_mean", {}, "(?s)noise does not cover.*Pass a private extra_mean_aggregator"),
        ("extra_mean", {"release_statistics": True}, "noise does not cover"),
        ("extra_mean", {"extra_mean_aggregator": aggregators.MeanFactory()}, "does not cover"),
        ("extra_mean", {"extra_mean_aggregator": private(1.0, 1.0)}, "would leave without one"),
        ("extra_sum", {"extra_mean_aggregator": private(1.0, 1.0)}, "has no extra_mean"),
    ],
)
def test_an_extra_value_that_would_get_round_noise_or_masks_is_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        remembering(kind, model_aggregator=private(1.0, 1.0, secure=True), **options)


def test_an_extra_mean_aggregator_that_is_only_partly_secure_is_refused():
    secure = fc.learning.secure_aggregator(zeroing=False, clipping=False)
    only_the_count = aggregators.UnweightedMeanFactory(None, aggregators.SecureSumFactory(1))
    with pytest.raises(ValueError, match="would leave without one, through federated_sum"):
        remembering(model_aggregator=secure, extra_mean_aggregator=only_the_count)
    whole = fc.learning.secure_aggregator()
    process = remembering(model_aggregator=secure, extra_mean_aggregator=whole)
    assert {upload.how for upload in fc.audit.report(process.next).uploads} == {"secure_sum"}


def test_noise_on_the_extra_mean_alone_gives_no_epsilon():
    process = remembering(extra_mean_aggregator=private(1.0, 1.0))
    assert process.privacy is None and "No epsilon holds" in process.why_not_private


@pytest.mark.parametrize(
    ("aggregator", "label", "wanted"),
    [
        (None, np.nan, np.mean(LABELS)),
        (fc.learning.robust_aggregator(), 1e6, np.mean(LABELS)),
        (aggregators.MedianFactory(), 1e6, np.median([*LABELS, 1e6])),
    ],
)
def test_an_extra_mean_is_defended_as_the_updates_are(aggregator, label, wanted):
    assert_close(remembered(remembering(model_aggregator=aggregator), with_labels(label)), wanted)


def built(client_output=ClientOutput, server_step=None, hooks=None, **fields):
    model = model_in("keras")

    def client_step(client):
        trained, update = trained_and_update(model, client, **hooks or {})
        return client_output(update, trained)

    return blocks.build_process(blocks.Algorithm("own", model, client_step, server_step, **fields))


def test_a_server_state_that_is_not_finite_is_not_kept_and_stops_the_step():
    process = built(
        server_step=lambda server: ServerOutput(server.update, state=1 / server.state),
        server_state=0.0,
    )
    before = process.initialize()
    after, metrics = first_round(process, DATA)
    assert_identical(after.global_model_weights, before.global_model_weights)
    assert (after.client_work["shared"], metrics["finalizer"]["update_non_finite"]) == (0, 1)


@pytest.mark.parametrize(("follows_clients", "wanted"), [(False, 0), (True, 1)])
def test_a_refused_step_keeps_the_servers_state_unless_that_follows_the_clients(
    follows_clients, wanted
):
    extra = {"extra_sum": 1} if follows_clients else {}
    process = built(
        lambda *x: ClientOutput(*x, state=1, **extra),
        lambda server: ServerOutput(server.update / server.state, state=server.state + 1),
        client_state=0,
        server_state=0.0,
    )
    output = process.next(process.initialize(), [DATA["client0"]], [0])
    assert output.metrics["finalizer"]["update_non_finite"] == 1
    assert output.state.client_work["shared"] == wanted


def test_an_extra_sum_of_bools_is_a_count():
    process = built(
        lambda *x: ClientOutput(*x, extra_sum=True),
        lambda server: ServerOutput(server.update, state=server.extra_sum),
        server_state=0,
    )
    assert remembered(process, DATA) == len(DATA)


@pytest.mark.parametrize(
    ("client_step", "message"),
    [
        (
            lambda model, c: ClientOutput(*trained_and_update(model, c)[::-1], state=c.state + 1),
            "client_state is not given",
        ),
        (
            lambda model, c: blocks.train(model, SGD, c, weights=c.weights.trainable),
            "(?s)as weights.*ModelWeights",
        ),
        (
            lambda model, c: blocks.train(
                model, SGD, c, adjust_gradient=lambda g, w: w - c.weights
            ),
            "use client.weights.trainable",
        ),
        (
            lambda model, c: blocks.train(model, SGD, c, loss_term=lambda w: jnp.sum(w[1])),
            r"jnp.sum.*\n  A loss_term can use only operators",
        ),
        (lambda model, c: blocks.train(model_in, SGD, c), "(?s)LocalModel.*blocks.local_model"),
    ],
)
def test_a_mistake_in_a_clients_step_gets_a_way_out(client_step, message):
    model = model_in("jax")
    with pytest.raises(TypeError, match=message):
        blocks.build_process(blocks.Algorithm("own", model, lambda c: client_step(model, c)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            {"client_output": lambda update, trained: ClientOutput(update.change, trained)},
            r"(?s)test_own_algorithms.py.*does not say which way it points",
        ),
        ({"server_step": lambda server: ServerOutput(server.update.gradient)}, "which way"),
        ({"client_output": lambda update, _: update.change}, "ClientOutput from client_step"),
        (
            {"server_step": lambda server: ServerOutput(server.update, state=server.state + 1)},
            "server_state is not given",
        ),
        (
            {"client_state": 0.0},
            "(?s)no state as the state of client_step.*client_state",
        ),
        (
            {"server_step": lambda server: ServerOutput(server.update, state=1.0)},
            "(?s)as the state of server_step.*Algorithm's server_state",
        ),
        (
            {"client_output": lambda u, t: ClientOutput(Update(gradient=u.gradient[:1]), t)},
            "as the update of client_step",
        ),
        ({"client_output": lambda *x: ClientOutput(*x, extra_sum=1)}, "no server_step reads it"),
        ({"hooks": {"loss_term": lambda w: w[0] * w[0]}}, "float scalar.* from loss_term"),
        (
            {"hooks": {"loss_term": lambda w: fc.tf_computation(lambda x: x[0])(w[1])}},
            "can use only operators",
        ),
    ],
)
def test_a_mistake_is_named_when_the_process_is_built(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        built(**mistake)
