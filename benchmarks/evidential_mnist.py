"""Accuracy, calibration and out-of-distribution (OOD) detection of evidential MNIST models.

The result is a Markdown table. MNIST and Fashion-MNIST are read from UQ_DATA_DIR, or downloaded.
"""

import json
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from glyphs import SCRIPTS, render_glyphs
from scipy import ndimage
from sklearn.metrics import average_precision_score, roc_auc_score
from timing import UQ

import uqcli

SEEDS = (0, 1, 2)
ANGLES = range(0, 181, 15)
CHECKPOINT_PATH = Path("model.safetensors")


def run_uq(command_line):
    """Run `uq` and return the metrics of its report."""
    return json.loads(subprocess.check_output([*UQ, *command_line.split(), "--json"]))["metrics"]


def load_grayscale_images(name, split):
    images, labels = uqcli.load_dataset(name, split=split)
    return images[:, 0], labels


def train_model(dataset, recipe, seed):
    """Replace the checkpoint at `CHECKPOINT_PATH`, and return its test metrics."""
    CHECKPOINT_PATH.unlink(missing_ok=True)
    options = f"--dataset {dataset} --recipe {recipe} --seed {seed}"
    return run_uq(f"edl-train {options} -o {CHECKPOINT_PATH}")


def predict_image_sets(**image_sets):
    """Return the vacuities and the predictions of `CHECKPOINT_PATH`, each by image set."""
    np.savez("images.npz", x=np.concatenate(list(image_sets.values())))
    run_uq(f"edl-predict {CHECKPOINT_PATH} --dataset images.npz -o rows.npz")
    split_indices = np.cumsum([len(images) for images in image_sets.values()])[:-1]
    with np.load("rows.npz") as rows:
        return [
            dict(zip(image_sets, np.split(rows[column], split_indices), strict=True))
            for column in ("vacuity", "prediction")
        ]


def compute_detection_metrics(in_distribution, ood):
    """Return the AUROC, the AUPR with in-distribution rows as positives, and the OOD mean."""
    scores = -np.concatenate([in_distribution, ood])
    is_positive = np.arange(len(scores)) < len(in_distribution)
    return {
        "AUROC": roc_auc_score(is_positive, scores),
        "AUPR": average_precision_score(is_positive, scores),
        "mean vacuity": ood.mean(),
    }


def evaluate_recipe(recipe, seed, digits, ood_sets, rotated_ones):
    metrics = train_model("mnist", recipe, seed)
    vacuity, prediction = predict_image_sets(digits=digits, **ood_sets, ones=rotated_ones)
    results = {
        "Accuracy, %": 100 * metrics["accuracy"],
        "ECE, %": 100 * metrics["ece"],
        "NLL": metrics["nll"],
        "Test digits: mean vacuity": metrics["vacuity"]["mean"],
    }
    for name in ood_sets:
        detection = compute_detection_metrics(vacuity["digits"], vacuity[name])
        results |= {f"{name}: {metric}": value for metric, value in detection.items()}
    is_correct = prediction["ones"] == 1
    results["Rotated 1s classified as 1: mean vacuity"] = vacuity["ones"][is_correct].mean()
    results["Rotated 1s misclassified: mean vacuity"] = vacuity["ones"][~is_correct].mean()
    return results


def evaluate_held_out_classes(recipe, seed, train_split, test_split):
    (x_train, y_train), (x_test, y_test) = train_split, test_split
    train_mask, test_mask = y_train < 5, y_test < 5
    np.savez(
        "subset.npz",
        x_train=x_train[train_mask],
        y_train=y_train[train_mask],
        x_test=x_test[test_mask],
        y_test=y_test[test_mask],
    )
    train_model("subset.npz", recipe, seed)
    vacuity, _ = predict_image_sets(in_distribution=x_test[test_mask], ood=x_test[~test_mask])
    auroc = compute_detection_metrics(**vacuity)["AUROC"]
    return {"Digits 5 to 9, trained on 0 to 4: AUROC": auroc}


def main():
    train_split = load_grayscale_images("mnist", "train")
    digits, labels = load_grayscale_images("mnist", "test")
    ood_sets = {"Fashion-MNIST": load_grayscale_images("fashion-mnist", "test")[0]}
    ood_sets |= {script: render_glyphs(script) for script in SCRIPTS}
    ones = digits[labels == 1][:200]
    rotated_ones = np.concatenate(
        [ndimage.rotate(ones, angle, (1, 2), reshape=False, order=1) for angle in ANGLES]
    )
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        runs = [
            evaluate_recipe(recipe, seed, digits, ood_sets, rotated_ones)
            | evaluate_held_out_classes(recipe, seed, train_split, (digits, labels))
            for recipe, seed in [*(("default", seed) for seed in SEEDS), ("classic", 0)]
        ]
    print("| | Default: mean | Default: range | Classic |\n|:--|--:|--:|--:|")
    for name in runs[0]:
        *default, classic = (run[name] for run in runs)
        spec = ".2f" if "%" in name else ".4f"
        value_range = f"{min(default):{spec}} to {max(default):{spec}}"
        print(f"| {name} | {np.mean(default):{spec}} | {value_range} | {classic:{spec}} |")


if __name__ == "__main__":
    main()
