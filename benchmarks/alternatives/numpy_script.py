"""A typical NumPy script, with the textbook formulas.

python numpy_script.py COMMAND FILE... [--axes AXES] [-o FILE]
"""

import sys
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np
lazy from safetensors.numpy import load_file
lazy from scipy.optimize import minimize_scalar


def logsumexp(z):
    maximum = z.max(-1, keepdims=True)
    return np.log(np.exp(z - maximum).sum(-1)) + maximum[..., 0]


def compute_bi(z):
    return logsumexp(z).mean(0) - logsumexp(z.mean(0))


def compute_bi_in_chunks(z, thread_count=2):
    """Compute BI in chunks of rows, on a thread pool."""
    step = max(1, (1 << 19) // (z.shape[0] * z.shape[2]))
    with ThreadPoolExecutor(thread_count) as pool:
        chunks = (z[:, start : start + step] for start in range(0, z.shape[1], step))
        return np.concatenate(list(pool.map(compute_bi, chunks)))


def compute_divergence(a, b):
    lse_a = logsumexp(a)
    return logsumexp(b) - lse_a - (np.exp(a - lse_a[..., None]) * (b - a)).sum(-1)


def compute_opinion(evidence):
    alpha = evidence + 1
    strength = alpha.sum(-1, keepdims=True)
    return {"probabilities": alpha / strength, "vacuity": evidence.shape[-1] / strength[..., 0]}


def compute_scores(z, temperature=1):
    center = z.mean(0) if z.ndim == 3 else z
    lse = logsumexp(center)
    scaled = center if temperature == 1 else center / temperature
    log_p = scaled - (lse if temperature == 1 else logsumexp(scaled))[:, None]
    p = np.exp(log_p)
    second, first = np.partition(p, -2)[:, -2:].T
    scores = {
        "prediction": p.argmax(-1),
        "confidence": first,
        "margin": first - second,
        "energy": -lse,
    }
    if z.ndim == 2:
        return scores | {"entropy": -(p * log_p).sum(-1)}
    member_lse = logsumexp(z)
    member_log_p = z - member_lse[..., None]
    member_p = np.exp(member_log_p)
    mean, expected = member_p.mean(0), -(member_p * member_log_p).sum(-1).mean(0)
    total = -(mean * np.log(mean + 1e-38)).sum(-1)
    return scores | {
        "bi": member_lse.mean(0) - lse,
        "entropy": total,
        "expected_entropy": expected,
        "mutual_information": total - expected,
        "disagreement": (z.argmax(-1) != scores["prediction"]).mean(0),
    }


def fit_calibration(z, labels):
    def compute_nll(temperature):
        return logsumexp(z / np.float32(temperature)) - label_logits / temperature

    label_logits = z[np.arange(len(z)), labels]
    temperature = minimize_scalar(lambda t: compute_nll(t).mean(), bounds=(0.05, 20)).x
    thresholds = {
        name: np.quantile(values, 0.9)
        for name, values in compute_scores(z, float(temperature)).items()
    }
    return thresholds | {"temperature": temperature, "limit": np.quantile(compute_nll(1), 0.9)}


def compute_region(z, alpha=0.05):
    radius, center = compute_bi(z) / alpha * (len(z) + 1) / (len(z) - 1), z.mean(0)
    top_two = np.exp(np.partition(center, -2)[:, -2:] - logsumexp(center)[:, None])
    tie_distance = (top_two * np.log(2 * top_two / top_two.sum(-1, keepdims=True))).sum(-1)
    return {"radius": radius, "stable": tie_distance > radius}


def compute_region_intervals(z):
    """Compute the region and each class's probability interval, by bisection to six digits."""
    center, result = z.mean(0), compute_region(z)
    p = np.exp(center - logsumexp(center)[:, None]).clip(1e-7, 1 - 1e-7)
    max_cross_entropy = result["radius"][:, None] - p * np.log(p) - (1 - p) * np.log(1 - p)
    for name, end in (("lower", 0), ("upper", 1)):
        bound, step = p, end - p
        for _ in range(20):
            candidate = bound + (step := step / 2)
            with np.errstate(divide="ignore"):
                cross_entropy = -p * np.log(candidate) - (1 - p) * np.log(1 - candidate)
            bound = np.where(cross_entropy <= max_cross_entropy, candidate, bound)
        result[name] = bound
    return result


def load_arrays(path):
    if path.endswith(".npy"):
        return [np.load(path, mmap_mode="r")]
    if path.endswith(".npz"):
        return [np.load(path)["logits"]]
    tensors = load_file(path)
    labels = [tensors.pop("labels")] if "labels" in tensors else []
    values = np.log(tensors["probs"]) if "probs" in tensors else tensors.popitem()[1]
    return [values if values.itemsize >= 4 else values.astype(np.float32), *labels]


COMMANDS = {
    "bi": compute_bi,
    "bi_in_chunks": compute_bi_in_chunks,
    "divergence": compute_divergence,
    "edl-predict": compute_opinion,
    "score": lambda z, labels=None: compute_scores(z),
    "calibrate": fit_calibration,
    "region": compute_region,
}


def main(command, *arguments):
    options = {name: arguments[i + 1] for i, name in enumerate(arguments) if name.startswith("-")}
    paths = arguments[: len(arguments) - 2 * len(options)]
    arrays = [*load_arrays(path) for path in paths]
    if axes := options.get("--axes"):
        order = [axes.split(",").index(axis) for axis in ("member", "row", "class")]
        arrays[0] = arrays[0].transpose(order)
    result = COMMANDS[command](*arrays)
    result = result if isinstance(result, dict) else {command: result}
    if options.get("-o", "").endswith(".npz"):
        if command == "edl-predict":
            (evidence,) = arrays
            beliefs = evidence * (result["vacuity"] / evidence.shape[1])[:, None]
            result |= {"evidence": evidence, "beliefs": beliefs}
        np.savez(options["-o"], **result)
    print({name: np.mean(values) for name, values in result.items() if np.ndim(values) < 2})


if __name__ == "__main__":
    main(*sys.argv[1:])
