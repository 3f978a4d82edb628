"""Agreement between the vocabularies of models, and the text of tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from uqcli.errors import InputError
from uqcli.pretrained.model import PretrainedModel


def validate_same_vocabulary(
    first: PretrainedModel, others: Sequence[PretrainedModel]
) -> list[str]:
    """Reject a model for which an id means another token than for `first`, and return notes.

    Ids that only one of them has are padding, provided that the text has none of them.
    """
    notes, expected = [], {index: token for token, index in first.tokenizer.get_vocab().items()}
    for model in (model for model in others if model.files != first.files):
        if not model.files.has_tokenizer and model.class_count == first.class_count:
            notes.append(f"Assumed to share the first model's tokenizer: {model.name}")
            continue
        actual = {index: token for token, index in model.load_tokenizer().get_vocab().items()}
        shared_ids = expected.keys() & actual.keys()
        if (
            index := min((i for i in shared_ids if expected[i] != actual[i]), default=None)
        ) is not None:
            raise InputError(
                f"{first.name} and {model.name} have different tokenizers: token {index} is "
                f"'{expected[index]}' in one, and '{actual[index]}' in the other.",
                "Give models that share a tokenizer, or run uq evaluate on each.",
            )
    return notes


def decode_text(tokenizer: Any, token_ids: Sequence[int]) -> str:
    """Return the text of `token_ids`, with its special tokens and its spaces unchanged."""
    return str(tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))


def decode_tokens(tokenizer: Any, token_ids: np.ndarray) -> np.ndarray:
    """Return the text that each token adds to a sequence."""
    # At the start of a sequence, some decoders drop a token's leading space.
    prefix_ids = tokenizer.encode("a", add_special_tokens=False)
    prefix = decode_text(tokenizer, prefix_ids)
    distinct_ids, inverse = np.unique(token_ids, return_inverse=True)
    texts = (decode_text(tokenizer, [*prefix_ids, index]) for index in distinct_ids.tolist())
    return np.asarray(np.array([text.removeprefix(prefix) for text in texts], object)[inverse])
