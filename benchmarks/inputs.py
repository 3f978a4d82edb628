"""Synthetic model outputs for the benchmarks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
lazy import pandas as pd

SMALL_SHAPE = (5, 1_000, 10)
LONG_SHAPE, WIDE_SHAPE, TOKEN_SHAPE = (10, 950_000, 10), (10, 20_000, 1_000), (4, 1_024, 50_257)
LARGE_SHAPES = (LONG_SHAPE, WIDE_SHAPE, TOKEN_SHAPE)
AXIS_ORDERS = ("row,member,class", "member,class,row")


class InputSpec(NamedTuple):
    """The shape of model outputs, and a variant: a dtype, kind, axis order or file suffix."""

    shape: tuple[int, ...]
    variant: str = "float32"

    def __str__(self):
        return f"{' × '.join(f'{size:,}' for size in self.shape)}, {self.variant}"

    def generate_logits(self, seed=1):
        """Return a signal that is common to all members and seeds, plus independent noise."""
        torch.manual_seed(0)
        signal = 3 * torch.randn(self.shape[-2:])
        if self.variant == "masked":
            signal[:, ::4] = -torch.inf
        torch.manual_seed(seed)
        # Rounding a logit of 3 to bfloat16 changes it by about 0.005.
        noise_std = 0.005 if self.variant == "near-identical" else 1.0
        logits = torch.randn(self.shape).mul_(noise_std).add_(signal)
        if self.variant == "int8":
            return logits.mul_(4).to(torch.int8)
        return logits.to(getattr(torch, self.variant)) if "float" in self.variant else logits

    def generate_labels(self):
        """Return labels that agree with most predictions."""
        return self._replace(shape=self.shape[-2:]).generate_logits(seed=9).argmax(-1)

    def write_file(self, directory, seed=1):
        logits, variant = self.generate_logits(seed), self.variant
        path = Path(directory, f"{seed}{variant if variant.startswith('.') else '.safetensors'}")
        if variant == ".npy":
            np.save(path, logits.numpy())
        elif variant == ".npz":
            np.savez(path, logits=logits.numpy())
        elif variant == ".pt":
            torch.save({"logits": logits}, path)
        elif variant.startswith("."):
            _write_table(path, logits.numpy(), self.generate_labels().numpy())
        elif variant == "evidence":
            save_file({"evidence": logits.exp_()}, path)
        elif variant == "probabilities":
            save_file({"probs": logits.softmax(-1)}, path)
        elif variant in AXIS_ORDERS:
            order = [("member", "row", "class").index(axis) for axis in variant.split(",")]
            save_file({"logits": logits.permute(order).contiguous()}, path)
        elif variant == "labeled":
            save_file({"logits": logits, "labels": self.generate_labels()}, path)
        else:
            save_file({"logits": logits}, path)
        return path


def _write_table(path, logits, labels):
    if path.suffix == ".jsonl":
        table = pd.DataFrame({"id": range(len(labels)), "logits": list(logits), "label": labels})
        table.to_json(path, orient="records", lines=True)
        return
    table = pd.DataFrame(logits).add_prefix("logit_").assign(label=labels).reset_index(names="id")
    getattr(table, f"to_{path.suffix[1:]}")(path, index=False)
