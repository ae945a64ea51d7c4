"""The protocol's constants and limits, which the server and its clients share."""

from __future__ import annotations

import re
from typing import Any

import attrs
import grpc
from google.protobuf.message_factory import GetMessageClass

from fedcontract.deploy import federation_pb2 as pb

VERSION = 1
VERSION_KEY = "fedcontract-protocol"
CLIENT_KEY = "fedcontract-client-bin"
ORDER_KEY = "fedcontract-order"
DEFAULT_PORT = 7878
SERVICE = pb.DESCRIPTOR.services_by_name["Federation"]
# At the server, a larger payload waits for its turn, and a larger answer lies on the disk.
SMALL_BYTES = 2**18
# What a client may have in flight. An upload moves at most this much in a round trip.
WINDOW_BYTES = 2**21

_LARGEST_CHUNK = 2**20
_LONGEST_ID = 64  # A certificate's common name holds no more.
_LONGEST_NAME = 100

_positive: Any = attrs.validators.gt(0)


@attrs.frozen(kw_only=True)
class Limits:
    """Limits on sizes, clients and requests. See `docs/reference/server-and-client.md`."""

    max_payload_bytes: int = attrs.field(default=8 * 2**30, validator=_positive)
    max_studies: int = attrs.field(default=32, validator=_positive)
    max_clients: int = attrs.field(default=2000, validator=_positive)
    requests_per_second: float = attrs.field(default=10.0, validator=_positive)
    chunk_bytes: int = attrs.field(
        default=2**18, validator=[_positive, attrs.validators.le(_LARGEST_CHUNK)]
    )
    keepalive_seconds: float = attrs.field(default=20.0, validator=attrs.validators.ge(0.1))
    max_contract_bytes: int = attrs.field(default=2**28, validator=_positive)
    max_working_bytes: int = attrs.field(default=8 * 2**30, validator=_positive)
    max_analyst_connections: int = attrs.field(default=8, validator=_positive)
    max_idle_seconds: float = attrs.field(default=900.0, validator=_positive)
    max_running_trainings: int = attrs.field(default=10, validator=_positive)
    max_queued_trainings: int = attrs.field(default=100, validator=attrs.validators.ge(0))
    max_stored_bytes: int = attrs.field(default=100 * 2**30, validator=_positive)


def transport_options(limits: Limits) -> list[tuple[str, int]]:
    """Keepalive options. gRPC's own threads answer pings, so a busy end is not taken for dead."""
    period = round(1000 * limits.keepalive_seconds)
    patience = max(period, 5000)
    return [
        ("grpc.keepalive_time_ms", period),
        ("grpc.keepalive_timeout_ms", patience),
        ("grpc.http2.ping_timeout_ms", patience),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def checked_id(client_id: str) -> str:
    """Return a client's id, or raise a `ValueError` if it is not valid."""
    if not (
        isinstance(client_id, str)
        and client_id.isprintable()
        and 0 < len(client_id.encode()) <= _LONGEST_ID
    ):
        raise ValueError(
            f"A client's id is printable text of 1 to {_LONGEST_ID} bytes, not {client_id!r:.100}."
        )
    return client_id


def checked_name(name: str) -> str:
    """Return the name of a study or a data set, or raise a `ValueError` if it is not valid."""
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise ValueError(
            f"A name is printable text of 1 to {_LONGEST_NAME} characters, not {name!r:.100}."
        )
    return name


def handler_of(service: Any, target: object) -> Any:
    """A service as a gRPC server takes it. The method `GetStudy` is `target._get_study`."""
    handlers = {
        method.name: getattr(grpc, f"{_arity(method)}_rpc_method_handler")(
            getattr(target, re.sub("(?=[A-Z])", "_", method.name).lower()),
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
        for method in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def methods_of(service: Any, channel: Any) -> dict[str, Any]:
    """Each method of a service by its name, to be called over a channel."""
    return {
        method.name: getattr(channel, _arity(method))(
            f"/{service.full_name}/{method.name}",
            GetMessageClass(method.input_type).SerializeToString,
            GetMessageClass(method.output_type).FromString,
        )
        for method in service.methods
    }


def _arity(method: Any) -> str:
    """gRPC's name for the shape of a method, such as `unary_stream`."""
    sides = method.client_streaming, method.server_streaming
    return "_".join("stream" if is_stream else "unary" for is_stream in sides)


def host_and_port(address: str) -> tuple[str, int]:
    """Split `host:port` or `[ipv6]:port`. An address without a port gets the default one."""
    match = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+)(?::(\d{1,5}))?", address)
    if match is None or int(match[2] or 0) >= 2**16:
        raise ValueError(f"An address is host:port, such as 127.0.0.1:7878, not {address!r:.100}.")
    return match[1], int(match[2] or DEFAULT_PORT)
