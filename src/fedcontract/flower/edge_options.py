"""Converting Flower's connection arguments to those of `fedcontract.deploy`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedcontract.deploy import Limits

Pem = bytes | str | os.PathLike[str]


def pem_bytes(pem: Pem) -> bytes:
    """A certificate or a key, given as its bytes or as the path of its file."""
    return pem if isinstance(pem, bytes) else Path(pem).read_bytes()


def limits_for(grpc_max_message_length: int) -> Limits:
    """The limits for Flower's message size, which caps only the chunks in which a model travels."""
    from fedcontract.deploy import Limits

    return Limits(chunk_bytes=min(grpc_max_message_length, Limits().chunk_bytes))
