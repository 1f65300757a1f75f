"""Many-for-many speculative decoding. The names below are the public surface.

They are imported on first use, because every worker process and the simulator pass through this file.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nebulasd.llm import LLM, AsyncLLM
    from nebulasd.params import SamplingParams
    from nebulasd.results import Chunk, Logprob, RequestStats, Result
    from nebulasd.runtime.client import EngineError

__all__ = ["LLM", "AsyncLLM", "Chunk", "EngineError", "Logprob", "RequestStats", "Result", "SamplingParams"]

_MODULES = {
    "LLM": "llm",
    "AsyncLLM": "llm",
    "SamplingParams": "params",
    "Chunk": "results",
    "Logprob": "results",
    "RequestStats": "results",
    "Result": "results",
    "EngineError": "runtime.client",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nebulasd' has no attribute {name!r}")
    return getattr(import_module(f"nebulasd.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
