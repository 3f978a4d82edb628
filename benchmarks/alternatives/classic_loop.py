"""The classic evidential recipe on MNIST, as a plain PyTorch DataLoader loop."""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCH_COUNT, CLASS_COUNT = 4, 10


def load_split(directory, split):
    def read_idx(name, header_size):
        content = gzip.decompress((directory / name).read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_size)

    images = read_idx(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
    labels = read_idx(f"{split}-labels-idx1-ubyte.gz", 8)
    return TensorDataset(torch.tensor(images) / 255, torch.tensor(labels).long())


def compute_loss(evidence, labels, kl_weight):
    y = nn.functional.one_hot(labels, CLASS_COUNT)
    alpha = evidence + 1
    strength = alpha.sum(-1, keepdim=True)
    p = alpha / strength
    risk = ((y - p) ** 2 + p * (1 - p) / (strength + 1)).sum(-1)
    kl_alpha = y + (1 - y) * alpha
    kl_strength = kl_alpha.sum(-1, keepdim=True)
    kl = kl_strength.lgamma()[:, 0] - torch.tensor(CLASS_COUNT).lgamma() - kl_alpha.lgamma().sum(-1)
    kl += ((kl_alpha - 1) * (kl_alpha.digamma() - kl_strength.digamma())).sum(-1)
    return (risk + kl_weight * kl).mean()


def main(directory, device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(500, CLASS_COUNT, bias=False), nn.Softplus()),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=0.005)
    loader = DataLoader(load_split(directory, "train"), batch_size=256, shuffle=True)
    for epoch in range(EPOCH_COUNT):
        for images, labels in loader:
            optimizer.zero_grad()
            evidence = model(images.to(device))
            compute_loss(evidence, labels.to(device), epoch / EPOCH_COUNT).backward()
            optimizer.step()

    model.eval()
    test_set = load_split(directory, "t10k")
    with torch.no_grad():
        correct_count = sum(
            (model(x.to(device)).argmax(-1).cpu() == y).sum()
            for x, y in DataLoader(test_set, batch_size=256)
        )
    print(float(correct_count / len(test_set)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
