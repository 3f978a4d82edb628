"""Text datasets: a text file, a list of strings, or a table of texts, conversations or words."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from uqcli.config.dataset import DatasetConfig
from uqcli.datasets.dataset import Dataset
from uqcli.datasets.features import find_column, select_id_column
from uqcli.datasets.labels import attach_external_labels, attach_labels
from uqcli.errors import InputError, format_count, format_list
from uqcli.io.staging import get_local_path
from uqcli.io.tables import (
    get_complete_column,
    is_dataframe,
    open_dataframe,
    open_table,
    require_columns,
)
from uqcli.io.tables.table import Table
from uqcli.io.tensors import TABLE_FORMATS, detect_format
from uqcli.sources import roles
from uqcli.sources.annotations import find_label_column
from uqcli.sources.rows import validate_ids

type TextForm = Literal["stream", "texts", "chats", "words"]

_MESSAGES = "messages"
_MESSAGE_KEYS = ("role", "content")
_MESSAGE_COLUMNS = [f"{_MESSAGES}.{key}" for key in _MESSAGE_KEYS]
_TAG_PATTERN = r"(.*_)?tags?"


class TextData(NamedTuple):
    """A dataset whose `x` has the dtype object."""

    form: TextForm
    dataset: Dataset
    """A row is the whole stream, one or two texts, a list of messages, or a list of words."""
    word_labels: Sequence[Sequence[Any]] | None = None


def open_text_data(config: DatasetConfig, *, as_stream: bool = False) -> TextData:
    """Open all rows. A .txt file has a text per line or, with `as_stream`, is one text."""
    data, name = config.data, config.name
    if isinstance(data, list | tuple) and data and all(isinstance(item, str) for item in data):
        return _wrap_texts(Dataset(name, _to_objects(data)[:, None]), config)
    if data is not None and is_dataframe(data):
        return _read_table(open_dataframe(data, name), config)
    if data is None and name.lower().removesuffix(".gz").endswith(".txt"):
        return _read_text_file(config, as_stream)
    if data is None and not os.path.isdir(name) and detect_format(name) in TABLE_FORMATS:
        result = _read_table(open_table(name), config)
        return result._replace(dataset=result.dataset._replace(files=[name]))
    raise InputError(
        f"{name} holds no text for the model's tokenizer.",
        "Give a .txt file or a table or, in Python, a list of strings or a DataFrame.",
    )


def describe_truncation(count: int) -> list[str]:
    """Return the note about `count` truncated texts, if there are any."""
    return [f"The context length truncates {format_count(count, 'text')}."] if count else []


def _read_text_file(config: DatasetConfig, as_stream: bool) -> TextData:
    path = config.name
    try:
        text = Path(get_local_path(path)).read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is not valid UTF-8.", "Save it again as UTF-8.") from None
    if not text or text.isspace():
        raise InputError(f"{path} is empty, apart from whitespace.", "Give a file with text.")
    if as_stream:
        return TextData("stream", Dataset(path, _to_objects([text]), files=[path]))
    lines = list(filter(str.strip, text.split("\n")))
    return _wrap_texts(Dataset(path, _to_objects(lines)[:, None], files=[path]), config)


def _wrap_texts(dataset: Dataset, config: DatasetConfig) -> TextData:
    _validate_cells(dataset.x[:, 0], dataset.name)
    return TextData("texts", attach_external_labels(dataset, config))


def _read_table(table: Table, config: DatasetConfig) -> TextData:
    path, names = config.name, list(table.contents)
    label_column = find_column(names, config.labels)
    if config.labels is None:
        label_column = find_label_column([n for n in names if n not in config.columns], path)
    id_columns = roles.find_id_columns(names)
    if config.ids is not None:
        id_columns = list(filter(None, [find_column(names, config.ids)]))
    columns = _select_text_columns(table, config, [label_column, *id_columns])
    cells = table.read_values(columns)
    for name, values in cells.items():
        _validate_cells(values, f"column '{name}' of {path}")

    form, x = _build_rows(table, cells)
    dataset = Dataset(path, x, label_column=label_column)
    id_columns = [n for n in id_columns if n not in columns and table.contents[n] != "list"]
    id_cells = table.read_columns(id_columns, id_names=id_columns)
    if (
        id_name := next(iter(id_columns), None)
        if config.ids
        else select_id_column(id_cells, id_columns)
    ):
        ids = validate_ids(get_complete_column(id_cells, id_name, path), (len(x),), path)
        dataset = dataset._replace(ids=ids, id_name=id_name)
    if form == "words":
        return TextData(form, dataset, _read_word_labels(table, config, label_column, x))
    if label_column is None:
        return TextData(form, attach_external_labels(dataset, config, names))
    labels = get_complete_column(table.read_columns([label_column]), label_column, path)
    return TextData(form, attach_labels(dataset, labels, config))


def _select_text_columns(
    table: Table, config: DatasetConfig, excluded: Sequence[str | None]
) -> list[str]:
    path, names = config.name, list(table.contents)
    if {*_MESSAGE_COLUMNS} <= {*names} and list(config.columns) in ([], [_MESSAGES]):
        return _MESSAGE_COLUMNS
    if config.columns:
        columns = [name for item in config.columns for name in require_columns(names, item, path)]
    else:
        annotations = roles.filter_names(names, roles.GENERIC_LABEL, roles.ID, _TAG_PATTERN)
        columns = [
            n for n in names if table.contents[n] == "text" and n not in (*excluded, *annotations)
        ]
    is_pair = len(columns) == 2 and config.columns and not any(map(table.get_list_depth, columns))
    if len(columns) != 1 and not is_pair:
        raise InputError(
            f"Cannot tell which column of {path} holds the text: {format_list(columns or names)}.",
            "Select one with --columns NAME, or two for a pair of texts.",
        )
    if _MESSAGES in columns:
        raise InputError(
            f"The messages of {path} are not lists of records with a role and a content.",
            "Save the conversations as JSON Lines or Parquet.",
        )
    return columns


def _build_rows(table: Table, cells: dict[str, list[Any]]) -> tuple[TextForm, np.ndarray]:
    if list(cells) == _MESSAGE_COLUMNS:
        turns = (zip(*lists, strict=True) for lists in zip(*cells.values(), strict=True))
        chats = [[dict(zip(_MESSAGE_KEYS, turn, strict=True)) for turn in chat] for chat in turns]
        return "chats", _to_objects(chats)
    columns = list(map(_to_objects, cells.values()))
    if table.get_list_depth(next(iter(cells))):
        return "words", columns[0]
    return "texts", np.stack(columns, axis=1)


def _read_word_labels(
    table: Table, config: DatasetConfig, column: str | None, sentences: np.ndarray
) -> list[Any] | None:
    tag_columns = roles.filter_names(table.contents, _TAG_PATTERN)
    if column is None and config.labels is None and not tag_columns:
        return None
    if column is None and (config.labels is not None or len(tag_columns) > 1):
        raise InputError(
            f"Cannot tell which column of {config.name} holds the labels of the words: "
            f"{format_list(tag_columns or table.contents)}.",
            "Select one with --labels NAME.",
        )
    column = column or tag_columns[0]
    labels = table.read_values([column])[column]
    for row, (words, tags) in enumerate(zip(sentences, labels, strict=True)):
        if not isinstance(tags, list) or len(tags) != len(words) or None in tags:
            raise InputError(
                f"Row {row} of {config.name} does not have one label per word in '{column}'.",
                "Give a list of labels that is as long as the list of words.",
            )
    return labels


def _validate_cells(cells: Sequence[Any] | np.ndarray, location: str) -> None:
    if not len(cells):
        raise InputError(f"There is no text in {location}.", "Check the step that saved it.")
    for row, cell in enumerate(cells):
        is_list = isinstance(cell, list)
        if not cell or (
            not all(isinstance(item, str) for item in cell) if is_list else cell.isspace()
        ):
            raise InputError(
                f"Row {row} of {location} is empty, or has an entry that is not text.",
                "Fill in the text, or remove the row. Rows count from 0.",
            )


def _to_objects(values: Sequence[Any]) -> np.ndarray:
    """Return a vector, even of lists that are equally long."""
    return np.fromiter(values, object, len(values))
