"""The roles that the name of a column or tensor implies.

The patterns match whole names, as `normalize_name` returns them.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

from uqcli.config.types import Kind

LABEL_NAMES = ("y", "label", "labels", "target", "targets", "class")
"""The names of labels in a feature table or a label file."""

SPLIT = r"(?:train|test|val|valid|validation|eval|dev|cal|calib|calibration|holdout)"
GENERIC_LABEL = (
    rf"({SPLIT}_|all_)?(y|labels?|targets?)(_{SPLIT})?|labels?_(ids?|idx|index|name|text)"
)
"""Labels that are usually true labels, but may be predictions."""
TRUE_LABEL = (
    r"(y|labels?|class|targets?)_(true|gt)|truth|obs|observed"
    r"|(true|gold|actual|gt|ground_?truth)(_?(y|labels?|class(es)?|targets?))?"
)
STRICT_LABEL = r"y|labels?|targets?|(y|label|class)_true|(true|gold)_(y|label|class)|ground_truth"
"""The label names that have no other meaning, so that values that are not classes are an error."""
PREDICTION = (
    r"(y_|top_?1?_|model_|label_|class_)?(preds?|predictions?|predicted)"
    r"(_?(labels?|class(es)?|category|answer|index|idx|ids?|name|y))*"
    r"|top_?1?(_label|_class)?|y_?hat"
)
CORRECT = r"(is_?)?correct(ness)?"
CONFIDENCE = (
    r"((pred|predicted|prediction|model|top_?1?|max)_)?(confs?|confidences?|certainty)|msp"
    r"|(top_?1?|max)_(probs?|proba|probability|score|softmax)|(prob|proba|probability|score)_max"
)
"""The probability of the predicted class."""
AMBIGUOUS_CLASS_NAMES = r"labels|names|class_(ids|indices)"
"""Vectors with one entry per class or per row."""
CLASS_NAMES = (
    r"classes|categories|(class|label|target|category)_?(names|labels|order|list)"
    rf"|idx?_?(2|to)_?(label|class)|{AMBIGUOUS_CLASS_NAMES}"
)
CLASS_LIST = (
    r"(.*_)?(class(es)?|labels?|tokens?|categor(y|ies)|indices|index|idx|names?)"
    r"|(.*_)?(class|label|token|top_?(k|\d*))_(ids?|str)|(.*_)?(preds?|predictions?|top_?(k|\d*))"
)
"""The class of each entry of a list of scores."""
MEMBER = r"(seed|member|model|run|pass|mc_sample|draw|repeat|trial|estimator)(_(id|idx|index))?"
INDEX = r"index|idx|row|unnamed:_\d+|index_level_\d+"
ID = r"ids?|uu?id|guid|key"
POSSIBLE_ID = r".*_id|file(_?name)?|(file_?|image_)?path|image|name"

_PREFIX = r"((y|pred|predicted|prediction|class|output|model|top_?k?)_)*"
LOG_PROBABILITY = rf"{_PREFIX}log_?(probs?|probas?|probability|probabilities|softmax)"
FREQUENCY = rf"{_PREFIX}(votes?|(vote_)?counts?|percent(age)?s?|pct|confs?|confidences?)"
"""Never logits, but not necessarily outputs."""
GENERIC_OUTPUT = rf"{_PREFIX}(scores?|outputs?|preds?|predictions?|class|c|p|z|json)|{FREQUENCY}"
_KIND_PATTERNS: dict[Kind, str] = {
    "logits": rf"{_PREFIX}(logits?|log_?odds)|{LOG_PROBABILITY}",
    "probs": rf"{_PREFIX}(probs?|probas?|probability|probabilities|softmax)",
    "evidence": r"evidences?",
    "alpha": r"(dirichlet_)?alphas?|concentrations",
}
STATISTIC = (
    r"(max|min|mean|avg|sum|std|var|top|diff|gap|margin|norm|entropy|loss|conf|confidence|correct"
    r"|label|target|pred|predicted)(_?\w)?"
)
"""A suffix that is not a class name, as in `logit_max`."""
BINARY_CLASS_NAMES = (
    ("0", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("neg", "pos"),
    ("negative", "positive"),
)
SEPARATORS = " ._-"


@lru_cache(1 << 16)
def normalize_name(name: str) -> str:
    """Return `name` in lower case, with one underscore between words."""
    return re.sub(r"[\s._-]+|(?<=[a-z])(?=I[dD]$)", "_", name).casefold().strip("_")


def filter_names(names: Iterable[str], *patterns: str) -> list[str]:
    """Return the names that match any of `patterns`."""
    pattern = "|".join(patterns)
    return [name for name in names if name and re.fullmatch(pattern, normalize_name(name))]


def is_match(name: str, *patterns: str) -> bool:
    """Return whether `name` matches any of `patterns`."""
    return bool(filter_names([name], *patterns))


def get_base_name(name: str) -> str:
    """Return the last component of the dotted name of a nested tensor or record field."""
    return name.rpartition(".")[2]


def find_index_columns(names: Iterable[str]) -> list[str]:
    """Return the columns that number the rows: by name, or as the only unnamed column."""
    names = list(names)
    is_first_unnamed = names[:1] == ["column0"] and len(names) > 1 and "column1" not in names
    return names[:is_first_unnamed] + filter_names(names, INDEX)


def find_id_columns(names: Iterable[str]) -> list[str]:
    """Return the columns that may identify the rows, the most likely first."""
    names = [name for name in names if not is_match(name, GENERIC_LABEL, PREDICTION)]
    return [*filter_names(names, ID), *filter_names(names, POSSIBLE_ID)]


@lru_cache(1 << 16)
def get_stem_kind(stem: str) -> Kind | None:
    """Return the kind that a name without a class or qualifier, such as `probs`, states."""
    return next((kind for kind, pattern in _KIND_PATTERNS.items() if is_match(stem, pattern)), None)


def is_output_stem(stem: str) -> bool:
    """Return whether `stem` states a kind, or is a generic name of outputs such as `score`."""
    return get_stem_kind(stem) is not None or is_match(stem, GENERIC_OUTPUT)


@lru_cache(1 << 16)
def split_name(name: str) -> tuple[str, str]:
    """Return the stem and the class of `logit_3`, `cat_prob` or `P(cat)`, or else `(name, "")`."""
    if is_output_stem(name):
        return name, ""
    if (call := re.fullmatch(r"(\w+)[(\[](.+)[)\]]", name)) and is_output_stem(call[1]):
        return call[1], call[2]
    boundaries = [match.start() for match in re.finditer(r"[ ._-]|(?<=\D)\d", name)]
    prefixed = [(name[:i], name[i:]) for i in reversed(boundaries) if is_output_stem(name[:i])]
    suffixed = [
        (name[i:], name[:i]) for i in boundaries if get_stem_kind(name[i:]) in ("logits", "probs")
    ]
    stem, class_name = min(
        [*prefixed[:1], *suffixed, (name, "")], key=lambda pair: not get_stem_kind(pair[0])
    )
    class_name = re.sub(r"(?i)^(class|label)([ ._-]|(?=\d))", "", class_name.lstrip(SEPARATORS))
    return stem.lstrip(SEPARATORS) if stem in dict(suffixed) else stem, class_name


def get_named_kind(name: str) -> Kind | None:
    """Return the kind that the name of an output column or tensor implies."""
    stem = split_name(name)[0]
    is_probability = is_match(stem, FREQUENCY) or is_match(name, CONFIDENCE)
    return get_stem_kind(stem) or ("probs" if is_probability else None)
