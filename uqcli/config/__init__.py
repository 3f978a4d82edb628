"""Literal types and frozen configurations that every layer shares."""
