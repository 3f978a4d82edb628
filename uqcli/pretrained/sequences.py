"""Texts as sequences of token ids, with the positions that are scored."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, count
from typing import Any, NamedTuple

import numpy as np

# A tokenizer takes several hundred bytes per token, so a long text is tokenized in pieces. The
# margins give the tokens at the ends of a piece the same neighbors as in the whole text.
_PIECE_LENGTH, _MARGIN_LENGTH = 1 << 16, 1 << 12
_TEXT_BATCH_SIZE = 256


class TokenSequence(NamedTuple):
    """One window or text."""

    token_ids: np.ndarray
    is_target: np.ndarray
    """Per token, whether it is predicted or classified."""
    is_truncated: bool = False
    word_indices: Sequence[int] = ()
    """Per target, the index of its word, if the text was given as words."""


def tokenize_stream(tokenizer: Any, text: str, context: int) -> Iterator[TokenSequence]:
    """Yield consecutive windows of `context` tokens. A last window of one token is dropped."""
    pending = np.empty(0, np.int32)
    for token_ids in _iterate_pieces(tokenizer, text):
        pending = np.concatenate([pending, token_ids])
        *windows, pending = np.split(pending, range(context, len(pending) + 1, context))
        yield from (TokenSequence(window, np.ones(context, bool)) for window in windows)
    if len(pending) > 1:
        yield TokenSequence(pending, np.ones(len(pending), bool))


def tokenize_texts(
    tokenizer: Any, texts: np.ndarray, context: int, *, is_causal: bool
) -> Iterator[TokenSequence]:
    """Yield a sequence per row of `texts`. A token classifier has no special token as a target."""
    for start in range(0, len(texts), _TEXT_BATCH_SIZE):
        columns = texts[start : start + _TEXT_BATCH_SIZE].T.tolist()
        for encoding in tokenizer(*columns, truncation=True, max_length=context).encodings:
            is_target = np.equal(encoding.special_tokens_mask, 0) | is_causal
            yield TokenSequence(
                np.array(encoding.ids, np.int32), is_target, bool(encoding.overflowing)
            )


def tokenize_words(
    tokenizer: Any, sentences: Iterable[Sequence[str]], context: int
) -> Iterator[TokenSequence]:
    """Yield a sequence per list of words, in which the first token of each word is a target."""
    options = {"is_split_into_words": True, "truncation": True, "max_length": context}
    for batch in batched(sentences, _TEXT_BATCH_SIZE, strict=False):
        for encoding in tokenizer(list(batch), **options).encodings:
            words = np.array([-1 if index is None else index for index in encoding.word_ids])
            is_target = (words >= 0) & (np.diff(words, prepend=-1) != 0)
            token_ids = np.array(encoding.ids, np.int32)
            yield TokenSequence(
                token_ids, is_target, bool(encoding.overflowing), words[is_target].tolist()
            )


def _iterate_pieces(tokenizer: Any, text: str) -> Iterator[np.ndarray]:
    """Yield the ids of `tokenizer(text)`. A token belongs to the piece in which it starts."""
    for start in count(0, _PIECE_LENGTH):
        stop, left = start + _PIECE_LENGTH, max(0, start - _MARGIN_LENGTH)
        encoding = tokenizer(text[left : stop + _MARGIN_LENGTH], return_offsets_mapping=True)
        # A special token that the tokenizer appends has the offset 0.
        offsets = left + np.maximum.accumulate([first for first, _ in encoding.offset_mapping])
        is_last = stop + _MARGIN_LENGTH >= len(text)
        yield np.array(encoding.input_ids, np.int32)[
            (offsets >= start) & (is_last | (offsets < stop))
        ]
        if is_last:
            return
