"""In-process times of the public functions, against textbook formulas and other libraries."""

import os
import tempfile
from functools import partial
from itertools import product

import numpy as np
import torch
from alternatives import classic_loop, numpy_script, torch_script, torchmetrics_script
from inputs import LARGE_SHAPES, LONG_SHAPE, SMALL_SHAPE, WIDE_SHAPE, InputSpec
from sklearn.ensemble import BaggingClassifier
from sklearn.tree import DecisionTreeClassifier
from timing import measure_duration, measure_medians, print_row

import uqcli

BREGMAN_FUNCTIONS = {"bi": uqcli.bregman_information, "divergence": uqcli.bregman_divergence}


def run_forward_backward(function, first_input, *other_inputs):
    function(first_input.detach().requires_grad_(), *other_inputs).sum().backward()


def benchmark_bregman_function(name, spec, run_count):
    function, eager = BREGMAN_FUNCTIONS[name], torch_script.COMMANDS[name]
    job = f"`{function.__name__}`"
    tensors = [spec.generate_logits(seed) for seed in ((1, 2) if name == "divergence" else (1,))]
    arrays = [tensor.numpy() for tensor in tensors]
    calls = {
        "uq": partial(function, *arrays),
        "NumPy": partial(numpy_script.COMMANDS[name], *arrays),
    }
    print_row(job, f"{spec}, NumPy", measure_medians(calls, run_count))

    calls = {"uq": partial(function, *tensors), "eager": partial(eager, *tensors)}
    cold_durations = {}
    if name == "bi" and spec.shape in LARGE_SHAPES:
        torch.compiler.reset()
        calls["compiled, warm"] = partial(torch.compile(eager), *tensors)
        cold_durations["compiled, cold"] = measure_duration(calls["compiled, warm"])
    print_row(job, f"{spec}, torch", measure_medians(calls, run_count) | cold_durations)
    if spec.shape == WIDE_SHAPE:
        calls = {
            "uq": partial(run_forward_backward, function, *tensors),
            "eager": partial(run_forward_backward, eager, *tensors),
        }
        print_row(f"{job}, with backward", f"{spec}, torch", measure_medians(calls, run_count))


def benchmark_bregman_functions(is_selected, run_count):
    specs = map(InputSpec, [SMALL_SHAPE, *LARGE_SHAPES, (5, 10_000_000, 2), (2, 400, 250_000)])
    for spec, (name, function) in product(specs, BREGMAN_FUNCTIONS.items()):
        is_applicable = name == "bi" or spec.shape in (SMALL_SHAPE, LONG_SHAPE, WIDE_SHAPE)
        if is_applicable and is_selected(f"{function.__name__} {spec}"):
            benchmark_bregman_function(name, spec, run_count)


def benchmark_analyses(is_selected, run_count):
    model_spec, ensemble_spec = InputSpec((1_000_000, 10)), InputSpec((10, 5_000, 1_000))
    for name, spec, baseline_name, baseline in (
        ("score", InputSpec(SMALL_SHAPE), "NumPy", numpy_script.compute_scores),
        ("score", ensemble_spec, "NumPy", numpy_script.compute_scores),
        ("evaluate", model_spec, "torchmetrics", torchmetrics_script.compute_metrics),
        ("calibrate", model_spec, "NumPy", numpy_script.fit_calibration),
        ("region", ensemble_spec, "NumPy", numpy_script.compute_region_intervals),
    ):
        if not is_selected(f"{name} {spec}"):
            continue
        tensors = [spec.generate_logits()]
        if spec is model_spec:
            tensors.append(spec.generate_labels())
        arrays = [tensor.numpy() for tensor in tensors]
        baseline_call = partial(baseline, *(arrays if baseline_name == "NumPy" else tensors))
        for library, inputs in (("NumPy", arrays), ("torch", tensors)):
            calls = {"uq": partial(getattr(uqcli, name), *inputs), baseline_name: baseline_call}
            print_row(f"`{name}`", f"{spec}, {library}", measure_medians(calls, run_count))


def compute_classic_loss(evidence, labels):
    return uqcli.edl.squared_risk(evidence, labels) + uqcli.edl.kl_regulariser(evidence, labels)


def benchmark_model_functions(is_selected, run_count):
    rng, tree = np.random.default_rng(0), DecisionTreeClassifier()
    x = rng.normal(size=(5_000, 10))
    y = (x[:, :3] + rng.normal(size=(5_000, 3))).argmax(-1)
    trees = uqcli.bootstrap_ensemble(tree, x, y)
    evidence, labels = torch.rand(4_096, 10).mul(5).exp(), torch.randint(10, (4_096,))
    model = uqcli.edl.EDLClassifier(torch.nn.Linear(512, 512), classes=10, features=512)
    features = torch.randn(4_096, 512)

    for job, input_description, call, baseline_name, baseline_call in (
        (
            "bootstrap_ensemble",
            "10 trees, 5,000 rows",
            partial(uqcli.bootstrap_ensemble, tree, x, y),
            "bagging",
            partial(BaggingClassifier(tree).fit, x, y),
        ),
        (
            "estimator_logits",
            "10 trees, 5,000 rows",
            partial(uqcli.estimator_logits, trees, x),
            "NumPy",
            lambda: np.log(np.stack([member.predict_proba(x) for member in trees]).clip(1e-7)),
        ),
        (
            "EDLClassifier.predict",
            "4,096 × 512",
            partial(model.predict, features),
            "eager",
            torch.no_grad()(lambda: torch_script.compute_opinion(model(features))),
        ),
        (
            "squared_risk + kl_regulariser",
            "4,096 × 10, with backward",
            partial(run_forward_backward, compute_classic_loss, evidence, labels),
            "eager",
            partial(run_forward_backward, classic_loop.compute_loss, evidence, labels, 1),
        ),
    ):
        if is_selected(job):
            durations = measure_medians({"uq": call, baseline_name: baseline_call}, 5 * run_count)
            print_row(f"`{job}`", input_description, durations)


def run_benchmarks(is_selected, run_count):
    # An empty cache directory makes the first compilation cold.
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        benchmark_bregman_functions(is_selected, run_count + 2)
        benchmark_analyses(is_selected, run_count + 2)
        benchmark_model_functions(is_selected, run_count + 2)
    del os.environ["TORCHINDUCTOR_CACHE_DIR"]
