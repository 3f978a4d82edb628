"""A dataset as token sequences, with the position, the label and the text of each row."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from uqcli.config.inference import ModelSourceConfig
from uqcli.datasets.dataset import Dataset
from uqcli.datasets.texts import TextData, open_text_data
from uqcli.errors import InputError
from uqcli.pretrained.chat import tokenize_chats
from uqcli.pretrained.library import wrap_model_errors
from uqcli.pretrained.model import PretrainedModel
from uqcli.pretrained.sequences import (
    TokenSequence,
    tokenize_stream,
    tokenize_texts,
    tokenize_words,
)
from uqcli.pretrained.vocabulary import decode_text, decode_tokens

_CONTEXT_TOKEN_COUNT = 32
_PREDICTED_TOKENS = {"prediction": "predicted_token", "prediction_b": "predicted_token_b"}


class TokenData(NamedTuple):
    """A row is a scored position. Rows are in the order of the sequences."""

    dataset: Dataset
    tokenizer: Any
    is_causal: bool
    context: int
    token_ids: Sequence[np.ndarray]
    """Per sequence."""
    positions: Sequence[np.ndarray]
    """Per sequence, those whose logits are scored."""
    labels: np.ndarray | None
    """Per row: the next token, or the label of a word as it is stored."""
    truncated_count: int

    @property
    def shape(self) -> tuple[int, int]:
        """As if the sequences were padded to the longest."""
        return len(self.token_ids), max(map(len, self.token_ids))

    def compute_row_indices(self) -> np.ndarray:
        """Return the flat index of each row in `shape`."""
        _, length = self.shape
        return np.concatenate([index * length + p for index, p in enumerate(self.positions)])

    def list_tokens(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the text of the token that each row predicts or classifies."""
        sequence_indices, positions = np.unravel_index(row_indices, self.shape)
        starts = np.cumsum([0, *map(len, self.token_ids)])
        offsets = starts[sequence_indices] + positions + self.is_causal
        return decode_tokens(self.tokenizer, np.concatenate(self.token_ids)[offsets])

    def describe_row(self, record: Mapping[str, Any]) -> dict[str, str]:
        """Return the text entries of a top row, which is a sequence if the scores are reduced."""
        if "index" not in record:
            return {"text": decode_text(self.tokenizer, self.token_ids[record["row"]].tolist())}
        sequence_index, position = record["index"]
        token_ids, position = self.token_ids[sequence_index], position + self.is_causal
        tokens = {"token": token_ids[position]}
        if self.is_causal:
            tokens |= {
                name: record[key] for key, name in _PREDICTED_TOKENS.items() if key in record
            }
        texts = decode_tokens(self.tokenizer, np.array(list(tokens.values())))
        context = decode_text(self.tokenizer, token_ids[:position][-_CONTEXT_TOKEN_COUNT:].tolist())
        return {"context": context, **dict(zip(tokens, texts, strict=True))}


def open_token_data(models: Sequence[PretrainedModel], config: ModelSourceConfig) -> TokenData:
    """Tokenize the dataset with the first model's tokenizer, for a context that all accept."""
    model, options = models[0], config.inference
    is_causal, skip_count = model.task == "causal language model", options.skip_tokens or 0
    context = min(item.resolve_context(options.context) for item in models)
    if skip_count >= context - 1:
        raise InputError(
            f"--skip-tokens {skip_count} leaves no position of a context of {context} to score.",
            f"Use at most {context - 2}, or a longer --context.",
        )
    data = open_text_data(config.dataset, as_stream=is_causal)
    name, limit = data.dataset.name, config.dataset.limit
    if data.form != "stream":
        data = data._replace(dataset=data.dataset.select_rows(slice(limit)))
    with wrap_model_errors(
        f"tokenize {name} for {model.name}", "Check the texts and the tokenizer."
    ):
        sequences = list(islice(_tokenize_data(model, data, context), limit))

    # The logits at a position of a language model predict the token after it.
    targets = [np.flatnonzero(sequence.is_target[is_causal:]) for sequence in sequences]
    positions = [indices[indices >= skip_count] for indices in targets]
    if not any(map(len, positions)):
        unit = "assistant token" if data.form == "chats" else "token"
        raise InputError(
            f"{name} has no {unit} to score in positions {skip_count} to {context - 1}.",
            "Give a longer text, or check --context and --skip-tokens.",
        )
    token_ids, labels = [sequence.token_ids for sequence in sequences], None
    if is_causal:
        labels = np.concatenate(
            [ids[p + 1] for ids, p in zip(token_ids, positions, strict=True)], dtype=np.int64
        )
    elif data.word_labels is not None:
        pairs = zip(sequences, data.word_labels, strict=False)
        labels = np.array(
            [tags[index] for sequence, tags in pairs for index in sequence.word_indices], object
        )
    truncated_count = sum(sequence.is_truncated for sequence in sequences)
    return TokenData(
        data.dataset,
        model.tokenizer,
        is_causal,
        context,
        token_ids,
        positions,
        labels,
        truncated_count,
    )


def _tokenize_data(model: PretrainedModel, data: TextData, context: int) -> Iterator[TokenSequence]:
    tokenizer, rows, name = model.tokenizer, data.dataset.x, data.dataset.name
    is_causal = model.task == "causal language model"
    if not tokenizer.is_fast:
        raise InputError(
            f"The tokenizer of {model.name} does not give the offsets of its tokens.",
            "Save the model with a tokenizer.json.",
        )
    match data.form:
        case "stream":
            return tokenize_stream(tokenizer, rows[0], context)
        case "texts" if is_causal or rows.shape[1] == 1:
            return tokenize_texts(tokenizer, rows, context, is_causal=is_causal)
        case "words" if not is_causal:
            return tokenize_words(tokenizer, rows, context)
        case "chats" if is_causal and tokenizer.chat_template:
            return tokenize_chats(tokenizer, rows, context)
        case "chats" if is_causal:
            raise InputError(
                f"{model.name} has no chat template for the messages of {name}.",
                "Give an instruction-tuned model, or a column of plain texts.",
            )
    content = {"texts": "pairs of texts", "words": "lists of words", "chats": "messages"}[data.form]
    raise InputError(
        f"{model.name} is a {model.task}, which does not take the {content} of {name}.",
        "Select one column of texts with --columns.",
    )
