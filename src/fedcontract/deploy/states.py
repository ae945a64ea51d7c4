"""The states that a client keeps between rounds, each under the token that the server knows."""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fedcontract.deploy import payloads
from fedcontract.deploy.payloads import PayloadError
from fedcontract.safe_files import replacing
from fedcontract.types.algebra import Type

FORMAT_VERSION = 1
_DIGEST_BYTES = 32


class StateError(Exception):
    """A client does not have the state that a round starts from."""


class States:
    """A client's states, kept in a folder or, without one, in memory.

    A client cannot know which states a server may go back to, so it deletes only those that a
    server names. Tokens are random, so one server cannot name another's.
    """

    def __init__(self, folder: Path | None, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._in_memory: dict[str, bytes] = {}

    def store(self, token: str, values: Sequence[Any], types: Sequence[Type]) -> None:
        """Keep a state. In a folder, it is on the disk when this returns."""
        header = {"format_version": FORMAT_VERSION, "types": [str(each) for each in types]}
        buffers = payloads.encode(values, types, self._limit).buffers
        content = b"".join([json.dumps(header).encode(), b"\n", *buffers])
        content += hashlib.sha256(content).digest()
        if self._folder is None:
            self._in_memory[token] = content
            return
        with replacing(self._path(self._folder, token), private=True) as file:
            file.write(content)

    def delete(self, tokens: Iterable[str]) -> None:
        """Delete the states with these tokens, ignoring any that the client does not have."""
        for token in tokens:
            self._in_memory.pop(token, None)
            if self._folder is not None:
                self._path(self._folder, token).unlink(missing_ok=True)

    def load(self, token: str, types: Sequence[Type]) -> list[Any]:
        """The parts of a state, which must have these types."""
        content = self._read(token)
        content, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() != digest:
            raise StateError(f"The state {token!r} is damaged.")
        header, _, payload = content.partition(b"\n")
        if json.loads(header)["format_version"] > FORMAT_VERSION:
            raise StateError(f"The state {token!r} has a newer format. Upgrade fedcontract.")
        try:
            return payloads.decode(io.BytesIO(payload), types)
        except PayloadError as error:
            raise StateError(f"The state {token!r} is of another algorithm. {error}") from error

    def _read(self, token: str) -> bytes:
        try:
            if self._folder is None:
                return self._in_memory[token]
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
