"""The constants of messages, under the path that Flower gives them."""

from fedcontract.flower.app.constant import ErrorCode, MessageType, MessageTypeLegacy, SType

PARTITION_ID_KEY, NUM_PARTITIONS_KEY = "partition-id", "num-partitions"

__all__ = [
    "NUM_PARTITIONS_KEY",
    "PARTITION_ID_KEY",
    "ErrorCode",
    "MessageType",
    "MessageTypeLegacy",
    "SType",
]
