"""Folders of small Flower apps, which import `flwr` as a user's do."""

import textwrap

PYPROJECT = """
[project]
name = "tally"
version = "1.2"
dependencies = ["flwr[simulation]>=1.42", "abacus>=3"]

[tool.flwr.app]
publisher = "us"

[tool.flwr.app.components]
serverapp = "tally.server:app"
clientapp = "tally.client:app"

[tool.flwr.app.config]
rounds = 2
lr = 0.1
name = "first"
note = ""
is-quick = false
model.depth = 1
model.width = 8
"""
# Prints what each node answers to a query, for each round.
SERVER = """
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp

app = ServerApp()

@app.main()
def main(grid, context):
    for _ in range(context.run_config["rounds"]):
        queries = [Message(RecordDict(), node, "query") for node in sorted(grid.get_node_ids())]
        for reply in grid.send_and_receive(queries):
            print(reply.content["said"]["it"] if reply.has_content() else reply.error.reason)
"""
CLIENT = """
import os, sys, time
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.query()
def query(message, context):
    said = ConfigRecord({"it": str(say(context.node_config["partition-id"], context))})
    return Message(RecordDict({"said": said}), reply_to=message)

def say(node, context):
"""


def app_folder(parent, say="return node", *, tables="", **modules):
    """An app whose nodes answer with what the lines of `say` return. `modules` are more files."""
    folder = parent / "the app"
    (folder / "tally").mkdir(parents=True)
    (folder / "pyproject.toml").write_text(PYPROJECT + tables, encoding="utf-8")
    client = CLIENT + textwrap.indent(textwrap.dedent(say), "    ")
    for name, text in {"__init__": "", "server": SERVER, "client": client, **modules}.items():
        (folder / "tally" / f"{name}.py").write_text(textwrap.dedent(text), encoding="utf-8")
    return folder


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
