"""Measures the GEMM's tilings, and fits the model that chooses among them."""
