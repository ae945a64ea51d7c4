"""Each workload's model in PyTorch.

`python torch_models.py WORKLOAD` writes its first weights to standard output, for its Keras twin.
"""

import sys
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from workloads import LETTERS, WORKLOADS, Everyday, Examples, Small, Workload


class SmallModel(nn.Module):
    def __init__(self, workload: Small) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv2d(*shape[2:], 3) if len(shape) == 4 else nn.Linear(*shape)
            for shape in workload.kernel_shapes
        )
        axes = {4: (3, 2, 0, 1), 2: (1, 0), 1: (0,)}
        self.assign([weight.transpose(axes[weight.ndim]) for weight in workload.initial_weights()])

    @torch.no_grad()
    def assign(self, arrays: list[np.ndarray]) -> None:
        for parameter, array in zip(self.parameters(), arrays, strict=True):
            parameter.copy_(torch.tensor(array))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layers = list(self.layers)
        if isinstance(layers[0], nn.Conv2d):
            x = layers[1](layers[0](x.permute(0, 3, 1, 2)).relu()).relu()
            x, layers = nn.functional.max_pool2d(x, 2).permute(0, 2, 3, 1), layers[2:]
        x = x.flatten(1)
        for layer in layers[:-1]:
            x = layer(x).relu()
        return layers[-1](x)

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return cross_entropy(self(x), y)


class Apply(nn.Module):
    def __init__(self, function, *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, *self.parts)


class EverydayModel(nn.Sequential):
    def __init__(self, workload: Everyday) -> None:
        torch.manual_seed(0)
        width = workload.width

        def normed(channels, stride=1):
            return nn.Sequential(nn.Conv2d(channels, width, 3, stride, 1), nn.GroupNorm(2, width))

        def residual():
            return Apply(lambda x, a, b: (x + b(a(x).relu())).relu(), normed(width), normed(width))

        def placed(x, letters, positions):
            return letters(x) + positions.weight

        def encoder():
            return nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True)

        match workload.name:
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
                tables = nn.Embedding(LETTERS, width), nn.Embedding(workload.length, width)
                layers = [Apply(placed, *tables), encoder(), encoder(), Apply(lambda x: x[:, -1])]
        super().__init__(*layers, nn.Linear(width, workload.classes))

    def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return cross_entropy(self.train()(x), y)


def build(workload: Workload) -> nn.Module:
    return SmallModel(workload) if isinstance(workload, Small) else EverydayModel(workload)


def clients(workload: Workload) -> list[Examples]:
    """The workload's clients, with the type of label that PyTorch's losses take."""
    return [(x, y.astype(np.int64)) for x, y in workload.clients()]


@torch.no_grad()
def test_loss(workload: Workload, model: nn.Module) -> float:
    return workload.loss_of(lambda x: model.eval()(torch.from_numpy(x)).numpy())


def as_in_keras(module: nn.Module) -> Iterator[torch.Tensor]:
    """A module's weights, in Keras' order and with Keras' order of axes."""
    match module:
        case nn.Linear():
            yield from (module.weight.T, module.bias)
        case nn.Conv2d():
            yield from (module.weight.permute(2, 3, 1, 0), module.bias)
        case nn.LSTM():
            yield from (module.weight_ih_l0.T, module.weight_hh_l0.T)
            yield module.bias_ih_l0 + module.bias_hh_l0
        case nn.MultiheadAttention():
            kernels, biases = module.in_proj_weight.chunk(3), module.in_proj_bias.chunk(3)
            for kernel, bias in zip(kernels, biases, strict=True):
                yield from (kernel.T, bias)
            yield from as_in_keras(module.out_proj)
        case nn.TransformerEncoderLayer():
            for name in ("self_attn", "norm1", "linear1", "linear2", "norm2"):
                yield from as_in_keras(module.get_submodule(name))
        case _:
            yield from module.parameters(recurse=False)
            for child in module.children():
                yield from as_in_keras(child)


if __name__ == "__main__":
    weights = as_in_keras(build(WORKLOADS[sys.argv[1]]))
    np.savez(sys.stdout.buffer, *(weight.detach().numpy() for weight in weights))
