"""How a `ServerApp` reaches its nodes."""

from __future__ import annotations

import abc
import time
from collections.abc import Iterable, Iterator

import attrs

from fedcontract.flower.app import Message, RecordDict
from fedcontract.flower.common.logger import logger

_POLL_SECONDS = 0.1


@attrs.frozen
class Run:
    """The run that a grid belongs to."""

    run_id: int = 0


@attrs.frozen
class NodeInfo:
    """A node that is connected."""

    node_id: int
    name: str


class Grid(abc.ABC):
    """Sends messages to nodes, and gathers their replies."""

    @property
    def run(self) -> Run:
        """The run that the grid belongs to."""
        return Run()

    @abc.abstractmethod
    def get_node_ids(self) -> Iterable[int]:
        """The ids of the nodes that are connected."""

    @abc.abstractmethod
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Send messages without waiting, and return their ids."""

    @abc.abstractmethod
    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """The replies to these messages that are ready. Each reply is given once.

        An id that awaits no reply, because it is unknown or has had one, is answered with an error.
        """

    @abc.abstractmethod
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        """Send messages, and return the replies that come within `timeout` seconds."""

    def stream(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Like `send_and_receive`, but each reply can be used and dropped before the next comes."""
        return iter(self.send_and_receive(messages, timeout=timeout))

    def get_nodes(self) -> Iterable[NodeInfo]:
        """The id and the name of each node that is connected."""
        return [NodeInfo(node_id, self.name_of(node_id)) for node_id in self.get_node_ids()]

    def name_of(self, node_id: int) -> str:
        """What failures call a node: a site's name, or a virtual node's number."""
        return str(node_id)

    def wait_for_nodes(self, count: int) -> list[int]:
        """Wait until so many nodes are connected, and return the ids of all that are."""
        told = None
        while len(node_ids := list(self.get_node_ids())) < count:
            self._check_possible(count)
            if told != len(node_ids):
                logger.info("Waiting for %d nodes; %d are here.", count, told := len(node_ids))
            time.sleep(_POLL_SECONDS)
        return node_ids

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """Flower's older way to make an instruction."""
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def _check_possible(self, count: int) -> None:  # noqa: B027
        """Raise if so many nodes can never be connected."""
