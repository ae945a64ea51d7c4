"""Real servers and clients on loopback: in threads, in processes, and behind a relay."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ports import free_address

import fedcontract as fc
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.connection import Connection
from fedcontract.deploy.serving.tasks import TaskQueue

TESTS = Path(__file__).parents[1]


def eventually(condition, seconds=60):
    ends_at = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < ends_at, "It did not come true in time."
        time.sleep(0.01)
    return result


def events(work_dir, name):
    """The lines of a client's log that record this event."""
    path = Path(work_dir, "log.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if entry["event"] == name]


def causes(failures):
    return {client: type(error.__cause__).__name__ for client, error in failures.items()}


def tampering(monkeypatch, client, step, change):
    """Make the server change a client's task in one step."""
    post = TaskQueue.post

    def tampered(queue, assignments):
        if client in assignments and assignments[client].task.HasField(step):
            change(getattr(assignments[client].task, step))
        post(queue, assignments)

    monkeypatch.setattr(TaskQueue, "post", tampered)


class Federation(contextlib.ExitStack):
    """Ends all that it has started."""

    def __init__(self):
        super().__init__()
        self._stop = threading.Event()
        self.threads = self.enter_context(ThreadPoolExecutor(300))
        self.callback(self._stop.set)

    def serve(self, address=None, **options):
        """Calls go on without failed clients, unless a test passes the default, `quorum=None`."""
        usual = {"insecure": "credentials" not in options, "deadline": 60, "quorum": 0.5}
        options = usual | options
        self.server = self.enter_context(fc.deploy.Server(address or free_address(), **options))
        return self.server

    def start(self, client_id, data=None, address=None, **options):
        """A client in a thread, as the future of its end."""
        options = {"insecure": "credentials" not in options, "stop": self._stop} | options
        return self.threads.submit(
            fc.deploy.run_client,
            address or self.server.address,
            data,
            client_id=client_id,
            **options,
        )

    def join(self, data, **options):
        """Clients in threads, with this data by id, once they are connected."""
        ends = [self.start(client, own, **options) for client, own in data.items()]
        for client, end in zip(data, ends, strict=True):
            eventually(
                lambda c=client, e=end: c in self.server.clients or (e.done() and e.result())
            )
        return self.server.clients.of(data)

    def until_it_waits(self):
        """Return once the server's own call or run is waiting for sites."""
        eventually(lambda: self.server._study.waiting_for)

    def spawn(self, *arguments, **options):
        """A Python process that can import the tests' modules."""
        path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **options)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def spawn_client(self, client_id, number, address=None, **options):
        options = {"client_id": client_id, "address": address or self.server.address} | options
        script = Path(__file__).with_name("client_process.py")
        return self.spawn(script, json.dumps({"number": number} | options, default=str))

    def by_hand(self, client_id, credentials=None):
        client = ByHand(self.server.address, client_id, credentials)
        self.callback(client.connection.close)
        return client

    def relay(self):
        return self.enter_context(contextlib.closing(Relay(self.server.address)))


class ByHand:
    """A client that sends whatever the test says."""

    def __init__(self, address, client_id, credentials):
        self.connection = Connection(address, credentials, client_id, fc.deploy.Limits(), 0)
        self._notices = None

    def listen(self):
        self._notices = self.connection.call("Listen", pb.Hello(), timeout=120)
        assert next(self._notices).HasField("welcome")
        return self

    def task(self):
        return next(self._notices).task

    def submit(self, task_id, *arrays):
        types = [fc.TensorType(array.dtype, array.shape) for array in arrays]
        return self.submit_bytes(task_id, b"".join(payloads.encode(arrays, types, 2**20).buffers))

    def submit_bytes(self, task_id, data):
        receipt = self.connection.submit(pb.Head(task=task_id), payloads.Payload([data]))
        return pb.Receipt.Verdict.Name(receipt.verdict).removeprefix("VERDICT_"), receipt.reason


class Relay:
    """Passes TCP on to a server, records what goes up, and can cut its connections."""

    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.uploaded, self.cut_after, self.cuts = io.BytesIO(), None, 0
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def lead_to(self, target):
        """Cut all connections, and pass new ones on to another server."""
        host, port = target.rsplit(":", 1)
        self._target = host, int(port)
        self.cut()

    def cut(self):
        self.cuts, sockets, self._sockets = self.cuts + 1, self._sockets, []
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def close(self):
        self._sockets.append(self._listener)
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, is_up):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if is_up:
                    self.uploaded.write(data)
                    if self.cut_after is not None and self.uploaded.tell() > self.cut_after:
                        self.cut_after = None
                        self.cut()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
