"""Where a message goes, what it asks for, and how long it lasts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fedcontract.flower.app.constant import MessageType, MessageTypeLegacy

DEFAULT_ACTION = "default"
_CATEGORIES = (MessageType.TRAIN, MessageType.EVALUATE, MessageType.QUERY)
_LEGACY_TYPES = (MessageTypeLegacy.GET_PARAMETERS, MessageTypeLegacy.GET_PROPERTIES)


@dataclass
class Metadata:
    """A message's ids and type. `created_at` is in Unix seconds, and `ttl` counts from then."""

    run_id: int
    message_id: str
    src_node_id: int
    dst_node_id: int
    reply_to_message_id: str
    group_id: str
    created_at: float
    ttl: float
    message_type: str

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "message_type":
            category_and_action(value)
        super().__setattr__(name, value)


def category_and_action(message_type: str) -> tuple[str, str]:
    """The two parts of a message's type. An unknown type is a `ValueError`."""
    category, dot, action = str.partition(message_type, ".")
    if message_type in (*_LEGACY_TYPES, MessageType.SYSTEM) or (
        category in _CATEGORIES and (not dot or action.isidentifier())
    ):
        return category, action or DEFAULT_ACTION
    raise ValueError(
        f"Invalid message type {message_type!r:.50}. Expected 'train', 'evaluate' or 'query', "
        "which a dot and an identifier may follow, as in 'query.count'."
    )
