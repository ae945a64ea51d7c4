"""What travels with a call of an app at a site, and with its reply, besides the envelope."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import attrs
from attrs.validators import instance_of

from fedcontract.flower.wire.envelopes import Envelope, unpack


@attrs.frozen(kw_only=True)
class Order:
    """The method to call, the run that it belongs to, and the site's states by their tokens.

    The call starts from `state`, where 0 is the empty one. If it changes that, the site keeps the
    result as `next_state`. It may delete those that are `obsolete`.
    """

    method: str = attrs.field(validator=instance_of(str))
    server_round: int = attrs.field(validator=instance_of(int))
    run_id: int = attrs.field(validator=instance_of(int))
    run_config: Mapping[str, Any] = attrs.field(validator=instance_of(dict))
    state: int = attrs.field(validator=instance_of(int))
    next_state: int = attrs.field(validator=instance_of(int))
    obsolete: list[int] = attrs.field(validator=instance_of(list))


def covered(envelope: Envelope, cover: Mapping[str, Any]) -> Envelope:
    """The envelope with the cover as its fields. Its own fields become its first attachment."""
    tensors, fields, attachments = envelope
    return Envelope(tensors, json.dumps(cover).encode(), [fields, *attachments])


def uncovered(envelope: Envelope) -> tuple[Envelope, dict[str, Any]]:
    """What `covered` was given. Any other envelope is a `ValueError`."""
    if not len(envelope.attachments):
        raise ValueError("The message is not of an app at a site.")
    fields, *attachments = envelope.attachments
    return Envelope(envelope.tensors, fields, attachments), unpack(envelope)[0]
