"""A client's work folder, which belongs to one client and is hidden from other users."""

from __future__ import annotations

import contextlib
import hashlib
import stat
import urllib.parse
from collections.abc import Iterable
from pathlib import Path

from fedcontract.deploy.participation.ledger import FILE_NAME, Ledger, lost, read
from fedcontract.safe_files import replacing, restrict

# A second line of id.txt, which tells a deleted ledger from one that was never made.
_HAS_LEDGER = "\nThis folder has a ledger.\n"
# These are made private. In a folder that serves for other things, they may be the user's own.
_MADE_PRIVATE = ("archive", "approvals")
_PREFIX = "fedcontract-client-"


def claim(folder: Path, client_id: str, *, has_budget: bool) -> tuple[Ledger, Path]:
    """Make or open a client's folder, and return its ledger and the folder for its states.

    All clients store a round's state under one token, so a folder belongs to one id. But a budget
    belongs to the data, which two federations may know by two ids. Those share the ledger alone.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    file, path, states = folder / FILE_NAME, folder / "id.txt", folder / "states"
    ledger = Ledger(file)
    with ledger.locked():
        if has_budget and not (path.exists() or file.exists()) and _has_been_used(folder):
            raise lost(file, "missing")
        text = path.read_text(encoding="utf-8") if path.exists() else client_id
        if (owner := text.partition("\n")[0]) != client_id and not has_budget:
            raise ValueError(
                f"By its {path.name}, {folder} belongs to the client {owner!r:.100}. "
                f"Give {client_id!r} a work_dir (--work-dir) of its own."
            )
        if owner and text == owner:
            ledger.create(log=folder / "log.jsonl")
            with replacing(path, private=True) as written:
                written.write((owner + _HAS_LEDGER).encode())
        states.mkdir(mode=0o700, exist_ok=True)
        _restrict_own(states, ["*.state", "*.state.partial", "*.npy", "*.npy.partial"])
        _restrict_own(folder, ["id.txt", "ledger.json*", "log.jsonl*", "states", *_MADE_PRIVATE])
    ledger.read()
    if owner != client_id:
        states /= hashlib.sha256(client_id.encode()).hexdigest()[:32]
        states.mkdir(mode=0o700, exist_ok=True)
    return ledger, states


def usual_name(client_id: str) -> str:
    """The name of a client's folder, unless its operator gives one."""
    return f"{_PREFIX}{urllib.parse.quote(client_id, '')}"


def refuse_a_second_budget(new: Path) -> None:
    """Another id must not give the same data a fresh budget, in a folder of the usual name."""
    for path in sorted(new.parent.glob(f"{_PREFIX}*/{FILE_NAME}")):
        if read(path).noisy_sums:
            raise ValueError(
                f"{path.parent.absolute()} has spent some of a budget. If this client serves the "
                "same people's data, give that folder as --work-dir (work_dir in a site's file). "
                "If not, give a new one."
            )


def _has_been_used(folder: Path) -> bool:
    """Whether the folder holds something that a client makes only after its ledger."""
    return (folder / "states").exists() or any(folder.glob("log.jsonl*"))


def _restrict_own(folder: Path, patterns: Iterable[str]) -> None:
    """Restrict the client's files, and the folder too unless it serves for other things."""
    own = {path for pattern in patterns for path in folder.glob(pattern)}
    for path in own:
        if path.name not in _MADE_PRIVATE:
            restrict(path)
    usual = [Path.cwd()]
    with contextlib.suppress(RuntimeError):  # A container's user may have no home.
        usual.append(Path.home().resolve())
    is_shared = folder.stat().st_mode & stat.S_ISVTX or folder.resolve() in usual
    if not is_shared and own.issuperset(folder.iterdir()):
        with contextlib.suppress(PermissionError):  # A mounted folder may be another user's.
            folder.chmod(0o700)
