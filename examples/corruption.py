"""Selective prediction under image corruption: Figures 1 and 7 of Gruber and Buettner (2023).

    python examples/corruption.py runs/*.pt --model resnet20 --normalize cifar10 --dataset cifar10

The first checkpoint predicts. A row is accepted if its confidence or BI is within a quantile of the
scores of clean validation images. Without --official, simplified corruptions are generated.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from distortions import corrupt_images
from matplotlib.figure import Figure
from results import create_parser, save_results

import uqcli

SCORE_COLORS = {"confidence": "#009e73", "ensemble BI": "#0072b2", "augmentation BI": "#d55e00"}
METRIC_LABELS = {"accuracy": "accuracy", "nll": "NLL (nats)", "kept": "fraction of rows kept"}
TABULATED_QUANTILE = 0.9


def parse_options():
    parser = create_parser(__doc__)
    add_argument = parser.add_argument
    add_argument("checkpoints", nargs="+")
    add_argument("--dataset", default="cifar10", help="clean test images")
    add_argument("--official", type=Path, help="directory of CIFAR-10-C or ImageNet-C")
    add_argument(
        "--validation",
        default="0.2",
        help="fraction of the clean images to hold out, or a dataset",
    )
    add_argument("--severities", type=int, nargs="+", choices=range(1, 6), default=[1, 2, 3, 4, 5])
    add_argument("--views", type=int, default=20, help="number of views for augmentation BI")
    add_argument("--model", action="append", default=[], help="as in uq: once, or per checkpoint")
    for name in ("limit", "resize", "crop"):
        add_argument(f"--{name}", type=int, help="as in uq")
    for name in ("normalize", "labels", "data-dir", "device", "scheduler"):
        add_argument(f"--{name}", help="as in uq")
    options = parser.parse_args()
    if len(options.checkpoints) < 2:
        parser.error(f"expected at least 2 checkpoints, got {len(options.checkpoints)}")
    return options


def compute_logits(options, dataset, temp_directory, *option_names):
    """Return the logits of the ensemble and of the first model's views, and the labels."""
    print(f"Running on {dataset}", file=sys.stderr)
    logits_path = temp_directory / "z.npz"
    command = [sys.executable, "-m", "uqcli", "logits", "--dataset", dataset, "-o", logits_path]
    for name in ("normalize", "data_dir", "device", "scheduler", *option_names):
        if (value := getattr(options, name)) is not None:
            command += [f"--{name.replace('_', '-')}", str(value)]
    model_options, logits = [f"--model={name}" for name in options.model], []
    for arguments in (
        [*options.checkpoints, *model_options],
        [options.checkpoints[0], *model_options[:1], f"--tta={options.views}"],
    ):
        if status := subprocess.run([*command, *arguments], stdout=subprocess.DEVNULL).returncode:
            sys.exit(status)
        with np.load(logits_path) as arrays:
            if "labels" not in arrays:
                sys.exit(f"{dataset} has no labels of the models' classes. Specify --labels.")
            logits.append(arrays["logits"])
            labels = arrays["labels"]
    return *logits, labels


def iterate_official_datasets(directory, severity, temp_directory):
    """Yield one dataset per corruption type, with the row order of the clean images."""
    for path in sorted(directory.glob("*.npy")):
        if path.name != "labels.npy":
            x, y = (
                np.split(np.load(npy_path, mmap_mode="r"), 5)[severity - 1]
                for npy_path in (path, directory / "labels.npy")
            )
            np.savez(subset_path := temp_directory / f"{path.stem}-{severity}.npz", x=x, y=y)
            yield subset_path
            subset_path.unlink()
    yield from sorted(directory.glob(f"*/{severity}"))


def iterate_corrupted_outputs(options, severity, test_indices, labels, temp_directory):
    """Yield the result of `compute_logits` for the rows `test_indices`, which have `labels`."""
    if options.official is None:
        images, _ = uqcli.load_dataset(
            options.dataset,
            data_dir=options.data_dir,
            resize=options.resize,
            crop=options.crop,
            limit=options.limit,
        )
        dataset = temp_directory / f"severity-{severity}.npz"
        np.savez(dataset, x=corrupt_images(images[test_indices], severity), y=labels)
        yield compute_logits(options, dataset, temp_directory)
        return
    for dataset in iterate_official_datasets(options.official, severity, temp_directory):
        outputs = compute_logits(options, dataset, temp_directory, "limit")
        if len(outputs[-1]) <= test_indices.max() or (outputs[-1][test_indices] != labels).any():
            sys.exit(f"{dataset} does not have the same labels as {options.dataset}, in order.")
        yield select_rows(outputs, test_indices)


def select_rows(outputs, row_indices):
    ensemble, views, labels = outputs
    return ensemble[:, row_indices], views[:, row_indices], labels[row_indices]


def compute_rejection_curves(outputs, validation):
    """Return the curves by score. View 0 is the original image, so the predictions match."""
    ensemble_curves, view_curves = (
        uqcli.evaluate(
            z,
            outputs[-1],
            reference=clean,
            predictor=0,
            scores="bi,confidence",
            axes="member,row,class",
        ).curves["rejection"]
        for z, clean in zip(outputs[:2], validation[:2], strict=True)
    )
    return dict(
        zip(
            SCORE_COLORS,
            (ensemble_curves["confidence"], ensemble_curves["bi"], view_curves["bi"]),
            strict=True,
        )
    )


def pool_curves(curves):
    """Combine one score's curves of equally sized datasets into the curve of their union."""
    coverage = np.array([curve["kept"] for curve in curves])
    means = {
        name: np.nansum(coverage * [curve[name] for curve in curves], axis=0)
        for name in ("accuracy", "nll")
    }
    with np.errstate(invalid="ignore"):
        means = {name: total / coverage.sum(axis=0) for name, total in means.items()}
    return {"quantile": curves[0]["quantile"], **means, "kept": coverage.mean(axis=0)}


def plot_curves(curves, title):
    figure = Figure(figsize=(2.1 * len(curves) + 1.5, 6.4), layout="constrained")
    grid = figure.subplots(len(METRIC_LABELS), len(curves), sharex=True, sharey="row")
    for column, (severity, by_score) in zip(grid.T, curves.items(), strict=True):
        for axes, metric in zip(column, METRIC_LABELS, strict=True):
            for score, curve in by_score.items():
                axes.plot(curve["quantile"], curve[metric], color=SCORE_COLORS[score], label=score)
            axes.grid(alpha=0.25)
        column[0].set_title(f"severity {severity}" if severity else "clean", size=10)
        column[-1].set(xlabel="validation quantile", xticks=[0.1, 0.5, 0.9])
    for axes, label in zip(grid[:, 0], METRIC_LABELS.values(), strict=True):
        axes.set_ylabel(label)
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.suptitle(title, size=11)
    return figure


def main():
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.output) as directory:
        temp_directory = Path(directory)
        clean = compute_logits(
            options, options.dataset, temp_directory, "limit", "labels", "resize", "crop"
        )
        labels = clean[-1]
        # Of the data that the models were trained on, `uq logits` saves only the held-out rows.
        with np.load(temp_directory / "z.npz") as arrays:
            dataset_indices = arrays.get("ids", np.arange(len(labels)))
        test_indices = np.random.RandomState(0).permutation(len(labels))
        if options.validation.replace(".", "", 1).isdecimal():
            validation_indices, test_indices = np.split(
                test_indices, [round(float(options.validation) * len(test_indices))]
            )
            validation = select_rows(clean, validation_indices)
        else:
            validation = compute_logits(
                options, options.validation, temp_directory, "limit", "resize", "crop"
            )

        curves, test_rows = {}, (dataset_indices[test_indices], labels[test_indices])
        for severity in (0, *options.severities):
            output_sets = (
                iterate_corrupted_outputs(options, severity, *test_rows, temp_directory)
                if severity
                else [select_rows(clean, test_indices)]
            )
            set_curves = [compute_rejection_curves(outputs, validation) for outputs in output_sets]
            if not set_curves:
                sys.exit(f"{options.official} contains no corruption of severity {severity}.")
            curves[severity] = {
                score: pool_curves([by_score[score] for by_score in set_curves])
                for score in SCORE_COLORS
            }

    rows = [
        {"severity": severity, "score": score}
        | {name: curve[name][curve["quantile"].index(TABULATED_QUANTILE)] for name in METRIC_LABELS}
        for severity, by_score in curves.items()
        for score, curve in by_score.items()
    ]
    source = (
        options.official.name if options.official else "Custom corruptions, not the official set"
    )
    title = f"{source}: {len(test_indices):,} images, "
    title += f"{len(options.checkpoints)} members, {options.views} views"
    print(f"{title}. Rows within the {TABULATED_QUANTILE} quantile:\n")
    save_results(options.output, "corruption", plot_curves(curves, title), rows)


if __name__ == "__main__":
    main()
