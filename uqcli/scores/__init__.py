"""The score registry, and the per-row columns computed from a batch."""
