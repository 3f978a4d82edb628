"""Confidence regions on Iris: Figure 4 of Gruber and Buettner (2023).

python examples/iris.py
"""

import numpy as np
import torch
from matplotlib.figure import Figure
from network import Network
from results import create_parser, save_results
from sklearn.datasets import load_iris

import uqcli

ALPHAS = (0.05, 0.1, 0.2)
SIMPLEX_VERTICES = np.array([[0, 0], [1, 0], [0.5, np.sqrt(3) / 2]])


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--members", type=int, default=20)
    parser.add_argument("--fresh", type=int, default=60, help="number of held-out networks")
    parser.add_argument("--seed", type=int, default=1, help="network seed (default: the authors')")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)

    iris = load_iris()
    train_indices, test_indices = np.split(np.random.RandomState(1).permutation(150), [100])
    networks = [
        Network(weight_decay=0.1).fit(iris.data[train_indices], iris.target[train_indices])
        for _ in range(options.members + options.fresh)
    ]
    logits = uqcli.estimator_logits(networks, iris.data[test_indices])
    member_logits, held_out_logits = np.split(logits, [options.members])

    accuracies = (member_logits.argmax(-1) == iris.target[test_indices]).mean(axis=1)
    bi = uqcli.bregman_information(member_logits)
    results = {
        "lowest accuracy": accuracies.min(),
        "highest accuracy": accuracies.max(),
        "lowest BI": bi.min(),
        "highest BI": bi.max(),
    }
    for alpha in ALPHAS:
        reports = (
            uqcli.region(member_logits, alpha=alpha, contains=z, correction=False)
            for z in held_out_logits
        )
        coverage = np.mean([report.metrics["contained_rate"] for report in reports])
        results[f"held-out networks inside the {1 - alpha:.0%} region"] = coverage
    table = [{"quantity": name, "value": value} for name, value in results.items()]
    figure = plot_regions(member_logits, held_out_logits, bi, iris.target_names)
    save_results(options.output, "iris", figure, table)


def plot_regions(member_logits, held_out_logits, bi, class_names):
    """Plot three rows' simplices, colored by the alpha whose region ends at each point."""
    steps = (np.arange(240) + 1 / 3) / 240
    grid = np.array([(a, b, 1 - a - b) for a in steps for b in steps if a + b < 1])
    figure = Figure(figsize=(11.5, 3.6), layout="constrained")
    row_indices = np.argsort(bi)[[0, len(bi) // 2, -1]]
    for axes, row_index, rank in zip(
        figure.subplots(1, 3), row_indices, ("Lowest", "Median", "Highest"), strict=True
    ):
        mean_logits = member_logits[:, row_index].mean(axis=0)
        alpha = bi[row_index] / uqcli.bregman_divergence(mean_logits, np.log(grid))
        points = (grid @ SIMPLEX_VERTICES).T
        contours = axes.tricontourf(
            *points, alpha.clip(max=1), np.linspace(0, 0.2, 21), cmap="Blues", extend="max"
        )
        axes.tricontour(*points, alpha, ALPHAS[:1], colors="#333333", linewidths=0.8)
        held_out_points = (
            torch.tensor(held_out_logits[:, row_index]).softmax(-1).numpy() @ SIMPLEX_VERTICES
        )
        axes.plot(*held_out_points.T, ".", color="#e69f00", markersize=2.5)
        axes.fill(*SIMPLEX_VERTICES.T, facecolor="none", edgecolor="#666666")
        for name, (x, y), offset in zip(
            class_names, SIMPLEX_VERTICES, (-0.06, -0.06, 0.03), strict=True
        ):
            axes.text(x, y + offset, name, ha="center")
        axes.set(
            aspect="equal",
            xlim=(-0.13, 1.13),
            ylim=(-0.1, 0.97),
            title=f"{rank} BI: {bi[row_index]:.4f}",
        )
        axes.set_axis_off()
    figure.colorbar(
        contours, ax=figure.axes, ticks=[0, *ALPHAS], shrink=0.7, label="BI / divergence"
    )
    figure.supxlabel("The line bounds the 95% region. Dots are held-out networks.", size=10)
    return figure


if __name__ == "__main__":
    main()
