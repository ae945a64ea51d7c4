"""Keeping a classic client manager in step with a fleet's nodes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from fedcontract.flower.common.logger import logger
from fedcontract.flower.fleet import Fleet
from fedcontract.flower.server.client_manager import ClientManager, SimpleClientManager
from fedcontract.flower.server.fleet_proxy import FleetProxy

_POLL_SECONDS = 0.05


class VirtualProxy(FleetProxy):
    """A virtual client, whose number serves as its id, its partition id and its node id."""

    @property
    def partition_id(self) -> int:
        """The client's number."""
        return self.node_id


@contextlib.contextmanager
def registering(fleet: Fleet, manager: ClientManager) -> Iterator[None]:
    """Within the block, the manager is told of each client that comes or goes."""
    if isinstance(manager, SimpleClientManager):
        manager.most_clients = fleet.most_nodes
    if fleet.workers() is not None:
        _register_virtual(fleet, manager)
        yield
        return
    stop, known = threading.Event(), dict[str, FleetProxy]()
    _update(fleet, manager, known)  # The first round samples from all that are there already.
    threading.Thread(target=_follow, args=(fleet, manager, known, stop), daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _register_virtual(fleet: Fleet, manager: ClientManager) -> None:
    for earlier in list(manager.all().values()):
        if isinstance(earlier, VirtualProxy):  # Its run is over, and its workers are gone.
            manager.unregister(earlier)
    for node_id, name in fleet.nodes().items():
        manager.register(VirtualProxy(name, fleet, node_id))


def _follow(
    fleet: Fleet, manager: ClientManager, known: dict[str, FleetProxy], stop: threading.Event
) -> None:
    while not stop.wait(_POLL_SECONDS):
        _update(fleet, manager, known)
    for proxy in known.values():
        manager.unregister(proxy)


def _update(fleet: Fleet, manager: ClientManager, known: dict[str, FleetProxy]) -> None:
    connected = {name: node_id for node_id, name in fleet.nodes().items()}
    for name in sorted(connected.keys() ^ known.keys()):
        try:
            if name in connected:
                known[name] = FleetProxy(name, fleet, connected[name])
                manager.register(known[name])
            else:
                manager.unregister(known.pop(name))
        except Exception:  # One client must not keep the others from being registered.
            logger.exception("The client manager failed on client %r.", name)
