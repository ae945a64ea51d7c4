"""FedNova, FedDyn, Ditto and Mime Lite against their papers in NumPy, over uneven cohorts."""

import ast
import importlib
from pathlib import Path

import keras
import numpy as np
import pytest
from jax_leaves.conftest import _compile_quickly  # noqa: F401
from learning.papers import COHORTS, DATA, START, flat, history_of, model_in, slope
from learning_support import assert_close, size_of

import fedcontract as fc
from fedcontract.aggregators import MedianFactory, UnweightedMeanFactory, clipping_factory
from fedcontract.learning import ClientWeighting, algorithms
from fedcontract.learning.optimizers import build_adam, build_sgdm, schedule_learning_rate

SGD = build_sgdm(0.1)
FRAMEWORKS = ["keras", "jax"]


def mean(values, cohort):
    return np.average(values, 0, [size_of(DATA[client]) for client in cohort])


@pytest.mark.parametrize(("framework", "rho"), [("keras", 0.9), ("jax", 0.0)])
def test_fed_nova_normalises_each_update_by_the_weights_of_its_gradients(framework, rho):
    x = START
    for cohort in COHORTS:
        normalised, norms = [], []
        for client in cohort:
            y, velocity, gradients = x, 0, []
            for batch in 2 * list(DATA[client]):
                gradients.append(slope(y, batch))
                velocity = rho * velocity + gradients[-1]
                y = y - 0.05 * velocity
            a = (1 - rho ** np.arange(len(gradients), 0, -1)) / (1 - rho)
            normalised.append(a @ gradients / a.sum())
            norms.append(a.sum())
        x = x - mean(norms, cohort) * 0.05 * mean(normalised, cohort)

    process = algorithms.build_fed_nova(model_in(framework), build_sgdm(0.05, rho), client_epochs=2)
    assert_close(flat(history_of(process).weights), x)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: build_adam(0.1),
        lambda: build_sgdm(0.1, 1.0),
        lambda: schedule_learning_rate(SGD, lambda step: 1 / (1 + step)),
        lambda: keras.optimizers.SGD(0.1, 0.9, nesterov=True),
        lambda: keras.optimizers.SGD(0.1, clipnorm=1.0),
        lambda: keras.optimizers.SGD(0.1, weight_decay=0.1),
    ],
)
def test_fed_nova_refuses_an_optimizer_whose_weights_it_does_not_know(optimizer):
    with pytest.raises(TypeError, match="needs SGD"):
        algorithms.build_fed_nova(model_in("jax"), optimizer)


def test_the_momentum_of_keras_sgd_and_of_a_rate_by_round_is_known():
    optimizers = fc.learning.optimizers
    for given in (keras.optimizers.SGD(0.1, 0.5), build_sgdm(lambda number: 0.1, 0.5)):
        assert optimizers.momentum(optimizers.to_optimizer(given)) == 0.5


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_fed_dyn_keeps_a_gradient_on_each_client_and_their_mean_on_the_server(framework):
    alpha, theta, h, g = 0.3, START, 0, dict.fromkeys(DATA, 0)
    for cohort in COHORTS:
        models = []
        for client in cohort:
            w = theta
            for batch in DATA[client]:
                w = w - 0.1 * (slope(w, batch) - g[client] + alpha * (w - theta))
            g[client] = g[client] - alpha * (w - theta)
            models.append(w)
        h = h - alpha / len(DATA) * sum(w - theta for w in models)
        theta = np.mean(models, 0) - h / alpha

    process = algorithms.build_fed_dyn(model_in(framework), SGD, alpha=alpha, num_clients=3)
    history = history_of(process)
    assert_close(flat(history.weights), theta)
    assert_close([flat(history.client_states[client]) for client in DATA], list(g.values()))


def test_fed_dyn_sends_what_fed_avg_does_and_a_count():
    def sizes(process):
        (stage,) = fc.audit.report(process.next).stages
        return [sum(x.bytes for x in way) for way in (stage.down, stage.up)]

    down, up = sizes(algorithms.build_unweighted_fed_avg(model_in("jax"), SGD))
    assert sizes(algorithms.build_fed_dyn(model_in("jax"), SGD, alpha=1, num_clients=3)) == [
        down,
        up + 4,
    ]


def test_fed_dyn_keeps_the_mean_of_the_clients_gradients_although_updates_are_clipped():
    clipped = clipping_factory(0.01, UnweightedMeanFactory())
    process = algorithms.build_fed_dyn(
        model_in("keras"), SGD, alpha=0.3, num_clients=3, model_aggregator=clipped
    )
    with fc.framework.use_context(fc.framework.ExecutionContext(fc.framework.ReferenceExecutor())):
        history = fc.simulation.train(process, DATA, rounds=2, progress=False)
    gradients = [flat(state) for state in history.client_states.values()]
    assert_close(flat(history.state.client_work["shared"]), np.mean(gradients, 0))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"alpha": 0.0}, "alpha must be positive"),
        ({"client_weighting": ClientWeighting.NUM_EXAMPLES}, "every client the same"),
        ({"model_aggregator": MedianFactory()}, "FedDyn needs an exact sum"),
        ({"model_aggregator": fc.learning.dp_aggregator(1.0, 100)}, "the noise does not cover"),
    ],
)
def test_fed_dyn_refuses_what_its_formula_does_not_hold_for(keywords, message):
    with pytest.raises(ValueError, match=message):
        algorithms.build_fed_dyn(
            model_in("jax"), SGD, **{"alpha": 0.1, "num_clients": 3, **keywords}
        )


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_ditto_trains_personal_models_that_can_be_fetched_and_evaluated(framework):
    w, v = START, dict.fromkeys(DATA, START)
    for cohort in COHORTS:
        models = []
        for client in cohort:
            local = w
            for batch in DATA[client]:
                local = local - 0.1 * slope(local, batch)
            models.append(local)
            for batch in 2 * list(DATA[client]):
                v[client] = v[client] - 0.05 * (slope(v[client], batch) + 0.5 * (v[client] - w))
        w = mean(models, cohort)

    model = model_in(framework)
    process = algorithms.build_ditto(
        model, SGD, proximal_strength=0.5, personal_optimizer_fn=build_sgdm(0.05), personal_epochs=2
    )
    evaluation = algorithms.build_fed_eval(model, personal_models=True)
    history = history_of(process, evaluation=evaluation, evaluate_every=len(COHORTS))
    assert_close(flat(history.weights), w)
    assert_close([flat(history.client_states[x].trainable) for x in DATA], list(v.values()))
    errors = [b["x"] @ v[x][:3] + v[x][3] - b["y"][:, 0] for x in DATA for b in DATA[x]]
    assert_close(history[-1].metrics["eval/loss"], np.mean(np.concatenate(errors) ** 2))


@pytest.mark.parametrize(
    ("framework", "build", "average"),
    [
        ("keras", algorithms.build_weighted_mime_lite, mean),
        ("jax", algorithms.build_unweighted_mime_lite, lambda values, _: np.mean(values, 0)),
    ],
)
def test_mime_lite_applies_the_servers_momentum_in_every_local_step(framework, build, average):
    beta, rate, x, m = 0.8, 0.25, START, 0
    for cohort in COHORTS:
        models, gradients = [], []
        for client in cohort:
            y, batches = x, DATA[client]
            for batch in batches:
                y = y - rate * ((1 - beta) * slope(y, batch) + beta * m)
            models.append(y)
            gradients.append(sum(slope(x, b) * len(b["y"]) for b in batches) / size_of(batches))
        x, m = average(models, cohort), (1 - beta) * average(gradients, cohort) + beta * m

    # The paper's momentum is a moving mean, and that of `build_sgdm` is a moving sum.
    process = build(model_in(framework), build_sgdm(rate * (1 - beta), beta))
    assert_close(flat(history_of(process).weights), x)


FOLDER = Path(algorithms.__file__).parent
NEW = ["ditto", "fed_dyn", "fed_nova", "mime_lite"]


def public_objects(module=fc):
    for member in (getattr(module, name) for name in module.__all__):
        yield member
        if isinstance(member, type(fc)) and member.__name__.split(".")[1] not in fc._LAZY:
            yield from public_objects(member)


@pytest.mark.parametrize("name", sorted(x.stem for x in FOLDER.glob("[a-z]*.py")))
def test_the_ready_made_algorithms_use_only_what_a_user_can(name):
    text, public = (FOLDER / f"{name}.py").read_text(), set(map(id, public_objects()))
    nodes, imported = list(ast.walk(ast.parse(text))), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            assert not any(x.name.startswith("fedcontract") for x in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("fedcontract"):
            module = importlib.import_module(node.module)
            imported |= {x.asname or x.name: getattr(module, x.name) for x in node.names}
            assert name not in NEW or module is fc or id(module) in public
    assert imported and [x for x, member in imported.items() if id(member) not in public] == []
    for node in (x for x in nodes if isinstance(x, ast.Attribute)):
        owner = imported.get(getattr(node.value, "id", None))
        assert node.attr in owner.__all__ if isinstance(owner, type(fc)) else node.attr[0] != "_"
    assert name not in NEW or len(text.splitlines()) < 80
