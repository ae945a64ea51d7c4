"""Two rounds with torchvision's models equal a plain PyTorch loop."""

import pytest
import torch
from torch_leaves.plain_fed_avg import assert_as_plain, clients_of

models = pytest.importorskip("torchvision").models

ARCHITECTURES = {
    "resnet18": lambda: models.resnet18(num_classes=3),
    "mobilenet_v3_small": lambda: models.mobilenet_v3_small(num_classes=3, dropout=0.0),
    "vit": lambda: models.VisionTransformer(64, 16, 2, 2, 16, 32, num_classes=3),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_two_rounds_equal_plain_pytorch(name):
    # In float32, BatchNorm over so few values makes a rounding error grow with every step.
    torch.manual_seed(0)
    module = ARCHITECTURES[name]().double()
    clients = clients_of(
        lambda rows: (torch.randn(rows, 3, 64, 64).double(), torch.randint(3, (rows,))),
        sizes=((4, 1), (3,)),
    )
    assert_as_plain(module, torch.nn.CrossEntropyLoss(), clients, tolerance=1e-6)
