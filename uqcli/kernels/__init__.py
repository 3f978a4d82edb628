"""Fused Triton kernels for BI and divergence. `uqcli.functional` defines what they compute."""
