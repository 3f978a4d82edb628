"""Training a softmax ensemble."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from uqcli.analysis.plan import plan_scoring
from uqcli.analysis.scores import BI_SPEC, run_scoring
from uqcli.config.training import TrainingConfig
from uqcli.datasets.dataset import Dataset
from uqcli.datasets.training import split_validation_set
from uqcli.edl.checkpoint import attach_spec
from uqcli.errors import InputError, format_reason
from uqcli.inference.sampling import derive_seed
from uqcli.io.atomic import write_atomically
from uqcli.models.checkpoint import create_network, open_checkpoint
from uqcli.runtime.torch_state import seed_generators
from uqcli.training import session
from uqcli.training.snapshots import SNAPSHOT_SUFFIX, Snapshots, find_config_mismatch
from uqcli.training.softmax_recipes import SOFTMAX_RECIPES
from uqcli.training.trainer import CROSS_ENTROPY, Trainer

ENSEMBLE_SPEC = BI_SPEC._replace(
    command="ensemble-train",
    title="Softmax ensemble, on its test rows",
    top_title="Most uncertain test rows",
)


def train_members(
    config: TrainingConfig, member_count: int, *, bootstrap: bool
) -> session.TrainingResult:
    """Train and save each member, and report on the test rows."""
    recipe, device = SOFTMAX_RECIPES[config.recipe_name], config.execution.device
    data = session.open_data(config)
    validation, train = split_validation_set(data.train, recipe.validation_fraction)
    schedule = recipe.schedule._replace(**config.recipe_changes).resolve_epoch_count(
        train.row_count
    )
    encoder = session.select_encoder(config, recipe.encoder, train)
    create_member = partial(create_network, encoder, {"bias": True}, train, standardize=True)
    (first_network, first_spec), (second_network, _) = create_member(), create_member()
    first_spec.preprocessing.validate_dataset(data.test, f"A model of {train.name}")
    if {*first_network.parameters()} & {*second_network.parameters()}:
        raise InputError(
            f"{encoder.name} returned the same layers twice, so the members would share them.",
            "Have it build a new model on each call.",
        )
    del first_network, second_network
    record = session.build_record(
        config, {**schedule.to_dict(), "bootstrap": bootstrap}, encoder, train
    )

    def train_member(index: int, path: str | None, record: Mapping[str, Any]) -> nn.Module:
        if path is not None and Path(path).exists():
            network, spec = open_checkpoint(path, encoder)
            if error := find_config_mismatch(
                path, spec.training_record["recipe"], record["recipe"]
            ):
                raise error
            return attach_spec(network, spec)
        seed_generators(derive_seed(config.seed, index), device)
        (network, spec), rows = create_member(), train
        if bootstrap:
            rows = train.select_rows(torch.randint(train.row_count, (train.row_count,)).numpy())
        trainer = Trainer(
            network, CROSS_ENTROPY, schedule, rows, device, is_built_in=encoder.is_built_in
        )
        snapshots = None
        if path is not None:
            snapshots = Snapshots(record["recipe"], path, "", Path(path + SNAPSHOT_SUFFIX).exists())
        return session.run_trainer(
            trainer, spec, record, snapshots, f"Member {index + 1} of {member_count}"
        )

    directory = (
        f"{session.get_file_stem(train)}-ensemble"
        if config.output_path is True
        else config.output_path
    )
    paths = (
        _prepare_directory(directory, member_count, config.resume, validation) if directory else []
    )
    models = []
    for index in range(member_count):
        member_record = record | {"recipe": record["recipe"] | {"member": index}}
        models.append(train_member(index, paths[index] if paths else None, member_record))
        if directory and validation.row_count:
            _save_validation_set(Path(directory, "validation.npz"), validation)
    plan_analysis = partial(plan_scoring, ENSEMBLE_SPEC, build_report=run_scoring)
    return session.report_training(plan_analysis, models, paths, data, record, config)


def _prepare_directory(
    directory: str, member_count: int, resume: bool, validation: Dataset
) -> list[str]:
    """Return the members' paths. An earlier ensemble is never replaced, nor mixed with this one."""
    has_members = any(Path(directory).glob("member-*.safetensors*"))
    validation_path = Path(directory, "validation.npz")
    if has_members and not resume:
        raise InputError(
            f"{directory} already holds members.",
            "Pass --resume to continue that ensemble or to add to it, or choose another -o.",
        )
    if resume and not has_members:
        raise InputError(
            f"{directory} holds no run to resume.", "Give the same -o, or omit --resume."
        )
    if validation.row_count and validation_path.exists(follow_symlinks=False) and not resume:
        raise InputError(f"{validation_path} exists, and would be replaced.", "Choose another -o.")
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {directory}: {format_reason(error)}.", "Choose another -o."
        ) from None
    return [
        os.path.join(directory, f"member-{index:02}.safetensors") for index in range(member_count)
    ]


def _save_validation_set(path: Path, rows: Dataset) -> None:
    if not path.exists(follow_symlinks=False):
        with write_atomically(str(path)) as temporary_path, open(temporary_path, "wb") as file:
            np.savez(file, x=rows.x, y=np.array(rows.class_names)[rows.labels])
