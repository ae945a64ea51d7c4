"""Envelopes on their way between the server and a worker. Large ones go through a folder."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Sequence
from pathlib import Path

from fedcontract.flower.blobs import Blob, FileBytes, blocks_of
from fedcontract.flower.simulation.scratch import Scratch, ScratchFile
from fedcontract.flower.wire.envelopes import Envelope, Parcel
from fedcontract.safe_files import using_disk

# Past the size of a pipe's buffer, a file is the faster way.
_SMALL_BYTES = 2**16

# A string itself, or the name of its file, its offset and its size.
Place = bytes | tuple[str, int, int]
# The places of an envelope's tensors, and those of its fields and attachments.
Label = Sequence[Sequence[Place]]


class Folder(Scratch):
    """Where the server keeps large parcels. If it `is_shared`, workers read and write there."""

    def __init__(self, *, is_shared: bool) -> None:
        super().__init__()
        self.is_shared = is_shared

    def received(self, label: Label) -> Parcel:
        """The parcel that a worker has sent. Its files now belong to the server."""
        names = {x[0] for places in label for x in places if not isinstance(x, bytes)}
        files = {name: ScratchFile(self, name) for name in names}
        tensors, others = (
            [x if isinstance(x, bytes) else FileBytes(files[x[0]], *x[1:]) for x in places]
            for places in label
        )
        return Parcel(tensors, others) if files else self.stored(Parcel(tensors, others))

    def stored(self, parcel: Parcel) -> Parcel:
        """A copy of a parcel, whose large parts are in this folder."""
        return Parcel(self.kept(parcel.tensors), self.kept(parcel.others))

    def kept(self, blobs: Sequence[Blob]) -> Sequence[Blob]:
        """Copies of the blobs in a new file, unless they are small."""
        if not (places := _written(self.path, blobs)):
            return blobs
        file = ScratchFile(self, places[0][0])
        return [FileBytes(file, offset, size) for _, offset, size in places]

    def holds(self, blob: Blob) -> bool:
        """Whether a blob lies in this folder."""
        source = getattr(blob, "source", None)
        return isinstance(source, ScratchFile) and source.scratch is self


class Outbox:
    """Labels the parcels of one exchange. A model that goes to many nodes is written once."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._copies: dict[int, tuple[Blob, Blob]] = {}  # With the blob itself, to hold its id.

    def label(self, parcel: Parcel) -> Label:
        """Where a worker finds each string of a parcel."""
        return [
            [_place(blob) for blob in self._readable(blobs)]
            for blobs in (parcel.tensors, parcel.others)
        ]

    def _readable(self, blobs: Sequence[Blob]) -> Sequence[Blob]:
        folder = self._folder
        foreign = {id(x): x for x in blobs if not (folder.is_shared and folder.holds(x))}
        if sum(map(len, foreign.values())) < _SMALL_BYTES:
            return [bytes(x) if id(x) in foreign else x for x in blobs]
        with self._lock:
            new = [blob for key, blob in foreign.items() if key not in self._copies]
            copies = folder.kept(new) if folder.is_shared else new
            for blob, copy in zip(new, copies, strict=True):
                self._copies[id(blob)] = blob, copy if copy is not blob else bytes(blob)
            return [self._copies[id(x)][1] if id(x) in foreign else x for x in blobs]


def fetched(folder: str, label: Label) -> Envelope:
    """In a worker: the envelope that has this label."""
    with using_disk(Path(folder)), contextlib.ExitStack() as stack:
        names = {x[0] for places in label for x in places if not isinstance(x, bytes)}
        files = {name: stack.enter_context(Path(folder, name).open("rb")) for name in names}

        def read(place: Place) -> bytes:
            if isinstance(place, bytes):
                return place
            files[place[0]].seek(place[1])
            return files[place[0]].read(place[2])

        return Parcel(*(list(map(read, places)) for places in label)).opened()


def sent(folder: str, envelope: Envelope) -> Label:
    """In a worker: the label of an envelope for the server. Without a folder, it holds all."""
    parcel = Parcel.of(envelope)

    def places(blobs: Sequence[Blob]) -> Sequence[Place]:
        written = _written(Path(folder), blobs) if folder else ()
        return written or [bytes(blob) for blob in blobs]

    return [places(parcel.tensors), places(parcel.others)]


def _place(blob: Blob) -> Place:
    if isinstance(blob, FileBytes):
        assert isinstance(blob.source, ScratchFile)
        return blob.source.name, blob.offset, blob.size
    return blob


def _written(folder: Path, blobs: Sequence[Blob]) -> Sequence[tuple[str, int, int]]:
    """Write blobs to a new file and return their places, or none if they are small."""
    if sum(map(len, blobs)) < _SMALL_BYTES:
        return []
    name, places = secrets.token_hex(8), []
    with using_disk(folder), (folder / name).open("xb") as file:
        for blob in blobs:
            places.append((name, file.tell(), len(blob)))
            file.writelines([blob] if isinstance(blob, bytes) else blocks_of(blob))
    return places
