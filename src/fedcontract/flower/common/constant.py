"""The constants of messages, under the path that Flower gives them."""

from fedcontract.flower.app.constant import ErrorCode, MessageType, MessageTypeLegacy, SType

__all__ = ["ErrorCode", "MessageType", "MessageTypeLegacy", "SType"]
