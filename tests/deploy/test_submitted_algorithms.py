"""The ready-made algorithms reach a server as contracts alone, and give there what they do here."""

import jax.numpy as jnp
import numpy as np
import pytest
from deploy.consortium import Consortium

import fedcontract as fc
from fedcontract import learning
from fedcontract.deploy.studies import recipe
from fedcontract.learning import algorithms

RNG = np.random.default_rng(0)
SCHEMA = fc.Schema({"a": "number", "b": "number", "y": "number"}, label="y")
SGD = learning.optimizers.build_sgdm(0.1, 0.5)
PLAIN = learning.optimizers.build_sgdm(0.1)
SITES = ("north", "south")
BUILDERS = {
    "weighted_fed_avg": lambda build, model: build(model, SGD, SGD, client_epochs=2),
    "unweighted_fed_avg": lambda build, model: build(
        model, SGD, model_aggregator=learning.secure_aggregator(weighted=False)
    ),
    "weighted_fed_prox": lambda build, model: build(model, 0.5, SGD),
    "unweighted_fed_prox": lambda build, model: build(model, 0.5, SGD),
    "weighted_mime_lite": lambda build, model: build(model, SGD),
    "unweighted_mime_lite": lambda build, model: build(model, SGD),
    "fed_sgd": lambda build, model: build(model, SGD),
    "scaffold": lambda build, model: build(model, PLAIN, num_clients=2),
    "fed_nova": lambda build, model: build(model, SGD),
    "fed_dyn": lambda build, model: build(model, PLAIN, alpha=0.5, num_clients=2),
    "ditto": lambda build, model: build(model, SGD, proximal_strength=0.5),
    "personalized_fed_avg": lambda build, model: build(model, SGD, local_layers="bias"),
    "fed_eval": lambda build, model: build(model),
}


@pytest.fixture(scope="module")
def model():
    def loss(weights, batch):
        x, y = fc.structure.flatten(batch)
        return jnp.mean((x @ weights["kernel"] + weights["bias"] - y.reshape(-1)) ** 2)

    weights = {"kernel": np.float32([0.3, -0.2]), "bias": np.float32([0.1])}
    return learning.blocks.local_model(learning.models.JaxModel(loss, weights, SCHEMA.input_spec))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    for site in SITES:
        table = RNG.normal(size=(6, 3))
        np.savetxt(folder / f"{site}.csv", table, "%.3f", ",", header="a,b,y", comments="")
    return {site: folder / f"{site}.csv" for site in SITES}


@pytest.fixture(scope="module")
def studies(files, tmp_path_factory):
    with Consortium(tmp_path_factory.mktemp("consortium")) as here:
        here.enrol(files)
        yield fc.deploy.Studies(here.server.address, credentials=here.analyst("ann"))


def measurements(history):
    varying = ("bytes_down", "bytes_up", "seconds")
    return [
        {name: x for name, x in record.metrics.items() if not name.endswith(varying)}
        for record in history
    ]


def assert_alike(study, process, wanted, folder):
    for found, own in zip(measurements(study.wait()), measurements(wanted), strict=True):
        floats = {name: x for name, x in own.items() if isinstance(x, float)}
        assert found == own | {name: pytest.approx(x, 1e-4, 1e-6) for name, x in floats.items()}
    paths = study.fetch(folder / "far.npz"), process.save_model(wanted, folder / "near.npz")
    with np.load(paths[0]) as far, np.load(paths[1]) as near:
        assert list(far) == list(near)
        for name in far:
            np.testing.assert_allclose(far[name], near[name], rtol=1e-4, atol=1e-6)


def test_no_builder_is_left_out():
    others = {"fed_kmeans", "dp_sgd_fed_avg"}  # They have tests of their own below.
    assert {f"build_{name}" for name in BUILDERS.keys() | others} == set(algorithms.__all__)


@pytest.mark.parametrize("name", BUILDERS)
def test_an_algorithm_is_admitted_and_rebuilt_from_its_contracts(name, model):
    process = BUILDERS[name](getattr(algorithms, f"build_{name}"), model)
    arguments = fc.deploy.Studies.submit.__kwdefaults__ | {"evaluation_data_set": "", "sites": []}
    training, files = recipe.packed(process, rounds=1, **arguments | {"schema": SCHEMA})
    by_name = dict(zip(recipe.contract_sizes(training), files, strict=True))
    rebuilt = recipe.Recipe.rebuilt(
        training, by_name.get, lambda *given: fc.audit.admit(fc.audit.Policy(), *given).body
    )
    assert str(rebuilt.process.next.type_signature) == str(process.next.type_signature)
    assert (rebuilt.process.initialize_client is None) == (process.initialize_client is None)
    first = rebuilt.rehearse().state, process.initialize()
    np.testing.assert_equal(*map(fc.structure.flatten, first))


def test_personal_models_and_their_evaluation_equal_their_simulation(
    model, files, studies, tmp_path
):
    process = algorithms.build_ditto(model, PLAIN, proximal_strength=0.5)
    options = {"rounds": 2, "batch_size": 3, "shuffle": False}
    options["evaluation"] = algorithms.build_fed_eval(model, personal_models=True)
    study = studies.submit(process, schema=SCHEMA, **options)
    data = fc.simulation.datasets.from_schema(SCHEMA, files)
    wanted = fc.simulation.train(process, data, progress=False, **options)
    assert_alike(study, process, wanted, tmp_path)


def test_k_means_equals_its_simulation(tmp_path):
    points = {site: list(RNG.normal(size=(6, 2)).astype(np.float32)) for site in SITES}
    process = algorithms.build_fed_kmeans(2, [2], random_seed=0)
    with Consortium(tmp_path) as here:
        here.enrol(points)
        study = here.connect().studies.submit(process, rounds=2)
        wanted = fc.simulation.train(process, points, rounds=2, progress=False)
        assert_alike(study, process, wanted, tmp_path)


@pytest.mark.parametrize("protects", ["records", "clients"])
def test_a_private_study_keeps_its_accounts(protects, model, files, studies):
    if protects == "records":
        privacy = {"clip": 1.0, "noise_multiplier": 2.0, "sampling_rate": 0.5}
        process = algorithms.build_dp_sgd_fed_avg(
            model, PLAIN, **privacy, steps_per_round=1, expected_batch_size=3
        )
        options = {"rounds": 9, "max_epsilon": 2.3}
    else:
        aggregator = fc.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(3.0, 2, 1.0)
        process = algorithms.build_unweighted_fed_avg(model, PLAIN, model_aggregator=aggregator)
        options = {"rounds": 9, "max_epsilon": 2.3, "batch_size": 3}
    found = studies.submit(process, schema=SCHEMA, **options).wait()
    data = fc.simulation.datasets.from_schema(SCHEMA, files)
    wanted = fc.simulation.train(process, data, progress=False, **options)
    assert 0 < len(found) < 9 and found.stop_reason == wanted.stop_reason
    assert found.series("epsilon") == wanted.series("epsilon")
    assert found.metric_names == wanted.metric_names
    assert found.privacy_spent == wanted.privacy_spent
    assert [x.clients for x in found] == [x.clients for x in wanted]
    more = studies.submit(process, schema=SCHEMA, **options, privacy_spent=found.privacy_spent)
    assert len(more.wait()) == 0
