"""The kernels for a CPU: vector code, written in Python and compiled by Numba."""
