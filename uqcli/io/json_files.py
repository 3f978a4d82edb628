"""Reading and formatting of JSON documents, such as reports and calibrations."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from uqcli.errors import InputError, format_reason
from uqcli.io.resources import wrap_resource_errors

MAX_JSON_BYTES = 64 << 20
_NUMBER_LIST_PATTERN = r"\[\n([-+\d\s.,enul]+)\]"


@contextmanager
def open_json_document(path: str, description: str, fix: str) -> Iterator[dict[str, Any]]:
    """Yield the JSON object in `path`. A missing key or an invalid value raises `InputError`."""
    try:
        with wrap_resource_errors(f"read {path}"), open(path, "rb") as file:
            content = file.read(MAX_JSON_BYTES + 1)
        if len(content) > MAX_JSON_BYTES:
            raise ValueError(f"its size is past the limit of {MAX_JSON_BYTES >> 20} MiB")
        document = json.loads(content)
        yield document if isinstance(document, dict) else {}
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        reasons = {json.JSONDecodeError: "it is not JSON", KeyError: f"it lacks {error}"}
        reason = format_reason(reasons.get(type(error), error))
        raise InputError(f"Cannot read the {description} {path}: {reason}.", fix) from None


def format_json(document: Mapping[str, Any]) -> str:
    """Return indented JSON, with null for non-finite values and number lists on one line."""
    text = json.dumps(_replace_non_finite(document), indent=2, allow_nan=False) + "\n"
    return re.sub(_NUMBER_LIST_PATTERN, lambda match: f"[{' '.join(match[1].split())}]", text)


def _replace_non_finite(item: Any) -> Any:
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, Mapping):
        return {key: _replace_non_finite(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_replace_non_finite(value) for value in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item
