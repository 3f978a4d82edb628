"""Training softmax ensembles and evidential models."""
