"""The machine that the stand-in plays. A test changes it with `monkeypatch.setenv`, which workers inherit."""

import os

GPUS = 2
SMS = 2  # few, and a small cache, since benchmarks size their work from these
L2_BYTES = 1 << 14


def active():
    """Set by make and not by `install`, so that if that fails, the tests fail too and are not skipped."""
    return "STANDIN" in os.environ


def gpu_bytes():
    """The memory of each GPU."""
    return int(os.environ.get("STANDIN_GPU_BYTES", 4 << 30))


def pin_bytes():
    """The most that a process may have registered with cudaHostRegister at once."""
    return int(os.environ.get("STANDIN_PIN_BYTES", 1 << 62))
