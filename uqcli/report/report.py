"""The result of a command, for Python and for the command line."""

import os
from collections.abc import Callable
from typing import Any

lazy import pandas as pd
lazy from matplotlib.figure import Figure

from uqcli.config.options import StrPath
from uqcli.config.types import Columns
from uqcli.errors import InputError
from uqcli.io.atomic import validate_output_path
from uqcli.report.data import ReportData, render_json
from uqcli.report.gates import GateResult
lazy from uqcli.report.markdown import render_markdown
lazy from uqcli.report.plots.style import save_figure, use_style, validate_plot_format
lazy from uqcli.report.terminal import render_table


class Report:
    """The metrics, gates, per-row results and figure of a command.

    It prints as the command's tables, and displays as Markdown tables in a notebook.

    Attributes
    ----------
    rows : dict of str to ndarray
        The columns of the per-row output, of shape (rows,) or (rows, classes).

    Examples
    --------
    >>> import uqcli
    >>> report = uqcli.score([[2.0, 0.0], [0.0, 3.0]], [0, 0], fail_if="accuracy<0.9")
    >>> report.metrics["accuracy"], report.passed
    (0.5, False)
    """

    def __init__(
        self,
        data: ReportData,
        rows: Columns | None = None,
        create_figure: Callable[[], Figure] | None = None,
    ) -> None:
        self.data, self.rows, self._create_figure = data, rows or {}, create_figure

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics, keyed by the dotted names that gates use. An undefined metric is NaN."""
        return dict(self.data.metrics)

    @property
    def undefined(self) -> dict[str, str]:
        """For each metric without a finite value, the reason."""
        return dict(self.data.undefined)

    @property
    def notes(self) -> list[str]:
        """Remarks on how the input was read and scored."""
        return list(self.data.notes)

    @property
    def curves(self) -> dict[str, Any]:
        """The points of the reliability, risk-coverage, ROC and rejection curves."""
        return dict(self.data.extra_keys.get("curves", {}))

    @property
    def gates(self) -> list[GateResult]:
        """For each rule of `fail_if`, its `rule`, `value`, `bound` and whether it `failed`."""
        return list(self.data.gates)

    @property
    def passed(self) -> bool:
        """Whether no gate failed."""
        return not any(gate.failed for gate in self.data.gates)

    def figure(self) -> Figure:
        """Return the Matplotlib figure that ``--plot`` saves."""
        if self._create_figure is None:
            raise InputError("This report has no figure.", "Score with retain_rows=True.")
        with use_style():
            return self._create_figure()

    def plot(self, path: StrPath) -> None:
        """Save the figure atomically.

        Parameters
        ----------
        path : str or PathLike
            Ends in ``.png``, ``.svg`` or ``.pdf``.
        """
        validate_plot_format(os.fspath(path))
        validate_output_path(os.fspath(path), [])
        save_figure(self.figure(), os.fspath(path))

    def to_json(self) -> str:
        """Return the report that ``--json`` prints, which can serve as a baseline."""
        return render_json(self.data)

    def to_markdown(self) -> str:
        """Return the report that ``--format markdown`` prints."""
        return render_markdown(self.data)

    def to_pandas(self) -> pd.DataFrame:
        """Return `rows` as a DataFrame, indexed by ``row``. It requires pandas.

        A column of shape (rows, classes) becomes ``NAME_0``, ``NAME_1`` and so on.
        """
        columns: Columns = {}
        for name, values in self.rows.items():
            by_class = enumerate(values.T) if values.ndim > 1 else ()
            columns |= {f"{name}_{index}": column for index, column in by_class} or {name: values}
        return pd.DataFrame(columns, index=pd.Index(columns.pop("row", []), name="row"))

    def __getstate__(self) -> dict[str, Any]:
        # The figure is drawn from open files and loaded models.
        return vars(self) | {"_create_figure": None}

    def __repr__(self) -> str:
        return render_table(self.data).rstrip()

    _repr_markdown_ = to_markdown
