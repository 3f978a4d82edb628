"""Selection of the columns of a table that hold the outputs."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from uqcli.config.types import Kind
from uqcli.errors import InputError, format_list
from uqcli.functional.kinds import SUM_TOLERANCE
from uqcli.io.tables import require_columns
from uqcli.io.tables.table import SAMPLE_ROW_COUNT, Table
from uqcli.sources import roles

_BINARY_CLASS_NAMES = {*pair for pair in roles.BINARY_CLASS_NAMES}
_MIN_COUNT_ROW_COUNT = 10


def select_requested_columns(
    table: Table, patterns: Sequence[str], annotation_columns: Collection[str]
) -> list[str]:
    """Return the columns that `--columns` or `--key` names. A glob never selects annotations."""
    columns: list[str] = []
    excluded = {*annotation_columns, *_list_metadata_columns(table)}
    for pattern in patterns:
        matches = require_columns(table.contents, pattern, table.path)
        if [name.casefold() for name in matches] != [pattern.strip().casefold()]:
            matches = _sort_by_class_number([name for name in matches if name not in excluded])
        columns += matches
    if not columns or (conflicts := [name for name in columns if name in annotation_columns]):
        subject = f"{conflicts[0]}, which holds" if columns else "only"
        raise InputError(
            f"--columns selects {subject} labels, ids or a mask of {table.path}.",
            f"Select the classes among: {format_list(table.contents, 40)}.",
        )
    return list(dict.fromkeys(columns))


def infer_output_columns(
    table: Table,
    annotation_columns: Collection[str],
    preferred_kinds: Collection[str],
    ranked_columns: Sequence[str] = (),
) -> list[str]:
    """Return the output columns: the only candidate of the first tier that has any.

    The tiers are: a group or list whose name states a kind; `ranked_columns`; a group or all
    remaining numeric columns, if the values confirm it; and a single column.
    """
    excluded = {*annotation_columns, *ranked_columns, *_list_metadata_columns(table)}
    names = [n for n, content in table.contents.items() if content != "text" and n not in excluded]
    # A group may include a column of text, whose invalid cell is then reported.
    groups = _group_by_stem(table, [n for n in table.contents if n not in excluded])
    singles = [g[0] for g in groups if len(g) == 1 and table.contents[g[0]] != "list"]
    singles = [name for name in singles if name in names or roles.get_named_kind(name)]
    groups = [g for g in groups if len(g) > 1 or table.contents[g[0]] == "list"]
    named = [group for group in groups if _has_unambiguous_name(table, group)]
    candidates = [g for g in named if get_column_kind(table, g[0]) in preferred_kinds] or named
    if not candidates and ranked_columns:
        return list(ranked_columns)

    if not candidates:
        labels = _read_label_names(table, annotation_columns)
        singles += [
            n for n in names if roles.is_match(n, roles.CONFIDENCE) or n.casefold() in labels
        ]
        singles = list(dict.fromkeys(singles))
        summaries = roles.filter_names(singles, roles.CONFIDENCE)
        summaries += [name for name in singles if roles.get_stem_kind(name)]
        others = _sort_by_class_number([name for name in names if name not in summaries])
        is_plausible = not summaries or all(table.contents[name] == "number" for name in others)
        candidates = [group for group in groups if _are_outputs(table, group, labels, others)]
        if (
            not candidates
            and others
            and is_plausible
            and _are_outputs(table, others, labels, others)
        ):
            candidates = [others]
        if not candidates:
            candidates = [[name] for name in _select_single_columns(table, singles, groups, labels)]
    if len(candidates) == 1:
        return candidates[0]
    raise InputError(
        f"Cannot tell which columns of {table.path} hold the outputs. Its columns are: "
        f"{format_list(table.contents, 40) or 'none'}.",
        "Select one column per class, as in --columns cat,dog,fox or --columns 'logit_*'. For a "
        "binary model, select the probability of class 1, not that of the predicted class.",
    )


def find_ranked_columns(table: Table) -> tuple[list[str], list[str]]:
    """Return the class columns and score columns of a top-k layout, such as `label_1, prob_1`."""
    by_template: dict[str, dict[int, str]] = defaultdict(dict)
    for name, content in table.contents.items():
        match = re.fullmatch(r"(\D*)(\d{1,3})(\D*)", roles.normalize_name(name))
        if match and content != "list":
            by_template[f"{match[1]}_{match[3]}"][int(match[2])] = name
    templates = {
        t: dict(sorted(ranks.items())) for t, ranks in by_template.items() if len(ranks) > 1
    }
    for class_template in roles.filter_names(templates, roles.CLASS_LIST):
        class_columns = list(templates[class_template].values())
        for template, columns in templates.items():
            scores = list(columns.values())
            if (
                columns.keys() == templates[class_template].keys()
                and roles.is_output_stem(re.sub(r"^(top|rank)_*", "", template))
                and table.contents[scores[0]] == "number"
                and template != class_template
                and _are_class_columns(table, class_columns, min(columns))
            ):
                return class_columns, scores
    return [], []


def get_column_kind(table: Table, name: str) -> Kind | None:
    """Return the kind that the name of a column implies. A list may be a field of records."""
    base_name = roles.get_base_name(name) if table.contents[name] == "list" else name
    return roles.get_named_kind(base_name) or roles.get_named_kind(name)


def extract_class_names(columns: Sequence[str]) -> list[str]:
    """Return the class names of `columns`, without their common stem or prefix."""
    if len(columns) < 2:
        return []
    first, last = min(map(str.casefold, columns)), max(map(str.casefold, columns))
    prefix = first[: next((i for i, letter in enumerate(first) if letter != last[i]), len(first))]
    word_end = max(map(prefix.rfind, roles.SEPARATORS)) + 1
    for start in (len(prefix.rstrip("0123456789")), word_end):
        if all(name[start:].isdecimal() for name in columns):
            return [str(int(name[start:])) for name in columns]
    stems, names = zip(*map(roles.split_name, columns), strict=True)
    if roles.is_output_stem(prefix[:word_end]):
        names = tuple(name[word_end:] for name in columns)
    elif len(set(stems)) > 1 or not all(names):
        names = tuple(columns)
    # A model that was fitted to float labels has the classes 1.0, 2.0 and so on.
    return [re.sub(r"^(\d+)\.0$", r"\1", name) for name in names]


def is_output_column(table: Table, name: str) -> bool:
    """Return whether a column holds floats and has an output name, such as `logit_id`."""
    stem = roles.split_name(name)[0]
    return table.contents[name] == "number" and roles.get_stem_kind(stem) is not None


def _list_metadata_columns(table: Table) -> list[str]:
    """Return the columns whose names and types identify them as labels, predictions or ids."""
    scalars = [name for name, content in table.contents.items() if content != "list"]
    discrete = [n for n in scalars if table.contents[n] != "number" and not roles.get_named_kind(n)]
    names = roles.filter_names(table.contents, roles.STRICT_LABEL, roles.ID, r".*_ids?")
    label_patterns = roles.GENERIC_LABEL, roles.TRUE_LABEL, roles.CORRECT, roles.PREDICTION, "class"
    return [
        *(name for name in names if not is_output_column(table, name)),
        *roles.filter_names(discrete, *label_patterns),
        *roles.find_index_columns(scalars),
    ]


def _group_by_stem(table: Table, names: Sequence[str]) -> list[list[str]]:
    """Return the lists, single columns and groups of columns whose names suggest outputs."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        stem, class_name = roles.split_name(name)
        if table.contents[name] == "list":
            field = roles.get_base_name(name)
            is_score = roles.is_output_stem(field) or not roles.is_match(
                field, roles.CLASS_LIST, "bytes|rank"
            )
            if is_score and (roles.is_output_stem(field) or roles.is_output_stem(stem)):
                groups[name, "list"].append(name)
        elif roles.is_output_stem(stem):
            position = (
                "whole" if not class_name else "prefix" if name.startswith(stem) else "suffix"
            )
            groups[roles.normalize_name(stem), position].append(name)
    for key, group in groups.items():
        numbered = [name for name in group if roles.split_name(name)[1].isdecimal()]
        if len(numbered) > 1 and len(numbered) + len(_list_statistics(group)) == len(group):
            groups[key] = _sort_by_class_number(numbered)
    return list(groups.values())


def _list_statistics(columns: Sequence[str]) -> list[str]:
    """Return the suffixes that are not class names, such as `max` in `logit_max`."""
    suffixes = [roles.normalize_name(roles.split_name(name)[1]) for name in columns]
    return roles.filter_names(suffixes, roles.STATISTIC, *["true"] * ("false" not in suffixes))


def _has_unambiguous_name(table: Table, columns: Sequence[str]) -> bool:
    """Return whether the names of `columns` state a kind, and a class for each column."""
    stem = roles.split_name(columns[0])[0]
    if table.contents[columns[0]] == "list":
        return bool(
            roles.get_stem_kind(stem) or roles.get_stem_kind(roles.get_base_name(columns[0]))
        )
    suffixes = [roles.normalize_name(roles.split_name(name)[1]) for name in columns]
    heads, _, tails = map(set, zip(*(suffix.partition("_") for suffix in suffixes), strict=True))
    # A grid such as logit_0_0, logit_0_1, logit_1_0, logit_1_1 has members as well as classes.
    is_grid = len(heads) > 1 and len(tails) > 1 and len(heads) * len(tails) == len(columns)
    is_mixed = len(set(map(str.isdecimal, suffixes))) > 1 or bool(_list_statistics(columns))
    has_kind_prefix = roles.get_stem_kind(stem) is not None and columns[0].startswith(stem)
    return has_kind_prefix and not is_grid and not is_mixed


def _select_single_columns(
    table: Table, names: Sequence[str], groups: Sequence[Sequence[str]], labels: Collection[str]
) -> list[str]:
    """Return the columns that may be a binary model's output or the top-class confidence."""
    float_count = list(table.contents.values()).count("number")

    def is_binary_output(name: str) -> bool:
        stem, class_name = roles.split_name(name)
        if not roles.get_stem_kind(stem) or _list_statistics([name]):
            return (class_name or name).casefold() in labels
        if not class_name:
            # A comment such as "logits of resnet" can pass for the header of three columns.
            return float_count < 2 or not roles.is_match(stem, ".*(s|max)")
        is_class = class_name.casefold() in {*labels, *_BINARY_CLASS_NAMES}
        return is_class or (float_count == 1 and name.startswith(stem))

    outputs = list(filter(is_binary_output, names))
    # A column that is named only after a class may be one of several classes.
    outputs = [name for name in outputs if roles.get_named_kind(name) or float_count == 1]
    has_true_and_generic_label = all(
        roles.filter_names(table.contents, pattern)
        for pattern in (roles.TRUE_LABEL, roles.GENERIC_LABEL)
    )
    prediction_names = roles.filter_names(table.contents, roles.PREDICTION, roles.CORRECT, "class")
    if has_true_and_generic_label or any(table.contents[n] != "number" for n in prediction_names):
        scores = roles.filter_names(names, "(.*_)?score", roles.FREQUENCY)
        return outputs or roles.filter_names(names, roles.CONFIDENCE) or scores
    if prediction_names and not outputs:
        return roles.filter_names(names, roles.CONFIDENCE)
    # Next to a column per class, a single probability is that of the predicted class.
    is_summary = any(
        not roles.get_named_kind(g[0]) or is_output_column(table, g[0]) for g in groups
    )
    return [] if is_summary else outputs


def _read_label_names(table: Table, annotation_columns: Collection[str]) -> set[str]:
    """Return the case-folded values of the text columns that may hold labels."""
    names = [*roles.filter_names(table.contents, roles.GENERIC_LABEL, roles.TRUE_LABEL)]
    labels: set[str] = set()
    for name in dict.fromkeys([*annotation_columns, *names]):
        if table.contents[name] == "text":
            column = table.read_columns([name], max_row_count=50 * SAMPLE_ROW_COUNT)[name]
            labels |= {str(label).casefold() for label in column.ravel().tolist()}
    return labels


def _are_outputs(
    table: Table, columns: Sequence[str], labels: Collection[str], numeric_columns: Sequence[str]
) -> bool:
    """Return whether the values of `columns`, whose names state no kind, are outputs."""
    if any(table.contents[name] == "list" for name in columns):
        names = [columns[0], roles.get_base_name(columns[0])]
        if len(columns) > 1 or not roles.filter_names(names, roles.GENERIC_OUTPUT):
            return False
        values = np.ma.filled(
            table.read_columns(columns, max_row_count=SAMPLE_ROW_COUNT)[columns[0]].astype(float),
            np.nan,
        )
        return values.ndim > 2 or _have_constant_sum(values) or _are_homogeneous(values)
    if len(columns) == 1:
        is_only_column = len(table.contents) - len(set(_list_metadata_columns(table))) == 1
        return is_only_column and columns[0] in ("0", "column0")

    cells = table.read_columns(columns, max_row_count=50 * SAMPLE_ROW_COUNT)
    is_exhaustive = set(columns) == set(numeric_columns)
    if any(column.dtype == object for column in cells.values()):
        # Reading the columns in full reports the cell that is not a number.
        return is_exhaustive
    values = np.stack([np.ma.filled(cells[name].astype(float), np.nan) for name in columns], 1)
    class_names = extract_class_names(columns)
    are_labels = (all(n.casefold() in labels for n in names) for names in (class_names, columns))
    if _have_constant_sum(values) or (is_exhaustive and any(are_labels)):
        return True
    is_numbered = any(class_names == [str(k + i) for k in range(len(columns))] for i in (0, 1))
    generic_names = roles.filter_names(columns, rf"({roles.GENERIC_OUTPUT}|column|v|)_?\d+")
    return is_numbered and len(generic_names) == len(columns) and _are_homogeneous(values)


def _are_class_columns(table: Table, columns: Sequence[str], first_rank: int) -> bool:
    """Return whether each row has distinct classes in `columns`, unlike one-hot labels."""
    if {table.contents[name] for name in columns} not in ({"text"}, {"integer"}):
        return False
    cells = table.read_columns(columns, max_row_count=SAMPLE_ROW_COUNT)
    rows = list(zip(*(cells[name].tolist() for name in columns), strict=True))
    is_one_hot = first_rank == 0 and {*row for row in rows} <= {0, 1}
    return not is_one_hot and all(len(set(row)) == len(row) or None in row for row in rows)


@np.errstate(all="ignore")
def _have_constant_sum(values: np.ndarray) -> bool:
    """Return whether the rows are probabilities, log-probabilities, percentages or vote counts."""
    if not len(values := values[~np.isnan(values).any(axis=1)]):
        return False
    is_count = len(values) >= _MIN_COUNT_ROW_COUNT and (values == values.round()).all()
    totals = [1, 100, *[values[0].sum()] * bool(is_count)]
    return any(
        p.min() >= 0 and (abs(p.sum(axis=1) - 1) <= SUM_TOLERANCE * 1.0001).all()
        for p in (np.exp(values), *(values / total for total in totals))
    )


@np.errstate(invalid="ignore")
def _are_homogeneous(values: np.ndarray) -> bool:
    """Return whether no column is an index, or holds integer labels among float columns."""
    values = values[~np.isnan(values).any(axis=1)]
    is_integer = (values == values.round()).all(axis=0) & np.isfinite(values).any(axis=0)
    has_index = len(values) > 2 and (np.diff(values, axis=0) == 1).all(axis=0).any()
    return bool(is_integer.all() == is_integer.any() and not has_index)


def _sort_by_class_number(columns: Sequence[str]) -> list[str]:
    """Return `columns` in numeric order, if all of their class names are numbers."""
    names = extract_class_names(columns)
    if not names or not all(map(str.isdecimal, names)):
        return list(columns)
    return [column for _, column in sorted(zip(map(int, names), columns, strict=True))]
