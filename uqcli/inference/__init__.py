"""Running models on a dataset, as a source of outputs."""
