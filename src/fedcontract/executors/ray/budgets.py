"""What clients and the server may use, and how many of them fit on a cluster's nodes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping

import attrs

from fedcontract.types.source import explain, type_error

Resources = Mapping[str, float]

# Ray counts resources in ten-thousandths.
_UNITS = 10_000
_EXAMPLE = 'Write resources as {"CPU": 2, "GPU": 0.25, "memory": 2**30}.'


@attrs.frozen
class Layout:
    """The node of the server, and the number of workers on each node."""

    server: str
    workers: Mapping[str, int]


@attrs.frozen
class Budgets:
    """The resources of one running client, and those set aside for the server."""

    client: Resources
    server: Resources

    @classmethod
    def of(cls, client: Resources | None, server: Resources | None) -> Budgets:
        """Check the arguments. By default a client has one CPU, and the server reserves nothing."""
        client = _checked({"CPU": 1} if client is None else client, "client_resources")
        if not client:
            problem = "client_resources asks for nothing, so any number of clients would fit."
            raise ValueError(explain(problem, _EXAMPLE))
        return cls(client, _checked({} if server is None else server, "server_resources"))

    def lay_out(self, nodes: Mapping[str, Resources], preferred: str | None = None) -> Layout:
        """Place the server, on the preferred node if possible, and as many workers as then fit."""
        for name, budget in (("client", self.client), ("server", self.server)):
            if not any(_fitting(budget, total) for total in nodes.values()):
                raise _impossible(f"No node can meet {name}_resources={budget}.", nodes)
        alone = {node: int(_fitting(self.client, total)) for node, total in nodes.items()}
        beside = {
            node: int(_fitting(self.client, total, self.server))
            for node, total in nodes.items()
            if _fitting(self.server, total)
        }
        room = sum(alone.values())
        left = {node: room - alone[node] + count for node, count in beside.items()}
        server = max(left, key=lambda node: (left[node] > 0 and node == preferred, left[node]))
        if not left[server]:
            problem = f"server_resources={self.server} leave no room for a client's {self.client}."
            raise _impossible(problem, nodes)
        return Layout(server, {**alone, server: beside[server]})


def _checked(resources: Resources, argument: str) -> Resources:
    if not isinstance(resources, Mapping):
        raise type_error(f"Expected a dict as {argument} but got {resources!r:.100}.", _EXAMPLE)
    for name, amount in resources.items():
        problem = f"{argument} has {name!r}: {amount!r}."
        is_number = isinstance(amount, numbers.Real) and not isinstance(amount, bool)
        if not isinstance(name, str) or not is_number:
            raise type_error(problem, _EXAMPLE)
        if name in ("cpu", "gpu", "num_cpus", "num_gpus"):
            raise ValueError(explain(problem, _EXAMPLE))
        if amount != 0 and not 1 / _UNITS <= amount < math.inf:
            raise ValueError(explain(problem, "An amount is 0, or finite and at least 0.0001."))
        if name == "GPU" and amount > 1 and amount % 1:
            raise ValueError(explain(problem, "Ray needs a whole number for more than one GPU."))
    return {name: float(amount) for name, amount in resources.items() if amount}


def _fitting(budget: Resources, total: Resources, taken: Resources | None = None) -> float:
    """How many times a budget fits on a node, after the `taken` resources are subtracted."""
    counts = []
    for name, amount in budget.items():
        wanted = round(amount * _UNITS)
        free = round((total.get(name, 0) - (taken or {}).get(name, 0)) * _UNITS)
        if name == "GPU" and amount < 1:  # A share cannot span two devices.
            counts.append(free // _UNITS * (_UNITS // wanted) + free % _UNITS // wanted)
        else:
            counts.append(free // wanted)
    return min(counts, default=math.inf)


def _impossible(problem: str, nodes: Mapping[str, Resources]) -> ValueError:
    kinds = {
        str({name: total[name] for name in sorted(total) if not name.startswith("node:")})
        for total in nodes.values()
    }
    found = f"The cluster's nodes have {' or '.join(sorted(kinds)[:5])}."
    return ValueError(explain(f"{problem} {found}", "Ask for less, or add a node that has more."))
