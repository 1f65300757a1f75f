"""Benchmarks of one part: kernels, stages, copies and noise."""
