"""The error that reports bad input, and helpers that format its messages."""

import re
from collections.abc import Iterable

_LITERALS = "logits|probs|evidence|alpha|none|train|test|cpu|cnn|mlp|digits|mean|max|sum"
_OPTION_PATTERN = (
    r"(?<![^\s(])--(?P<name>[a-z]+(?:-[a-z]+)*+)(?![=\w])"
    r"(?: (?:(?P<number>-?\d[\d.e+-]*(?<=\d)|'[^']*'|[A-Z]+)(?![\w=/-]|,\w)"
    rf"|(?P<text>(?:{_LITERALS})(?!\w|,\w)|[\w*]+(?:,[\w*]+)+)))?"
)
_FLAGS = ("multilabel", "overwrite", "resume", "flip", "correction")
_KEYWORDS = {"lr": "learning_rate", "members": "member_count"}


class InputError(ValueError):
    """Wrong usage or bad input.

    The command line prints `cause` and `fix`, which spell options as flags, and exits with status
    2. ``str(error)`` spells them as keyword arguments.

    Parameters
    ----------
    cause : str
        What is wrong.
    fix : str
        How to correct it.

    Examples
    --------
    >>> str(InputError("--data-dir is missing.", "Pass --kind logits or --no-correction."))
    "`data_dir` is missing. Pass kind='logits' or correction=False."
    """

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        message = re.sub(r"(?<!\S)-o\b", "output path", f"{self.cause} {self.fix}")
        return re.sub(_OPTION_PATTERN, _format_keyword, message)


def format_list(names: Iterable[str], max_count: int = 12) -> str:
    """Join the first `max_count` names, and count the rest."""
    names = list(names)
    text, omitted_count = ", ".join(names[:max_count]), len(names) - max_count
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def format_count(count: int, noun: str) -> str:
    """Return '1 row', '2,000 rows' or '10 classes'."""
    suffix = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def format_reason(error: BaseException | str) -> str:
    """Return the first sentence of a library's or the system's message."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return text.splitlines()[0].split(". ")[0].rstrip(".")[:200]


def _format_keyword(match: re.Match[str]) -> str:
    name = match["name"].replace("-", "_")
    if (flag := name.removeprefix("no_")) in _FLAGS:
        return f"{flag}={flag == name}"
    keyword, value = _KEYWORDS.get(name, name), match["number"] or match["text"]
    if value is None:
        return f"`{keyword}`"
    return f"{keyword}={value if match['number'] else repr(value)}"
