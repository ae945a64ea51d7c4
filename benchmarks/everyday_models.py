"""Four PyTorch models of the kinds that papers use, and the clients that train them.

Two read Fashion-MNIST, as in `workloads.py`. The other two predict the next letter of any text.
"""

import dataclasses
import pathlib

import numpy as np
import torch
from torch import nn
from workloads import Examples, load

LETTERS = 128


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


@dataclasses.dataclass(frozen=True)
class Workload:
    model: str
    clients_per_round: int
    examples_per_client: tuple[int, int]
    batch_size: int
    learning_rate: float
    width: int
    length: int = 0  # Of a text. Images have none.

    def examples(
        self, rng: np.random.Generator, sizes: list[int], text: pathlib.Path
    ) -> list[Examples]:
        if not self.length:
            images, labels = load("train")
            picks = [rng.choice(len(labels), size, replace=False) for size in sizes]
            return [(images[pick], labels[pick].astype(np.int64)) for pick in picks]
        letters = np.frombuffer(text.read_bytes(), np.uint8).astype(np.int64) % LETTERS
        windows = np.lib.stride_tricks.sliding_window_view(letters, self.length + 1)
        picks = [windows[rng.choice(len(windows), size)] for size in sizes]
        return [(pick[:, :-1].copy(), pick[:, -1].copy()) for pick in picks]

    def clients(self, text: pathlib.Path) -> list[Examples]:
        rng = np.random.default_rng(0)
        sizes = rng.integers(*self.examples_per_client, 3 * self.clients_per_round)
        return self.examples(rng, sizes, text)

    def cohort(self, number: int) -> list[int]:
        count = self.clients_per_round
        return np.random.default_rng(number).choice(3 * count, count, replace=False).tolist()

    def torch_model(self):
        torch.manual_seed(0)
        width = self.width

        def normed(channels, stride=1):
            return nn.Sequential(nn.Conv2d(channels, width, 3, stride, 1), nn.GroupNorm(2, width))

        def residual():
            return Apply(lambda x, a, b: (x + b(a(x).relu())).relu(), normed(width), normed(width))

        def placed(x, letters, positions):
            return letters(x) + positions.weight

        def encoder():
            return nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True)

        match self.model:
            case "dropout":
                layers = [nn.Flatten(), nn.Linear(784, width), nn.ReLU(), nn.Dropout(0.2)]
                layers += [nn.Linear(width, width), nn.ReLU()]
            case "resnet":
                layers = [Apply(lambda x: x.permute(0, 3, 1, 2)), normed(1, 2), nn.ReLU()]
                layers += [residual(), residual(), Apply(lambda x: x.mean((2, 3)))]
            case "lstm":
                letters, lstm = nn.Embedding(LETTERS, 8), nn.LSTM(8, width, batch_first=True)
                layers = [letters, Apply(lambda x, lstm: lstm(x)[0][:, -1], lstm)]
            case "transformer":
                tables = nn.Embedding(LETTERS, width), nn.Embedding(self.length, width)
                layers = [Apply(placed, *tables), encoder(), encoder(), Apply(lambda x: x[:, -1])]
        return nn.Sequential(*layers, nn.Linear(width, LETTERS if self.length else 10))


WORKLOADS = {
    "dropout": Workload("dropout", 20, (100, 500), 20, 0.05, 200),
    "resnet": Workload("resnet", 10, (50, 150), 20, 0.05, 32),
    "lstm": Workload("lstm", 10, (40, 120), 10, 0.5, 128, 40),
    "transformer": Workload("transformer", 20, (30, 100), 16, 0.05, 64, 32),
}
