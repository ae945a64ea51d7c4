"""ResNet-18 (He et al., 2016), with the small first layer that is usual for 32x32 images."""

from torch import nn


def normed_convolution(inputs, outputs, size, stride):
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = normed_convolution(inputs, outputs, 3, stride)
        self.second = normed_convolution(outputs, outputs, 3, 1)
        self.shortcut = (
            nn.Identity() if stride == 1 else normed_convolution(inputs, outputs, 1, stride)
        )

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class ResNet18(nn.Module):
    """`width` is the number of channels in the first stage. Each later stage doubles it."""

    def __init__(self, width=64, classes=10):
        super().__init__()
        layers, inputs = [normed_convolution(3, width, 3, 1), nn.ReLU()], width
        for stage in range(4):
            outputs = width * 2**stage
            layers += [Block(inputs, outputs, 2 if stage else 1), Block(outputs, outputs, 1)]
            inputs = outputs
        self.features = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(inputs, classes)

    def forward(self, pixels):
        # As part of the model, the scaling is in the contract and so the same at every site.
        return self.head(self.features(pixels / 255))
