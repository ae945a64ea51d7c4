"""Two rounds with torchvision's models equal a plain PyTorch loop."""

import pytest
import torch
from torch_leaves.plain_fed_avg import assert_as_plain, clients_of

models = pytest.importorskip("torchvision").models


@pytest.mark.parametrize(
    ("build", "dtype", "tolerance"),
    [
        # Over so few images, BatchNorm makes one rounding error of float32 grow to about 0.1.
        (lambda: models.resnet18(num_classes=3), torch.float64, 1e-9),
        (lambda: models.mobilenet_v3_small(num_classes=3, dropout=0.0), torch.float32, 1e-5),
        (
            lambda: models.VisionTransformer(64, 16, 2, 2, 16, 32, num_classes=3),
            torch.float32,
            1e-6,
        ),
    ],
    ids=["resnet18", "mobilenet_v3_small", "vit"],
)
def test_two_rounds_equal_plain_pytorch(build, dtype, tolerance):
    torch.manual_seed(0)
    module = build().to(dtype)
    clients = clients_of(
        lambda rows: (torch.randn(rows, 3, 64, 64, dtype=dtype), torch.randint(3, (rows,))),
        sizes=((4, 1), (3,)),
    )
    assert_as_plain(module, torch.nn.CrossEntropyLoss(), clients, tolerance=tolerance)
