"""The states that a client keeps between rounds, each under the token that the server knows."""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedcontract.deploy import payloads
from fedcontract.deploy.payloads import PayloadError
from fedcontract.simulation.storage import replacing
from fedcontract.types.algebra import Type

FORMAT_VERSION = 1
# A client cannot know which round the server has committed, or will go back to after a kill.
_KEPT = 8
_DIGEST_BYTES = 32


class StateError(Exception):
    """A client does not have the state that a round starts from."""


class States:
    """The last few states that were used or stored: in a folder or, without one, in memory."""

    def __init__(self, folder: Path | None, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._in_memory: dict[str, bytes] = {}
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)

    def store(self, token: str, values: Sequence[Any], types: Sequence[Type]) -> None:
        """Keep a state. In a folder, it is on the disk when this returns."""
        header = {"format_version": FORMAT_VERSION, "types": [str(each) for each in types]}
        buffers = payloads.encode(values, types, self._limit).buffers
        content = b"".join([json.dumps(header).encode(), b"\n", *buffers])
        content += hashlib.sha256(content).digest()
        if self._folder is None:
            self._in_memory = dict([*self._in_memory.items(), (token, content)][-_KEPT:])
            return
        with replacing(path := self._path(self._folder, token)) as file:
            file.write(content)
        others = [other for other in self._folder.glob("*.state") if other != path]
        for old in sorted(others, key=lambda x: x.stat().st_mtime_ns, reverse=True)[_KEPT - 1 :]:
            old.unlink()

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
                return self._in_memory.setdefault(token, self._in_memory.pop(token))
            content = (path := self._path(self._folder, token)).read_bytes()
        except (KeyError, FileNotFoundError):
            raise StateError(
                f"This client has no state {token!r}. A state outlasts the process only in a "
                "work_dir, so start the client with the one that it had."
            ) from None
        path.touch()
        return content

    @staticmethod
    def _path(folder: Path, token: str) -> Path:
        # The server chooses the token, so it is never part of a path.
        return folder / f"{hashlib.sha256(token.encode()).hexdigest()[:32]}.state"
