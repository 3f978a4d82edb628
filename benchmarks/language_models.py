"""Whole-process times of Transformers models, against a plain loop, llama.cpp and a pipeline.

python benchmarks/language_models.py [--device cuda] [--only PATTERN] [--runs N] [--windows N]

The case "random" needs no download. "candidates", "classifier" and "gguf" read `text/` in
`UQ_TEST_DATA`, and "gguf" also needs `llama-quantize` and `llama-perplexity` on the PATH.
"""

import argparse
import os
import re
import shutil
import statistics
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from timing import ALTERNATIVES_DIRECTORY, HEADER, UQ, measure_process, print_row, run_process
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import pretrained_models

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WINDOW_COUNT, CONTEXT, BIT_COUNTS = 32, 512, (4, 6, 8)
RANDOM_SIZES = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def measure_commands(commands, run_count):
    """Return the median duration and the peak memory of each command, by name."""
    runs = [
        {n: measure_process(*command) for n, command in commands.items()} for _ in range(run_count)
    ]
    return {
        name: (statistics.median(run[name][0] for run in runs), max(run[name][1] for run in runs))
        for name in commands
    }


def print_results(job, description, results):
    """`results` has the measurements of each tool's consecutive commands."""
    durations = {name: sum(seconds for seconds, _ in items) for name, items in results.items()}
    megabytes = {name: max(peak for _, peak in items) for name, items in results.items()}
    others = ", ".join(
        f"{n}: {durations[n]:.1f} s, {megabytes[n]:.0f} MB" for n in results if n != "uq"
    )
    print_row(job, f"{description} ({others})", durations, megabytes["uq"])


def save_models(model, tokenizer):
    """Save `model` as `reference`, and a copy with rounded weights for each of `BIT_COUNTS`."""
    weights = {name: values.clone() for name, values in model.state_dict().items()}
    for bit_count in (None, *BIT_COUNTS):
        model.load_state_dict(weights)
        if bit_count:
            pretrained_models.round_weights(model, bit_count)
        for part in (model, tokenizer):
            part.save_pretrained(f"int{bit_count}" if bit_count else "reference")


def benchmark_candidates(name, bit_counts, text_path, window_count, device, run_count):
    """Time the first candidate alone, and then all of them."""
    candidates = [f"int{bit_count}" for bit_count in bit_counts]
    counts = sorted({1, len(candidates)})
    options = ["--dataset", text_path, "--limit", window_count, "--device", device]
    script = [sys.executable, ALTERNATIVES_DIRECTORY / "transformers_script.py", "reference"]
    commands = {n: [*UQ, "divergence", "reference", *candidates[:n], *options] for n in counts}
    commands |= {item: [*script, item, text_path, window_count, device] for item in candidates}
    measured = measure_commands(commands, run_count)
    for count in counts:
        results = {"uq": [measured[count]], "plain loop": [measured[c] for c in candidates[:count]]}
        description = f"{name} and {count} more, {window_count * CONTEXT:,} tokens"
        print_results("`divergence`", description, results)


def benchmark_random_pair(window_count, device, run_count):
    text = pretrained_models.generate_text(np.random.default_rng(0), window_count * CONTEXT)
    Path("random.txt").write_text(text)
    model = pretrained_models.build_model("LlamaForCausalLM", **RANDOM_SIZES).to(torch.bfloat16)
    save_models(model, pretrained_models.train_tokenizer(text, 1000))
    benchmark_candidates("a random Llama", [4], "random.txt", window_count, device, run_count)


def benchmark_gguf(model, tokenizer, text_path, window_count, run_count):
    pretrained_models.write_gguf("f16.gguf", model, tokenizer, pre_tokenizer="smollm")
    run_process("llama-quantize", "f16.gguf", "Q4_0.gguf", "Q4_0")
    options = ["--dataset", text_path, "--limit", window_count, "--skip-tokens", CONTEXT // 2]
    llama = ["llama-perplexity", "-f", text_path, "-c", CONTEXT, "--chunks", window_count]
    llama += ["-t", os.process_cpu_count(), "--kl-divergence-base", "reference.kld"]
    commands = {
        "uq": [*UQ, "divergence", "f16.gguf", "Q4_0.gguf", *options, "--device", "cpu"],
        "reference": [*llama, "-m", "f16.gguf"],
        "candidate": [*llama, "-m", "Q4_0.gguf", "--kl-divergence"],
    }
    uq, *llama_runs = measure_commands(commands, run_count).values()
    description = f"two GGUF files, {window_count * CONTEXT:,} tokens"
    print_results("`divergence`", description, {"uq": [uq], "llama.cpp": llama_runs})


def benchmark_classifier(path, device, run_count):
    model = snapshot_download(CLASSIFIER, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    script = [sys.executable, ALTERNATIVES_DIRECTORY / "pipeline_script.py", model, path, device]
    commands = {
        "uq": [*UQ, "evaluate", model, "--dataset", path, "--device", device],
        "pipeline": script,
        "pipeline in batches of 32": [*script, 32],
    }
    results = {name: [item] for name, item in measure_commands(commands, run_count).items()}
    print_results("`evaluate`", "DistilBERT, 872 sentences", results)


def run_benchmarks(is_selected, run_count, device="cpu", window_count=WINDOW_COUNT):
    data_directory = Path(os.environ.get("UQ_TEST_DATA", ""), "text").absolute()
    text_path = data_directory / "wikitext-2-test.txt"
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        if is_selected("random"):
            benchmark_random_pair(window_count, device, run_count)
        if not text_path.exists():
            return
        if is_selected("classifier"):
            benchmark_classifier(data_directory / "sst2-dev.tsv", device, run_count)
        if not any(map(is_selected, ("gguf", "candidates"))):
            return
        model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
        tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
        if is_selected("gguf") and shutil.which("llama-perplexity"):
            benchmark_gguf(model, tokenizer, text_path, window_count, run_count)
        if is_selected("candidates"):
            save_models(model, tokenizer)
            benchmark_candidates("SmolLM2", BIT_COUNTS, text_path, window_count, device, run_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", metavar="PATTERN", help="run the cases that match")
    parser.add_argument("--runs", type=int, default=1, help="number of runs per median")
    parser.add_argument("--windows", type=int, default=WINDOW_COUNT, help="of 512 tokens each")
    options = parser.parse_args()
    print(HEADER, flush=True)
    run_benchmarks(re.compile(options.only).search, options.runs, options.device, options.windows)


if __name__ == "__main__":
    main()
