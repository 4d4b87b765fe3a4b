"""Runs a model from its weights. Knows nothing of transformers."""
