"""End-to-end process times of inference and training, against plain PyTorch loops.

The duration does not depend on the values, so the weights and the images are random.
"""

import gzip
import os
import tempfile
from contextlib import chdir

import numpy as np
import torch
from alternatives.inference_loop import ResNet
from timing import build_script_call, build_uq_call, measure_medians, print_row

RESNET_DEPTHS, IMAGE_COUNT, LOOP_BATCH_SIZE = (20, 32, 44, 56), 5_000, 128


def write_synthetic_mnist(directory):
    """Write random images and labels with the shapes and the file format of MNIST."""
    rng = np.random.default_rng(0)
    os.mkdir(directory)
    for split, row_count in (("train", 60_000), ("t10k", 10_000)):
        shape = (row_count, 28, 28)
        images = rng.integers(256, size=shape) * (rng.random(shape) < 0.2)
        labels = rng.integers(10, size=row_count)
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            with gzip.open(f"{directory}/{split}-{name}-ubyte.gz", "wb", compresslevel=1) as file:
                file.write(header + values.astype(np.uint8).tobytes())


def benchmark_inference(run_count):
    rng = np.random.default_rng(0)
    np.save("x.npy", rng.integers(256, size=(IMAGE_COUNT, 32, 32, 3), dtype=np.uint8))
    paths = [f"{depth}.pt" for depth in RESNET_DEPTHS]
    for path, depth in zip(paths, RESNET_DEPTHS, strict=True):
        torch.save(ResNet(depth).state_dict(), path)
    options = [f"--model=resnet{depth}" for depth in RESNET_DEPTHS]
    options += ["--dataset=x.npy", "--normalize=imagenet", "--device=cpu"]
    calls = {
        "bi": build_uq_call("bi", *paths, *options),
        "logits": build_uq_call("logits", *paths, *options, "-o", "z.npy"),
        "loop": build_script_call("inference_loop", "x.npy", LOOP_BATCH_SIZE, *paths),
    }
    medians = measure_medians(calls, run_count)
    for command in ("bi", "logits"):
        durations = {"uq": medians[command], "plain loop": medians["loop"]}
        print_row(f"`{command} --dataset`", f"4 ResNets, {IMAGE_COUNT:,} images", durations)


def benchmark_training(run_count, device="cpu"):
    write_synthetic_mnist("synthetic-digits")

    def train_model(command, output_name, *options):
        # Each run needs a new output path, because `uq` does not overwrite checkpoints.
        with tempfile.TemporaryDirectory(dir=".") as directory:
            options += ("--device", device, "-o", f"{directory}/{output_name}")
            build_uq_call(command, "--dataset", "synthetic-digits", *options)()

    calls = {
        "edl-train": lambda: train_model("edl-train", "model.safetensors"),
        "ensemble-train": lambda: train_model("ensemble-train", "members", "--members", 2),
        "loop": build_script_call("classic_loop", "synthetic-digits", device),
    }
    medians = measure_medians(calls, run_count)
    for job, duration in (
        ("`edl-train`", medians["edl-train"]),
        ("`ensemble-train`, per member", medians["ensemble-train"] / 2),
    ):
        durations = {"uq": duration, "classic loop": medians["loop"]}
        print_row(job, f"MNIST's shapes, {device}", durations)


def run_benchmarks(is_selected, run_count):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if is_selected("bi logits --dataset"):
            benchmark_inference(run_count)
        if is_selected("edl-train ensemble-train"):
            benchmark_training(run_count)
