"""Scoring a source block by block, on CPU threads, a torch device or a Dask cluster."""
