"""Mods that clip a node's update before it leaves, for the two `ClientSide` privacy wrappers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.models import model_in, record_of
from fedcontract.flower.app import Context, Error, Message, RecordDict
from fedcontract.flower.app.constant import ErrorCode
from fedcontract.flower.clientapp.typing import ClientAppCallable
from fedcontract.flower.common.logger import logger
from fedcontract.flower.privacy.arguments import positive
from fedcontract.flower.privacy.clipping import KEY_CLIPPING_NORM, KEY_NORM_BIT, ClippedSum

_Record = TypeVar("_Record")


def fixedclipping_mod(msg: Message, ctxt: Context, call_next: ClientAppCallable) -> Message:
    """Scale the reply's update down to the L2 norm that the config has as "clipping_norm"."""
    return clipped_reply("fixedclipping_mod", msg, ctxt, call_next)


def adaptiveclipping_mod(msg: Message, ctxt: Context, call_next: ClientAppCallable) -> Message:
    """Clip as `fixedclipping_mod` does, and set the metric "norm_bit" to 1 if it did, or else 0."""
    return clipped_reply("adaptiveclipping_mod", msg, ctxt, call_next, with_bit=True)


def clipped_reply(
    mod: str,
    message: Message,
    context: Context,
    call_next: ClientAppCallable,
    *,
    bound: float | None = None,
    stddev: float = 0.0,
    with_bit: bool = False,
) -> Message:
    """The app's reply with its update clipped and given noise, or else an error without the update.

    The default `bound` is the server's. Of a classic client's methods, only `fit` is changed.
    """
    if (kind := message.metadata.message_type) in ("get_parameters", "get_properties"):
        return call_next(message, context)
    if kind == "evaluate" and "evaluateins.config" in message.content:
        # The server chooses the records' names, so they do not prove that the client is classic.
        reply = call_next(message, context)
        has_arrays = reply.has_content() and reply.content.array_records
        return refusal(mod, message, "Its reply has arrays.") if has_arrays else reply
    try:
        # The app may change the instruction's records, so the model is taken first.
        _, sent = _only(message.content.array_records, "ArrayRecord in the instruction")
        update = ClippedSum(model_in(sent), bound or _servers_bound(message.content))
    except (UpdateRefused, ValueError) as error:
        return refusal(mod, message, str(error))
    if (reply := call_next(message, context)).has_error():
        return reply
    content = RecordDict(dict(reply.content))  # The app may keep these records in its state.
    try:
        name, trained = _only(content.array_records, "ArrayRecord in the reply")
        was_clipped = update.add(model_in(trained))
        if with_bit:
            _add_bit(content, was_clipped)
    except UpdateRefused as error:
        return refusal(mod, message, str(error))
    content[name] = record_of(update.applied(stddev=stddev))
    reply.content = content
    return reply


def refusal(mod: str, message: Message, reason: str) -> Message:
    """The error with which a mod answers a message that it cannot protect."""
    reason = f"{mod} refuses this {message.metadata.message_type!r} message. {reason}"
    logger.error("%s", reason)
    return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, reason), reply_to=message)


def _servers_bound(content: RecordDict) -> float:
    _, config = _only(content.config_records, "ConfigRecord in the instruction")
    if KEY_CLIPPING_NORM not in config:
        raise UpdateRefused(
            f"Its config has no {KEY_CLIPPING_NORM!r}, which a DifferentialPrivacyClientSide "
            "wrapper sends for training. Wrap the strategy, and give the mod to @app.train()."
        )
    return positive(KEY_CLIPPING_NORM, config[KEY_CLIPPING_NORM])


def _add_bit(content: RecordDict, was_clipped: bool) -> None:
    if (name := "fitres.metrics") in content:
        metrics = content[name]
    else:
        name, metrics = _only(content.metric_records, "MetricRecord in the reply")
    content[name] = metrics = metrics.copy()
    metrics[KEY_NORM_BIT] = int(was_clipped)


def _only(records: Mapping[str, _Record], what: str) -> tuple[str, _Record]:
    if len(records) != 1:
        raise UpdateRefused(f"It needs exactly one {what}, but there are {len(records)}.")
    return next(iter(records.items()))
