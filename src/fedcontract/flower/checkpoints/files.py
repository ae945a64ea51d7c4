"""A Flower run in the checkpoints of `simulation.train`."""

from __future__ import annotations

import collections
import contextlib
import functools
import random
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedcontract.fingerprints.settings import Settings
from fedcontract.flower.blobs import BLOCK_BYTES, Blob, Spool, blocks_of
from fedcontract.flower.fleet import Fleet
from fedcontract.flower.wire.envelopes import Envelope, Parcel
from fedcontract.simulation.checkpoints import Checkpoints, Snapshot
from fedcontract.simulation.entries import Reader, entries_of
from fedcontract.simulation.history import Failure, Round
from fedcontract.simulation.storage import CheckpointError
from fedcontract.types.algebra import StructType, TensorType, Type

# An envelope, as its strings end to end. A string tensor would be limited to 2 GiB.
_CUTS = {"sizes": TensorType(np.int64, [None]), "tensor_count": TensorType(np.int64)}
_JOINED = StructType([("data", TensorType(np.uint8, [None])), *_CUTS.items()], dict)
_PARTS = ("model", "strategy", "history")
_SERVER = StructType([(name, _JOINED) for name in _PARTS], dict)
_LARGE_BYTES = 2**16


class RunFiles(Checkpoints):
    """Saves the server's three envelopes, the failures, the module `random` and the fleet.

    Envelopes are written and read a block at a time, so that no model and no node's state is
    copied into memory.
    """

    def __init__(self, folder: Path, strategy: object, fleet: Fleet | None) -> None:
        super().__init__(folder, _SERVER, _JOINED)
        self._name, self._fleet = type(strategy).__name__, fleet

    def save_round(
        self,
        server_round: int,
        server: Mapping[str, Envelope],
        failures: Iterable[Failure],
        settings: Settings,
    ) -> None:
        """Write the checkpoint of a round. `server` has the model, the strategy and the history."""
        by_round = collections.defaultdict(list)
        for failure in failures:
            by_round[failure.round].append(failure)
        rounds = [Round(at, {}, failures=by_round[at]) for at in range(1, server_round + 1)]
        counters, states = self._fleet.snapshot(self.folder) if self._fleet else ({}, {})
        sampler = {"strategy": self._name, "random": random.getstate(), "fleet": counters}
        self.save(Snapshot(server, rounds, states, sampler, [], settings))

    @contextlib.contextmanager
    def resuming(self, snapshot: Snapshot) -> Iterator[list[Failure]]:
        """Give the saved failures. If the block ends well, put back the fleet and `random`."""
        try:
            if (name := snapshot.sampler["strategy"]) != self._name:
                raise self.other_run_error(f"the strategy {name}, and this is {self._name}")
            yield [failure for each in snapshot.rounds for failure in each.failures]
            if self._fleet is not None:
                self._fleet.restore(snapshot.sampler["fleet"], snapshot.client_states)
            version, words, spare = snapshot.sampler["random"]
            random.setstate((version, tuple(words), spare))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            problem = f"The checkpoint in {self.folder} is damaged, or does not fit this run"
            raise CheckpointError(f"{problem}: {error}") from error

    def other_run_error(self, what: str) -> CheckpointError:
        """The error for a folder that no setting could make this run's."""
        return CheckpointError(f"{self.folder} holds a run of {what}. Use another folder.")

    def _entries_of(self, folder: str, declared: Type, value: Any) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for part, name in _data_entries(folder, declared).items():
            parcel = Parcel.of(value[part]) if part else value
            entries[name] = strings = [*parcel.tensors, *parcel.others]
            cuts = {"sizes": list(map(len, strings)), "tensor_count": len(parcel.tensors)}
            entries |= entries_of(folder, _cuts_type(part), {part: cuts} if part else cuts)
        return entries

    def _write_entry(self, archive: zipfile.ZipFile, name: str, entry: Any) -> None:
        if not isinstance(entry, list):
            super()._write_entry(archive, name, entry)
            return
        header = {"descr": "|u1", "fortran_order": False, "shape": (sum(map(len, entry)),)}
        with archive.open(name, "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(block for string in entry for block in blocks_of(string))

    def _state_in(self, reader: Reader, folder: str, declared: Type) -> Any:
        parcels = {}
        for part, name in _data_entries(folder, declared).items():
            cuts = reader.state(folder, _cuts_type(part))
            with reader.archive.open(name) as file:
                parcels[part] = self._parcel_in(file, **cuts[part] if part else cuts)
        return parcels[""] if "" in parcels else {part: x.opened() for part, x in parcels.items()}

    def _parcel_in(self, file: IO[bytes], sizes: Any, tensor_count: Any) -> Parcel:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype != np.uint8 or shape != (sum(sizes.tolist()),) or (sizes < 0).any():
            raise ValueError("an entry has not the size that is recorded for it")
        if not 0 <= tensor_count < len(sizes):
            raise ValueError("an entry has not the parts that are recorded for it")
        strings = [self._blob_in(file, size) for size in sizes.tolist()]
        if file.read(1):  # Reading to the end checks the CRC.
            raise ValueError("an entry is longer than its header says")
        return Parcel(strings[:tensor_count], strings[tensor_count:])

    def _blob_in(self, file: IO[bytes], size: int) -> Blob:
        blocks = _blocks(file, size)
        return b"".join(blocks) if size < _LARGE_BYTES else self._spool.add(blocks)

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool()

    def _read(self, path: Path, own: Any) -> Snapshot:
        try:
            return super()._read(path, own)
        finally:
            vars(self).pop("_spool", None)  # The file then lasts only as long as its blobs.


def _data_entries(folder: str, declared: Type) -> dict[str, str]:
    """The entry with the strings of each envelope, by its name. A node's only one has no name."""
    parts = _PARTS if declared is _SERVER else ("",)
    return {part: f"{folder}/value{'.' * bool(part)}{part}.data.npy" for part in parts}


@functools.cache
def _cuts_type(part: str) -> Type:
    cuts = StructType(list(_CUTS.items()), dict)
    return StructType([(part, cuts)], dict) if part else cuts


def _blocks(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        if not (block := file.read(min(size, BLOCK_BYTES))):
            raise EOFError("an entry is cut short")
        size -= len(block)
        yield block
