"""Lookup and loading of named arrays in a tensor file."""

from collections.abc import Sequence

import numpy as np

from uqcli.io.dtypes import promote_to_float
from uqcli.io.tensors.stored import TensorFile, validate_not_pickled, wrap_read_errors


def find_tensor(file: TensorFile, names: Sequence[str], split: str | None = None) -> str | None:
    """Return the key of the first of `names` in `file`, ignoring case: `x`, `x_test`, `test_x`."""
    keys = {key.lower().replace(".", "_"): key for key in file.tensors}
    if split is not None:
        names = [*(f"{name}_{split}", f"{split}_{name}") for name in names]
    return next((keys[name] for name in names if name in keys), None)


def load_tensor(path: str, file: TensorFile, key: str) -> np.ndarray:
    """Return the tensor `key` as a NumPy array, with bfloat16 promoted to float32."""
    tensor = file.tensors[key]
    validate_not_pickled(path, tensor)
    with wrap_read_errors(path):
        array = tensor.load_array()
    return np.asarray(promote_to_float(array, "bfloat16")) if tensor.dtype == "bfloat16" else array
