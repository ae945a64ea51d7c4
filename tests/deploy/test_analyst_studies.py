"""An analysis and a training through `connect`, on sites that run from their files."""

import collections

import numpy as np
import pytest
from deploy import standing_sites
from deploy.consortium import Consortium
from deploy.contracts import clients, server
from deploy.support import eventually
from safetensors.numpy import load_file

import fedcontract as fc
from fedcontract.deploy.analysts import dialogue
from fedcontract.learning.templates import LearningProcess, LearningProcessOutput

SCHEMA = 'label = "ill"\n[columns]\nage = { mean = 54, scale = 9 }\nill = ["no", "yes"]\n'
HELD_OUT = '[data.held-out]\npath = "held-out.csv"\n'


def table(seed):
    rng = np.random.default_rng(seed)
    rows = zip(rng.uniform(30, 80, 22).round(3), rng.choice(["no", "yes"], 22), strict=True)
    return "age,ill\n" + "".join(f"{age},{ill}\n" for age, ill in rows)


def smoothing(batch_type, *, learns):
    """A moving average over batches, so it depends on their size and their order."""

    def at_site(weight, batches):
        def step(mean, batch):
            return (mean + fc.arrays.sum(batch[0])) / 2

        return fc.sequence_reduce(batches, weight, step)

    @fc.federated_computation(server(np.float32), clients(fc.SequenceType(batch_type)))
    def next_round(weight, data):
        mean = fc.federated_mean(fc.federated_map(at_site, (fc.federated_broadcast(weight), data)))
        metrics = fc.federated_zip(collections.OrderedDict(mean=mean))
        return LearningProcessOutput(mean if learns else weight, metrics)

    return LearningProcess(
        fc.federated_computation(lambda: fc.federated_value(np.float32(5), fc.SERVER)),
        next_round,
        fc.federated_computation(lambda state: state, np.float32),
        fc.federated_computation(lambda state, weight: weight, np.float32, np.float32),
    )


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A connection, its sites, and the simulations of their two data sets."""
    folder = tmp_path_factory.mktemp("study")
    (folder / "schema.toml").write_text(SCHEMA)
    with Consortium(folder) as consortium:
        sites = []
        for number, name in enumerate(["north", "south"]):
            trust = f"credentials = '{consortium.authority.issue_client(name)}'"
            site = standing_sites.Site(
                consortium, folder, name, HELD_OUT + standing_sites.UNASKED, trust
            )
            site.table.write_text(table(number))
            (site.folder / "held-out.csv").write_text(table(number + 2))
            sites.append(site.start())
        far = consortium.connect(schema=folder / "schema.toml")
        simulated = [
            fc.simulation.datasets.from_schema(far.schema, {x.name: x.folder / file for x in sites})
            for file in ("ward.csv", "held-out.csv")
        ]
        yield far, sites, *simulated


def test_a_glm_equals_its_simulation(study):
    far, _, simulated, _ = study
    there, here = (fc.analytics.glm(x, "age ~ ill") for x in (far.clients, simulated))
    np.testing.assert_allclose([there.params, there.bse], [here.params, here.bse], rtol=1e-12)


def test_one_call_of_train_serves_the_simulation_and_the_federation(study):
    far, sites, simulated, held_out = study
    process, evaluation = (smoothing(far.schema.input_spec, learns=x) for x in (True, False))

    def train(data, tested, **options):
        options = {"rounds": 2, "batch_size": 5, "shuffle": False, "progress": False} | options
        return fc.simulation.train(
            process, data, evaluation=evaluation, evaluation_data=tested, **options
        )

    there, here = train(far.clients, far.data("held-out")), train(simulated, held_out)
    for metric in ("mean", "eval/mean"):
        assert there.series(metric) == pytest.approx(here.series(metric))
    for site in sites:
        (model,) = site.work.glob("archive/models/*.safetensors")
        assert list(load_file(model).values()) == [there.weights]
    assert [(x.name, x.round) for x in far.studies.list()] == [("notebook", 2)]
    shuffled = train(far.clients, far.data("held-out"), shuffle=True)
    assert shuffled.series("mean") != pytest.approx(here.series("mean"))
    with pytest.raises(ValueError, match="leave out epochs"):
        train(far.clients, None, epochs=2)


def test_the_analyst_sees_who_is_still_to_decide(
    federation, open_site, notebook, caplog, monkeypatch
):
    monkeypatch.setattr(dialogue, "_TICK_SECONDS", 0.01)
    sites = [open_site(name=name) for name in ("north", "south")]
    call = federation.threads.submit(standing_sites.age_total, notebook().clients)
    for site, undecided in zip(sites, ["'north', 'south'", "'south'"], strict=True):
        line = f"The server is waiting for {undecided} to decide on the contract."
        eventually(lambda line=line: line in caplog.messages)
        (request,) = site.approvals.waiting()
        site.approvals.approve(request.id)
    assert call.result(60) == 240
