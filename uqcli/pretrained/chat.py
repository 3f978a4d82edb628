"""Conversations as sequences of token ids, in which the assistant's tokens are the targets."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from uqcli.pretrained.sequences import TokenSequence

type Messages = Sequence[Mapping[str, str]]

# Private-use characters, which no template changes.
_PLACEHOLDER = "\ue000\ue001"


def tokenize_chats(
    tokenizer: Any, chats: Iterable[Messages], context: int
) -> Iterator[TokenSequence]:
    """Yield the first `context` tokens of each conversation."""
    has_markers = re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", tokenizer.get_chat_template())
    for messages in chats:
        token_ids, is_target = (_read_markers if has_markers else _locate_replies)(
            tokenizer, messages
        )
        yield TokenSequence(token_ids[:context], is_target[:context], len(token_ids) > context)


def _read_markers(tokenizer: Any, messages: Messages) -> tuple[np.ndarray, np.ndarray]:
    """Let the template's generation blocks select the targets."""
    result = tokenizer.apply_chat_template(
        messages, return_dict=True, return_assistant_tokens_mask=True
    )
    return np.array(result["input_ids"], np.int32), np.array(result["assistant_masks"], bool)


def _locate_replies(tokenizer: Any, messages: Messages) -> tuple[np.ndarray, np.ndarray]:
    """Select the content of each reply, and the special token that ends its turn.

    A reply is where the text changes if its content is replaced. Rendering the conversation up to
    each turn would fail for the templates that format the last turn differently.
    """
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    token_ids = np.array(encoding.input_ids, np.int32)
    starts, stops = np.array(encoding.offset_mapping).T
    is_special = np.isin(token_ids, list(tokenizer.added_tokens_decoder))
    is_target = np.zeros(len(token_ids), bool)
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        changed = [*messages[:index], {**message, "content": _PLACEHOLDER}, *messages[index + 1 :]]
        other = tokenizer.apply_chat_template(changed, tokenize=False)
        start = _count_common_prefix(text, other)
        stop = len(text) - _count_common_prefix(text[start:][::-1], other[::-1])
        is_target |= (stops > start) & (starts < stop)
        following = slice(first := np.count_nonzero(starts < stop), first + 1)
        is_target[following] |= is_special[following]
    return token_ids, is_target


def _count_common_prefix(first: str, second: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second, strict=False)))
