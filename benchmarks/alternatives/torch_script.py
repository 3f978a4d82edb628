"""A typical torch script, with the textbook formulas in float32.

python torch_script.py COMMAND FILE... [--axes AXES]
"""

import sys

import numpy as np
import torch
from safetensors.torch import load_file


def compute_bi(z):
    return z.logsumexp(-1).mean(0) - z.mean(0).logsumexp(-1)


def compute_bi_in_chunks(z, formula=compute_bi, chunk_size=1 << 20):
    row_count = max(1, chunk_size // z[:, 0].numel())
    return torch.cat([formula(chunk) for chunk in z.split(row_count, dim=1)])


def compute_bi_compiled(z):
    return compute_bi_in_chunks(z, torch.compile(compute_bi, dynamic=True), 1 << 24)


def compute_divergence(a, b):
    return b.logsumexp(-1) - a.logsumexp(-1) - (a.softmax(-1) * (b - a)).sum(-1)


def compute_opinion(evidence):
    alpha = evidence + 1
    strength = alpha.sum(-1, keepdim=True)
    return alpha / strength, evidence.shape[-1] / strength[..., 0]


def load_tensor(path):
    if path.endswith(".npy"):
        return torch.from_numpy(np.load(path, mmap_mode="c"))
    if path.endswith(".npz"):
        return torch.from_numpy(np.load(path)["logits"])
    if path.endswith(".pt"):
        return torch.load(path, weights_only=True)["logits"]
    tensors = load_file(path)
    values = tensors["probs"].log() if "probs" in tensors else tensors.popitem()[1]
    return values if values.itemsize >= 4 else values.float()


COMMANDS = {
    "bi": compute_bi,
    "bi_in_chunks": compute_bi_in_chunks,
    "bi_compiled": compute_bi_compiled,
    "bi_on_gpu": lambda z: compute_bi(z.cuda()),
    "divergence": compute_divergence,
    "edl-predict": lambda evidence: compute_opinion(evidence)[1],
}


def main(command, *arguments):
    if "--axes" in arguments:
        order = [arguments[-1].split(",").index(axis) for axis in ("member", "row", "class")]
        tensors = [load_tensor(arguments[0]).permute(order)]
    else:
        tensors = [load_tensor(path) for path in arguments]
    print(COMMANDS[command](*tensors).mean().item())


if __name__ == "__main__":
    main(*sys.argv[1:])
