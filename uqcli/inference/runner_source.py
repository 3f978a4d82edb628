"""The base of the sources in which all models run together on each chunk of inputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from uqcli.config.inference import ModelSourceConfig
from uqcli.config.types import Axes
from uqcli.datasets.dataset import Dataset
from uqcli.errors import InputError
from uqcli.functional.arrays import Array
from uqcli.functional.kinds import SUM_TOLERANCE
from uqcli.inference.loading import Model
from uqcli.inference.preparation import get_shared_class_names, get_shared_value
from uqcli.inference.runner import ModelRunner
from uqcli.inference.source import ModelSource
from uqcli.io.dtypes import get_dtype_name, to_numpy
from uqcli.models.precision import get_parameter_dtype
from uqcli.sources.batch import OutputBatch
from uqcli.sources.files import build_member_arrays
from uqcli.sources.labels import IGNORE_INDEX
from uqcli.sources.metadata import InferenceMetadata
from uqcli.sources.model_outputs import ModelOutputs
from uqcli.sources.normalized import are_log_probabilities
from uqcli.sources.saved import build_model_outputs, validate_class_names
from uqcli.sources.stored_outputs import StoredOutputs
from uqcli.sources.targets import SEGMENTATION_IGNORE_INDEX, validate_label_offset

KIND_SAMPLE_SIZE = 64
_MAX_VALIDATED_BATCH_COUNT = 4


class RunnerSource(ModelSource):
    """Validates all that it can on the first rows, which also give the axes and the kinds."""

    def __init__(self, models: Sequence[Model], inputs: Dataset, config: ModelSourceConfig) -> None:
        super().__init__(config, models[0].name, models[0].device, models[0].kind)
        self.runner = ModelRunner(models, inputs, config.inference)
        default_kinds = ["evidence"] if config.layout == "evidence" else []
        axes, kinds = self._resolve_axes(), config.read.kinds or default_kinds
        self._read_config = replace(config.read, axes=[axes], kinds=kinds)  # type: ignore[arg-type]
        outputs = self.runner.compute_outputs(inputs.select_rows(slice(1)), 0)
        if any(_may_be_normalized(to_numpy(values)) for values in outputs):
            # One row cannot tell probabilities, or their logarithms, from logits.
            row_count = min(KIND_SAMPLE_SIZE, self.runner.max_chunk_size)
            outputs = self.runner.compute_outputs(inputs.select_rows(slice(row_count)), 0)
        self.sample = OutputBatch(self.read_outputs(outputs))
        detected_kinds = [array.kind for model in self.sample.models for array in model.arrays]
        self._read_config = replace(self._read_config, kinds=detected_kinds)

        recorded_names = {model.name: model.class_names for model in models if model.class_names}
        class_count = self.sample.models[0].class_count
        recorded = get_shared_class_names(recorded_names) or ()
        self.class_names = validate_class_names(config.read, class_count, inputs.name) or recorded
        self._validated_batch_count = 0

    def read_outputs(self, outputs: Sequence[Array]) -> list[ModelOutputs]:
        """Interpret each model's array as a saved file would be, with the kinds of the sample."""
        files = [
            [StoredOutputs(f"the output of {model.name}", "", values, "float32", model.kind)]
            for model, values in zip(self.runner.models, outputs, strict=True)
        ]
        names, config = [file.path for (file,) in files], self._read_config
        stored, arrays = build_member_arrays(names, files, config, [False] * len(files))
        return build_model_outputs(stored, arrays, config, self.config.layout)

    def _validate_batch(self, batch: OutputBatch) -> OutputBatch:
        """Return `batch`, after testing the first few for labels with an offset."""
        labels, self._validated_batch_count = batch.labels, self._validated_batch_count + 1
        is_due = self._validated_batch_count <= _MAX_VALIDATED_BATCH_COUNT and not self.class_names
        if is_due and labels is not None and labels.ndim == 1 and self.config.role != "ood":
            validate_label_offset(labels, batch.models[0], self.config.dataset.name)
        return batch

    def _normalize_dense_labels(self, labels: np.ndarray) -> np.ndarray:
        """Drop the channel axis of labels per pixel, and replace their ignore index by -100."""
        model = self.sample.models[0]
        if len(model.row_shape) < 2 or model.is_multilabel or labels.dtype.kind not in "biuf":
            return labels
        if labels.ndim == len(model.row_shape) + 1 and labels.shape[1] == 1 != model.row_shape[1]:
            labels = labels[:, 0]
        if model.class_count < SEGMENTATION_IGNORE_INDEX and "255" not in self.class_names:
            return np.where(labels == SEGMENTATION_IGNORE_INDEX, np.int64(IGNORE_INDEX), labels)
        return labels

    def _describe_inference(self, dataset: Dataset) -> InferenceMetadata:
        models = self.runner.models
        dtypes = [get_dtype_name(get_parameter_dtype(model.network)) for model in models]
        has_dtypes = self.config.inference.dtype or models[0].preprocessor
        sizes = [model.size for model in models if model.size]
        return self._describe_dataset(dataset)._replace(
            compute_dtypes=dtypes if has_dtypes else (),
            model_sizes=sizes if len(sizes) == len(models) else (),
        )

    def _resolve_axes(self) -> Axes:
        models, requested = self.runner.models, self.config.read.axes
        names = (model.name for model in models)
        shapes = dict(zip(names, self.runner.output_shapes, strict=True))
        shape = (1, *(get_shared_value(shapes, f"output shapes, {list(shapes.values())}") or ()))
        if len(shape) > 2 and self.config.inference.tta:
            raise InputError(
                "--tta moves pixels, so it cannot compare outputs that are per pixel.",
                "Use several checkpoints, or --mc-dropout.",
            )
        axes = requested[0] if requested else (*["row"] * (len(shape) - 1), "class")
        is_ambiguous = len(requested) > 1 or (len(shape) > 3 and not requested)
        if is_ambiguous or axes[0] != "row" or "member" in axes or len(axes) != len(shape):
            raise InputError(
                f"Cannot tell the axes of the models' outputs, of shape {shape} for one input.",
                "Give --axes once, for a batch of outputs: row,class,row,row for segmentation.",
            )
        return ("member", *axes)


def _may_be_normalized(outputs: np.ndarray) -> bool:
    return (outputs.min() >= 0 and outputs.max() <= 1 + SUM_TOLERANCE) or are_log_probabilities(
        outputs
    )
