"""Nodes in this process, which spare a test of the Message API its workers."""

import numpy as np

from fedcontract.flower.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from fedcontract.flower.client.node import answer
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.fleet import Fleet, settle
from fedcontract.flower.server.server_app import run_app
from fedcontract.flower.serverapp import ServerApp
from fedcontract.flower.wire.envelopes import NOTHING, Parcel
from fedcontract.flower.wire.state import decode_state, encode_state


class NearFleet(Fleet):
    """Answers each call at once, but never one to a node that is `silent`."""

    def __init__(self, app, count, silent=()):
        super().__init__()
        self.app, self.count, self.silent, self.states = app, count, silent, {}

    def nodes(self):
        return {100 + number: f"n{number}" for number in range(self.count)}

    def most_nodes(self):
        return self.count

    def starter(self):
        return lambda call, future: call.node in self.silent or settle(future, self.reply(call))

    def reply(self, call):
        number, state = int(call.node[1:]), decode_state(self.states.get(call.node, NOTHING))
        node_config = {"partition-id": number, "num-partitions": self.count}
        context = Context(self.run_id, 100 + number, node_config, state)
        try:
            reply = answer(self.app, call.method, call.envelope, context, call.server_round)
        except Exception as error:
            return ClientFailure.of(call.node, call.server_round, error)
        self.states[call.node] = encode_state(context.state, "context.state")
        return reply

    def settings(self):
        return {"num_clients": self.count}

    def snapshot(self, folder):
        return {}, {node: Parcel.of(state) for node, state in self.states.items()}

    def restore(self, counters, states):
        self.states = {node: state.opened() for node, state in states.items()}


def run_near(main, app, count=3, silent=(), run_config=(), **options):
    """What `main(grid, context)` returns."""
    server, results = ServerApp(), []
    server.main()(lambda grid, context: results.append(main(grid, context)))
    run_app(server, NearFleet(app, count, silent), dict(run_config), **options)
    return results.pop()


def counting_app(hook=lambda number, message: None):
    """A node counts its calls, and adds that and its number to the model, unless `hook` replies."""
    app = ClientApp()

    def reply(message, context):
        number = context.node_config["partition-id"]
        count = context.state["count"] = context.state.get("count", 0) + 1
        if (own := hook(number, message)) is not None:
            return Message(own, reply_to=message)
        content = RecordDict({"metrics": MetricRecord({"num-examples": 1, "count": count})})
        if message.metadata.message_type == "train":
            step = message.content["config"].get("rate", 1) * (number + count)
            arrays = message.content["arrays"].to_numpy_ndarrays()
            content["arrays"] = ArrayRecord([x + step for x in arrays])
        return Message(content, reply_to=message)

    for register in app.train, app.evaluate, app.query:
        register()(reply)
    return app


def zeros(size=2):
    return ArrayRecord([np.zeros(size)])
