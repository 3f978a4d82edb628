"""Describe the names that users rely on: options, signatures and written keys."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
from safetensors import safe_open
from typer.main import get_command

import uqcli
from uqcli.cli.app import create_application

SAMPLES = Path(__file__).parent.parent / "sample_logits"
TRAINING = "--dataset data.npz --epochs 2 --model-arg width=2 --model-arg dropout=0.1 --top 1"
COMMAND_LINES = [
    "calibrate logits.safetensors -o calibration.json",
    "bi logits.safetensors --floor 1e-9 --fail-if bi.mean>1",
    "divergence logits.safetensors model.npy",
    "score logits.safetensors --calibration calibration.json --classes a,b,c,d,e,f,g,h,i,j",
    "score logits.safetensors --axes row,row,class --labels none --shift 1 --reduce mean",
    "evaluate logits.safetensors --ood fashion.safetensors --reference logits.safetensors "
    "--bootstrap 2 --predictor 0 --scores bi,confidence",
    "region logits.safetensors --contains model.npy --row 3",
    "edl-predict evidence.safetensors --scores all",
    f"edl-train {TRAINING} -o evidential.safetensors",
    f"ensemble-train {TRAINING} --members 2 -o ensemble",
    "bi ensemble/member-00.safetensors --dataset data.npz --tta 2 --mc-dropout 2",
    "logits ensemble/member-00.safetensors --dataset data.npz -o outputs.safetensors",
]


def list_options():
    return {
        name: sorted(
            flag
            for parameter in command.params
            for flag in (*parameter.opts, *parameter.secondary_opts)
            if flag.startswith("-")
        )
        for name, command in get_command(create_application()).commands.items()
    }


def describe_signature(dotted_name):
    """Return `name`, `name=default` and `*` entries, in order."""
    function = uqcli
    for name in dotted_name.split("."):
        function = getattr(function, name)
    entries = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in entries:
            entries.append("*")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        entries.append(parameter.name + default)
    return entries


def list_key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return {prefix.removesuffix(".")}
    return {path for key in value for path in list_key_paths(value[key], f"{prefix}{key}.")}


def list_safetensors_keys(path):
    with safe_open(path, "numpy") as file:
        metadata = {k: json.loads(v) if v[0] == "{" else v for k, v in file.metadata().items()}
        return sorted({*list_key_paths(metadata), *file.keys()})


def list_written_keys(uq, images, labels):
    """Run `COMMAND_LINES` in the working directory, and list the keys of all that they write."""
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)
    np.savez("data.npz", x=images, y=labels)
    keys = {}
    for line in COMMAND_LINES:
        keys[line] = sorted(list_key_paths(uq.get_report(line)))
        if " -o " not in line:
            keys[f"{line} -o rows.npz"] = list(uq.get_rows(line))
    calibration = json.loads(Path("calibration.json").read_text())
    keys["calibration.json"] = sorted(list_key_paths(calibration))
    for path in ("evidential", "ensemble/member-00", "outputs"):
        keys[f"{path}.safetensors"] = list_safetensors_keys(f"{path}.safetensors")
    return keys
