"""The states that a client keeps between rounds, each under the token that the server knows."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedcontract.deploy import payloads
from fedcontract.deploy.payloads import PayloadError
from fedcontract.fingerprints.arrays import content_hash, is_shared, sealed_with
from fedcontract.fingerprints.frozen_files import HASH, FrozenFiles
from fedcontract.safe_files import replacing
from fedcontract.types.algebra import Type
from fedcontract.types.parts import Array
from fedcontract.types.values import infer_type

FORMAT_VERSION = 2
# A file that names no frozen array keeps this version, which earlier releases read.
_SELF_CONTAINED_VERSION = 1
_DIGEST_BYTES = 32


class StateError(Exception):
    """A client does not have the state that a round starts from."""


class States:
    """A client's states, kept in a folder or, without one, in memory.

    A client cannot know which states a server may go back to, so it deletes only those that a
    server names. Tokens are random, so one server cannot name another's. A frozen array is kept
    once, for all the states that have it.
    """

    def __init__(self, folder: Path | None, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._files = None if folder is None else FrozenFiles(folder, private=True)
        self._in_memory: dict[str, tuple[bytes, Mapping[str, Array]]] = {}
        self._latest: Mapping[str, Array] = {}
        self._sweeping = threading.Lock()  # No thread deletes an array that another is adding.

    def store(self, token: str, values: Sequence[Any], types: Sequence[Type]) -> None:
        """Keep a state. In a folder, it is on the disk when this returns."""
        hashes = {at: content_hash(x) for at, x in enumerate(values) if is_shared(x)}
        header = {
            "format_version": FORMAT_VERSION if hashes else _SELF_CONTAINED_VERSION,
            "types": [str(each) for each in types],
            **({"frozen": hashes} if hashes else {}),
        }
        payload = payloads.encode(_without(values, hashes), _without(types, hashes), self._limit)
        content = b"".join([json.dumps(header).encode(), b"\n", *payload.views()])
        content += hashlib.sha256(content).digest()
        self._latest = frozen = {name: values[at] for at, name in hashes.items()}
        if self._folder is None or self._files is None:
            self._in_memory[token] = content, frozen
            return
        # The state comes first, so that another process does not take its arrays for unused.
        with replacing(self._path(self._folder, token), private=True) as file:
            file.write(content)
        with self._sweeping if frozen else contextlib.nullcontext():
            self._files.add(frozen)

    def delete(self, tokens: Sequence[str]) -> None:
        """Delete the states with these tokens, ignoring any that the client does not have."""
        for token in tokens:
            self._in_memory.pop(token, None)
            if self._folder is not None:
                self._path(self._folder, token).unlink(missing_ok=True)
        if tokens and self._folder and self._files and self._files.others(()):
            # A state that cannot be read may need any array.
            with self._sweeping, contextlib.suppress(OSError):
                self._files.keep_only(_named_by(self._folder.glob("*.state")))

    def load(self, token: str, types: Sequence[Type], *, exactly: bool = False) -> list[Any]:
        """The parts of a state, which must fit these types, or be stored as `exactly` these."""
        content = self._read(token)
        content, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() != digest:
            raise StateError(f"The state {token!r} is damaged.")
        line, _, payload = content.partition(b"\n")
        if (header := json.loads(line))["format_version"] > FORMAT_VERSION:
            raise StateError(f"The state {token!r} has a newer format. Upgrade fedcontract.")
        if exactly and header["types"] != [str(each) for each in types]:
            raise StateError(f"The state {token!r} is of another algorithm.")
        frozen = {int(at): self._frozen(token, x) for at, x in header.get("frozen", {}).items()}
        for at, array in frozen.items():
            if at >= len(types) or not types[at].is_assignable_from(infer_type(array)):
                raise StateError(f"The state {token!r} is of another algorithm.")
        try:
            others = iter(payloads.decode(io.BytesIO(payload), _without(types, frozen)))
        except PayloadError as error:
            raise StateError(f"The state {token!r} is of another algorithm. {error}") from error
        return [frozen[at] if at in frozen else next(others) for at in range(len(types))]

    def _frozen(self, token: str, name: str) -> Array:
        if self._files is None:
            return self._in_memory[token][1][name]
        if (array := self._latest.get(name)) is not None:
            return array
        if (array := sealed_with(name)) is not None:  # The server's model may have it too.
            return array
        try:
            return self._files.read(name)
        except ValueError as error:
            raise StateError(f"The state {token!r} is damaged: {error}.") from error

    def _read(self, token: str) -> bytes:
        try:
            if self._folder is None:
                return self._in_memory[token][0]
            return self._path(self._folder, token).read_bytes()
        except (KeyError, FileNotFoundError):
            raise StateError(
                f"This client has no state {token!r}. A state outlasts the process only in a "
                "work_dir, so start the client with the one that it had."
            ) from None

    @staticmethod
    def _path(folder: Path, token: str) -> Path:
        # The server chooses the token, so it is never part of a path.
        return folder / f"{hashlib.sha256(token.encode()).hexdigest()[:32]}.state"


def _without(parts: Sequence[Any], positions: Mapping[int, Any]) -> list[Any]:
    return [part for at, part in enumerate(parts) if at not in positions]


def _named_by(states: Iterable[Path]) -> set[str]:
    """The hashes in the headers of state files, even of those that are damaged or newer."""
    names = set()
    for path in states:
        with path.open("rb") as file:
            names.update(HASH.findall(file.readline().decode("latin-1")))
    return names
