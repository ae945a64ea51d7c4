"""A client's work folder, which belongs to one client and is hidden from other users."""

from __future__ import annotations

import contextlib
import stat
from collections.abc import Iterable
from pathlib import Path

from fedcontract.deploy.ledger import Ledger
from fedcontract.safe_files import replacing, restrict

# A second line of id.txt, which tells a deleted ledger from one that was never made.
_HAS_LEDGER = "\nThis folder has a ledger.\n"


def claim(folder: Path, client_id: str) -> Ledger:
    """Make or open a client's folder, and return its ledger.

    All clients store a round's state under one token, so two must never share a folder.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    ledger, path = Ledger(folder / "ledger.json"), folder / "id.txt"
    with ledger.lock:
        text = path.read_text(encoding="utf-8") if path.exists() else client_id
        if (owner := text.partition("\n")[0]) != client_id:
            raise ValueError(
                f"By its {path.name}, {folder} belongs to the client {owner!r:.100}. "
                f"Give {client_id!r} a work_dir (--work-dir) of its own."
            )
        if text == owner:
            ledger.create(log=folder / "log.jsonl")
            with replacing(path, private=True) as file:
                file.write((client_id + _HAS_LEDGER).encode())
        (folder / "states").mkdir(mode=0o700, exist_ok=True)
        _restrict_own(folder / "states", ["*.state", "*.state.partial", "*.npy", "*.npy.partial"])
        _restrict_own(folder, ["id.txt", "ledger.json*", "log.jsonl*"], but=folder / "states")
    ledger.read()
    return ledger


def _restrict_own(folder: Path, patterns: Iterable[str], but: Path | None = None) -> None:
    """Restrict the client's files, and the folder too unless it serves for other things."""
    own = {path for pattern in patterns for path in folder.glob(pattern)}
    for path in own:
        restrict(path)
    usual = [Path.cwd()]
    with contextlib.suppress(RuntimeError):  # A container's user may have no home.
        usual.append(Path.home().resolve())
    is_shared = folder.stat().st_mode & stat.S_ISVTX or folder.resolve() in usual
    if not is_shared and own.union([but]).issuperset(folder.iterdir()):
        with contextlib.suppress(PermissionError):  # A mounted folder may be another user's.
            folder.chmod(0o700)
