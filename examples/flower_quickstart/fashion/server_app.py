"""The rounds of federated averaging, with a test of each round's model on the server."""

import json
import time
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fashion import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train, and save the final model and each round's metrics."""
    settings = context.run_config
    torch.manual_seed(settings["seed"])
    model, data, ended_at = task.network(), task.central_data(settings["data-dir"]), {}

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        metrics = MetricRecord(task.test(model, data))
        ended_at[server_round] = time.time()
        return metrics

    strategy = FedAvg(
        fraction_train=settings["fraction-train"],
        fraction_evaluate=settings["fraction-evaluate"],
        min_train_nodes=settings["min-nodes"],
        min_available_nodes=settings["min-nodes"],
    )
    result = strategy.start(
        grid,
        initial_arrays=ArrayRecord(model.state_dict()),
        num_rounds=settings["num-server-rounds"],
        train_config=ConfigRecord({"learning-rate": settings["learning-rate"]}),
        evaluate_fn=evaluate,
    )

    output = Path(settings["output-dir"])
    output.mkdir(parents=True, exist_ok=True)
    torch.save(result.arrays.to_torch_state_dict(), output / "model.pt")
    history = {
        "train": result.train_metrics_clientapp,
        "evaluate": result.evaluate_metrics_clientapp,
        "central": result.evaluate_metrics_serverapp,
        "ended-at": ended_at,
    }
    (output / "history.json").write_text(json.dumps(history, indent=2, default=dict))
    print(f"Saved the model and its metrics in {output}.")
