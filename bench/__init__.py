"""Benchmarks and the paper's experiments."""
