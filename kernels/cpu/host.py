"""The CPU that kernels are compiled for: this one, or that of NUMBA_CPU_NAME and NUMBA_CPU_FEATURES."""

import llvmlite.binding as llvm
from numba import config

NAME: str = llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES: str = llvm.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


LANES = 16 if has("avx512f") else 8 if has("avx") else 4  # float32s in a vector register
REGISTERS = 32 if has("avx512f") or has("neon") else 16
LINE = 64  # bytes of a cache line
