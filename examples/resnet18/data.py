"""CIFAR-10 in its binary version, or Fashion-MNIST in its place, as uint8[count, 3, 32, 32]."""

import gzip

import numpy as np

CIFAR_FILES = {"train": "data_batch_*.bin", "test": "test_batch.bin"}
FASHION_PREFIXES = {"train": "train", "test": "t10k"}


def load(folder, split, part, parts, limit=None):
    """The images and labels of one device: every `parts`-th example, up to `limit` of them."""
    own = slice(part, None if limit is None else parts * limit, parts)
    if files := sorted(folder.glob(CIFAR_FILES[split])):
        records = np.concatenate([np.fromfile(file, np.uint8) for file in files])
        records = records.reshape(-1, 1 + 3 * 32 * 32)[own]
        return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]
    prefix = FASHION_PREFIXES[split]
    if not (file := folder / f"{prefix}-images-idx3-ubyte.gz").exists():
        raise FileNotFoundError(
            f"{folder} has neither CIFAR-10's {CIFAR_FILES[split]} nor Fashion-MNIST's {file.name}."
        )
    grey = unzipped(file)[16:].reshape(-1, 1, 28, 28)[own]
    labels = unzipped(folder / f"{prefix}-labels-idx1-ubyte.gz")[8:][own]
    return np.pad(grey, [(0, 0), (0, 0), (2, 2), (2, 2)]).repeat(3, axis=1), labels


def unzipped(file):
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8)
