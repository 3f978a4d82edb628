"""Running models on rows of input, each row read once for all of them."""

import inspect
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from uqcli.config.inference import InferenceConfig
from uqcli.datasets.arrays import TOKENIZER_INPUTS
from uqcli.datasets.dataset import Dataset
from uqcli.edl.classifier import EDLClassifier
from uqcli.errors import InputError
from uqcli.functional.arrays import Array
from uqcli.inference.folding import optimize_for_inference
from uqcli.inference.loading import Model
from uqcli.inference.sampling import Sampling, validate_dropout
from uqcli.io.dtypes import to_numpy
from uqcli.models.encoders import wrap_user_errors
from uqcli.models.external import extract_logits
from uqcli.models.precision import get_input_dtype
from uqcli.models.preprocessing import convert_to_input_tensor
from uqcli.pretrained.preprocessors import InputBatch
from uqcli.runtime.threads import retain_freed_memory
from uqcli.runtime.torch_state import use_deterministic_kernels, use_full_precision

type _Inputs = tuple[Tensor, dict[str, Tensor]]

# Input values per batch: on a CPU, few enough for the layers' outputs to stay in the cache.
_CPU_BATCH_VALUE_COUNT, _GPU_BATCH_VALUE_COUNT = 1 << 18, 1 << 24
_MAX_BATCH_SIZE = 1024
_VALUES_PER_TOKEN = 128
# A chunk is decoded while the previous one runs, and scored at once.
_BATCHES_PER_CHUNK, _CHUNK_OUTPUT_COUNT = 4, 1 << 24


class ModelRunner:
    """Models that are ready for inputs like `sample`. Outputs do not depend on the batch size."""

    def __init__(self, models: Sequence[Model], sample: Dataset, config: InferenceConfig) -> None:
        if config.flip is not None and not config.tta:
            raise InputError("--flip and --no-flip apply only with --tta.", "Add --tta N.")
        if config.tta and not (sample.has_images or sample.is_image_files):
            raise InputError(
                f"--tta augments images, and {sample.name} holds none.", "Use --mc-dropout."
            )
        retain_freed_memory()
        self.sampling = Sampling(config.mc_dropout, config.tta, config.flip, config.seed)
        first_row = sample.select_rows(slice(1))
        self.models = [self._prepare_model(model, first_row) for model in models]
        self.output_shapes = [
            tuple(_run_network(model, _convert_inputs(model, first_row)).shape[1:])
            for model in self.models
        ]
        """Of each model, for one input."""

        output_count = self.sampling.member_count * sum(map(math.prod, self.output_shapes))
        self.max_chunk_size = max(1, _CHUNK_OUTPUT_COUNT // output_count)
        input_count = math.prod(sample.row_shape)
        if any(_takes_token_ids(model, first_row) for model in models):
            input_count *= _VALUES_PER_TOKEN
        budget = _CPU_BATCH_VALUE_COUNT if models[0].device == "cpu" else _GPU_BATCH_VALUE_COUNT
        default_size = max(1, min(budget // input_count, self.max_chunk_size, _MAX_BATCH_SIZE))
        # Dropout draws its masks for a whole batch, so the batches must always be the same.
        self.batch_size = default_size if config.mc_dropout else config.batch_size or default_size
        chunk_size = min(_BATCHES_PER_CHUNK * budget // input_count, self.max_chunk_size)
        self.chunk_size = self.batch_size * max(1, chunk_size // self.batch_size)
        self._requested_batch_size = None if config.mc_dropout else config.batch_size
        if preprocessor := models[0].preprocessor:
            chunk_size = min(preprocessor.chunk_size, self.max_chunk_size)
            self.chunk_size = max(chunk_size, self._requested_batch_size or 1)

    def compute_outputs(self, rows: Dataset, first_row: int) -> list[Array]:
        """Return each model's (members, rows, ...) outputs. `rows` start at index `first_row`.

        They are tensors on a CUDA device, and otherwise NumPy arrays.
        """
        outputs = [self._run_model(index, rows, first_row) for index in range(len(self.models))]
        # Reading a result waits for the device, so all models are started first.
        for model, values in zip(self.models, outputs, strict=True):
            if not values.max() < math.inf:
                row = first_row + int((~(values < math.inf)).nonzero()[0, 1])
                raise InputError(
                    f"{model.name} gives NaN or +inf for row {row} of {rows.name}.",
                    "Check its weights, that row, --normalize and --dtype.",
                )
        return [values if values.is_cuda else to_numpy(values) for values in outputs]

    def _run_model(self, model_index: int, rows: Dataset, first_row: int) -> Tensor:
        model, sampling, outputs = self.models[model_index], self.sampling, torch.empty(0)
        with wrap_user_errors(f"{model.name} failed from row {first_row} on"):
            for batch, x, named_inputs in self._iterate_batches(model, rows):
                row = first_row + int(batch.start if isinstance(batch, slice) else batch[0])
                for member in range(sampling.member_count):
                    view_index = member // (sampling.dropout_pass_count or 1)
                    view = sampling.create_view(x, view_index, row)
                    with sampling.enable_dropout(model.network, model_index, member, row):
                        values = _run_network(model, (view, named_inputs))
                    if not outputs.numel():
                        shape = (sampling.member_count, rows.row_count, *values.shape[1:])
                        outputs = values.new_empty(shape)
                    outputs[member, batch] = values
        return outputs

    def _iterate_batches(self, model: Model, rows: Dataset) -> Iterator[InputBatch]:
        if model.preprocessor:
            yield from model.preprocessor.iterate_batches(rows.x, self._requested_batch_size)
            return
        for start in range(0, rows.row_count, self.batch_size):
            batch = slice(start, start + self.batch_size)
            yield InputBatch(batch, *_convert_inputs(model, rows.select_rows(batch)))

    def _prepare_model(self, model: Model, first_row: Dataset) -> Model:
        # Two rows, since a single row can be viewed in ways that a batch cannot.
        inputs = _convert_inputs(model, first_row.select_rows(np.zeros(2, int)))
        network = optimize_for_inference(model.network, partial(_run_network, model, inputs))
        model = model._replace(network=network)
        if self.sampling.dropout_pass_count:
            validate_dropout(model.name, network, partial(_run_network, model, inputs))
        return model


def _takes_token_ids(model: Model, rows: Dataset) -> bool:
    if rows.x.ndim != 2 or "int" not in str(rows.x.dtype):
        return False
    return any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.network.modules())


def _convert_inputs(model: Model, rows: Dataset) -> _Inputs:
    """Stored arrays become float32 or token ids. The tensors of a loader keep their values."""
    if model.preprocessor:
        with wrap_user_errors(f"{model.name} cannot preprocess {rows.name}"):
            _, x, named_inputs = next(model.preprocessor.iterate_batches(rows.x, rows.row_count))
        return x, named_inputs
    network, dtype = model.network, get_input_dtype(model.network)

    def move_values(values: np.ndarray | Tensor) -> Tensor:
        tensor = values if torch.is_tensor(values) else torch.from_numpy(values.astype(np.int64))
        return tensor.to(model.device, dtype if tensor.is_floating_point() else None)

    is_converted = torch.is_tensor(rows.x) or _takes_token_ids(model, rows)
    x = move_values(rows.x if is_converted else convert_to_input_tensor(rows.x, model.device))
    names = (name for name in rows.named_inputs if _takes_argument(network, name))
    return x, {name: move_values(rows.named_inputs[name]) for name in names}


def _takes_argument(network: nn.Module, name: str) -> bool:
    # `DataParallel` and `torch.compile` wrap a module in one that takes any argument.
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _takes_argument(network.module, name)
    if (compiled := getattr(network, "_orig_mod", None)) is not None:
        return _takes_argument(compiled, name)
    if isinstance(network, EDLClassifier):
        return _takes_argument(network.encoder, name)
    parameters = inspect.signature(network.forward).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return takes_any or name in (*TOKENIZER_INPUTS, *parameters)


def _run_network(model: Model, inputs: _Inputs, network: nn.Module | None = None) -> Tensor:
    """Return float32 outputs with a class axis, from `network` if given, else from the model's."""
    (x, named_inputs), network = inputs, model.network if network is None else network
    with (
        wrap_user_errors(f"{model.name} failed on inputs of shape {tuple(x.shape[1:])}"),
        torch.no_grad(),
        use_deterministic_kernels(),
        use_full_precision(model.device),
    ):
        # A copy, since the model may change its input in place.
        outputs = extract_logits(network(x.clone(), **named_inputs)).float()
        if outputs.shape[:1] != x.shape[:1] and outputs.numel() and len(x) == 1:
            # A model that ends in `squeeze` loses the axis of a single row.
            outputs = outputs[None]
        if outputs.shape[:1] != x.shape[:1] or not outputs.numel():
            raise ValueError(f"{len(x)} rows gave an output of shape {tuple(outputs.shape)}")
    outputs = outputs / model.prior if model.prior else outputs
    return outputs[:, None] if outputs.ndim == 1 else outputs
