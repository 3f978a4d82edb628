"""True and estimated BI on toy tasks: Figures 5 and 6 of Gruber and Buettner (2023).

python examples/toy.py
"""

import warnings
from itertools import product

import numpy as np
import torch
from matplotlib.figure import Figure
from network import Network
from results import create_parser, save_results
from scipy.stats import spearmanr
from sklearn.base import clone
from sklearn.datasets import make_moons
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.parallel import Parallel, delayed

import uqcli

# For the moons, these seeds reproduce the authors' training and test points.
POINT_COUNT, TRAIN_SEED, TEST_SEED = 200, 1000, 2000
MAX_RESTART_COUNT = 8
CLASSIFIERS = {
    "5 neighbors": KNeighborsClassifier(5),
    "RBF SVC": SVC(gamma=2),
    "Gaussian process": GaussianProcessClassifier(1.0 * RBF(1.0)),
    "Decision tree": DecisionTreeClassifier(),
    "Random forest": RandomForestClassifier(10),
    "Gradient boosting": GradientBoostingClassifier(n_estimators=10),
    "Naive Bayes": GaussianNB(),
    "Network": Network(),
}


def sample_moons(seed):
    return make_moons(POINT_COUNT, noise=0.3, random_state=seed)


def sample_circular(seed):
    rng = np.random.default_rng(seed)
    y, angle = rng.integers(2, size=POINT_COUNT), rng.uniform(0, 2 * np.pi, POINT_COUNT)
    return rng.normal(y[:, None] * np.column_stack([np.cos(angle), np.sin(angle)]), 0.3), y


def sample_gaussians(seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=POINT_COUNT)
    return rng.normal(np.outer(1 - 2 * y, [0.5, -0.5]), 0.6), y


TASKS = {"moons": sample_moons, "circular": sample_circular, "Gaussians": sample_gaussians}


def build_grid(task, grid_size):
    x, _ = task(TRAIN_SEED)
    ticks = np.linspace(x.min(axis=0) - 1, x.max(axis=0) + 1, grid_size).T
    return np.stack(np.meshgrid(*ticks), axis=-1).reshape(-1, 2)


def fit_classifier(classifier, train_set, seed):
    model = clone(classifier)
    if "random_state" in model.get_params():
        model.set_params(random_state=seed)
    return model.fit(*train_set)


def compute_true_bi(task, classifier, model_count, grid_size):
    """Return the BI over independent training sets, and the mean accuracy for `TRAIN_SEED`."""
    members = [fit_classifier(classifier, task(seed), seed) for seed in range(model_count)]
    restarts = (
        fit_classifier(classifier, task(TRAIN_SEED), seed)
        for seed in range(min(model_count, MAX_RESTART_COUNT))
    )
    accuracy = np.mean([model.score(*task(TEST_SEED)) for model in restarts])
    bi = uqcli.bregman_information(uqcli.estimator_logits(members, build_grid(task, grid_size)))
    return bi, accuracy


def estimate_bi(task, model_count, grid_size):
    """Estimate the BI from a single training set, by each method."""
    train_set, grid = task(TRAIN_SEED), build_grid(task, grid_size)
    restarts = [fit_classifier(Network(), train_set, seed) for seed in range(model_count)]
    logits = {
        "initializations": uqcli.estimator_logits(restarts, grid),
        "bootstraps": uqcli.estimator_logits(
            uqcli.bootstrap_ensemble(Network(), *train_set, model_count), grid
        ),
        "MC dropout": [
            restarts[0].decision_function(grid, dropout=0.5) for _ in range(model_count)
        ],
    }
    return {name: uqcli.bregman_information(z) for name, z in logits.items()}


def plot_bi_maps(bi_maps, grid_size):
    """Plot the training set on a BI map per task and column, each with its own color scale."""
    columns = list(dict.fromkeys(column for _, column in bi_maps))
    figure = Figure(figsize=(1.9 * len(columns) + 0.3, 6.2), layout="constrained")
    for axes, ((task, column), bi) in zip(
        figure.subplots(3, len(columns)).flat, bi_maps.items(), strict=True
    ):
        (x, y), grid = TASKS[task](TRAIN_SEED), build_grid(TASKS[task], grid_size)
        axes.pcolormesh(
            *grid.T.reshape(2, grid_size, grid_size),
            bi.reshape(grid_size, grid_size),
            cmap="Purples",
            vmin=0,
        )
        axes.scatter(*x.T, c=np.where(y, "#e69f00", "#009e73"), s=2)
        axes.set(xticks=[], yticks=[], ylabel=task if column == columns[0] else "")
        axes.set_title(f"{column}\npeak {bi.max():#.2g}", size=9)
    return figure


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--models", type=int, default=64, help="members per ensemble")
    parser.add_argument("--side", type=int, default=100, help="grid points per axis")
    parser.add_argument("--jobs", type=int, default=-1, help="processes (default: one per core)")
    options = parser.parse_args()
    sizes, combinations = (options.models, options.side), list(product(TASKS, CLASSIFIERS))
    torch.set_num_threads(1)

    # Joblib misreports torch's memory usage in a worker as a leak, and restarts the worker.
    warnings.filterwarnings("ignore", "A worker stopped")
    with Parallel(options.jobs) as parallel:
        true_results = parallel(
            delayed(compute_true_bi)(TASKS[task], CLASSIFIERS[name], *sizes)
            for task, name in combinations
        )
        estimates = parallel(delayed(estimate_bi)(task, *sizes) for task in TASKS.values())

    rows = [
        {"task": task, "classifier": name, "accuracy": accuracy, "peak BI": bi.max()}
        for (task, name), (bi, accuracy) in zip(combinations, true_results, strict=True)
    ]
    true_bi = {key: bi for key, (bi, _) in zip(combinations, true_results, strict=True)}
    save_results(options.output, "toy-classifiers", plot_bi_maps(true_bi, options.side), rows)

    bi_maps = {
        (task, method): bi
        for task, task_estimates in zip(TASKS, estimates, strict=True)
        for method, bi in {"true": true_bi[task, "Network"], **task_estimates}.items()
    }
    rows = [
        {
            "task": task,
            "BI from": method,
            "peak BI": bi.max(),
            "rank correlation": spearmanr(bi, bi_maps[task, "true"])[0],
        }
        for (task, method), bi in bi_maps.items()
    ]
    save_results(options.output, "toy-estimates", plot_bi_maps(bi_maps, options.side), rows)


if __name__ == "__main__":
    main()
