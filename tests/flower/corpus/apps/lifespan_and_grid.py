"""Lifespans, a message's metadata, push and pull, an unknown node, a timeout and a short ttl."""

import json
import time

from flwr.app import DEFAULT_TTL, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation

NODES = 2
client, server, seen = ClientApp(), ServerApp(), {"server": []}


def note(context, word):
    context.state.setdefault("log", ConfigRecord({"words": []}))["words"].append(word)


@client.lifespan()
def around_each_message(context):
    note(context, "enter")
    yield
    note(context, "exit")


def noting(message, context, call_next):
    note(context, "mod")
    return call_next(message, context)


@client.query("words", mods=[noting])
def words(message, context):
    if "fail" in message.content["order"]:
        raise KeyError("no such table")
    time.sleep(message.content["order"].get("sleep", 0.0))
    answer = {"words": list(context.state["log"]["words"]), **context.node_config}
    answer["own id"] = context.node_id == message.metadata.dst_node_id
    answer["same run"] = context.run_id == message.metadata.run_id
    return Message(RecordDict({"answer": ConfigRecord(answer)}), reply_to=message)


@server.lifespan()
def around_the_run(context):
    seen["server"].append("enter")
    yield
    seen["server"].append(f"exit with {list(context.state)}")


def ask(node, kind="query.words", ttl=None, **order):
    content = RecordDict({"order": ConfigRecord(order)})
    return Message(content, node, kind, ttl=ttl, group_id="7")


def pulled(grid, ids):
    replies = []
    while len(replies) < len(ids):
        done = {reply.metadata.reply_to_message_id for reply in replies}
        replies += grid.pull_messages([x for x in ids if x not in done])
        time.sleep(0.02)
    return replies


@server.main()
def main(grid, context):
    context.state["own"] = ConfigRecord()
    seen["context"] = [dict(context.node_config), context.run_id == grid.run.run_id]
    while len(nodes := list(grid.get_node_ids())) < NODES:
        time.sleep(0.02)
    messages = [ask(node) for node in nodes]
    seen["id before"] = messages[0].metadata.message_id
    ids = list(grid.push_messages(messages))
    seen["ids"] = [
        [type(x).__name__ for x in ids],
        ids == [x.metadata.message_id for x in messages],
    ]
    replies = sorted(pulled(grid, ids), key=lambda x: x.content["answer"]["partition-id"])
    seen["answers"] = [dict(reply.content["answer"]) for reply in replies]
    own = replies[0].metadata
    seen["reply"] = [
        own.message_type,
        own.group_id,
        own.src_node_id in nodes,
        own.ttl <= DEFAULT_TTL,
    ]
    seen["pulled again"] = len(list(grid.pull_messages(ids)))

    first, second = (reply.metadata.src_node_id for reply in replies)
    faults = [ask(first, fail=True), ask(second, "query")]
    seen["codes"] = [reply.error.code for reply in grid.send_and_receive(faults)]
    (reply,) = grid.send_and_receive([ask(first)])
    seen["after a failure"] = reply.content["answer"]["words"]

    seen["nothing sent"] = list(grid.send_and_receive([]))
    seen["unknown node"] = len(list(grid.send_and_receive([ask(123456789), ask(first)])))
    seen["late"] = len(list(grid.send_and_receive([ask(first, sleep=0.6)], timeout=0.1)))
    (reply,) = grid.send_and_receive([ask(second, ttl=0.2, sleep=0.6)])
    seen["expired"] = reply.has_error() and reply.error.code


if __name__ == "__main__":
    resources = {"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": 2}}
    run_simulation(server, client, NODES, backend_config=resources)
    print("RESULT", json.dumps(seen))
