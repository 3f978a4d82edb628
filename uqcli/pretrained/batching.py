"""Batches of token sequences of similar length, so that little is computed for padding."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_CPU_TOKEN_COUNT, _GPU_TOKEN_COUNT = 1 << 10, 1 << 14


def get_token_budget(device: str) -> int:
    """Return the default number of tokens per batch, padding included."""
    return _CPU_TOKEN_COUNT if device == "cpu" else _GPU_TOKEN_COUNT


def group_by_length(
    lengths: np.ndarray, token_budget: int, batch_size: int | None
) -> Iterator[np.ndarray]:
    """Yield the indices of each batch, the longest first. `batch_size` overrides the budget."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        size = batch_size or max(1, token_budget // max(1, int(lengths[order[0]])))
        yield order[:size]
        order = order[size:]


def pad_sequences(sequences: Sequence[np.ndarray], value: int, device: str) -> Tensor:
    """Return a matrix that is padded on the right, where padding shifts no position."""
    matrix = np.full((len(sequences), max(map(len, sequences))), value, np.int64)
    for row, sequence in zip(matrix, sequences, strict=True):
        row[: len(sequence)] = sequence
    return torch.from_numpy(matrix).to(device)
