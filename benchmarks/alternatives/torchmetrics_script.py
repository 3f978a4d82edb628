"""A typical torchmetrics script that evaluates one model.

python torchmetrics_script.py evaluate FILE
"""

import sys

import torch
from safetensors.torch import load_file
from torchmetrics.functional.classification import (
    binary_auroc,
    multiclass_accuracy,
    multiclass_calibration_error,
)


def compute_metrics(z, labels):
    log_p, (row_count, class_count) = z.log_softmax(-1), z.shape
    p = log_p.exp()
    (first, second), (prediction, _) = (tensor.T for tensor in p.topk(2))
    is_error, label_p = prediction != labels, p[torch.arange(row_count), labels]
    metrics = {
        "accuracy": multiclass_accuracy(
            prediction, labels, class_count, "micro", validate_args=False
        ),
        "nll": torch.nn.functional.nll_loss(log_p, labels),
        "brier": (p.square().sum(-1) - 2 * label_p + 1).mean(),
        "ece": multiclass_calibration_error(p, labels, class_count, validate_args=False),
    }
    scores = {
        "confidence": -first,
        "margin": second - first,
        "entropy": -(p * log_p).sum(-1),
        "energy": -z.logsumexp(-1),
    }
    for name, values in scores.items():
        error_counts = is_error[values.argsort()].cumsum(0)
        auroc = binary_auroc(values, is_error.long(), validate_args=False)
        metrics[name] = (
            auroc,
            (error_counts / torch.arange(1, row_count + 1)).mean(),
            error_counts.sum() / row_count**2,
        )
    return metrics


if __name__ == "__main__":
    tensors = load_file(sys.argv[2])
    print(compute_metrics(tensors["logits"], tensors["labels"]))
