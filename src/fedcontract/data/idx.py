"""IDX files, in which MNIST, Fashion-MNIST and their relatives come."""

from __future__ import annotations

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from fedcontract.data.files import PathLike
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: "i2", 0x0C: "i4", 0x0D: "f4", 0x0E: "f8"}
_GZIP_MAGIC = b"\x1f\x8b"


def load_idx(
    folder: PathLike, *, prefix: str = ""
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """`(train_images, train_labels), (test_images, test_labels)` from a folder of four IDX files.

    They have names such as `train-images-idx3-ubyte` and `t10k-labels-idx1-ubyte.gz`. Where a
    folder holds several data sets, `prefix` is how the names of one start: `"emnist-letters-"`.
    """
    paths = sorted(Path(folder).expanduser().iterdir())

    def find(split: str, kind: str) -> Path:
        pattern = rf"{re.escape(prefix)}([^.].*)?({split})-{kind}[-.]idx\d-\w+(\.gz)?"
        found = [path for path in paths if re.fullmatch(pattern, path.name) and path.is_file()]
        if not found:
            name = (
                f"{prefix}{split.partition('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
            )
            raise FileNotFoundError(explain(f"{folder} has no file such as {name} or {name}.gz."))
        if len({path.name.removesuffix(".gz") for path in found}) > 1:
            problem = f"{folder} holds several data sets: {[path.name for path in found]}."
            raise ValueError(explain(problem, "Choose one with prefix=."))
        return found[0]

    return (
        _pair(find("train", "images"), find("train", "labels")),
        _pair(find("t10k|test", "images"), find("t10k|test", "labels")),
    )


def read_idx(path: PathLike) -> Array:
    """The array in an IDX file, gzipped or not, with the dtype that it is stored in."""
    content = Path(path).expanduser().read_bytes()
    try:
        # Browsers unpack a download and keep its name, so the suffix tells nothing.
        content = gzip.decompress(content) if content.startswith(_GZIP_MAGIC) else content
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(explain(f"{path} is damaged: {error}.", "Fetch it again.")) from error
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _DTYPES:
        raise ValueError(explain(f"{path} is no IDX file: it starts with {content[:16]!r}."))
    dtype, start = np.dtype(_DTYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4], "big") for at in range(4, start, 4)]
    size = start + math.prod(shape) * dtype.itemsize
    if len(content) != size:
        problem = (
            f"{path} is damaged: it has {len(content)} bytes, and its header calls for {size}."
        )
        raise ValueError(explain(problem, "Fetch it again."))
    return (
        np.frombuffer(content, dtype.newbyteorder(">"), offset=start).astype(dtype).reshape(shape)
    )


def _pair(images_path: Path, labels_path: Path) -> tuple[Array, Array]:
    images, labels = read_idx(images_path), read_idx(labels_path)
    if images.shape[:1] != labels.shape[:1]:
        problem = f"{images_path} has the shape {images.shape}, but {labels_path} {labels.shape}."
        raise ValueError(explain(problem, "Each image needs one label."))
    return images, labels
