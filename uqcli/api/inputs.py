"""Opening the sources of one call, whether they are saved outputs or models on a dataset."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from uqcli.api import arguments
from uqcli.config.options import InferenceOptions, to_list
from uqcli.config.types import DISABLED, InputLayout
from uqcli.errors import InputError
from uqcli.io.staging import manage_temporary_files
from uqcli.pretrained.names import is_pretrained
from uqcli.sources.opening import open_array_source
from uqcli.sources.read_options import derive_secondary_config
from uqcli.sources.shards import expand_path
from uqcli.sources.source import OutputSource
lazy from uqcli.config.inference import ModelSourceConfig
lazy from uqcli.inference.dataset_source import DatasetSource
lazy from uqcli.inference.loading import compute_weights_checksum, load_models
lazy from uqcli.inference.opening import open_model_source
lazy from uqcli.inference.pretrained import open_pretrained_models
lazy from uqcli.inference.source import ModelSource
lazy from uqcli.pretrained.files import ModelFiles
lazy from uqcli.runtime.torch_state import isolate_torch_state


class InputOpener(ExitStack):
    """Holds temporary files and loaded models, and restores torch's state on exit."""

    def __init__(self, dataset: Any, labels: Any, options: arguments.Options) -> None:
        super().__init__()
        self._dataset, self._labels, self._options = dataset, labels, options
        self._read_config = arguments.build_read_config(labels, options)
        self._execution = arguments.build_execution_config(options)
        self._open_models: Callable[[ModelSourceConfig], ModelSource]
        self._weights_checksum: str | None = None
        self._feature_names: Sequence[str] = ()
        self.paths: list[str] = []
        """Every file that is known to be read."""
        self.add_paths(
            [labels, *(options.get(n) for n in ("ids", "mask", "baseline", "calibration"))]
        )
        self.add_paths([str(name).rpartition(":")[0] for name in to_list(options.get("model"))])
        self.enter_context(manage_temporary_files())

    def add_paths(self, values: Sequence[Any]) -> None:
        """Record the files that any of `values` names."""
        names = (str(value) for value in values if arguments.is_path(value))
        self.paths += [path for name in names for path in expand_path(name)]

    def open_source(
        self,
        items: Sequence[Any],
        layout: InputLayout,
        *,
        with_checksum: bool = False,
        allow_top_class: bool = False,
    ) -> OutputSource:
        """Open the result of `convert_outputs`."""
        if self._dataset is not None:
            compute_checksum = self._load_models(items)
            if with_checksum:
                # A calibration applies to the first model only.
                count = {"sides": 1, "model and candidate": -1}.get(layout)
                self._weights_checksum = compute_checksum(count)
            return self._open_model_source(
                self._dataset, "input", self._labels, self._read_config, layout
            )
        if any(map(arguments.is_module, items)):
            raise InputError(
                "A module needs data to run on.", "Pass --dataset, such as a DataLoader."
            )
        if name := next(filter(_is_model_name, items), None):
            raise InputError(
                f"{name} is a model, and needs data to run on.",
                "Give a text, a table or images as --dataset.",
            )
        for name in (*InferenceOptions.__annotations__, "split", "limit"):
            if name in self._options:
                raise InputError(
                    f"--{name.replace('_', '-')} applies only with --dataset.",
                    "Add --dataset if the files are checkpoints, or leave it out.",
                )
        return open_array_source(
            items, self._read_config, self._execution, layout, allow_top_class=allow_top_class
        )

    def open_secondary_source(
        self, source: OutputSource, data: Any, role: Literal["ood", "reference"]
    ) -> OutputSource:
        """Open other outputs of the model of `source` or, for models, another dataset."""
        config = derive_secondary_config(self._read_config)
        if role == "ood" and len(source.metadata.row_index.shape) == 1:
            # Out-of-distribution rows are often all labeled -100, which marks no padding here.
            config = replace(config, annotations={**config.annotations, "labels": DISABLED})
        if self._dataset is None:
            items = arguments.convert_outputs(data, role)
            return open_array_source(
                items,
                config,
                self._execution,
                "model",
                allow_top_class=source.metadata.is_top_class,
            )
        if isinstance(data, list) and all(map(_is_path_or_loader, data)):
            if len(data) != 1:
                raise InputError(f"--{role} is given {len(data)} times.", "Give one dataset.")
            (data,) = data
        return self._open_model_source(data, role, None, config, "model")

    def _load_models(self, items: Sequence[Any]) -> Callable[[int | None], str]:
        """Return a function from a count of leading models to the checksum of their weights."""
        modules, execution = list(filter(arguments.is_module, items)), self._execution
        if not all(isinstance(item, str) or arguments.is_module(item) for item in items):
            raise InputError(
                "With --dataset, give checkpoints or modules.", "For outputs, omit it."
            )
        if execution.scheduler is not None and (modules or not arguments.is_path(self._dataset)):
            raise InputError("--scheduler needs the paths of checkpoints and data.", "Omit it.")
        self.enter_context(isolate_torch_state(execution.thread_count, modules))
        # With a cluster, only the first rows run here.
        device = execution.device if execution.scheduler is None else "cpu"
        inference = arguments.build_inference_config(self._options)
        if any(map(is_pretrained, items)):
            group = open_pretrained_models(items, inference, self._read_config, execution, self)
            self.paths += group.list_paths()
            self._open_models, compute_checksum = group.open_source, group.compute_checksum
        else:
            models = load_models(items, inference, self._read_config.keys, device)
            self._open_models = partial(open_model_source, models)
            compute_checksum = partial(compute_weights_checksum, models)
        # Loading may have initialized CUDA, whose random state can only now be saved.
        self.enter_context(isolate_torch_state(None))
        return compute_checksum

    def _open_model_source(
        self, data: Any, role: Any, labels: Any, read_config: Any, layout: InputLayout
    ) -> OutputSource:
        name = "dataset" if role == "input" else role
        dataset = arguments.build_dataset_config(data, name, labels, self._options)
        config = ModelSourceConfig(
            dataset=replace(dataset, columns=dataset.columns or self._feature_names),
            inference=arguments.build_inference_config(self._options),
            read=read_config,
            execution=self._execution,
            layout=layout,
            role=role,
            weights_checksum=self._weights_checksum,
        )
        source = self._open_models(config)
        if role == "input" and isinstance(source, DatasetSource):
            # Other tables may have the same features in another order.
            self._feature_names = source.dataset.feature_names
        self.paths += source.metadata.inference.dataset_files if source.metadata.inference else ()
        return source


def _is_model_name(item: Any) -> bool:
    """A directory of saved outputs may have a config.json too, but has no weights."""
    if not is_pretrained(item):
        return False
    return not os.path.isdir(item) or bool(ModelFiles(Path(item)).list_weights())


def _is_path_or_loader(item: Any) -> bool:
    return arguments.is_path(item) or hasattr(item, "batch_sampler")
