"""The keyword options of the public functions, and their validation."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast, get_args, get_origin

from uqcli.config import types
from uqcli.errors import InputError

type StrPath = str | os.PathLike[str]
type Strings = str | Sequence[str]
type Factory = str | Callable[..., Any]


class Interval(NamedTuple):
    """The valid values of a numeric option. Bounds are included unless `is_open`."""

    low: float
    high: float = math.inf
    is_open: bool = False


Seed = Annotated[int, Interval(0, 2**32 - 1)]
BatchSize = Annotated[int, Interval(1, 1 << 20)]
Probability = Annotated[float, Interval(0, 1, is_open=True)]


class CommonOptions(TypedDict, total=False):
    """Options of every function that returns a report."""

    device: Any
    threads: Annotated[int, Interval(1)]
    scheduler: str
    format: types.ReportFormat
    overwrite: bool
    columns: Strings
    data_dir: StrPath
    split: types.Split
    limit: Annotated[int, Interval(1)]


class GateOptions(TypedDict, total=False):
    """Options of every report with metrics."""

    fail_if: Strings
    baseline: Any
    top: Annotated[int, Interval(0)]


class InferenceOptions(TypedDict, total=False):
    """How models are built and run on a dataset."""

    model: Factory | Sequence[Factory]
    model_arg: Strings | Mapping[str, Any]
    normalize: Strings
    resize: int | str
    crop: int | str
    interpolation: types.Interpolation
    mc_dropout: Annotated[int, Interval(2, 10_000)]
    tta: Annotated[int, Interval(2, 10_000)]
    flip: bool
    seed: Seed
    batch_size: BatchSize
    dtype: Any
    context: Annotated[int, Interval(2)]
    skip_tokens: Annotated[int, Interval(0)]


class LogitsOptions(CommonOptions, InferenceOptions, total=False):
    """Options of `save_logits`."""

    key: Strings
    axes: Strings
    kind: Strings


class ScoringOptions(LogitsOptions, GateOptions, total=False):
    """Options of the scoring functions."""

    floor: float
    combine: types.Combine
    multilabel: bool
    classes: Strings
    ids: Any
    mask: Any
    shift: Annotated[int, Interval(0)]
    reduce: types.Reduce
    scores: Strings
    predictor: Annotated[int, Interval(0)]
    calibration: Any
    output: StrPath
    plot: StrPath
    retain_rows: bool


class TrainingOptions(CommonOptions, GateOptions, total=False):
    """Options of both training functions."""

    model_arg: Strings | Mapping[str, Any]
    test_dataset: Any
    test_labels: Any
    resize: Annotated[int, Interval(1, 4096)]
    seed: Seed
    resume: bool
    epochs: Annotated[int, Interval(1, 10**9)]
    batch_size: Annotated[int, Interval(2, 1 << 20)]
    learning_rate: Annotated[float, Interval(0, is_open=True)]
    weight_decay: Annotated[float, Interval(0, 10**9)]
    warp: Annotated[float, Interval(0, 0.5)]


class EnsembleOptions(TrainingOptions, total=False):
    """Options of `train_ensemble`."""

    recipe: types.SoftmaxRecipeName


class EvidentialOptions(TrainingOptions, total=False):
    """Options of `train_evidential_model`."""

    recipe: types.RecipeName
    evidence: types.Evidence
    kl_weight: Annotated[float, Interval(0, 10**9)]
    anneal_epochs: Annotated[int, Interval(0)]
    prior: Annotated[float, Interval(0, 10**9, is_open=True)]
    outliers: Annotated[float, Interval(0, 10)]


def validate_options[T: Mapping[str, Any]](options: T, schema: type[T]) -> T:
    """Return the options that are not None, each validated against its annotation in `schema`."""
    annotations = schema.__annotations__
    if unknown := options.keys() - annotations.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    items = ((name, value) for name, value in options.items() if value is not None)
    return cast(T, {name: validate_option(name, value, annotations[name]) for name, value in items})


def validate_option[T](name: str, value: T, annotation: Any) -> T:
    """Return `value` if it is None, or in the `Literal` or the `Interval` of `annotation`."""
    flag, origin = f"--{name.replace('_', '-')}", get_origin(annotation)
    if value is not None and origin is Literal:
        if (word := str(value).lower()) not in (choices := get_args(annotation)):
            raise InputError(f"{flag} '{value}' is unknown.", f"Use one of: {', '.join(choices)}.")
        return cast(T, word)
    if value is None or origin is not Annotated:
        return value
    number_type, (low, high, is_open) = get_args(annotation)
    if isinstance(value, Integral if number_type is int else Real):
        number = number_type(value)
        if low < number < high or (number in (low, high) and number < math.inf and not is_open):
            return cast(T, number)
    bounds = f"above {low}" if is_open else f"of at least {low}"
    if high < math.inf:
        bounds = f"between {low:,} and {high:,}{', exclusive' * is_open}"
    raise InputError(
        f"{flag} must be {'an integer' if number_type is int else 'a number'} {bounds}, "
        f"got {value!r}.",
        f"Set {flag} to a value in that range.",
    )


def to_list(value: Any) -> list[Any]:
    """Return the values of an option that may be given never, once or repeatedly."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
