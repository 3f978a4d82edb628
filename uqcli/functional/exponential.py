"""The exponential function, which accounts for half of the scoring time."""

import math
import sys
from functools import cache
from typing import Any

import numpy as np
lazy from threadpoolctl import ThreadpoolController

from uqcli.functional.arrays import Array, get_namespace

_MIN_TORCH_KERNEL_SIZE = 1 << 17


def exp(array: Array) -> Array:
    """Return the exponential, using torch's kernel for a large NumPy block if torch is imported.

    On AVX2, `torch.exp2` is more than twice as fast as `np.exp`. The change of base adds one
    rounding of the exponent, which the error tolerances allow for.
    """
    torch: Any = sys.modules.get("torch")
    is_large_block = array.ndim == 3 and math.prod(array.shape) >= _MIN_TORCH_KERNEL_SIZE
    if not (is_large_block and array.dtype == np.float32 and hasattr(torch, "from_numpy")):
        return get_namespace(array).exp(array)
    powers = array * np.float32(math.log2(math.e))
    # Torch initializes a thread's OpenMP thread count on first use, which would reset the limit.
    torch.get_num_threads()
    # The engine's threads already occupy all cores.
    with _get_openmp_controller().limit(limits=1):
        torch.from_numpy(powers).exp2_()
    return powers


@cache
def _get_openmp_controller() -> Any:
    """Return a controller of the OpenMP runtimes, whose thread limits are thread-local."""
    return ThreadpoolController().select(prefix=["libgomp", "libiomp", "libomp"])
