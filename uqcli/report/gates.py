"""Gates: rules such as `bi.p95>0.5`, which fail a run when they hold."""

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
lazy from difflib import get_close_matches

from uqcli.errors import InputError, format_list

_OPERATORS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_RULE_PATTERN = r"(?P<metric>[^<>=]+)(?P<operator>[<>]=?)(?P<bound>[^<>=]+)"
_RELATIVE_BOUND_PATTERN = r"(?:(.+)\*)?\s*baseline|baseline\s*\*(.+)"


class Gate(NamedTuple):
    """A parsed rule."""

    rule: str
    metric: str
    operator: str
    number: float
    is_relative: bool
    """Whether `number` is a factor on the baseline's value, rather than the bound itself."""

    def expand_wildcards(self, metric_names: Iterable[str]) -> list[Gate]:
        """Return a gate for each name that the metric matches, with `*` for any one segment."""
        pattern = r"\.".join("[^.]+" if s == "*" else re.escape(s) for s in self.metric.split("."))
        return [
            self._replace(rule=self.rule.replace(self.metric, name, 1), metric=name)
            for name in dict.fromkeys(metric_names)
            if re.fullmatch(pattern, name)
        ]


class GateResult(NamedTuple):
    """A rule, the value of its metric, its bound, and whether it failed."""

    rule: str
    value: float
    bound: float
    failed: bool
    is_relative: bool


def parse_gate(rule: str, metric_names: Sequence[str]) -> Gate:
    """Parse `rule`, whose metric must match one of `metric_names`."""
    match = re.fullmatch(_RULE_PATTERN, rule)
    if match is None:
        raise InputError(
            f"The gate '{rule}' is not a metric, one of > >= < <=, and a bound.",
            "Write it as --fail-if 'METRIC>0.5'. In a shell, it must be quoted.",
        )
    metric, bound = match["metric"].strip(), match["bound"].strip()
    gate = Gate(rule, metric, match["operator"], math.nan, is_relative=False)
    if not gate.expand_wildcards(metric_names):
        suggestions = dict.fromkeys([*get_close_matches(metric, metric_names), *metric_names])
        raise InputError(
            f"The gate '{rule}' names an unknown metric, '{metric}'.",
            f"Use one of: {format_list(suggestions)}.",
        )
    relative = re.fullmatch(_RELATIVE_BOUND_PATTERN, bound)
    try:
        number = float((relative[1] or relative[2] or 1) if relative else bound)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(
            f"The gate '{rule}' has the bound '{bound}', which is not a finite number.",
            "Use a bound such as 0.5, baseline or 1.1*baseline.",
        )
    return gate._replace(number=number, is_relative=relative is not None)


def evaluate_gate(
    gate: Gate, metrics: Mapping[str, float], baseline: Mapping[str, float]
) -> GateResult:
    """Fail the gate if its rule holds, or if either side is infinite or undefined."""
    value = metrics[gate.metric]
    bound = gate.number * baseline[gate.metric] if gate.is_relative else gate.number
    failed = not (math.isfinite(value) and math.isfinite(bound)) or _OPERATORS[gate.operator](
        value, bound
    )
    return GateResult(gate.rule, value, bound, failed, gate.is_relative)
