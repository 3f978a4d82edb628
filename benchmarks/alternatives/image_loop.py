"""A typical torchvision script: run ResNet-50s over a directory, then compute the textbook BI."""

import os
import sys

import torch
from torch.utils.data import DataLoader
from torch_script import compute_bi
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.models import resnet50


def main(directory, device, *checkpoint_paths):
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalize
    dataset = ImageFolder(directory, transforms.Compose(steps))
    worker_count = min(8, os.process_cpu_count())
    loader, logits = DataLoader(dataset, 128, num_workers=worker_count, pin_memory=True), []
    for path in checkpoint_paths:
        model = resnet50()
        model.load_state_dict(torch.load(path, weights_only=True))
        model.to(device).eval()
        with torch.no_grad():
            logits.append(torch.cat([model(batch.to(device)) for batch, _ in loader]))
    print(compute_bi(torch.stack(logits)).mean().item())


if __name__ == "__main__":
    main(*sys.argv[1:])
