"""NVTX ranges, which do nothing where `nvtx` is not installed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.util import find_spec

annotate: Callable[[str], AbstractContextManager[object]]
annotate = getattr(import_module("nvtx"), "annotate", nullcontext) if find_spec("nvtx") else nullcontext
