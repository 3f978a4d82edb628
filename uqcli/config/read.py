"""How saved outputs are read."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from uqcli.config.types import Axes, Kind, Role


@dataclass(frozen=True, kw_only=True)
class ReadConfig:
    """`keys`, `axes` and `kinds` are empty, have one entry for all files, or one per file."""

    keys: Sequence[str] = ()
    axes: Sequence[Axes] = ()
    kinds: Sequence[Kind] = ()
    floor: float | None = None
    columns: Sequence[str] = ()
    """Comma-separated column names or patterns."""
    class_names: Sequence[str] = ()
    multilabel: bool = False
    shift: int = 0
    annotations: Mapping[Role, Any] = frozendict()
    """By role: an array, an open table, or the name of a file, tensor or column."""
    require_annotations: bool = True
    """Whether a named annotation that is missing or invalid is an error."""

    def get_embedded_names(self) -> dict[Role, str]:
        """Return the annotations that may name a tensor or column. A file takes precedence."""
        items = self.annotations.items()
        return {role: n for role, n in items if isinstance(n, str) and not os.path.isfile(n)}
