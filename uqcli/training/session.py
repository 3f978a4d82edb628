"""The steps that both trainers take, from opening the data to the report on the test rows."""

import logging
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from uqcli._version import __version__
from uqcli.analysis.config import ScoringConfig
from uqcli.analysis.plan import AnalysisPlan
from uqcli.config.inference import ModelSourceConfig
from uqcli.config.training import TrainingConfig
from uqcli.datasets.dataset import Dataset
from uqcli.datasets.geometry import Geometry, create_square_geometry
from uqcli.datasets.training import (
    TrainingData,
    compute_data_checksum,
    describe_training_data,
    open_training_data,
)
from uqcli.edl.checkpoint import attach_spec
from uqcli.engine.scoring import compute_scores
from uqcli.errors import format_count, format_list
from uqcli.inference.dataset_source import DatasetSource
from uqcli.inference.loading import create_model
from uqcli.inference.preparation import PreparedData
from uqcli.metrics import quality
from uqcli.models.checkpoint import ModelSpec, save_checkpoint
from uqcli.models.encoders import EncoderSpec, parse_encoder, wrap_user_errors
from uqcli.models.networks import select_default_encoder
from uqcli.report.report import Report
from uqcli.runtime.progress import track_progress
from uqcli.scores.request import ScoreRequest
from uqcli.sources.source import OutputSource
from uqcli.training.snapshots import Snapshots
from uqcli.training.trainer import Trainer

TEST_METRICS = ("accuracy", "nll", "ece")
_LOG_INTERVAL_SECONDS = 10
_logger = logging.getLogger(__name__)


class TrainingResult(NamedTuple):
    """The result of `train_ensemble` and `train_evidential_model`.

    Attributes
    ----------
    models : list of torch.nn.Module
        In eval mode, on the training device. They standardize their input themselves, and the
        scoring functions take them in place of checkpoints.
    checkpoint_paths : list of str
        One per model, or none if no output path was given.
    report : Report
        Metrics on the test rows, and the gates.
    """

    models: list[nn.Module]
    checkpoint_paths: list[str]
    report: Report


def open_data(config: TrainingConfig) -> TrainingData:
    """Open the training rows and the test rows."""
    geometry = create_square_geometry(config.image_size) if config.image_size else Geometry()
    return open_training_data(config.dataset, config.test_dataset, config.test_labels, geometry)


def select_encoder(
    config: TrainingConfig, recipe_encoder: str | None, rows: Dataset
) -> EncoderSpec:
    """Return the user's encoder, or else the recipe's, or else one that suits the data."""
    default = recipe_encoder or select_default_encoder(rows.row_shape)
    return parse_encoder(
        default if config.encoder is None else config.encoder, config.encoder_arguments
    )


def get_file_stem(rows: Dataset) -> str:
    """Return the dataset's name, as the start of a file name."""
    return rows.base_name.lstrip(".").partition(".")[0] or "data"


def build_record(
    config: TrainingConfig, settings: Mapping[str, Any], encoder: EncoderSpec, rows: Dataset
) -> dict[str, Any]:
    """Return what a checkpoint stores about its run. The recipe tells any two runs apart."""
    recipe = {"name": config.recipe_name, **settings, "seed": config.seed, "encoder": encoder.name}
    recipe |= {"model_arg": encoder.arguments, "data_checksum": compute_data_checksum(rows)}
    record = {
        "recipe": recipe,
        "dataset": rows.base_name,
        "rows": rows.row_count,
        "uq": __version__,
    }
    return record | describe_training_data(rows)


def run_trainer(
    trainer: Trainer,
    spec: ModelSpec,
    record: Mapping[str, Any],
    snapshots: Snapshots | None,
    title: str,
) -> nn.Module:
    """Train to the end and return the model. With `snapshots`, also save its checkpoint."""
    epoch_count, log_time = record["recipe"]["epochs"], time.monotonic() + _LOG_INTERVAL_SECONDS
    with snapshots.track_run(trainer) if snapshots else nullcontext():
        try:
            with (
                track_progress(title, trainer.step_count) as report_progress,
                wrap_user_errors("Training failed"),
            ):
                for loss in trainer.iterate_rounds():
                    if snapshots:
                        snapshots.save_if_due(trainer)
                    epoch = min(trainer.epoch + 1, epoch_count)
                    status = f"{title}: epoch {epoch} of {epoch_count}, loss {loss:.4f}"
                    report_progress(trainer.step, status)
                    # A job's log has no progress bar, and some systems stop a silent job.
                    if time.monotonic() >= log_time and not sys.stderr.isatty():
                        _logger.info(status)
                        log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
        except KeyboardInterrupt, SystemExit:
            if snapshots:
                _logger.warning("Interrupted: To continue, run the same command with --resume.")
            raise
        if snapshots:
            save_checkpoint(snapshots.output_path, trainer.model, spec, record)
    training_record = {**record, "preprocessing": spec.preprocessing.to_dict()}
    return attach_spec(trainer.model, spec._replace(training_record=training_record))


def report_training(
    plan_analysis: Callable[[OutputSource, ScoringConfig], AnalysisPlan],
    networks: Sequence[nn.Module],
    paths: Sequence[str],
    data: TrainingData,
    record: Mapping[str, Any],
    config: TrainingConfig,
) -> TrainingResult:
    """Score `networks` on the test rows, and describe what was trained."""
    names = paths or [f"model {index}" for index in range(len(networks))]
    device, (train, test) = config.execution.device, data
    models = [create_model(name, net, device) for name, net in zip(names, networks, strict=True)]
    dataset = replace(config.dataset, is_split_explicit=False)
    source_config = ModelSourceConfig(dataset=dataset, execution=config.execution)
    source = DatasetSource(PreparedData(models, test), source_config).materialize_outputs()
    plan = plan_analysis(source, ScoringConfig(top_count=config.top_count))
    report = plan.build_report(plan)
    request = ScoreRequest(
        settings=plan.request.settings, column_names=quality.list_required_columns()
    )
    metrics = quality.compute_prediction_metrics(compute_scores(source, request).columns)

    recipe, parameter_count = record["recipe"], sum(p.numel() for p in networks[0].parameters())
    label_text = f", from the column {train.label_column}" if train.label_column else ""
    notes = [
        f"Classes{label_text}: {format_list(train.class_names)}",
        *([f"Features: {format_list(train.feature_names)}"] if train.feature_names else []),
        f"Trained {format_count(parameter_count, 'parameter')} on "
        f"{format_count(record['rows'], 'row')} for {format_count(recipe['epochs'], 'epoch')}, "
        f"with the {recipe['name']} recipe.",
    ]
    is_ensemble = plan.spec.command == "ensemble-train"
    saved = {"checkpoints": paths} if is_ensemble else {"checkpoint": next(iter(paths), None)}
    summary = {key: value for key, value in record.items() if key != "training_rows"}
    report.data = report.data._replace(
        metrics={name: metrics[name] for name in TEST_METRICS} | dict(report.data.metrics),
        notes=[*report.data.notes, *notes],
        extra_keys={**saved, "training": summary | {"parameters": parameter_count}},
    )
    return TrainingResult(list(networks), list(paths), report)
