"""One call of a node, whether it is virtual or on its own machine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from fedcontract.flower.app import Context, Message
from fedcontract.flower.clientapp import ClientApp, classic
from fedcontract.flower.common.logger import showing_progress
from fedcontract.flower.common.recorddict_compat import from_content, to_content
from fedcontract.flower.wire.classic import METHODS, decode, encode
from fedcontract.flower.wire.envelopes import Envelope
from fedcontract.flower.wire.messages import decode_instruction, encode_message


class RunConfigChanged(ValueError):
    """A node's function changed `context.run_config`, which is the same for the whole run."""


def answer(
    app: ClientApp, method: str, envelope: Envelope, context: Context, server_round: int = 0
) -> Envelope:
    """The app's reply to a call of "message", or of one of a classic client's methods.

    The app may change `context.state`. The caller must drop those changes if this raises. Mods
    see the `server_round` of a classic call as its message's `group_id`.
    """
    with showing_progress(), _own_run_config(context) as run_config:
        if method != "message":
            return _classic_answer(app, method, envelope, context, server_round)
        reply = _reply(app, decode_instruction(envelope), context)
        if context.run_config != run_config:
            raise RunConfigChanged("A node cannot change context.run_config. Use context.state.")
        return encode_message(reply)


def _classic_answer(
    app: ClientApp, method: str, envelope: Envelope, context: Context, server_round: int
) -> Envelope:
    takes, gives = METHODS[method]
    instructions: Any = decode(envelope, takes)
    if app.client_fn is not None and not app.mods and app.lifespan_fn is None:
        return encode(classic.call(app.client_fn, method, instructions, context), gives)
    message = Message(to_content(instructions), context.node_id, classic.MESSAGE_TYPES[method])
    message.metadata.run_id, message.metadata.group_id = context.run_id, str(server_round)
    try:
        reply = _reply(app, message, context)
    except (KeyError, ValueError) as error:
        if app.client_fn is None:  # Its functions may expect those records, but seldom do.
            raise ValueError(
                f"The server uses the classic API and called {method}, but this ClientApp has no "
                "client_fn. Give it one, or give the ServerApp an @app.main(). The app raised "
                f"{type(error).__name__}: {error}"
            ) from error
        raise
    if reply.has_error():
        raise RuntimeError(f"The app replied with error {reply.error.code}: {reply.error.reason}")
    return encode(from_content(gives, reply.content), gives)


def _reply(app: ClientApp, instruction: Message, context: Context) -> Message:
    server, message_type = instruction.metadata.src_node_id, instruction.metadata.message_type
    reply: object = app(instruction, context)
    if isinstance(reply, Message) and reply.metadata.dst_node_id == server:
        return reply
    found = "a message that is no reply" if isinstance(reply, Message) else type(reply).__name__
    raise TypeError(
        f"The app's answer to {message_type!r} was {'None' if reply is None else found}. Its "
        "function and its mods must return a reply: Message(content, reply_to=message)."
    )


@contextlib.contextmanager
def _own_run_config(context: Context) -> Iterator[dict[str, Any]]:
    """Give the app a copy of the run's config, and put the original back afterwards."""
    original = context.run_config
    context.run_config = _copied(original)
    try:
        yield original
    finally:
        context.run_config = original


def _copied(value: Any) -> Any:
    # Not `deepcopy`: a simulation's config may hold an object that is large, or has no copy.
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else value
