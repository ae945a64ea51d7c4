"""Mods that log how much a node receives and sends."""

from __future__ import annotations

import math

from fedcontract.flower.app import Context, Message, RecordDict
from fedcontract.flower.clientapp.typing import ClientAppCallable
from fedcontract.flower.common.logger import logger


def message_size_mod(msg: Message, ctxt: Context, call_next: ClientAppCallable) -> Message:
    """Log the number of bytes in the instruction and in the reply."""
    logger.info("Incoming message size: %i bytes", _bytes_in(msg))
    reply = call_next(msg, ctxt)
    logger.info("Outgoing message size: %i bytes", _bytes_in(reply))
    return reply


def arrays_size_mod(msg: Message, ctxt: Context, call_next: ClientAppCallable) -> Message:
    """Log the numbers of entries and of bytes in each `ArrayRecord` that comes in or goes out."""
    _log_arrays("Incoming", msg)
    reply = call_next(msg, ctxt)
    _log_arrays("Outgoing", reply)
    return reply


def _records(message: Message) -> RecordDict:
    return message.content if message.has_content() else RecordDict()


def _bytes_in(message: Message) -> int:
    return sum(record.count_bytes() for record in _records(message).values())


def _log_arrays(direction: str, message: Message) -> None:
    records = _records(message).array_records
    for name, record in records.items():
        entries = sum(math.prod(array.shape) for array in record.values())
        size = record.count_bytes()
        logger.info("%s ArrayRecord %r: %i elements, %i bytes", direction, name, entries, size)
    if not records:
        logger.info("%s message: no ArrayRecord", direction)
