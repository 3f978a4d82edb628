"""A typical PyTorch script: run each ResNet over a DataLoader, then compute the textbook BI."""

import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torch_script import compute_bi


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv1 = nn.Conv2d(
            in_channels, out_channels, 3, out_channels // in_channels, 1, bias=False
        )
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(out_channels), nn.BatchNorm2d(out_channels)
        self.padding = (out_channels - in_channels) // 2

    def forward(self, x):
        y = self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(x)))))
        if self.padding:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
        return functional.relu(y + x)


class ResNet(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        for stage, (in_channels, width) in enumerate([(16, 16), (16, 32), (32, 64)], start=1):
            blocks = [
                ResidualBlock(width if index else in_channels, width) for index in range(depth // 6)
            ]
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        x = functional.relu(self.bn1(self.conv1(x)))
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


def main(image_path, batch_size, *checkpoint_paths):
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    images = torch.from_numpy(np.load(image_path))
    x = ((images / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()
    loader, logits = DataLoader(TensorDataset(x), int(batch_size)), []
    for path in checkpoint_paths:
        weights = torch.load(path, weights_only=True)
        model = ResNet(depth=sum("conv" in name for name in weights) + 1)
        model.load_state_dict(weights)
        model.eval()
        with torch.no_grad():
            logits.append(torch.cat([model(batch) for (batch,) in loader]))
    print(compute_bi(torch.stack(logits)).mean().item())


if __name__ == "__main__":
    main(*sys.argv[1:])
