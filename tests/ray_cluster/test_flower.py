"""Flower's virtual clients on a cluster."""

import os

import numpy as np
from flower.folders import app_folder

import fedcontract.flower as fl
from fedcontract.flower.app import ArrayRecord, Message, RecordDict
from fedcontract.flower.launch.federation import Federation
from fedcontract.flower.launch.folder import AppFolder
from fedcontract.flower.launch.simulation import simulate_folder
from ray_cluster.support import this_node


def test_clients_that_need_a_resource_run_on_ray_and_keep_their_state(cluster):
    class Counting(fl.client.NumPyClient):
        def __init__(self, context):
            self.state = context.state

        def fit(self, parameters, config):
            self.state["fits"] = self.state.get("fits", 0) + 1
            return [parameters[0] + self.state["fits"]], 1, {"node": [this_node()]}

    strategy = fl.server.strategy.FedAvg(
        initial_parameters=fl.common.ndarrays_to_parameters([np.zeros(1)]),
        fraction_evaluate=0,
        evaluate_fn=lambda number, arrays, config: (arrays[0].item(), {}),
        fit_metrics_aggregation_fn=lambda pairs: pairs[0][1],
    )
    history = fl.simulation.start_simulation(
        client_fn=Counting,
        num_clients=3,
        config=fl.server.ServerConfig(2),
        strategy=strategy,
        client_resources={"num_cpus": 0, "num_gpus": 1},
    )
    assert history.losses_centralized == [(0, 0), (1, 1), (2, 3)]
    assert history.metrics_distributed_fit["node"] == [(n, [cluster.head.node_id]) for n in (1, 2)]


def test_an_apps_folder_runs_on_machines_that_have_the_same_code(
    cluster, tmp_path, capsys, monkeypatch
):
    folder = AppFolder.read(app_folder(tmp_path, "return Message.__module__, 'ray' in sys.modules"))
    nodes = Federation(1, None, {"num_cpus": 0, "num_gpus": 1}, {"address": cluster.address}, False)
    simulate_folder(folder, {"rounds": 1}, nodes)
    assert str((fl.app.Message.__module__, True)) in capsys.readouterr().out

    monkeypatch.setattr(AppFolder, "code_digest", lambda _: "what the server alone has")
    simulate_folder(folder, {"rounds": 1}, nodes)
    assert f"has other code in {folder.path}" in capsys.readouterr().out


def test_node_that_kills_its_actor_is_one_failed_node(cluster):
    client, server, replies = fl.clientapp.ClientApp(), fl.serverapp.ServerApp(), []

    @client.query()
    def add_own_number(message, context):
        if context.node_id == 1:
            os._exit(1)
        arrays = ArrayRecord([message.content["arrays"]["0"].numpy() + context.node_id])
        return Message(RecordDict({"arrays": arrays}), reply_to=message)

    @server.main()
    def main(grid, context):
        content = RecordDict({"arrays": ArrayRecord([np.ones(2**15)])})
        replies.extend(grid.send_and_receive(Message(content, x, "query") for x in range(3)))

    resources = {"client_resources": {"num_cpus": 0, "num_gpus": 1}}
    fl.simulation.run_simulation(server, client, 3, backend_config=resources)
    assert replies.pop(1).error.code == 8
    assert [x.content["arrays"]["0"].numpy().mean() for x in replies] == [1, 3]
