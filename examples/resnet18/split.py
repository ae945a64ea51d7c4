"""Deal CIFAR-10, or Fashion-MNIST in its place, to three sites, and keep a test set.

Each file that is written has the images as x, uint8[count, 3, 32, 32], and the labels as y.
"""

import argparse
from pathlib import Path

import numpy as np

import fedcontract as fc

SITES = ["north", "south", "west"]


def read_cifar(files):
    """A record of the binary version is a label and then the pixels."""
    records = np.concatenate([np.fromfile(file, np.uint8).reshape(-1, 3073) for file in files])
    return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]


def read(folder):
    """The images and labels to train on, and those to test on."""
    if files := sorted(folder.glob("data_batch_*.bin")):
        return read_cifar(files), read_cifar([folder / "test_batch.bin"])
    if not any(folder.glob("*ubyte*")):
        raise FileNotFoundError(
            f"{folder} has neither CIFAR-10's data_batch_*.bin nor Fashion-MNIST's *-ubyte.gz."
        )
    return [
        (np.pad(grey, [(0, 0), (2, 2), (2, 2)])[:, None].repeat(3, axis=1), labels)
        for grey, labels in fc.simulation.datasets.load_idx(folder)
    ]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with the .bin or .gz files")
    parser.add_argument("folder", type=Path, help="for test.npz and sites/NAME.npz")
    parser.add_argument("--examples", type=int, help="put at most so many in each file")
    options = parser.parse_args(arguments)
    if options.examples is not None and options.examples < 1:
        parser.error("--examples must be at least 1")
    try:
        (images, labels), test = read(options.source)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    parts = {"test": test}
    for number, site in enumerate(SITES):
        parts[f"sites/{site}"] = images[number :: len(SITES)], labels[number :: len(SITES)]
    (options.folder / "sites").mkdir(parents=True, exist_ok=True)
    for name, (x, y) in parts.items():
        kept = slice(options.examples)
        np.savez(options.folder / f"{name}.npz", x=x[kept], y=y[kept].astype(np.int64))


if __name__ == "__main__":
    main()
