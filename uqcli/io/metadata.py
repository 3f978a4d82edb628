"""Keys and versions of the metadata that `uq` writes into tensor and Parquet files."""

FORMAT_KEY, FORMAT_VERSION = "uq.format", 1
KIND_KEY, AXES_KEY, CHECKPOINT_KEY = "uq.kind", "uq.axes", "uq.checkpoint"
SNAPSHOT_KEY = "uq.snapshot"
JSON_COLUMN_SUFFIX = ".json"
"""Marks a text column that an .npz file stores as one JSON array, to avoid padding."""
INTEGER_PATTERN = r"-?(0|[1-9][0-9]{0,17})"
