"""Virtual clients: each is made for one call, on one of an executor's workers."""

from __future__ import annotations

import hashlib
import math
import random
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

import attrs

from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.interface import Executor
from fedcontract.fingerprints.functions import function_settings
from fedcontract.fingerprints.settings import Settings
from fedcontract.flower import contracts, messages
from fedcontract.flower.client.client_app import ClientFn, answer, takes_cid
from fedcontract.flower.common.context import Context
from fedcontract.flower.common.typing import Config
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.layouts import Layout
from fedcontract.flower.messages import MESSAGE, NOTHING, Message
from fedcontract.flower.server.fleet import Call, Fleet, FleetProxy, Replies
from fedcontract.flower.server.settings import flattened
from fedcontract.flower.values import Attachments
from fedcontract.python.decorator import python_computation
from fedcontract.simulation.history import Failure
from fedcontract.tracing.context import use_context
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import federated_map
from fedcontract.types.algebra import CLIENTS, FederatedType, StructType

# What a client is to do as JSON, its state, and its instructions.
_TASK = StructType([MESSAGE, MESSAGE, MESSAGE])
# Its reply, its new state, its failure as JSON, and its reply if the mean must not take it.
_OUTCOME = StructType([MESSAGE, MESSAGE, MESSAGE, MESSAGE])


class VirtualProxy(FleetProxy):
    """A virtual client, whose number serves as its id, its partition id and its node id."""

    def __init__(self, number: int, fleet: Fleet) -> None:
        super().__init__(str(number), fleet)
        self.partition_id = self.node_id = number


class VirtualFleet(Fleet):
    """Holds each client's state between calls, so that any worker can serve any client.

    The numbers in a client's `node_config` have the type `number_type`.
    """

    def __init__(
        self,
        executor: Executor,
        client_fn: ClientFn,
        count: int,
        number_type: type[int | str],
        run_config: Config,
    ) -> None:
        self._executor, self._lock = executor, threading.Lock()
        self.count, self._client_fn, self._run_config = count, client_fn, run_config
        self._states: dict[str, Message] = {}
        # So `random.seed` fixes what clients draw, and sampling still draws what Flower would.
        self._seed = int.from_bytes(hashlib.sha256(repr(random.getstate()).encode()).digest()[:7])
        leaf = _leaf(client_fn, count, number_type, run_config)

        def flower_call(tasks: Any) -> Any:
            return federated_map(leaf, tasks)

        def flower_fit_and_average(zero: Any, tasks: Any) -> Any:
            outcomes = federated_map(leaf, tasks)
            rest = federated_map(lambda outcome: (outcome[1], outcome[2], outcome[3]), outcomes)
            return *contracts.averaged(zero, federated_map(lambda x: x[0], outcomes)), rest

        tasks = FederatedType(_TASK, CLIENTS)
        self._calling = federated_computation(flower_call, tasks)
        self._averaging = federated_computation(flower_fit_and_average, MESSAGE, tasks)

    def run(self, call: Call) -> tuple[Replies, Message | None]:
        with self._lock:
            self._seed += 1
            context = ExecutionContext(self._executor, seed=self._seed)
        order: dict[str, Any] = {"method": call.method, "round": call.server_round}
        order["timeout"] = call.timeout and float(call.timeout)
        attached = Attachments()
        order["layout"] = call.layout and attached.write(call.layout.to_values(), "layout")
        tasks = {
            client: (
                messages.pack(order | {"client": client}, attached),
                self._states.get(client, NOTHING),
                x,
            )
            for client, x in call.instructions.items()
        }
        with use_context(context):
            if call.layout is None:
                mean, outcomes = None, self._calling(tasks)
            else:
                mean, reports, rest = self._averaging(call.zero, tasks)
                outcomes = {x: (Message((), *reports[x]), *rest[x]) for x in tasks}
        replies = Replies()
        for client, (reply, state, failure, aside) in outcomes.items():
            if fields := messages.unpack(failure)[0]:
                replies[client] = ClientFailure(Failure(**fields))
                continue
            replies[client] = reply if aside.fields == NOTHING.fields else contracts.SetAside(aside)
            if state.fields != NOTHING.fields or client in self._states:
                self._states[client] = state
        return replies, mean

    def settings(self) -> Settings:
        read = function_settings(self._client_fn, "client_fn")
        # Another Python compiles the same source to other code.
        read[f"client_fn.code({sys.implementation.cache_tag})"] = read.pop("client_fn.code")
        return {
            "num_clients": self.count,
            **dict(flattened(self._run_config, "run_config")),
            **read,
        }

    def snapshot(self) -> tuple[dict[str, int], dict[str, Message]]:
        return {"seed": self._seed}, dict(self._states)

    def restore(self, counters: Mapping[str, int], states: Mapping[str, Message]) -> None:
        self._seed, self._states = int(counters.get("seed", self._seed)), dict(states)


def _leaf(client_fn: ClientFn, count: int, number_type: type[int | str], run_config: Config) -> Any:
    is_older_form = takes_cid(client_fn)

    def virtual_client(order: Message, state: Message, instructions: Message) -> Any:
        (task, attached), started = messages.unpack(order), time.monotonic()
        number = int(task["client"])
        kept = messages.decode_state(state)
        node_config = {"partition-id": number_type(number), "num-partitions": number_type(count)}
        context = Context(0, number, node_config, kept, dict(run_config))
        # An exception would fail the whole call, and a strategy may want to go on without a client.
        try:
            client = client_fn(task["client"] if is_older_form else context)
            reply = answer(client, task["method"], instructions)
            _check_time(task["timeout"], time.monotonic() - started)
            layout = task["layout"] and Layout.from_values(attached.read(task["layout"]))
            is_aside = layout is not None and contracts.is_misfit(reply, layout)
            state = messages.encode_state(context.state, "context.state")
        except (Exception, SystemExit) as error:
            record = ClientFailure.of(task["client"], task["round"], error).record
            return NOTHING, NOTHING, messages.pack(attrs.asdict(record)), NOTHING
        return (NOTHING, state, NOTHING, reply) if is_aside else (reply, state, NOTHING, NOTHING)

    return python_computation(virtual_client, _TASK, result=_OUTCOME, name="flower.virtual_client")


def _check_time(timeout: float | None, seconds: float) -> None:
    if seconds > (timeout or math.inf):
        raise TimeoutError(f"It took {seconds:.1f} s, and the timeout is {timeout:g} s.")
