"""A training step as a CUDA graph. A small network's step otherwise waits for its own launches."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor


class StepGraph:
    """Runs `run_step`, which must neither read results nor branch on anything but the key."""

    def __init__(self, run_step: Callable[..., None], device: str) -> None:
        self._run_step, self._stream = run_step, torch.cuda.Stream(torch.device(device))
        self._key: Hashable = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: Sequence[Tensor] = ()

    def run_step(self, key: Hashable, *inputs: Tensor) -> None:
        """Run the first step of a key directly, capture the second, and replay the others."""
        key = key, *(tensor.shape for tensor in inputs)
        if key != self._key:
            # Libraries allocate and compile at first use, which a capture does not allow.
            self._key, self._inputs = key, ()
            self._run_on_stream(lambda: self._run_step(*inputs))
            return
        if self._inputs:
            torch._foreach_copy_([*self._inputs], inputs)
        else:
            self._inputs = [tensor.clone() for tensor in inputs]
            self._run_on_stream(self._capture_step)
        assert self._graph is not None
        self._graph.replay()

    def _capture_step(self) -> None:
        # `torch.cuda.graph` would also collect garbage and empty the cache, in every epoch.
        graph = torch.cuda.CUDAGraph()
        pool = None if self._graph is None else self._graph.pool()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            self._run_step(*self._inputs)
        finally:
            graph.capture_end()
        self._graph = graph

    def _run_on_stream(self, function: Callable[[], None]) -> None:
        current_stream = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current_stream)
        with torch.cuda.stream(self._stream):
            function()
        current_stream.wait_stream(self._stream)
