# mypy: allow-untyped-defs
"""Dispatch from a row count that is known only at run time to code whose tile height is a constant."""

from nebulasd.kernels.cpu.compiler import device
from nebulasd.kernels.cpu.tiles import full


@device
def call_with_height(rows, MOST, FUNCTION, arguments):
    """Call `FUNCTION(shape, *arguments)`, where `shape.rows` is `rows` as a constant. MOST is 3, 5 or 6."""
    if rows == 1:
        FUNCTION(full(1, 1, 0), *arguments)
    elif rows == 2:
        FUNCTION(full(2, 1, 0), *arguments)
    elif rows == 3 or MOST == 3:
        FUNCTION(full(3, 1, 0), *arguments)
    elif rows == 4:
        FUNCTION(full(4, 1, 0), *arguments)
    elif rows == 5 or MOST == 5:
        FUNCTION(full(5, 1, 0), *arguments)
    else:
        FUNCTION(full(6, 1, 0), *arguments)
