"""From texts and images to the batches of one classifier."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, count
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
lazy from PIL import Image

from uqcli.datasets.pixels import decode_image
from uqcli.pretrained.batching import get_token_budget, group_by_length, pad_sequences
from uqcli.pretrained.model import PretrainedModel
from uqcli.runtime.threads import get_core_count

_CPU_IMAGE_COUNT, _GPU_IMAGE_COUNT = 4, 128
_COUNT_BATCH_SIZE = 1024


class InputBatch(NamedTuple):
    """The arguments of a network, on its device."""

    indices: np.ndarray | slice
    """Of the rows that the batch holds."""
    x: Tensor
    named_inputs: dict[str, Tensor]


class Preprocessor(Protocol):
    """Converts the rows of a dataset for a model that brings its own preprocessing."""

    @property
    def chunk_size(self) -> int:
        """The number of rows to pass at once."""

    def iterate_batches(self, x: Any, batch_size: int | None) -> Iterator[InputBatch]:
        """Yield each row of `x` once, in any order."""


class TextPreprocessor:
    """Tokenizes rows of one text or of a pair."""

    # Enough for the texts of a batch to have almost the same length.
    chunk_size = 4096

    def __init__(self, model: PretrainedModel, context: int | None) -> None:
        self._tokenizer, self._device = model.tokenizer, model.device
        self._context = model.resolve_context(context)
        # A decoder classifies the last token before the padding, and so must know its id.
        self._pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)

    def find_truncated_rows(self, texts: np.ndarray) -> np.ndarray:
        """Return, per row, whether it exceeds the context."""
        parts = np.split(texts, range(_COUNT_BATCH_SIZE, len(texts), _COUNT_BATCH_SIZE))
        tokenized = (self._tokenizer(*part.T.tolist()).input_ids for part in parts)
        return np.array(
            [len(token_ids) > self._context for part in tokenized for token_ids in part]
        )

    def iterate_batches(self, x: np.ndarray, batch_size: int | None) -> Iterator[InputBatch]:
        columns = self._tokenizer(
            *x.T.tolist(), truncation=True, max_length=self._context, return_attention_mask=True
        )
        lengths = np.array(list(map(len, columns["input_ids"])))
        batch_size = 1 if self._pad_id is None else batch_size
        for indices in group_by_length(lengths, get_token_budget(self._device), batch_size):
            tensors = {
                name: pad_sequences(
                    [rows[index] for index in indices],
                    (self._pad_id or 0) if name == "input_ids" else 0,
                    self._device,
                )
                for name, rows in columns.items()
            }
            yield InputBatch(indices, tensors.pop("input_ids"), tensors)


class ImagePreprocessor:
    """Applies a model's image processor to paths, or to uint8 images with the channels first."""

    def __init__(self, model: PretrainedModel) -> None:
        self._processor, self._device = model.load_image_processor(), model.device
        self._dtype = getattr(torch, model.dtype)
        self._mode = "L" if getattr(model.config, "num_channels", 3) == 1 else "RGB"
        self._batch_size = _CPU_IMAGE_COUNT if model.device == "cpu" else _GPU_IMAGE_COUNT
        self.chunk_size = 8 * self._batch_size

    def iterate_batches(self, x: np.ndarray, batch_size: int | None) -> Iterator[InputBatch]:
        step = batch_size or self._batch_size
        with ThreadPoolExecutor(get_core_count()) as pool:
            pixels = pool.map(self._process_image, x)
            for start, images in zip(
                count(0, step), batched(pixels, step, strict=False), strict=False
            ):
                tensor = torch.from_numpy(np.stack(images)).to(self._device, self._dtype)
                yield InputBatch(slice(start, start + step), tensor, {})

    def _process_image(self, item: str | np.ndarray) -> np.ndarray:
        if isinstance(item, str):
            image = decode_image(item)
        else:
            image = Image.fromarray(item[0] if len(item) == 1 else np.moveaxis(item, 0, -1))
        return np.asarray(self._processor(image.convert(self._mode)).pixel_values[0])
