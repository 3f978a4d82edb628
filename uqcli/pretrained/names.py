"""Recognizing the name of a Transformers model, without importing the library."""

import os

HUB_PREFIX = "hf://"


def is_gguf(name: str) -> bool:
    """Return whether `name` has the extension of a GGUF file."""
    return name.lower().endswith(".gguf")


def is_pretrained(item: object) -> bool:
    """Return whether `item` names a model on the Hub, a GGUF file or a model directory."""
    if not isinstance(item, str):
        return False
    has_config = os.path.isfile(os.path.join(item, "config.json"))
    return item.startswith(HUB_PREFIX) or is_gguf(item) or has_config
