"""The torch executor: large blocks on one device, each copied while the previous one is scored."""

import traceback
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

import numpy as np
import torch

from uqcli.config.types import Columns
from uqcli.engine.threads import Scorer
from uqcli.errors import InputError
from uqcli.io.dtypes import to_numpy
from uqcli.runtime.threads import get_core_count
from uqcli.runtime.torch_state import wrap_device_errors
from uqcli.sources.batch import OutputBatch
from uqcli.sources.model_outputs import Block, MemberArray

BLOCK_VALUE_COUNT = 1 << 26
_COPY_THREAD_COUNT = min(8, get_core_count())


def score_on_device(
    batch: OutputBatch,
    scorer: Scorer,
    device: str,
    value_count: int = BLOCK_VALUE_COUNT,
    *,
    to_host: bool = True,
) -> Generator[Columns]:
    """Yield the columns of a batch, halving the block size whenever device memory runs out.

    The columns are NumPy arrays if `to_host`, which NumPy values require, and otherwise tensors.
    """
    iterate_blocks = _slice_blocks if batch.has_tensors else _copy_blocks
    start, step = 0, min(batch.count_rows(value_count), batch.row_count)
    while start < batch.row_count:
        block_lists = iterate_blocks(batch, range(start, batch.row_count, step), device)
        try:
            with wrap_device_errors(), closing(block_lists):
                for blocks in block_lists:
                    labels = batch.get_labels(start, start + step)
                    tensor = None if labels is None else torch.tensor(labels, device=device)
                    columns = scorer(*blocks, labels=tensor)
                    # Fetching waits for the device, so a copy never reuses memory that is in use.
                    yield {n: to_numpy(v) for n, v in columns.items()} if to_host else columns
                    start += step
        except torch.OutOfMemoryError as error:
            # The traceback would keep the failed block and its intermediate values allocated.
            traceback.clear_frames(error.__traceback__)
            blocks, step = [], step // 2
            if not step:
                raise InputError(
                    f"{device} has too little free memory for a single row.",
                    "Free some of its memory, or pass --device cpu.",
                ) from None


def _slice_blocks(batch: OutputBatch, starts: range, device: str) -> Generator[list[Block]]:
    for start in starts:
        blocks = batch.read_blocks(start, start + starts.step, to_host=False)
        yield [block.map_values(lambda array: array.values.to(device)) for block in blocks]


def _copy_blocks(batch: OutputBatch, starts: range, device: str) -> Generator[list[Block]]:
    stream = torch.cuda.Stream(torch.device(device)) if device.startswith("cuda") else None

    def copy_array(array: MemberArray) -> torch.Tensor:
        # Values keep their stored dtype, so that few bytes are transferred.
        dtype = getattr(torch, array.dtype)
        buffer = torch.empty(array.values.shape, dtype=dtype, pin_memory=stream is not None)
        # One thread copies from a file far more slowly than the bus transfers to a GPU.
        arrays = (to_numpy(buffer), array.values)
        list(copiers.map(np.copyto, *(np.array_split(a, _COPY_THREAD_COUNT, 1) for a in arrays)))
        return buffer.to(device, non_blocking=True)

    def copy_rows(start: int) -> list[Block]:
        with torch.cuda.stream(stream) if stream else nullcontext():
            blocks = batch.read_blocks(start, start + starts.step)
            blocks = [block.map_values(copy_array) for block in blocks]
        if stream:
            stream.synchronize()
        return blocks

    with ThreadPoolExecutor(_COPY_THREAD_COUNT) as copiers, ThreadPoolExecutor(1) as sender:
        yield from sender.map(copy_rows, starts, buffersize=1)
