"""What a node does with the model that it is sent."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.utils.data import DataLoader

from fashion import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train on this node's images, and reply with the new weights."""
    model, (data, _) = _model(message), _data(context)
    settings, config = context.run_config, message.content["config"]
    # The order of the batches follows from the seed, the round and the node, so runs repeat.
    seed = hash((settings["seed"], config["server-round"], context.node_config["partition-id"]))
    order = torch.Generator().manual_seed(seed)
    batches = DataLoader(data, settings["batch-size"], shuffle=True, generator=order)
    loss = task.train(model, batches, settings["local-epochs"], config["learning-rate"])
    metrics = MetricRecord({"loss": loss, "num-examples": len(data)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Test on the images that this node holds back."""
    _, data = _data(context)
    metrics = MetricRecord({**task.test(_model(message), data), "num-examples": len(data)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def _model(message: Message) -> torch.nn.Module:
    model = task.network()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


def _data(context: Context):
    node, settings = context.node_config, context.run_config
    share = node["partition-id"], node["num-partitions"]
    return task.node_data(settings["data-dir"], settings["num-images"], *share)
