"""The options that all analyses share, validated against the input."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from uqcli.calibration.calibration import Calibration
from uqcli.config.types import Combine, Reduce
from uqcli.errors import InputError, format_count, format_list
from uqcli.scores.registry import SCORES
from uqcli.scores.statistics import ScoreSettings
from uqcli.sources.model_outputs import get_result_precision
from uqcli.sources.source import OutputSource

MAX_DISSONANCE_CLASS_COUNT, MAX_DEFAULT_DISSONANCE_CLASS_COUNT = 10_000, 100


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    """What to score, and what the report retains."""

    scores: Sequence[str] = ()
    gated_scores: Collection[str] = ()
    combine: Combine = "logits"
    predictor: int | None = None
    calibration: Calibration | None = None
    reduce: Reduce | None = None
    top_count: int = 0
    retains_rows: bool = False
    has_figure: bool = False

    def serialize_settings(self, source: OutputSource) -> dict[str, Any]:
        """Return the keys of a report's `input` that say how `source` is scored."""
        models = source.sample.models[: 1 + source.metadata.is_pair]
        combine = self.combine if any(model.member_count > 1 for model in models) else None
        entries = {"combine": combine, "predictor": self.predictor, "reduce": self.reduce}
        return {key: value for key, value in entries.items() if value is not None}

    def build_settings(self, source: OutputSource) -> ScoreSettings:
        """Return the parameters of the formulas. Options that do not suit `source` are rejected."""
        model, name = source.sample.models[0], source.metadata.name
        members = format_count(model.member_count, "member")
        if self.predictor is not None and self.predictor >= model.member_count:
            raise InputError(
                f"--predictor {self.predictor} is not among {members}.", "Members count from 0."
            )
        if self.reduce is not None and len(source.metadata.row_index.shape) < 2:
            raise InputError(
                f"--reduce needs sequences or images, but {name} reads as {members} with one axis "
                "of rows.",
                "Say what the axes are, as in --axes row,row,class for one model's tokens.",
            )
        if self.combine == "evidence" and "vacuity" not in list_applicable_scores(source):
            raise InputError(f"{name} holds no evidence to combine.", "Use --combine probs.")
        settings = ScoreSettings(
            get_result_precision(source.sample.models),
            self.combine,
            self.predictor,
            multilabel_count=model.column_count if model.is_multilabel else 0,
            is_top_class=source.metadata.is_top_class,
        )
        if self.calibration is None:
            return settings
        return settings._replace(
            temperature=self.calibration.temperature or 1.0,
            conformal_rule=self.calibration.conformal_rule or settings.conformal_rule,
        )

    def select_scores(self, source: OutputSource, required: Sequence[str] = ()) -> list[str]:
        """Return `required` and the requested scores or, if there are none, all that apply."""
        model, metadata, requested = source.sample.models[0], source.metadata, self.scores
        applicable = list_applicable_scores(source)
        if "all" in requested or not (requested or required):
            is_narrow = model.class_count <= MAX_DEFAULT_DISSONANCE_CLASS_COUNT
            requested = [*requested, *(n for n in applicable if is_narrow or n != "dissonance")]
        names = [
            n for n in dict.fromkeys([*required, *requested, *self.gated_scores]) if n != "all"
        ]
        for name in names:
            if name not in applicable and name not in required:
                content = (
                    f"{format_count(model.member_count, 'member')} of {' and '.join(model.kinds)}"
                )
                raise InputError(
                    f"The score {name} needs {SCORES[name].requirement}, and {metadata.name} has "
                    f"{'the top class only' if metadata.is_top_class else content}.",
                    f"Use any of: {format_list(applicable)}.",
                )
        if "dissonance" in names and model.class_count > MAX_DISSONANCE_CLASS_COUNT:
            raise InputError(
                f"There are {model.class_count:,} classes, past the limit of "
                f"{MAX_DISSONANCE_CLASS_COUNT:,} for dissonance, whose time is quadratic in them.",
                "Leave it out of --scores and the gates.",
            )
        return names


def list_applicable_scores(source: OutputSource) -> list[str]:
    """Return the scores that `source` has. A calibration rejects rows by the first."""
    model = source.sample.models[0]
    names = [
        n for n, score in SCORES.items() if score.is_applicable(model.member_count, model.kinds)
    ]
    return ["confidence"] if source.metadata.is_top_class else names


def parse_scores(texts: Sequence[str]) -> list[str]:
    """Parse the comma-separated names of `--scores`."""
    names = [word.strip().lower().replace("-", "_") for text in texts for word in text.split(",")]
    for name in names:
        if name not in (*SCORES, "all"):
            raise InputError(
                f"--scores '{name}' is unknown.", f"Use any of: {format_list(SCORES)}, all."
            )
    return names


def validate_ensemble(source: OutputSource) -> None:
    """Reject a single model."""
    model, metadata = source.sample.models[0], source.metadata
    if model.member_count > 1:
        return
    if metadata.inference is not None:
        raise InputError(
            f"{metadata.files[0]} is only one member.",
            "Give two or more models, or make members with --mc-dropout N or --tta N.",
        )
    fix = (
        "A directory or a quoted pattern is one member. Give the members as separate arguments."
        if len(model.arrays[0].origin.paths) > 1
        else "Give two or more files (did a pattern match only this one?), or one tensor of shape "
        "(members, rows, classes)."
    )
    shape = (*model.row_shape, model.column_count)
    raise InputError(f"{model.arrays[0].name} holds only one member, of shape {shape}.", fix)
