"""Numbers, user text and the description of an input, formatted for reading."""

import math
from collections.abc import Mapping
from typing import Any

from uqcli.errors import format_count
from uqcli.report.gates import GateResult


def format_number(value: float) -> str:
    """Return four significant digits, or three and an exponent."""
    if math.isnan(value):
        return "n/a"
    if isinstance(value, int):
        return f"{value:,}"
    if value == 0 or math.isinf(value):
        return f"{value:g}"
    if 1e-3 <= abs(value) < 9999:
        return f"{value:#.4g}".rstrip(".")
    return shorten_exponents(f"{value:.2e}")


def format_percentage(fraction: float) -> str:
    """Return a percentage that rounds to neither 0 nor 100 unless it is exactly that."""
    text = f"{fraction:.1%}"
    return {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text) if 0 < fraction < 1 else text


def escape_control_characters(text: str) -> str:
    """Spell out the characters that could act on a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten_exponents(text: str) -> str:
    """Replace 1e-05 by 1e-5."""
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def format_gate_values(gate: GateResult) -> str:
    """Return the metric's value, and the bound if it came from the baseline."""
    value, bound = format_number(gate.value), format_number(gate.bound)
    if value == bound and gate.value != gate.bound and math.isfinite(gate.value):
        value, bound = repr(gate.value), repr(gate.bound)
    return f"{value} against {bound}" if gate.is_relative else value


def format_bytes(byte_count: int) -> str:
    """Return a size in decimal units, such as 272.4 MB."""
    exponent = min((len(str(byte_count)) - 1) // 3, 3)
    return f"{byte_count / 1000**exponent:.4g} {('B', 'kB', 'MB', 'GB')[exponent]}"


def format_model_names(entries: Mapping[str, Any]) -> list[str]:
    """Return the printable name of each model, with its dtype if the models differ in it."""
    names, dtypes = entries["files"], entries.get("compute_dtypes", ())
    if len(set(dtypes)) > 1:
        names = [f"{name} ({dtype})" for name, dtype in zip(names, dtypes, strict=True)]
    return list(map(escape_control_characters, names))


def format_input(entries: Mapping[str, Any]) -> str:
    """Return the shape and the kind of a serialized input, in one line."""
    rows = format_count(entries["rows"], "row")
    dtypes = " and ".join(dict.fromkeys(entries.get("compute_dtypes", ())))
    if "top_class_only" in entries:
        return f"{rows}, confidence of the top class only"
    if "context" in entries and "row_shape" in entries:
        rows = format_count(entries["rows"], "token")
    elif "row_shape" in entries:
        rows += f" {tuple(entries['row_shape'])}"
    if "reduce" in entries:
        rows += f" ({entries['reduce']} over {entries['rows_reduced']:,} positions)"
    shape = [
        rows,
        format_count(entries["classes"], "binary output" if "multilabel" in entries else "class"),
    ]
    if "sides" not in entries and entries["members"] > 1:
        shape.insert(0, format_count(entries["members"], "member"))
    sides = zip("AB", entries.get("sides", []), strict=False)
    details = [
        f"{dtypes or entries['dtype']} {entries['kind']}".replace("probs", "probabilities").replace(
            ",", " and "
        ),
        "context" in entries and f"context {entries['context']:,}",
        entries.get("skip_tokens") and f"first {entries['skip_tokens']:,} skipped",
        *(
            f"{name} is the mean of {s['members']:,} members"
            for name, s in sides
            if s["members"] > 1
        ),
        "tta" in entries and format_count(entries["tta"], "view"),
        "mc_dropout" in entries and format_count(entries["mc_dropout"], "dropout pass"),
        "binary" in entries and "one column",
        "shards" in entries and format_count(entries["shards"], "shard"),
        "rows_left_out" in entries
        and "context" not in entries
        and f"{entries['rows_left_out']:,} left out",
        "predictor" in entries and f"member {entries['predictor']} predicts",
        entries.get("temperature", 1) != 1
        and f"temperature {format_number(entries['temperature'])}",
        "floor" in entries and shorten_exponents(f"floor {entries['floor']:g}"),
        entries.get("combine") == "probs" and "probabilities averaged",
    ]
    return ", ".join([" × ".join(shape), *(detail for detail in details if detail)])
