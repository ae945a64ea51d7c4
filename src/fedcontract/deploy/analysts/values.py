"""A call's argument or result on its way between an analyst and the server."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import IO, Any

import attrs

from fedcontract.deploy import analysts_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.payloads import Payload, PayloadError
from fedcontract.executors.remote import Remote
from fedcontract.fingerprints.arrays import content_hash, is_shared, sealed_if_large
from fedcontract.types.algebra import StructType, Type
from fedcontract.types.parts import Array, PerClient, member_at_position, part_types, varying_parts
from fedcontract.types.values import infer_type

# Handles to states, by the site's id and the state's token.
States = dict[tuple[str, str], Remote]


class Lacking(Exception):
    """Something was left out of a call because the other end should have it, and it does not."""


@attrs.frozen(eq=False)
class Layout:
    """Where each part of a value of this type is in a message and its payload, for this cohort."""

    declared: Type
    cohort: Sequence[str]

    def pack(
        self, parts: Sequence[Any], known: Collection[str], limit: int
    ) -> tuple[pb.Value, Payload]:
        """The message and payload of these parts, without the arrays whose hashes are `known`."""
        message, sent = pb.Value(), list[tuple[int, Any]]()
        for positions, varies in _groups(self.declared):
            if not varies:
                (at,) = positions
                if is_shared(parts[at]):
                    message.frozen[at] = content_hash(parts[at])
                if message.frozen.get(at) in known:
                    message.left_out.append(at)
                else:
                    sent.append((at, parts[at]))
            for index in range(len(self.cohort) * varies):
                own = [member_at_position(parts[at], index) for at in positions]
                message.members.append(member := _member(own))
                if member.HasField("sent"):
                    sent += zip(positions, own, strict=True)
        types = part_types(self.declared)
        return message, payloads.encode((x for _, x in sent), (types[at] for at, _ in sent), limit)

    def unpack(
        self,
        message: pb.Value,
        payload: IO[bytes],
        known: Mapping[str, Array],
        data: Remote,
        states: States,
    ) -> list[Any]:
        """The parts, each checked against its type. `data` is the handle to a site's data.

        A state that is not among the `states` gets a new handle, which is added to them.
        """
        types, groups = part_types(self.declared), list(_groups(self.declared))
        if len(message.members) != len(self.cohort) * sum(varies for _, varies in groups):
            raise PayloadError("A value at the clients lacks a member for each of them.")
        members, left_out = iter(message.members), set(message.left_out)
        columns: list[list[Any]] = [[] for _ in types]
        sent: list[tuple[int, int]] = []  # For each value of the payload, its column and its row.
        for positions, varies in groups:
            for row in range(len(self.cohort) if varies else 1):
                if varies:
                    member = next(members)
                    is_sent = member.HasField("sent")
                    stand_in: Any = _handle(member, self.cohort[row], data, states)
                else:
                    (at,) = positions
                    is_sent = at not in left_out
                    stand_in = None if is_sent else _known(known, message.frozen[at], types[at])
                for at in positions:
                    columns[at].append(stand_in)
                    sent += [(at, row)] * is_sent
        values = payloads.decode(payload, (types[at] for at, _ in sent))
        for (at, row), value in zip(sent, values, strict=True):
            columns[at][row] = sealed_if_large(value) if at in message.frozen else value
        pairs = zip(columns, varying_parts(self.declared), strict=True)
        return [PerClient(column) if varies else column[0] for column, varies in pairs]

    def states_in(self, parts: Sequence[Any]) -> States:
        """The handles to states among these parts."""
        return {
            (site, own.token): own for site, own in self.handles_in(parts) if own.token is not None
        }

    def handles_in(self, parts: Sequence[Any]) -> Iterator[tuple[str, Remote]]:
        """Each handle among these parts, after the id of its site."""
        for positions, varies in _groups(self.declared):
            for index, site in enumerate(self.cohort if varies else ()):
                if isinstance(own := member_at_position(parts[positions[0]], index), Remote):
                    yield site, own


def frozen_in(parts: Sequence[Any]) -> dict[str, Array]:
    """Those of these parts that travel only once, by their hashes."""
    return {content_hash(part): part for part in parts if is_shared(part)}


def _groups(whole: Type, start: int = 0) -> Iterator[tuple[range, bool]]:
    """The positions of the parts of each value that varies by client, and of each other part."""
    if isinstance(whole, StructType):
        for member in whole:
            yield from _groups(member, start)
            start += len(part_types(member))
    elif any(varying := varying_parts(whole)):
        yield range(start, start + len(varying)), True
    else:
        yield from ((range(at, at + 1), False) for at in range(start, start + len(varying)))


def _member(parts: Sequence[Any]) -> pb.Member:
    for part in parts:
        if part is None:
            return pb.Member()
        if isinstance(part, Remote):
            return pb.Member(data={}) if part.token is None else pb.Member(state=part.token)
    return pb.Member(sent={})


def _handle(member: pb.Member, site: str, data: Remote, states: States) -> Remote | None:
    if not member.HasField("state"):
        return data if member.HasField("data") else None
    if not re.fullmatch("[0-9a-f]{32}", member.state):
        raise PayloadError(f"A state's token is 32 hex digits, and not {member.state!r:.100}.")
    return states.setdefault((site, member.state), Remote(member.state))


def _known(known: Mapping[str, Array], name: str, declared: Type) -> Array:
    if name not in known:
        raise Lacking
    if not declared.is_assignable_from(found := infer_type(known[name])):
        raise PayloadError(f"Expected type {declared} but got {found}.")
    return known[name]
