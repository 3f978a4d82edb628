"""The CIFAR ResNets of He et al. (2016), with the tensor names that published checkpoints use."""

from torch import Tensor, nn


class CifarResNet(nn.Module):
    """Three stages of (depth - 2) / 6 blocks. Without `class_count`, it returns 64 features."""

    def __init__(self, depth: int, channel_count: int = 3, class_count: int | None = None) -> None:
        super().__init__()
        self.conv1, self.bn1 = _build_convolution(channel_count, 16), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(*(_Block(size, width) for size in [first] + [width] * (depth // 6 - 1)))
            for first, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Identity() if class_count is None else nn.Linear(64, class_count)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu_())))
        outputs: Tensor = self.linear(x.mean((2, 3)))
        return outputs


class _Block(nn.Module):
    """A residual block. One that adds channels has stride 2 and a zero-padded shortcut."""

    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self._padding = (width - input_width) // 2
        self.conv1 = _build_convolution(input_width, width, stride=2 if self._padding else 1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _build_convolution(width, width), nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self._padding:
            y[:, self._padding : -self._padding] += x[:, :, ::2, ::2]
        else:
            y += x
        return y.relu_()


def _build_convolution(input_width: int, width: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(input_width, width, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return layer
