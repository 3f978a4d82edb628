"""`uq logits` as a function."""

import os
from typing import Any, Unpack, cast

import numpy as np

from uqcli.api.arguments import convert_outputs
from uqcli.api.inputs import InputOpener
from uqcli.config.options import LogitsOptions, StrPath, validate_options
from uqcli.errors import InputError
from uqcli.io.atomic import validate_output_path
from uqcli.io.output_writer import validate_output_extension
from uqcli.report.data import ReportData, ReportSpec
from uqcli.report.report import Report
from uqcli.report.serialization import serialize_input
lazy from uqcli.inference.saving import save_outputs
lazy from uqcli.inference.source import ModelSource


def save_logits(
    models: Any,
    dataset: Any,
    output_path: StrPath,
    *,
    labels: Any = None,
    **options: Unpack[LogitsOptions],
) -> Report:
    """Run models on a dataset, and save their outputs for the other functions and commands.

    Parameters
    ----------
    models : path, torch.nn.Module, or a list of them
        One per member.
    dataset, labels
        As in `score`.
    output_path : str or PathLike
        A ``.safetensors``, ``.npz`` or ``.npy`` file, for float32 outputs of shape (members, rows,
        classes). A single member has no axis of its own.
    **options
        The options of ``uq logits``, such as `model`, `normalize`, `mc_dropout` and `overwrite`.

    Returns
    -------
    Report
        Given labels, ``metrics["member_accuracy"]`` is a list with a value per member.

    Examples
    --------
    >>> import tempfile, torch
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     data = torch.eye(3) - 2, torch.arange(3)
    ...     save_logits(torch.nn.Identity(), data, f"{directory}/logits.npz").metrics
    {'member_accuracy': [1.0]}
    """
    options, path = validate_options(options, LogitsOptions), os.fspath(output_path)
    if dataset is None:
        raise InputError("--dataset is missing.", "Give a name or a path, as in --dataset digits.")
    validate_output_extension(path)
    with InputOpener(dataset, labels, options) as opener:
        opener.add_paths(items := convert_outputs(models, "models"))
        source = cast(ModelSource, opener.open_source(items, "model"))
        validate_output_path(path, opener.paths, overwrite=options.get("overwrite", False))
        entries, accuracies, notes = save_outputs(source, path, serialize_input(source))
    # The views and passes of one checkpoint share a line.
    means = np.reshape(accuracies, (len(items), -1)).mean(axis=1).tolist() if accuracies else []
    records = [
        {"accuracy": mean, "model": name}
        for mean, name in zip(means, entries["files"], strict=False)
    ]
    data = ReportData(
        ReportSpec("logits", "Model outputs"),
        entries,
        {"member_accuracy": accuracies} if accuracies else {},
        notes=[f"Saved: {path}", *notes],
        extra_keys={"output": path},
        tables={"Accuracy": records},
    )
    return Report(data)
