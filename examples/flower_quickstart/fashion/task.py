"""The model, the data, and plain PyTorch loops to train and to test."""

import functools
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def network() -> nn.Module:
    """A network in the manner of LeNet-5, with 44,426 weights."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def node_data(
    folder: str, count: int, partition: int, partitions: int
) -> tuple[TensorDataset, TensorDataset]:
    """A node's share of the first `count` images: four fifths to train on, and the rest to test."""
    images, labels = (part[partition:count:partitions] for part in _read(folder, "train"))
    cut = len(labels) * 4 // 5
    return _dataset(images[:cut], labels[:cut]), _dataset(images[cut:], labels[cut:])


def central_data(folder: str) -> TensorDataset:
    """The test images, which no node has."""
    return _dataset(*_read(folder, "t10k"))


def train(model: nn.Module, batches: DataLoader, epochs: int, learning_rate: float) -> float:
    """Train with SGD, and return the mean loss of the batches."""
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate, momentum=0.9)
    model.train()
    losses = []
    for _ in range(epochs):
        for images, labels in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return sum(losses) / len(losses)


@torch.no_grad()
def test(model: nn.Module, data: TensorDataset) -> dict[str, float]:
    """The mean loss, and the accuracy."""
    model.eval()
    loss = correct = 0.0
    for images, labels in DataLoader(data, batch_size=128):
        logits = model(images)
        loss += nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        correct += (logits.argmax(1) == labels).sum().item()
    return {"loss": loss / len(data), "accuracy": correct / len(data)}


@functools.cache
def _read(folder: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    def values(name: str, header: int) -> np.ndarray:
        packed = Path(folder, f"{split}-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    return values("images-idx3", 16).reshape(-1, 1, 28, 28), values("labels-idx1", 8)


def _dataset(images: np.ndarray, labels: np.ndarray) -> TensorDataset:
    return TensorDataset(torch.tensor(images) / 127.5 - 1, torch.tensor(labels).long())
