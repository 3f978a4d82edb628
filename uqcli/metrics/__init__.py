"""Aggregate metrics of per-row columns, for reports and gates."""
