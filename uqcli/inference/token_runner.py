"""Running language models and token classifiers, with one model's body in memory at a time."""

import ctypes
import gc
import platform
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from uqcli.config.inference import InferenceConfig
from uqcli.inference.sampling import Sampling, validate_dropout
from uqcli.inference.token_data import TokenData
from uqcli.io.resources import wrap_resource_errors
from uqcli.pretrained.batching import get_token_budget, group_by_length, pad_sequences
from uqcli.pretrained.library import wrap_model_errors
from uqcli.pretrained.model import PretrainedModel
from uqcli.pretrained.splitting import SplitNetwork, split_network
from uqcli.pretrained.tiling import TiledOperations
from uqcli.runtime.progress import track_progress
from uqcli.runtime.threads import retain_freed_memory
from uqcli.runtime.torch_state import use_deterministic_kernels, use_full_precision

_PROBE_TOKEN_COUNT = 16
# Sequences are sorted by length within a group, whose states are then in memory together.
_BATCHES_PER_GROUP, _VALUES_PER_BUDGET_TOKEN = 8, 1 << 13

type LogitReader = Callable[[Iterable[int]], Iterator[Tensor]]
"""From row counts to the logits of as many consecutive rows, of shape (passes, rows, classes)."""


class _StoredStates(NamedTuple):
    """Hidden states in a temporary file, of shape (rows, passes, width)."""

    file: IO[bytes]
    template: Tensor
    """No rows, on the model's device."""

    def read_states(self, row_counts: Iterable[int]) -> Iterator[Tensor]:
        self.file.seek(0)
        for row_count in row_counts:
            states = torch.empty(row_count, *self.template.shape[1:], dtype=self.template.dtype)
            self.file.readinto(states.view(torch.uint8).numpy())  # type: ignore[attr-defined]
            yield states.to(self.template.device)


class TokenRunner(ExitStack):
    """Holds the model that ran last, and the temporary files of hidden states."""

    def __init__(self, config: InferenceConfig) -> None:
        super().__init__()
        self.sampling = Sampling(config.mc_dropout, seed=config.seed)
        # Dropout draws its masks for a whole batch, so the batches must always be the same.
        self._batch_size = None if config.mc_dropout else config.batch_size
        self._networks: dict[PretrainedModel, SplitNetwork] = {}
        self.callback(self._networks.clear)
        retain_freed_memory()

    def stream_logits(
        self, model: PretrainedModel, model_index: int, data: TokenData
    ) -> LogitReader:
        """Return a reader that runs `model` as it is read. No other model may run meanwhile."""

        def read_logits(row_counts: Iterable[int]) -> Iterator[Tensor]:
            compute_logits = self._load_network(model, data).compute_logits
            states = _split_rows(self._iterate_states(model, model_index, data), row_counts)
            yield from map(partial(_apply_head, model, compute_logits), states)

        return read_logits

    def store_logits(
        self, model: PretrainedModel, model_index: int, data: TokenData
    ) -> LogitReader:
        """Run the body of `model` on `data`, and return a reader that needs only its head."""
        row_count, stored_count = sum(map(len, data.positions)), 0
        with (
            wrap_resource_errors(f"store the hidden states of {model.name}"),
            track_progress(f"Running model {model_index}", row_count) as report_progress,
        ):
            file = self.enter_context(tempfile.TemporaryFile(prefix="uq-"))  # noqa: SIM115
            for states in self._iterate_states(model, model_index, data):
                file.write(states.cpu().view(torch.uint8).numpy().data)
                report_progress(stored_count := stored_count + len(states))
            file.flush()
        stored = _StoredStates(file, states.new_empty(0, *states.shape[1:]))
        apply_head = partial(_apply_head, model, self._load_network(model, data).compute_logits)
        return lambda row_counts: map(apply_head, stored.read_states(row_counts))

    def _load_network(self, model: PretrainedModel, data: TokenData) -> SplitNetwork:
        if model not in self._networks:
            if self._networks:
                self._networks.clear()
                _release_memory()
            network, longest = model.load_network(), max(data.token_ids, key=len)
            token_ids = pad_sequences([longest[:_PROBE_TOKEN_COUNT]], 0, model.device)
            with _use_inference_settings(model):
                split = split_network(network, token_ids, is_causal=data.is_causal)
                if self.sampling.dropout_pass_count:
                    validate_dropout(
                        model.name, split.body, partial(split.compute_states, token_ids, None)
                    )
            self._networks[model] = split
        return self._networks[model]

    def _iterate_states(
        self, model: PretrainedModel, model_index: int, data: TokenData
    ) -> Iterator[Tensor]:
        """Yield the states of the scored positions in order, of shape (rows, passes, width)."""
        network, budget = self._load_network(model, data), get_token_budget(model.device)
        values_per_token = network.width * self.sampling.member_count
        group_size = min(
            _BATCHES_PER_GROUP * budget, _VALUES_PER_BUDGET_TOKEN * budget // values_per_token
        )
        group_size = max(group_size, (self._batch_size or 1) * data.shape[1])
        indices = np.flatnonzero(list(map(len, data.positions)))
        lengths = np.array(list(map(len, data.token_ids)))
        group_numbers = (lengths[indices].cumsum() - 1) // group_size
        for group in np.split(indices, np.flatnonzero(np.diff(group_numbers)) + 1):
            states: dict[int, Tensor] = {}
            for batch in group_by_length(lengths[group], budget, self._batch_size):
                with _use_inference_settings(model):
                    states |= self._run_batch(
                        network, model.device, model_index, data, group[batch].tolist()
                    )
            yield from map(states.pop, group.tolist())

    def _run_batch(
        self,
        network: SplitNetwork,
        device: str,
        model_index: int,
        data: TokenData,
        indices: list[int],
    ) -> dict[int, Tensor]:
        """Return the states of the sequences at `indices`, of which the first is the longest."""
        sequences = [data.token_ids[index] for index in indices]
        token_ids, mask = pad_sequences(sequences, 0, device), None
        if len(sequences[-1]) < len(sequences[0]):
            mask = pad_sequences(list(map(np.ones_like, sequences)), 0, device)
        positions = [data.positions[index] for index in indices]
        counts = list(map(len, positions))
        selection: Any = np.repeat(np.arange(len(indices)), counts), np.concatenate(positions)
        passes = []
        for member in range(self.sampling.member_count):
            with self.sampling.enable_dropout(network.body, model_index, member, indices[0]):
                passes.append(network.compute_states(token_ids, mask)[selection])
        return dict(zip(indices, torch.stack(passes, dim=1).split(counts), strict=True))


def _release_memory() -> None:
    """Free modules in reference cycles, and return to the system what other threads allocated."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def _use_inference_settings(model: PretrainedModel) -> Iterator[None]:
    with (
        wrap_model_errors(
            f"run {model.name}", "Check that its tokenizer belongs to it, and --dtype."
        ),
        torch.no_grad(),
        use_deterministic_kernels(),
        use_full_precision(model.device),
        TiledOperations() if model.device == "cpu" else nullcontext(),
    ):
        yield


def _apply_head(
    model: PretrainedModel, compute_logits: Callable[[Tensor], Tensor], states: Tensor
) -> Tensor:
    with _use_inference_settings(model):
        members = states.transpose(0, 1)
        return compute_logits(members.flatten(0, 1)).reshape(*members.shape[:2], -1)


def _split_rows(tensors: Iterator[Tensor], row_counts: Iterable[int]) -> Iterator[Tensor]:
    """Yield the rows of `tensors` again, in parts of the positive `row_counts`."""
    pending: list[Tensor] = []
    for row_count in row_counts:
        while sum(map(len, pending)) < row_count:
            pending.append(next(tensors))
        rows = pending[0] if len(pending) == 1 else torch.cat(pending)
        pending = [rows[row_count:]]
        yield rows[:row_count]
