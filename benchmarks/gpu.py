"""Scoring, inference and training on a GPU, with synthetic data."""

import os
import tempfile
from contextlib import chdir
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from alternatives import torch_script
from large import write_repeated_logits
from models import benchmark_training
from PIL import Image
from timing import build_script_call, build_uq_call, measure_duration, measure_medians, print_row
lazy from language_models import benchmark_random_pair
lazy from torchvision.models import resnet50

import uqcli

# A shape of two axes is that of each side of a divergence.
TENSOR_CASES = [
    ((10, 27_000, 1_000), torch.float32),
    ((4, 1_400, 50_257), torch.float32),
    ((4, 1_024, 128_256), torch.bfloat16),
    ((10, 2_700_000, 10), torch.float32),
    ((4_096, 128_256), torch.float32),
    ((4_096, 128_256), torch.bfloat16),
]
DISTILLATION_SHAPE, REPEAT_COUNT = (4_096, 128_256), 20
IMAGE_COUNT, WINDOW_COUNT = 20_000, 512


def generate_inputs(shape, dtype):
    """Return the arguments of BI or of a divergence: a common signal plus independent noise."""
    torch.manual_seed(0)
    signal = 3 * torch.randn(shape[-2:], device="cuda")
    count = 1 if len(shape) == 3 else 2
    return [torch.randn(shape, device="cuda").add_(signal).to(dtype) for _ in range(count)]


def describe_input(shape, dtype):
    return f"{' × '.join(f'{size:,}' for size in shape)}, {str(dtype).removeprefix('torch.')}"


def measure_kernel_duration(function):
    """Return the mean duration of back-to-back calls, after a warm-up."""

    def call_repeatedly():
        for _ in range(REPEAT_COUNT):
            function()
        torch.cuda.synchronize()

    call_repeatedly()
    return measure_duration(call_repeatedly) / REPEAT_COUNT


def measure_extra_megabytes(function):
    torch.cuda.reset_peak_memory_stats()
    allocated_bytes = torch.cuda.memory_allocated()
    function()
    return (torch.cuda.max_memory_allocated() - allocated_bytes) / 1e6


def upcast_inputs(formula):
    """Return `formula` in float32, without which bfloat16 would leave no correct digit."""
    return lambda *tensors: formula(*(tensor.float() for tensor in tensors))


def benchmark_tensors():
    for shape, dtype in TENSOR_CASES:
        inputs = generate_inputs(shape, dtype)
        function, formula = uqcli.bregman_information, upcast_inputs(torch_script.compute_bi)
        if len(inputs) == 2:
            function = uqcli.bregman_divergence
            formula = upcast_inputs(torch_script.compute_divergence)
        torch.compiler.reset()
        functions = {"uq": function, "eager": formula, "compiled": torch.compile(formula)}
        durations = {n: measure_kernel_duration(partial(f, *inputs)) for n, f in functions.items()}
        # A copy moves each byte twice, so half of its time is that of reading at full bandwidth.
        copy_duration = measure_kernel_duration(inputs[0].clone) * len(inputs)
        durations["memory bandwidth"] = copy_duration / 2
        print_row(f"`{function.__name__}`", describe_input(shape, dtype), durations)


def benchmark_distillation_loss():
    teacher, student = generate_inputs(DISTILLATION_SHAPE, torch.bfloat16)
    student.requires_grad_()

    def compute_gradient(formula):
        torch.autograd.grad(formula(teacher, student).mean(), student)

    formula = upcast_inputs(torch_script.compute_divergence)
    formulas = {
        "uq": uqcli.bregman_divergence,
        "eager": formula,
        "compiled": torch.compile(formula),
    }
    calls = {name: partial(compute_gradient, formula) for name, formula in formulas.items()}
    durations = {name: measure_kernel_duration(call) for name, call in calls.items()}
    megabytes = {name: measure_extra_megabytes(call) for name, call in calls.items()}
    durations[f"eager in {megabytes['eager']:,.0f} MB"] = durations.pop("eager")
    description = describe_input(DISTILLATION_SHAPE, torch.bfloat16)
    print_row("`bregman_divergence`, with backward", description, durations, megabytes["uq"])


def benchmark_file(run_count):
    write_repeated_logits("z.npy", 10)
    calls = {
        device: build_uq_call("bi", "z.npy", "--device", device) for device in ("auto", "cuda")
    }
    calls["script"] = build_script_call("torch_script", "bi_on_gpu", "z.npy")
    calls["cuda"]()
    medians = measure_medians(calls, run_count)
    for device in ("auto", "cuda"):
        durations = {"uq": medians[device], "`.cuda()` script": medians["script"]}
        print_row(f"`bi --device {device}`", "8 GB", durations)
    os.remove("z.npy")


def write_photographs(directory):
    """Write JPEG files of ImageNet's typical size, about 100 kB each, as links to a few."""
    rng = np.random.default_rng(0)
    os.makedirs(directory)
    for index in range(IMAGE_COUNT):
        if index < 100:
            pixels = rng.integers(256, size=(125, 166, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((500, 375)).save(f"{directory}/{index}.jpg", quality=85)
        else:
            os.link(f"{directory}/{index % 100}.jpg", f"{directory}/{index}.jpg")


def benchmark_image_models(run_count):
    write_photographs("photos/all")
    paths = [f"{index}.pt" for index in range(3)]
    for path in paths:
        torch.save(resnet50(zero_init_residual=True).state_dict(), path)
    options = "--model torchvision.models:resnet50 --resize 256 --crop 224 --normalize imagenet"
    arguments = "bi", *paths, *options.split(), "--dataset", "photos"
    calls = {
        dtype: build_uq_call(*arguments, "--dtype", dtype) for dtype in ("float32", "bfloat16")
    }
    calls["loop"] = build_script_call("image_loop", "photos", "cuda", *paths)
    medians = measure_medians(calls, run_count)
    for dtype in ("float32", "bfloat16"):
        durations = {"uq": medians[dtype], "plain loop": medians["loop"]}
        print_row(f"`bi --dtype {dtype}`", f"3 ResNet-50s, {IMAGE_COUNT:,} JPEG files", durations)


def run_benchmarks(is_selected, run_count):
    if not torch.cuda.is_available():
        print("| Not run: torch finds no GPU | | | | | |")
        return
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if is_selected("bregman_information bregman_divergence"):
            benchmark_tensors()
        if is_selected("bregman_divergence with backward"):
            benchmark_distillation_loss()
        torch.cuda.empty_cache()
        if is_selected("bi 8 GB"):
            benchmark_file(run_count)
        if is_selected("divergence of language models"):
            benchmark_random_pair(WINDOW_COUNT, "cuda", run_count)
        if is_selected("bi ResNet-50s") and find_spec("torchvision"):
            benchmark_image_models(run_count)
        if is_selected("edl-train ensemble-train"):
            benchmark_training(run_count, "cuda")
