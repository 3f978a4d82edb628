"""The Transformers models of one call, and the source that suits their task."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from uqcli.config.execution import ExecutionConfig
from uqcli.config.inference import InferenceConfig, ModelSourceConfig
from uqcli.config.read import ReadConfig
from uqcli.errors import InputError
from uqcli.inference.classifier_data import load_classifier, prepare_images, prepare_texts
from uqcli.inference.dataset_source import DatasetSource
from uqcli.inference.preparation import get_shared_value
from uqcli.inference.source import ModelSource
from uqcli.inference.token_runner import TokenRunner
from uqcli.inference.token_source import TokenSource
from uqcli.pretrained.files import locate_model
from uqcli.pretrained.library import disable_hub_access, require_packages, silence_libraries
from uqcli.pretrained.model import PretrainedModel, Task
from uqcli.pretrained.names import is_pretrained
from uqcli.pretrained.vocabulary import validate_same_vocabulary
from uqcli.runtime.devices import select_device
from uqcli.sources.read_options import broadcast_option

_UNUSED_OPTIONS: dict[Task, Sequence[str]] = {
    "causal language model": ("tta", "flip", "mask", "multilabel", "classes"),
    "token classifier": ("tta", "flip", "mask", "multilabel", "skip-tokens"),
    "text classifier": ("skip-tokens",),
    "image classifier": ("skip-tokens", "context"),
}


class PretrainedGroup:
    """Models of one task. Classifiers of texts and images are loaded together, others in turn."""

    def __init__(
        self, models: Sequence[PretrainedModel], config: InferenceConfig, stack: ExitStack
    ) -> None:
        self._models, self._task, self._notes = models, models[0].task, list[str]()
        if models[0].has_token_rows:
            self._notes = validate_same_vocabulary(models[0], models[1:])
            self._runner = stack.enter_context(TokenRunner(config))
        else:
            self._classifiers = [load_classifier(model, config.context) for model in models]

    def list_paths(self) -> list[str]:
        """Return every file that may be read."""
        return [str(path) for model in self._models for path in model.files.list_paths()]

    def compute_checksum(self, count: int | None) -> str:
        """Return a checksum of the weight files of the models up to `count`."""
        total = sum(model.files.compute_checksum() for model in self._models[:count])
        return f"{total % (1 << 32):08x}"

    def open_source(self, config: ModelSourceConfig) -> ModelSource:
        """Open the data of `config`."""
        if self._models[0].has_token_rows:
            return TokenSource(self._models, self._runner, config, self._notes)
        if self._models[0].is_multilabel:
            config = replace(
                config,
                read=replace(config.read, multilabel=True),
                dataset=replace(config.dataset, multilabel=True),
            )
        prepare_data = prepare_texts if self._task == "text classifier" else prepare_images
        return DatasetSource(prepare_data(self._classifiers, config.dataset), config)


def open_pretrained_models(
    items: Sequence[Any],
    inference: InferenceConfig,
    read: ReadConfig,
    execution: ExecutionConfig,
    stack: ExitStack,
) -> PretrainedGroup:
    """Locate and validate `items`. Transformers is silent and offline until `stack` closes."""
    first_name = next(filter(is_pretrained, items))
    if (other := next((item for item in items if not is_pretrained(item)), None)) is not None:
        raise InputError(
            f"{first_name} is a Transformers model, but "
            f"{other if isinstance(other, str) else 'the module'} is no directory with a "
            "config.json, no hf:// name and no .gguf file.",
            "Check the path. To compare other kinds of models, save their outputs with uq logits.",
        )
    unsupported_options = {
        "model": inference.model,
        "model-arg": inference.model_arg,
        "normalize": inference.normalize,
        "resize": inference.resize,
        "crop": inference.crop,
        "key": read.keys,
        "axes": read.axes,
        "kind": [kind for kind in read.kinds if kind != "logits"],
        "shift": read.shift,
        "scheduler": execution.scheduler,
    }
    _reject_options(
        [name for name, value in unsupported_options.items() if value],
        first_name,
        "Transformers model",
    )
    require_packages(first_name, "transformers")
    dtypes = broadcast_option(inference.dtype, len(items), "--dtype")
    device = select_device(execution.device)
    if device != "cpu":
        # The caller can then save the random state of the GPU.
        torch.cuda.init()
    stack.enter_context(silence_libraries())
    files = {name: locate_model(name) for name in dict.fromkeys(items)}
    stack.enter_context(disable_hub_access())
    models = [
        PretrainedModel(n, files[n], dtype, device) for n, dtype in zip(items, dtypes, strict=True)
    ]
    _validate_group(models)
    task_options = {
        "tta": inference.tta,
        "flip": inference.flip is not None,
        "mask": "mask" in read.annotations,
        "multilabel": read.multilabel,
        "classes": read.class_names,
        "skip-tokens": inference.skip_tokens,
        "context": inference.context,
    }
    task = models[0].task
    _reject_options(
        [name for name in _UNUSED_OPTIONS[task] if task_options[name]], first_name, task
    )
    return PretrainedGroup(models, inference, stack)


def _reject_options(option_names: Sequence[str], model_name: str, description: str) -> None:
    if option_names:
        article = "an" if description[0] in "aeiou" else "a"
        raise InputError(
            f"--{option_names[0]} does not apply to {model_name}, {article} {description}.",
            "Omit it.",
        )


def _validate_group(models: Sequence[PretrainedModel]) -> None:
    tasks = {model.name: model.task for model in models}
    get_shared_value(tasks, f"tasks ({', '.join(dict.fromkeys(tasks.values()))})")
    get_shared_value({model.name: model.is_multilabel for model in models}, "problem type")
    variants = [
        (model.files.directory.resolve(), model.files.gguf_file, model.dtype) for model in models
    ]
    for index, model in enumerate(models):
        if variants[index] in variants[:index]:
            raise InputError(
                f"The same model is given twice: {model.name}.",
                "Give each once, or compare dtypes, as in --dtype float32 --dtype bfloat16.",
            )
