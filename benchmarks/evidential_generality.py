"""The default evidential recipe against the same network trained with softmax, as a Markdown table.

The softmax network has the same encoder, schedule and augmentation.
MNIST and Fashion-MNIST are read from UQ_DATA_DIR, or downloaded.
"""

import argparse
import re
import tempfile
from contextlib import chdir

import numpy as np
from evidential_mnist import load_grayscale_images, run_uq
from sklearn import datasets

HEADER = (
    "| Task | Seeds | Accuracy | With softmax | ECE | With softmax |\n|:--|--:|--:|--:|--:|--:|"
)


def write_digit_pairs():
    arrays, rng = {}, np.random.default_rng(0)
    for split in ("train", "test"):
        x, y = load_grayscale_images("mnist", split)
        order = rng.permutation(len(x))
        arrays |= {f"x_{split}": np.dstack([x, x[order]]), f"y_{split}": 10 * y + y[order]}
    np.savez("pairs.npz", **arrays)
    return "pairs.npz"


def write_table(x, y):
    header = ",".join([*(f"f{index}" for index in range(x.shape[1])), "label"])
    np.savetxt("table.csv", np.c_[x, y], delimiter=",", header=header, comments="")
    return "table.csv"


def write_synthetic_table():
    options = {"n_informative": 15, "n_classes": 8, "flip_y": 0.1, "random_state": 0}
    return write_table(*datasets.make_classification(20_000, 40, **options))


# Per task: a function that prepares the dataset and returns its name, and the seed count.
TASKS = {
    "Fashion-MNIST": (lambda: "fashion-mnist", 1),
    "Two MNIST digits, 100 classes": (write_digit_pairs, 1),
    "Table: breast cancer, 569 × 30": (
        lambda: write_table(*datasets.load_breast_cancer(return_X_y=True)),
        5,
    ),
    "Table: digits, 1,797 × 64": (lambda: write_table(*datasets.load_digits(return_X_y=True)), 5),
    "Table: synthetic, 20,000 × 40, noisy labels": (write_synthetic_table, 3),
}


def compare_models(dataset, seed):
    """Return the evidential and the softmax model's accuracy, and then their ECE."""
    options = f"--dataset {dataset} --seed {seed}"
    evidential = run_uq(f"edl-train {options} -o evidential-{seed}.safetensors")
    softmax = run_uq(f"ensemble-train {options} --members 1 -o softmax-{seed}")
    return [metrics[name] for name in ("accuracy", "ece") for metrics in (evidential, softmax)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the tasks that match")
    pattern = parser.parse_args().pattern
    print(HEADER)
    for title, (prepare_dataset, seed_count) in TASKS.items():
        if re.search(pattern, title):
            with tempfile.TemporaryDirectory() as directory, chdir(directory):
                dataset = prepare_dataset()
                runs = [compare_models(dataset, seed) for seed in range(seed_count)]
            cells = " | ".join(f"{value:.2%}" for value in np.mean(runs, axis=0))
            print(f"| {title} | {seed_count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
