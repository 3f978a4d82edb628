"""Transformers models: their files, tokenizers, image processors, bodies and heads."""
