"""A run's settings, as a checkpoint keeps and compares them.

Settings are a flat mapping from a path, such as `"process.client_epochs"`, to plain JSON data. A
path starts with the argument that it comes from. Only paths that both runs have are compared, so
that a release may add or drop some.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

Settings = dict[str, Any]

_DIGEST = "sha256:"
_CODE = ", so its model, its loss, its metrics or another part of the algorithm differs"
_SHOWN = 3


class Difference(NamedTuple):
    """A setting whose value in a checkpoint differs from its value in this run."""

    path: str
    saved: Any
    current: Any

    @property
    def argument(self) -> str:
        """The argument that the setting comes from."""
        return re.split(r"[.\[]", self.path, maxsplit=1)[0]

    def counts_rounds(self, saved: Any, current: Any) -> bool:
        """Whether the setting is just each run's number of rounds, `saved` and `current`."""
        name = self.path.rpartition(".")[2]
        return "round" in name.lower() and (self.saved, self.current) == (saved, current)

    def __str__(self) -> str:
        if isinstance(self.current, str) and self.current.startswith(_DIGEST):
            return f"{self.path} is not the same" + _CODE * (self.path == "process.code")
        return f"{self.path} is {self.saved!r:.200} there and {self.current!r:.200} here"


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[Difference]:
    """The settings that both runs have, but with different values."""
    return [
        Difference(path, saved[path], value)
        for path, value in current.items()
        if path in saved and not is_same(saved[path], value)
    ]


def is_same(saved: Any, current: Any) -> bool:
    """Whether two values are equal once written as JSON, where NaN equals itself."""
    return bool(saved == current) or json.dumps(saved) == json.dumps(current)


def listed(found: Sequence[Difference]) -> str:
    """An indented line for each of the first few differences of each argument."""
    lines = []
    for argument in dict.fromkeys(difference.argument for difference in found):
        own = [difference for difference in found if difference.argument == argument]
        lines += [f"\n  {difference}." for difference in own[:_SHOWN]]
        if len(own) > _SHOWN:
            lines.append(f"\n  {argument} differs in {len(own) - _SHOWN} more ways.")
    return "".join(lines)


def digest(pieces: Iterable[Any]) -> str:
    """A short hash of pieces of text or bytes, for a setting that is too large to store."""
    state = hashlib.sha256()
    for piece in pieces:
        view = memoryview(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
        state.update(view.nbytes.to_bytes(8, "little"))
        state.update(view)
    return _DIGEST + state.hexdigest()[:32]
