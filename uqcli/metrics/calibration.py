"""Expected calibration error (ECE) and the reliability diagram."""

import numpy as np

DEFAULT_BIN_COUNT = 15


def compute_ece(
    confidences: np.ndarray, correct: np.ndarray, bin_count: int = DEFAULT_BIN_COUNT
) -> float:
    """Return the top-label ECE, over right-closed bins of equal width. The first bin includes 0."""
    residuals = confidences.astype(np.float64) - correct
    bin_residuals = np.bincount(_assign_bins(confidences, bin_count), residuals)
    return float(np.abs(bin_residuals).sum()) / len(confidences)


def compute_reliability_curve(
    confidences: np.ndarray, correct: np.ndarray, bin_count: int = DEFAULT_BIN_COUNT
) -> dict[str, list[float]]:
    """Return the edges, row count, mean confidence and accuracy of each bin of the ECE."""
    bin_indices, edges = _assign_bins(confidences, bin_count), np.linspace(0, 1, bin_count + 1)
    row_counts = np.bincount(bin_indices, minlength=bin_count)
    curve: dict[str, np.ndarray] = {"low": edges[:-1], "high": edges[1:], "rows": row_counts}
    with np.errstate(invalid="ignore"):
        curve["confidence"] = np.bincount(bin_indices, confidences, bin_count) / row_counts
        curve["accuracy"] = np.bincount(bin_indices, correct, bin_count) / row_counts
    return {name: values.tolist() for name, values in curve.items()}


def _assign_bins(confidences: np.ndarray, bin_count: int) -> np.ndarray:
    # A stored 0.6 is on a bin edge, and must stay in its bin after the rounding of log and exp.
    tolerance = float(8 * np.finfo(confidences.dtype).eps)
    bin_numbers = np.ceil(confidences * np.float64(bin_count * (1 - tolerance))).astype(np.intp)
    return np.asarray(bin_numbers.clip(1, bin_count) - 1)
