import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "names",
    [
        "attention/test_attention attention/test_trees test_end_to_end",
        "test_sampling test_fused test_transfer",
        "test_moe test_quantized test_recurrent",
    ],
)
def test_kernels_in_the_interpreter(names):
    """The interpreter is chosen when a kernel is imported, so it gets a process of its own."""
    flags = ["-qx", "-p", "no:cacheprovider", "-m", "not gpu and not slow"]
    files = [f"tests/kernels/{name}.py" for name in names.split()]
    command = [sys.executable, "-m", "pytest", *flags, *files]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert "skipped" not in result.stdout
