"""The options that several commands share, by the keyword of the Python function.

Defaults and valid ranges are the library's, so an option that is not given is None.
"""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import typer

from uqcli.config import types

type Parameter = tuple[Any, Any]
type OptionGroup = Mapping[str, Parameter]


def define_option(
    flags: str,
    kind: Any,
    metavar: str | None,
    panel: str,
    text: str,
    default: Any = None,
    **settings: Any,
) -> Parameter:
    """Return an option's type and its Typer declaration. A `default` of `...` makes it required."""
    option = typer.Option(
        default,
        *flags.split(),
        metavar=metavar,
        help=text,
        rich_help_panel=panel,
        case_sensitive=False,
        **settings,
    )
    return kind | None, option


def define_argument(kind: Any, metavar: str, text: str) -> Parameter:
    """Return a required positional argument."""
    return kind, typer.Argument(metavar=metavar, help=text)


def define_options(panel: str, *rows: tuple[str, Any, str | None, str]) -> dict[str, Parameter]:
    """Return options from their flags, type, metavar and help, keyed by their first flag."""
    return {
        flags.split()[0].partition("/")[0][2:].replace("-", "_"): define_option(
            flags, kind, metavar, panel, text
        )
        for flags, kind, metavar, text in rows
    }


FILES = {
    "outputs": define_argument(
        list[str],
        "FILE...",
        "Saved outputs: tensors, tables, a directory of shards, or - for standard input. An "
        "ensemble is one file of shape (members, rows, classes), or one file per member. With "
        "--dataset: checkpoints, Transformers directories, hf://ORG/NAME or .gguf files.",
    )
}
SCORES = define_options(
    "Scores",
    ("--scores", list[str], "A,B", "Any of bi, vacuity, confidence, margin, entropy, "
     "expected_entropy, mutual_information, disagreement, energy, dissonance, or all."),
)  # fmt: skip
PREDICTOR = define_options(
    "Scores", ("--predictor", int, "N", "Let member N predict, not the ensemble.")
)
CALIBRATION = define_options(
    "Scores", ("--calibration", str, "FILE", "Apply the result of uq calibrate.")
)
TENSOR = define_options(
    "Input",
    (
        "--key",
        list[str],
        "NAME",
        "The tensor or list column to read. In a checkpoint: the weights.",
    ),
    ("--axes", list[str], "WORDS", "One word per axis, such as row,member,class."),
) | {
    "kind": define_option(
        "--kind",
        list[str],
        "KIND",
        "Input",
        "logits (also for log-probabilities), probs, evidence or alpha. Default: inferred.",
        autocompletion=lambda: get_args(types.Kind),
    )
}
DECODING = define_options(
    "Input",
    ("--floor", float, "EPS", "Raise every probability below EPS to EPS."),
    (
        "--combine",
        types.Combine,
        "WHAT",
        "An ensemble averages logits (default), probs or evidence.",
    ),
    ("--multilabel", bool, None, "Read each column as a binary model of its own."),
)
ROWS = define_options(
    "Rows",
    ("--ids", str, "FILE|NAME", "Names for the rows: a file, a tensor or a column."),
    ("--classes", str, "A,B", "Names for the classes, in the order of the outputs."),
    ("--mask", str, "FILE|NAME", "1 for a row to score, 0 to leave it out."),
    ("--shift", int, "N", "Pair each token with the label N later."),
    ("--reduce", types.Reduce, "HOW", "One score per sequence or image: mean, max or sum."),
)
DATA = define_options(
    "Data",
    (
        "--dataset",
        str,
        "NAME|PATH",
        "mnist, cifar10, digits and others, or arrays, images, a table or a text.",
    ),
    ("--split", types.Split, "SPLIT", "train or test. Default: train for training, else test."),
    ("--limit", int, "N", "Use at most N rows, windows or texts."),
    ("--data-dir", str, "DIR", "Where named datasets are. Default: $UQ_DATA_DIR or ~/.cache/uq."),
    ("--labels", str, "FILE|NAME", "A file of labels, their tensor or column, or none."),
    ("--columns", list[str], "NAMES", "A table's classes, features or text: 'a,b,logit_*'."),
)
_FACTORY = define_options(
    "Model",
    ("--model-arg", list[str], "KEY=VALUE", "An argument of the factory. Repeatable."),
    ("--batch-size", int, "N", "Rows per batch."),
)
MODEL = (
    define_options(
        "Model",
        (
            "--model --encoder",
            list[str],
            "NAME",
            "resnet20, 32, 44 or 56, or MODULE:FACTORY or FILE.py:FACTORY.",
        ),
        (
            "--normalize",
            list[str],
            "HOW",
            "As in training: none, mnist, cifar10, imagenet or MEANS/STDS.",
        ),
        ("--resize", str, "SIZE", "Scale images to this shorter side, or to HxW."),
        ("--crop", str, "SIZE", "Then keep their center."),
        (
            "--interpolation",
            types.Interpolation,
            "HOW",
            "Of --resize: bilinear (default) or bicubic.",
        ),
        ("--mc-dropout", int, "N", "Make N members of each model, by Monte Carlo dropout."),
        ("--tta", int, "N", "Make N members of each model, by test-time augmentation."),
        ("--flip/--no-flip", bool, None, "Whether --tta mirrors too. Default: only color images."),
        ("--seed", int, "N", "Of --mc-dropout and --tta. Default: 0."),
        ("--dtype", list[str], "DTYPE", "Compute in float32, bfloat16 or float16."),
        ("--context", int, "N", "Tokens per window or text. Default: 512."),
        ("--skip-tokens", int, "N", "Use the first N positions of each window as context only."),
    )
    | _FACTORY
)
JSON = define_options("Output", ("--json", bool, None, "Print the report as JSON."))
OVERWRITE = define_options("Output", ("--overwrite", bool, None, "Let -o replace a checkpoint."))
PLOT = define_options("Output", ("--plot", str, "FILE", "Draw the figure, as .png, .svg or .pdf."))
FORMAT = JSON | define_options(
    "Output",
    (
        "--format",
        Literal["table", "json", "markdown"],
        "FORMAT",
        "table (default), json or markdown.",
    ),
)
OUTPUT = (
    JSON
    | define_options(
        "Output",
        (
            "--format",
            types.ReportFormat,
            "FORMAT",
            "table (default), json, markdown; per row: csv, jsonl.",
        ),
        (
            "--output -o",
            str,
            "FILE",
            "Save per-row results: .csv, .jsonl, .parquet, .npz, .safetensors.",
        ),
        ("--top", int, "N", "How many of the highest rows to show. Default: 5."),
    )
    | PLOT
    | OVERWRITE
)
GATES = define_options(
    "Gates",
    (
        "--fail-if",
        list[str],
        "RULE",
        "Exit with status 3 if RULE holds, as in 'ece>1.1*baseline'. Repeatable.",
    ),
    ("--baseline", str, "FILE", "The --json report of an earlier run, to compare with."),
)
EXECUTION = define_options(
    "Execution",
    (
        "--device",
        str,
        "DEVICE",
        "auto (default), cpu, cuda or cuda:N. auto takes a GPU if it is faster.",
    ),
    ("--threads", int, "N", "The most CPU threads to use. Default: one per core."),
    ("--scheduler", str, "ADDRESS", "Run on the Dask cluster at this address."),
)
INPUT = TENSOR | DECODING | ROWS | DATA | MODEL
SCORING = CALIBRATION | INPUT | OUTPUT | GATES | EXECUTION
TRAINING = (
    DATA
    | define_options(
        "Data",
        ("--test-dataset", str, "NAME|PATH", "Default: the test split, or else a held-out fifth."),
        ("--test-labels", str, "FILE|NAME", "As --labels, for the test data."),
        ("--resize", int, "N", "Scale and crop a directory's images to N × N."),
    )
    | define_options(
        "Model",
        (
            "--encoder --model",
            str,
            "NAME",
            "cnn, mlp, lenet, resnet20, 32, 44 or 56, or a factory.",
        ),
    )
    | _FACTORY
    | define_options(
        "Recipe",
        ("--epochs", int, "N", "How long to train."),
        ("--learning-rate --lr", float, "X", "The highest learning rate."),
        ("--weight-decay", float, "X", "The optimizer's weight decay."),
        ("--warp", float, "X", "How far images are distorted, up to 0.5."),
        ("--seed", int, "N", "The same seed gives the same model. Default: 0."),
    )
    | define_options(
        "Output",
        ("--resume", bool, None, "Continue an interrupted run of the same command."),
        ("--top", int, "N", "How many of the most uncertain test rows to show."),
    )
    | FORMAT
    | GATES
    | EXECUTION
)
