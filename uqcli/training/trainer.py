"""The training loop. It is independent of the loss, and its entire state is named tensors."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uqcli.datasets.augmentation import CROP_SAMPLE_COUNT, crop_images, warp_images
from uqcli.datasets.dataset import Dataset, create_fixed_permutation
from uqcli.errors import InputError
from uqcli.models.preprocessing import convert_to_input_tensor
from uqcli.runtime.threads import retain_freed_memory
from uqcli.runtime.torch_state import use_deterministic_kernels
from uqcli.training.graphs import StepGraph
from uqcli.training.optimizer import Optimizer
from uqcli.training.outliers import generate_outliers
from uqcli.training.schedule import Schedule

# A round is several batches that are gathered and augmented together, to amortize the overhead.
_MAX_ROUND_VALUE_COUNT, _MAX_ROUND_STEP_COUNT = 1 << 22, 32
_MAX_DEVICE_MEMORY_FRACTION = 0.25
_MAX_EASY_ROW_LOSS = 0.02
_DIVERGENCE_CHECK_ROW_COUNT = 512


class DivergedError(InputError):
    """Training diverged, so resuming it is useless."""

    def __init__(self, symptom: str, schedule: Schedule) -> None:
        super().__init__(
            f"Training diverged: {symptom}. No checkpoint was saved.",
            f"Lower the learning rate, as in --lr {schedule.learning_rate / 10:g}.",
        )


class Objective(NamedTuple):
    """The function to minimize."""

    compute_loss: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
    """Maps outputs, labels and the epoch index to the batch loss and each labeled row's loss."""
    compute_logits: Callable[[Tensor], Tensor] = lambda outputs: outputs
    """Maps outputs to the logits of the predictive distribution."""
    outlier_count: int = 0
    """Synthetic outliers that are appended to each batch."""


def _compute_cross_entropy(logits: Tensor, labels: Tensor, epoch: int) -> tuple[Tensor, Tensor]:
    row_losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    return row_losses.mean(), row_losses


CROSS_ENTROPY = Objective(_compute_cross_entropy)


class Trainer:
    """Trains `model` in place. All randomness comes from torch's global generators."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        schedule: Schedule,
        data: Dataset,
        device: str,
        *,
        is_built_in: bool = False,
    ) -> None:
        """If `is_built_in`, the model is known to suit CUDA graphs and bfloat16."""
        self.model, self._objective, self._device = model.to(device), objective, device
        self._schedule = schedule = schedule.resolve_epoch_count(data.row_count)
        self._x, self._labels = data.x, torch.tensor(data.labels, device=device)
        self._optimizer = Optimizer(model, schedule, device)
        self._epoch_step_count = schedule.count_epoch_steps(data.row_count)
        self._row_losses = torch.full((data.row_count,), math.inf, device=device)
        self._pending_indices = torch.empty(0, dtype=torch.long)
        self._loss_sum = torch.zeros((), device=device)
        self._device_x: Tensor | None = None
        self._graph: StepGraph | None = None
        self._uses_bfloat16 = False
        if device != "cpu":
            if 4 * data.x.size < _MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
                self._device_x = convert_to_input_tensor(data.x, device)
            if is_built_in:
                self._graph = StepGraph(self._train_step, device)
                is_supported = torch.cuda.get_device_capability(device) >= (8, 0)
                self._uses_bfloat16 = is_supported and data.has_images
        self.step = 0
        self.step_count = self._epoch_step_count * (schedule.epoch_count or 0)

    @property
    def epoch(self) -> int:
        """The zero-based epoch of the next step."""
        return self.step // self._epoch_step_count

    def iterate_rounds(self) -> Iterator[float]:
        """Train to the end, and yield each round's mean loss, when the state can be saved."""
        retain_freed_memory()
        batch_value_count = self._schedule.batch_size * self._x[0].size
        round_size = min(max(1, _MAX_ROUND_VALUE_COUNT // batch_value_count), _MAX_ROUND_STEP_COUNT)
        self.model.train()
        while self.step < self.step_count:
            indices = self._take_indices(min(round_size, self.step_count - self.step))
            with use_deterministic_kernels():
                loss = self._train_round(indices)
            if not math.isfinite(loss):
                raise DivergedError(f"the loss was {loss} by step {self.step:,}", self._schedule)
            yield loss
        self._check_divergence()

    def get_state(self) -> dict[str, Tensor]:
        """Return everything that the remaining steps depend on, under the snapshot's names."""
        state = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        state |= {"row_losses": self._row_losses, "waiting": self._pending_indices}
        state |= {"step": torch.tensor(self.step), "random": torch.get_rng_state()}
        if self._device != "cpu":
            state["cuda_random"] = torch.cuda.get_rng_state(self._device)
        return state | self._optimizer.state

    def restore_state(self, state: Mapping[str, Tensor]) -> None:
        """Resume from the result of `get_state`, bit for bit on the same type of device."""
        self._pending_indices, self.step = state["waiting"], int(state["step"])
        for name, tensor in self.get_state().items():
            if name != "cuda_random":
                tensor.copy_(state[name].view(tensor.shape))
        torch.set_rng_state(state["random"])
        if self._device != "cpu" and "cuda_random" in state:
            torch.cuda.set_rng_state(state["cuda_random"], self._device)

    def _train_round(self, indices: Tensor) -> float:
        schedule, objective, device_indices = (
            self._schedule,
            self._objective,
            indices.to(self._device),
        )
        if self._device_x is None:
            x = convert_to_input_tensor(self._x[indices.numpy()], self._device)
        else:
            x = self._device_x[device_indices]
        if schedule.warp and x.ndim == 4:
            x = warp_images(x, schedule.warp)
        if schedule.use_random_crops and x.ndim == 4:
            x = crop_images(x, torch.rand(len(x), CROP_SAMPLE_COUNT, device=x.device), flip=True)
        batches = x.split(schedule.batch_size)
        if outlier_count := objective.outlier_count:
            outliers = generate_outliers(x, outlier_count * len(batches)).split(outlier_count)
            batches = tuple(map(torch.cat, zip(batches, outliers, strict=True)))

        self._loss_sum.zero_()
        for inputs in zip(batches, device_indices.split(schedule.batch_size), strict=True):
            learning_rate = schedule.compute_learning_rate(self.step, self.step_count)
            self._optimizer.set_learning_rate(learning_rate)
            if self._graph is None:
                self._train_step(*inputs)
            else:
                self._graph.run_step(self.epoch, *inputs)
            self.step += 1
        return float(self._loss_sum) / len(batches)

    def _train_step(self, batch: Tensor, indices: Tensor) -> None:
        # The cache of cast weights would outlive a captured step.
        autocast = partial(torch.autocast, "cuda", torch.bfloat16, cache_enabled=False)
        with autocast() if self._uses_bfloat16 else nullcontext():
            outputs = self.model(batch)
        labels = self._labels[indices]
        loss, row_losses = self._objective.compute_loss(outputs.float(), labels, self.epoch)
        loss.backward()
        self._optimizer.apply_gradients()
        self._row_losses[indices] = row_losses.detach()
        self._loss_sum += loss.detach()

    @torch.no_grad()
    def _check_divergence(self) -> None:
        """Reject a model that diverged or collapsed although its loss stayed finite."""
        indices = torch.tensor(create_fixed_permutation(len(self._x))[:_DIVERGENCE_CHECK_ROW_COUNT])
        batches = (self._x[batch.numpy()] for batch in indices.split(self._schedule.batch_size))
        self.model.eval()
        outputs = torch.cat(
            [self.model(convert_to_input_tensor(batch, self._device)) for batch in batches]
        )
        logits = self._objective.compute_logits(outputs)
        nll = float(nn.functional.cross_entropy(logits, self._labels[indices]))
        uniform_nll = math.log(logits.shape[1])
        if not nll < 2 * uniform_nll + 1:
            symptom = (
                f"the training NLL is {nll:.3g}, and a uniform prediction has {uniform_nll:.3g}"
            )
            raise DivergedError(symptom, self._schedule)
        if torch.allclose(logits, logits[:1], rtol=0, atol=1e-4):
            raise DivergedError("the model has the same output for every input", self._schedule)

    def _take_indices(self, batch_count: int) -> Tensor:
        queue = self._pending_indices if len(self._pending_indices) else self._sample_pass()
        indices, self._pending_indices = queue.tensor_split(
            [batch_count * self._schedule.batch_size]
        )
        return indices

    def _sample_pass(self) -> Tensor:
        """Shuffle all rows, or sample full batches in which low-loss rows are less frequent."""
        row_count, batch_size = len(self._x), self._schedule.batch_size
        min_probability = self._schedule.easy_row_probability
        if min_probability == 1:
            return torch.randperm(row_count)[: self._epoch_step_count * batch_size]
        probabilities = (self._row_losses.cpu() / _MAX_EASY_ROW_LOSS).clamp(min_probability, 1)
        keys = torch.rand(row_count) / probabilities
        indices = keys.argsort()[: max(1, int((keys < 1).sum()) // batch_size) * batch_size]
        return indices[torch.randperm(len(indices))]
