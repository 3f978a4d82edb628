"""Copy a checkpoint with its weight matrices and kernels quantized to `BIT_COUNT` bits."""

import sys

from safetensors import safe_open
from safetensors.numpy import load_file, save_file

BIT_COUNT = 5

input_path, output_path = sys.argv[1:]
weights = load_file(input_path)
for name, values in weights.items():
    if values.ndim > 1:
        step = abs(values).max() / (2 ** (BIT_COUNT - 1) - 1)
        weights[name] = (values / step).round() * step
with safe_open(input_path, "numpy") as file:
    save_file(weights, output_path, file.metadata())
