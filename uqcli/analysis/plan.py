"""The plan of an analysis, and the steps from its scores to report data that all share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from uqcli.analysis.config import ScoringConfig, list_applicable_scores
from uqcli.config.types import Columns
from uqcli.engine.scoring import ScoreTable
from uqcli.errors import InputError
from uqcli.report.data import Rate, ReportData, ReportSpec
from uqcli.report.report import Report
from uqcli.report.serialization import serialize_input, serialize_rows
from uqcli.scores.registry import COMPLEMENTS
from uqcli.scores.request import REJECTED_COLUMN, ScoreRequest
from uqcli.sources.normalized import has_log_probabilities
from uqcli.sources.source import OutputSource

ACCURACY = Rate("accuracy", "correct")
REJECTED = Rate("rejected_rate", REJECTED_COLUMN, "The calibration rejects {} of the rows.")
SET_SIZE = Rate("set_size", "set_size")
COVERAGE = Rate("coverage", "covered", "The prediction sets hold the label on {} of the rows.")
CALIBRATION_RATES = (REJECTED, SET_SIZE, COVERAGE)
_UNKNOWN_LABELS = "There is no accuracy, because the dataset has classes that the model lacks."
_UNDEFINED_ENERGY = "The energy is undefined on log-probabilities, which --floor also gives."


@dataclass(frozen=True, kw_only=True)
class AnalysisPlan:
    """An analysis that has been validated but not run, so that gates can be validated too."""

    spec: ReportSpec
    source: OutputSource
    config: ScoringConfig
    request: ScoreRequest
    """`top_column_names` are also the columns of the per-row output."""
    build_report: Callable[[AnalysisPlan], Report]
    extra_input: Mapping[str, Any] = frozendict()
    """Further keys of the report's `input`."""

    def serialize_input(self) -> dict[str, Any]:
        """Return the report's `input`. The row count of a stream is final once it is scored."""
        entries = serialize_input(self.source) | self.config.serialize_settings(self.source)
        if self.request.rejection is not None:
            temperature, (score_name, _) = self.request.settings.temperature, self.request.rejection
            entries |= {"temperature": temperature, "rejected_by": score_name}
        if (calibration := self.config.calibration) is not None:
            alpha = {} if calibration.alpha is None else {"alpha": calibration.alpha}
            entries |= {"keep": calibration.keep, **alpha}
        return entries | dict(self.extra_input)

    def compute_rates(self, table: ScoreTable) -> dict[str, float]:
        """Return the metrics of `spec.rates`. Rejection is per sequence if scores are reduced."""
        means = table.column_means
        if self.request.rejection is not None:
            means = means | {REJECTED_COLUMN: float(table.columns[REJECTED_COLUMN].mean())}
        return {rate.name: means[rate.column] for rate in self.spec.rates}

    def build_data(self, table: ScoreTable, metrics: Mapping[str, float]) -> ReportData:
        """Return the report data with its input, metrics, top rows and notes."""
        entries, score_name = self.serialize_input(), self.spec.scores[0]
        if self.config.reduce is not None:
            entries |= {"rows": len(table.columns[score_name]), "rows_reduced": entries["rows"]}
            del entries["row_shape"]
        top_rows = serialize_rows(
            table.top_rows, self.request.top_column_names, score_name, table.row_index
        )
        if text := self.source.metadata.text:
            top_rows = [record | text.describe_row(record) for record in top_rows]
        return ReportData(self.spec, entries, metrics, top_rows, self.source.metadata.notes)

    def build_rows(self, table: ScoreTable) -> Columns:
        """Return the per-row output, if it is retained."""
        names = self.request.top_column_names if self.config.retains_rows else ()
        columns = {name: table.columns[name] for name in names}
        rows, text = (
            columns and table.row_index.annotate_columns(columns),
            self.source.metadata.text,
        )
        if rows and text and text.list_tokens and self.config.reduce is None:
            rows["token"] = text.list_tokens(rows["row"])
        return rows


def plan_scoring(
    spec: ReportSpec,
    source: OutputSource,
    config: ScoringConfig,
    build_report: Callable[[AnalysisPlan], Report],
    output_columns: Sequence[str] = (),
) -> AnalysisPlan:
    """Plan the pass. `output_columns` are listed beside the prediction and the scores."""
    settings = config.build_settings(source)
    metadata = source.metadata
    model = source.sample.models[0]
    spec = remove_undefined_energy(spec, source)
    rates, ranked, rejection = list(spec.rates), list(spec.scores), None
    names = [
        *["prediction"] * (not metadata.is_top_class),
        "confidence",
        *spec.scores,
        *output_columns,
    ]
    if (calibration := config.calibration) is not None:
        # In a divergence, the calibration applies to the first side.
        first_side = {"members": model.member_count, "kind": ",".join(model.kinds)}
        entries = serialize_input(source) | config.serialize_settings(source) | first_side
        if model.member_count == 1:
            entries.pop("combine", None)
        calibration.validate_input(entries)
        ranked.append(score_name := list_applicable_scores(source)[0])
        rejection = score_name, calibration.get_rejection_threshold(score_name)
        names.append(REJECTED_COLUMN)
        rates.append(REJECTED)
        if calibration.conformal_rule is not None:
            names.append("prediction_set")
            rates += [SET_SIZE, *[COVERAGE] * (metadata.get_label_format() is not None)]
    if config.reduce is not None:
        names = [name for name in names if name in (*spec.scores, "confidence", REJECTED_COLUMN)]
    if ACCURACY in rates and metadata.get_label_format() is None:
        rates.remove(ACCURACY)
        if metadata.inference and metadata.inference.unknown_labels:
            spec = spec._replace(undefined={ACCURACY.name: _UNKNOWN_LABELS, **spec.undefined})
    # Complements rank the rows whose score rounds to 1. A sum of margins over labels has none.
    complemented = ["confidence"] if model.is_multilabel else ranked
    ranked += [COMPLEMENTS[name] for name in complemented if name in COMPLEMENTS]
    retained = names if config.retains_rows else [REJECTED_COLUMN] * (rejection is not None)
    request = ScoreRequest(
        settings=settings,
        column_names=[*dict.fromkeys([*ranked, *retained])],
        mean_column_names=[rate.column for rate in rates if rate != REJECTED],
        score_names=spec.scores,
        top_count=config.top_count,
        top_column_names=[*dict.fromkeys(names)],
        reduction=config.reduce,
        rejection=rejection,
    )
    return AnalysisPlan(
        spec=spec._replace(rates=rates),
        source=source,
        config=config,
        request=request,
        build_report=build_report,
    )


def plan_same_scoring(plan: AnalysisPlan, source: OutputSource) -> AnalysisPlan:
    """Plan the scores and the rejection of `plan` on another source, without using its labels."""
    config = replace(plan.config, top_count=0, retains_rows=False)
    spec = plan.spec._replace(rates=[REJECTED] * (plan.request.rejection is not None))
    request = plan_scoring(spec._replace(rates=()), source, config, plan.build_report).request
    request = replace(request, mean_column_names=(), top_column_names=())
    return replace(plan, spec=spec, source=source, config=config, request=request)


def remove_undefined_energy(spec: ReportSpec, *sources: OutputSource) -> ReportSpec:
    """Move the metrics of the energy to `spec.undefined` if any source holds log-probabilities."""
    if "energy" not in spec.scores:
        return spec
    normalized = [source for source in sources if has_log_probabilities(source.sample.models[0])]
    if not normalized:
        return spec
    if spec.scores[0] == "energy":
        raise InputError(
            f"{_UNDEFINED_ENERGY} {normalized[0].metadata.name} is normalized.",
            "Use another score, or save the logits before log_softmax.",
        )
    names = [name for name in spec.metric_names if "energy" in name.split(".")]
    return spec._replace(
        scores=[name for name in spec.scores if name != "energy"],
        extra_metrics=[name for name in spec.extra_metrics if name not in names],
        undefined={**spec.undefined, **dict.fromkeys(names, _UNDEFINED_ENERGY)},
    )
