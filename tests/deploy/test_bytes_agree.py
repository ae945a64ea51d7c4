"""The audit, the diagram and a run's history count the bytes that really go over gRPC."""

import collections
import itertools
import math
import re
import struct
import threading
from xml.etree import ElementTree

import numpy as np
from deploy import frozen_rounds
from deploy.generated_rounds import SECURE_BOUND, process_of

import fedcontract as fc
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.connection import Connection

SEEDS = range(24)
DATA = {
    f"site{n}": {"counts": np.arange(3, dtype=np.int32) + n, "floats": np.full(5, n, np.float32)}
    for n in range(3)
}
# A masked number has just the bytes that the greatest total needs, where a report counts eight.
MASKED_WIDTH = math.ceil((SECURE_BOUND * len(DATA)).bit_length() / 8)
FIRST_STATE_BYTES = 12


class Watched:
    """A gRPC stream that shows each message to a function."""

    def __init__(self, stream, watch):
        self._stream, self._watch = stream, watch

    def __iter__(self):
        return self

    def __next__(self):
        self._watch(message := next(self._stream))
        return message

    def __getattr__(self, name):
        return getattr(self._stream, name)


class Wire:
    """All the data that the sites' gRPC stubs receive and are given.

    `calls` has each call's tasks, with their payloads. `contracts` has the chunks of contracts'
    files, and `protocol` the keys and shares that sites send for a secure sum.
    """

    def __init__(self):
        self._lock = threading.Lock()
        self.forget()

    def forget(self):
        self.calls, self._tasks = collections.defaultdict(list), {}
        self.contracts, self.protocol, self.states_sent = [], [], collections.Counter()

    def watching(self, call):
        def watched(connection, method, request, *arguments, **options):
            if method == "Submit":
                request = Watched(request, self._submission())
            answer = call(connection, method, request, *arguments, **options)
            if method == "Fetch":
                sink = self._tasks[request.task][0] if request.task else self.contracts
                return Watched(answer, lambda chunk: sink.append(chunk.data))
            return Watched(answer, self._notice) if method == "Listen" else answer

        return watched

    def _notice(self, notice):
        if not notice.task.HasField("work"):
            return
        with self._lock:
            self._tasks[notice.task.id] = down_and_up = [], []
            self.calls[notice.task.work.call].append(down_and_up)
            bindings = notice.task.work.bindings
            self.states_sent[notice.task.work.call] += sum(x.HasField("sent") for x in bindings)

    def _submission(self):
        sinks = []

        def take(piece):
            if piece.HasField("head"):
                sinks.append(self._tasks.get(piece.head.task, (None, self.protocol))[1])
            sinks[0].append(piece.data)

        return take


def tensor_bytes(payload):
    """The bytes of a payload's tensors, read as `federation.proto` says.

    Each has a header of 2 bytes and 8 for each dimension. Only masked numbers travel as uint8.
    """
    at = total = 0
    while at < len(payload):
        code, rank = struct.unpack_from("<BB", payload, at)
        shape = struct.unpack_from(f"<{rank}Q", payload, at + 2)
        dtype = np.dtype(pb.DType.Name(code).removeprefix("DTYPE_").lower())
        size = math.prod(shape) * dtype.itemsize
        at += 2 + 8 * rank + size
        if dtype == np.uint8:
            assert shape[1] == MASKED_WIDTH
            size = 8 * shape[0]
        total += size
    assert at == len(payload)
    return total


def audited(report):
    down = [value for stage in report.stages for value in stage.down]
    return [sum(value.bytes for value in values) for values in (down, report.uploads)]


def drawn(process):
    """The sizes beside the headings of the diagram's cards, added up for each direction."""
    texts = ElementTree.fromstring(fc.display.to_svg(process)).findall(".//{*}g/{*}text")
    totals = [0, 0]
    for heading, note in itertools.pairwise(texts):
        if heading.get("font-weight") and (size := re.fullmatch(r"(\d+) B", note.text)):
            totals[heading.text != "broadcast"] += int(size[1])
    return totals


def counted(history):
    """The bytes down and up in each round."""
    series = (history.series(name).values() for name in ("bytes_down", "bytes_up"))
    return np.array(list(zip(*series, strict=True)))


def measured(wire, size):
    """The sizes of the payloads down and up in each call."""
    return np.array(
        [
            np.sum([[size(b"".join(chunks)) for chunks in task] for task in tasks], axis=0)
            for tasks in wire.calls.values()
        ]
    )


def test_every_count_of_bytes_agrees_with_the_wire(federation, monkeypatch):
    monkeypatch.setattr(Connection, "call", (wire := Wire()).watching(Connection.call))
    federation.serve()
    federation.join(DATA, policy=fc.audit.Policy.open())
    options, seen = {"rounds": 2, "progress": False}, set()
    for seed in SEEDS:
        wire.forget()
        process = process_of(seed)
        deployed = fc.simulation.train(process, federation.server.clients, **options)
        simulated = fc.simulation.train(process, DATA, **options)
        assert not deployed.failures and not simulated.failures, seed

        report = fc.audit.report(process.next)
        expected = np.array([audited(report)] * 2) * len(DATA)
        assert drawn(process) == audited(report), seed
        assert counted(simulated).tolist() == expected.tolist(), seed
        assert [len(x) for x in wire.calls.values()] == [len(DATA) * len(report.stages)] * 2, seed
        # A site is sent its first state, until a round has given it one of its own.
        assert list(wire.states_sent.values()) in ([len(DATA), 0], [len(DATA)] * 2), seed
        expected[:, 0] += [FIRST_STATE_BYTES * count for count in wire.states_sent.values()]
        assert measured(wire, tensor_bytes).tolist() == expected.tolist(), seed

        # A deployed run counts all that it moves, with headers, contracts and secure sums' keys.
        beside = [len(b"".join(chunks)) for chunks in (wire.contracts, wire.protocol)]
        moved = measured(wire, len).sum(axis=0) + beside
        assert counted(deployed).sum(axis=0).tolist() == moved.tolist(), seed
        assert bool(beside[1]) == any(x.how == "secure_sum" for x in report.uploads), seed
        seen |= {len(report.stages), *((x.how, x.is_repeat) for x in report.uploads)}

    ways = ("sum", "min", "max", "custom", "secure_sum", "flag", "as_is")
    assert seen >= {1, 2, 3, ("as_is", True), *((how, False) for how in ways)}


def test_they_agree_on_frozen_values_in_first_and_later_rounds(federation, monkeypatch):
    monkeypatch.setattr(Connection, "call", (wire := Wire()).watching(Connection.call))
    federation.serve()
    federation.join(frozen_rounds.DATA)
    process = frozen_rounds.process()
    # The second site is sent the frozen values in training, and the third in the evaluation.
    cohorts = [["site0"], ["site0", "site1"], ["site1", "site2"], ["site0", "site2"]]
    options = {"rounds": 4, "sampling": cohorts, "evaluate_every": 2, "progress": False}
    options["evaluation"] = frozen_rounds.process(learns=False, name="evaluate")
    deployed = fc.simulation.train(process, federation.server.clients, **options)
    simulated = fc.simulation.train(process, frozen_rounds.DATA, **options)

    def by_call(history):
        kinds = [(x.metrics, prefix) for x in history for prefix in ("bytes_", "eval_bytes_")]
        return [[x[f"{name}down"], x[f"{name}up"]] for x, name in kinds if f"{name}up" in x]

    report = fc.audit.report(process.next)
    once = sum(value.bytes for stage in report.stages for value in stage.frozen)
    assert once == frozen_rounds.FROZEN_BYTES
    down, up = audited(report)
    clients_and_new_ones = [(1, 1), (2, 1), (3, 1), (2, 0), (2, 0), (3, 0)]
    expected = [[n * down + new * once, n * up] for n, new in clients_and_new_ones]
    assert by_call(simulated) == measured(wire, tensor_bytes).tolist() == expected
    moved = measured(wire, len).sum(axis=0) + np.array([len(b"".join(wire.contracts)), 0])
    assert np.sum(by_call(deployed), axis=0).tolist() == moved.tolist()
    picture = fc.display.to_svg(process)
    assert re.search(r">broadcast once</text>\n<text[^>]*>200 kB<", picture)
    assert drawn(process) == [down, up]
