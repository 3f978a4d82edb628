"""`uq ensemble-train` and `uq edl-train` as functions."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Unpack

import torch

from uqcli.api import arguments
from uqcli.config.options import (
    EnsembleOptions,
    EvidentialOptions,
    Factory,
    Interval,
    StrPath,
    validate_option,
    validate_options,
)
from uqcli.config.training import TrainingConfig
from uqcli.config.types import Loss
from uqcli.errors import InputError
from uqcli.io.staging import manage_temporary_files
from uqcli.report.data import ReportSpec
from uqcli.report.writer import ReportWriter
from uqcli.runtime.devices import select_device
from uqcli.runtime.torch_state import isolate_torch_state
from uqcli.training.ensemble import ENSEMBLE_SPEC, train_members
from uqcli.training.evidential import EVIDENTIAL_SPEC, train_evidential
from uqcli.training.session import TEST_METRICS, TrainingResult

_RECIPE_FIELDS = {"epochs": "epoch_count", "outliers": "outlier_ratio"} | {
    name: name
    for name in (
        *("batch_size", "learning_rate", "weight_decay", "warp"),
        *("loss", "evidence", "kl_weight", "anneal_epochs", "prior"),
    )
}


def train_ensemble(
    dataset: Any,
    output_directory: StrPath | bool | None = None,
    *,
    labels: Any = None,
    member_count: int = 5,
    bootstrap: bool = False,
    encoder: Factory | None = None,
    **options: Unpack[EnsembleOptions],
) -> TrainingResult:
    """Train a softmax ensemble, as ``uq ensemble-train`` does.

    Parameters
    ----------
    dataset, labels
        As in `train_evidential_model`.
    output_directory : str, PathLike or True, optional
        Where to save ``member-00.safetensors`` and so on. True names it after the dataset. By
        default, nothing is saved.
    member_count : int, default=5
        The number of networks.
    bootstrap : bool, default=False
        Whether each member is trained on its own resample of the rows.
    encoder : str, callable or torch.nn.Module, optional
        A built-in name, or a factory that gives each member its own initialization. A module is
        copied, so every member starts from its weights.
    **options
        The options of the command, such as `recipe`, `epochs`, `learning_rate`, `seed`,
        `test_dataset`, `resume`, `fail_if` and `device`.

    Returns
    -------
    TrainingResult
        Its ``models`` map inputs of shape (rows, ...) to logits of shape (rows, classes).

    Examples
    --------
    >>> result = train_ensemble("digits", member_count=2, epochs=3)
    >>> len(result.models), result.report.metrics["accuracy"] > 0.9
    (2, True)
    """
    member_count = validate_option("members", member_count, Annotated[int, Interval(1, 10_000)])
    train_models = partial(train_members, member_count=member_count, bootstrap=bootstrap)
    values = {**validate_options(options, EnsembleOptions), "labels": labels, "encoder": encoder}
    return _run_training(ENSEMBLE_SPEC, train_models, dataset, output_directory, values)


def train_evidential_model(
    dataset: Any,
    output_path: StrPath | bool | None = None,
    *,
    labels: Any = None,
    encoder: Factory | None = None,
    loss: Loss | None = None,
    **options: Unpack[EvidentialOptions],
) -> TrainingResult:
    """Train an evidential classifier, as ``uq edl-train`` does.

    Parameters
    ----------
    dataset : str, path, (x, y), DataFrame, torch Dataset or DataLoader
        Inputs of shape (rows, features) or (rows, channels, height, width), with a class per row.
        A torch dataset is read into memory by index. Without a test split or `test_dataset`, a
        fifth of the rows is held out.
    output_path : str, PathLike or True, optional
        The ``.safetensors`` checkpoint. True chooses a free name from the dataset's. By default,
        nothing is saved.
    labels : array or str, optional
        The labels, or the file, tensor or column that holds them.
    encoder : str, callable or torch.nn.Module, optional
        A built-in name, a factory, or a module, which is copied. It maps a batch to features. By
        default, one that suits the data.
    loss : {"belief", "type2", "cross-entropy", "squared", "re-edl"}, optional
        By default, that of the recipe.
    **options
        The options of the command, such as `recipe`, `epochs`, `learning_rate`, `seed`,
        `test_dataset`, `resume`, `overwrite`, `fail_if` and `device`.

    Returns
    -------
    TrainingResult
        ``models[0]`` is an `uqcli.edl.EDLClassifier`.

    Examples
    --------
    >>> from uqcli import load_dataset
    >>> (model,), _, report = train_evidential_model("digits", epochs=3)
    >>> x, _ = load_dataset("digits", limit=4)
    >>> model.cpu().predict(torch.from_numpy(x)).uncertainty.shape
    torch.Size([4])
    """
    values = {**validate_options(options, EvidentialOptions), "labels": labels, "encoder": encoder}
    values["loss"] = validate_option("loss", loss, Loss)
    return _run_training(EVIDENTIAL_SPEC, train_evidential, dataset, output_path, values)


def _run_training(
    spec: ReportSpec,
    train_models: Callable[[TrainingConfig], TrainingResult],
    dataset: Any,
    output: StrPath | bool | None,
    options: arguments.Options,
) -> TrainingResult:
    spec = spec._replace(extra_metrics=TEST_METRICS)
    execution = arguments.build_execution_config(options)
    writer = ReportWriter(spec.command, spec.metric_names, options)
    if execution.scheduler is not None:
        raise InputError("Training runs on one machine.", "Leave out --scheduler.")
    if dataset is None:
        raise InputError("--dataset is missing.", "Give a name or a path, as in --dataset digits.")
    if options.get("resume") and not output:
        raise InputError("--resume needs the output path of the interrupted run.", "Give it.")
    test_dataset = options.get("test_dataset")
    paths = (options.get(name) for name in ("labels", "test_labels", "baseline"))
    config = TrainingConfig(
        dataset=arguments.build_dataset_config(
            dataset, "dataset", options["labels"], options, "train"
        ),
        test_dataset=None
        if test_dataset is None
        else arguments.build_dataset_config(test_dataset, "test_dataset", None, {}),
        test_labels=options.get("test_labels"),
        output_path=bool(output)
        if output is None or isinstance(output, bool)
        else os.fspath(output),
        encoder=options["encoder"],
        encoder_arguments=arguments.get_model_arguments(options),
        recipe_name=options.get("recipe", "default"),
        recipe_changes={
            field: options[n] for n, field in _RECIPE_FIELDS.items() if options.get(n) is not None
        },
        image_size=options.get("resize"),
        seed=options.get("seed", 0),
        resume=options.get("resume", False),
        overwrite=options.get("overwrite", False),
        top_count=options.get("top", 0),
        execution=replace(execution, device=select_device(execution.device)),
        input_paths=[str(path) for path in paths if arguments.is_path(path)],
    )
    if config.execution.device != "cpu":
        # Only then can its random state be saved.
        torch.cuda.init()
    with manage_temporary_files(), isolate_torch_state(execution.thread_count), torch.enable_grad():
        result = train_models(config)
    writer.validate_gates(spec, result.report.data.input)
    writer.finalize_report(result.report)
    return result
