"""Writing a model's weights to a file that its framework opens by name.

The names are taken where the model is. Writing needs no framework, so a server that has only
contracts can do it, with names that a stranger has sent.
"""

from __future__ import annotations

import io
import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import attrs
import numpy as np

from fedcontract.safe_files import replacing
from fedcontract.types import containers, npy
from fedcontract.types.algebra import TensorType, Type
from fedcontract.types.dtypes import STRING, is_bfloat16, is_float
from fedcontract.types.parts import Array, bytes_of, part_types, parts_by_path
from fedcontract.types.source import explain
from fedcontract.types.values import infer_type

_SUFFIXES = {"keras": ".weights.h5", "torch": ".safetensors", "paths": ".safetensors"}
_BY_POSITION = ".npz"
_OTHER_SUFFIXES = (".safetensors", ".h5", ".hdf5", ".keras", ".pt", ".pth", ".bin", ".ckpt")
_VERSION = 1
_MOST_NAMES, _LONGEST_NAME, _LONGEST_JSON = 100_000, 1000, 2**24
# A tied weight is written under each of its names, which must not let a small model fill a disk.
_MOST_COPIES, _SPARE_BYTES = 4, 2**30


class Merged(NamedTuple):
    """A weight with LoRA, which Keras stores as `base + scale * a @ b`. Three are positions."""

    base: int
    a: int
    b: int
    scale: float


@attrs.frozen(repr=False)
class WeightNames:
    """What a model's file calls its weights. Each `LearningProcess` has one as `weight_names`.

    `format` is "keras", "torch" or "paths". `positions` maps each name in the file to a position
    among the flattened weights. `why_not_keras` is set for a Keras model that goes by paths.
    """

    format: str
    positions: Mapping[str, int | Merged] = attrs.field(hash=False)
    why_not_keras: str = attrs.field(default="", eq=False)

    def __repr__(self) -> str:
        return f"<WeightNames of {len(self.positions)} arrays, for a {self.suffix} file>"

    @classmethod
    def by_paths(cls, paths: Iterable[str], why_not_keras: str = "") -> WeightNames:
        """Names from a path for each weight. A path that is taken gets its position added."""
        positions: dict[str, int] = {}
        for at, path in enumerate(paths):
            name = path or "weights"
            while name in positions:
                name += f"#{at}"
            positions[name] = at
        return cls("paths", positions, why_not_keras)

    @classmethod
    def of_type(cls, weights_type: Type) -> WeightNames:
        """Names from the fields of a type, such as `trainable/0`."""
        return cls.by_paths("/".join(path) for path, _ in parts_by_path(weights_type))

    def to_json(self) -> str:
        """The text that `from_json` reads."""
        fields = {"format_version": _VERSION, "format": self.format}
        return json.dumps(fields | {"positions": dict(self.positions)})

    @classmethod
    def from_json(cls, text: str | bytes) -> WeightNames:
        """Read what `to_json` wrote. Anything else is a `ValueError`."""
        if len(text) > _LONGEST_JSON:
            raise _invalid(f"they take more than {_LONGEST_JSON:,} bytes")
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise _invalid("they are not JSON") from error
        match fields:
            case {"format_version": int(version)} if version > _VERSION:
                raise _invalid("a newer release of fedcontract wrote them")
            case {"format_version": 1, "format": str(kind), "positions": dict(positions)}:
                names = cls(kind, {name: _source(x) for name, x in positions.items()})
                names._check_names()
                return names
        raise _invalid("they need format_version, format and positions")

    @property
    def suffix(self) -> str:
        """How the file's name ends."""
        return _SUFFIXES[self.format]

    def path_for(self, path: str | os.PathLike[str]) -> Path:
        """The path, with `suffix` added unless it has that or `.npz`. Another kind is refused."""
        path = Path(path)
        if path.name.endswith((self.suffix, _BY_POSITION)):
            return path
        if path.suffix.lower() in _OTHER_SUFFIXES:
            problem = f"This model cannot be saved as {path.name}. {self.why_not_keras}".rstrip()
            raise ValueError(explain(problem, f"Give a name that ends in {self.suffix}."))
        return path.with_name(path.name + self.suffix)

    def check(self, weights_type: Type) -> int:
        """Refuse names that do not fit weights of this type. Returns the bytes of their arrays."""
        self._check_names()
        parts, size = part_types(weights_type), 0
        for name, source in self.positions.items():
            used = source[:3] if isinstance(source, Merged) else (source,)
            if not all(0 <= at < len(parts) for at in used):
                raise _invalid(f"{name!r} is not among the model's {len(parts)} weights")
            tensors = [_storable(name, parts[at]) for at in used]
            if isinstance(source, Merged) and not _can_merge(*tensors):
                raise _invalid(f"the LoRA factors of {name!r} do not fit it")
            size += bytes_of(tensors[0]) or 0
        if size > _MOST_COPIES * sum(bytes_of(x) or 0 for x in parts) + _SPARE_BYTES:
            raise _invalid(f"with its tied weights, the file would take {size:,} bytes")
        return size

    def write(self, path: str | os.PathLike[str], weights: Any) -> None:
        """Write the file, whole or not at all. An `.npz` has every weight, by its position."""
        arrays = [np.asarray(x, order="C") for x in containers.flatten(weights)]
        if Path(path).suffix == _BY_POSITION:
            with replacing(Path(path)) as file:
                return npy.write_archive(file, arrays)
        self.check(infer_type(arrays))
        named = {name: _value(source, arrays) for name, source in self.positions.items()}
        with replacing(Path(path)) as file:
            if self.format == "keras":
                return _write_hdf5(file, named)
            from safetensors.numpy import save

            # Transformers looks for this mark.
            file.write(save(named, {"format": "pt"} if self.format == "torch" else None))
        return None

    def _check_names(self) -> None:
        if self.format not in _SUFFIXES:
            raise _invalid(f"there is no format {self.format!r:.50}")
        if len(self.positions) > _MOST_NAMES:
            raise _invalid(f"there are more than {_MOST_NAMES:,}")
        for name in self.positions:
            is_path = self.format != "keras" or not {"", "."}.intersection(name.split("/"))
            is_text = 0 < len(name) <= _LONGEST_NAME and name.isprintable()
            if not (is_path and is_text) or name == "__metadata__":
                raise _invalid(f"a file cannot have the name {name!r:.100}")
        if self.format == "keras":
            paths = sorted(name.split("/") for name in self.positions)
            for outer, inner in itertools.pairwise(paths):
                if inner[: len(outer)] == outer:
                    raise _invalid(f"{'/'.join(outer)!r:.100} is both an array and a group")


def _invalid(reason: str) -> ValueError:
    return ValueError(f"The names of the model's weights cannot be used: {reason}.")


def _source(given: Any) -> int | Merged:
    match given:
        case int() if not isinstance(given, bool):
            return given
        case [int(base), int(a), int(b), float(scale)] if math.isfinite(scale):
            return Merged(base, a, b, scale)
    raise _invalid("a position is not a whole number")


def _storable(name: str, part: Type) -> TensorType:
    if not isinstance(part, TensorType) or part.dtype in (STRING, np.complex128):
        problem = f"The weight {name!r} is a {part}, which a model's file cannot hold."
        raise ValueError(explain(problem, f"Save the weights as {_BY_POSITION}."))
    return part


def _can_merge(*tensors: TensorType) -> bool:
    base, a, b = (x.shape or () for x in tensors)
    fits = len(a) >= 2 and len(b) == 2 and a[-1] == b[0] and base == (*a[:-1], b[1])
    return fits and all(is_float(x.dtype) for x in tensors)


def _value(source: int | Merged, arrays: Sequence[Array]) -> Array:
    if not isinstance(source, Merged):
        return arrays[source]
    dtype = arrays[source.base].dtype
    base, a, b = (arrays[at].astype(np.promote_types(dtype, np.float32)) for at in source[:3])
    merged: Array = (base + source.scale * (a @ b)).astype(dtype)
    return merged


def _write_hdf5(file: IO[bytes], named: Mapping[str, Array]) -> None:
    import h5py

    buffer = io.BytesIO()  # HDF5 reads back what it writes, and does not survive a full disk.
    with h5py.File(buffer, "w") as store:
        for name, array in named.items():
            dataset = store.create_dataset(name, data=array)
            if is_bfloat16(array.dtype):  # HDF5 has no such type, so Keras marks the raw bytes.
                dataset.attrs["dtype"] = "bfloat16"
    file.write(buffer.getbuffer())
