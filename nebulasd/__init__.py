"""Many-for-many speculative decoding. The names below are the public API.

They are imported on first use, because every worker process and the simulator import this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nebulasd.llm import LLM, AsyncLLM
    from nebulasd.model.drafters.base import Drafter, DraftRun
    from nebulasd.model.drafters.module import ModuleDrafter
    from nebulasd.params import SamplingParams
    from nebulasd.prompts.reading import read_prompts
    from nebulasd.results import Chunk, Logprob, RequestStats, Result, Round
    from nebulasd.runtime.client import EngineError
    from nebulasd.scheduler.messages import Proposals, Ragged
    from nebulasd.scheduler.policies.homes import HomesPolicy
    from nebulasd.scheduler.policies.pooled import Policy
    from nebulasd.scheduler.policies.view import Choice, View
    from nebulasd.structured.params import StructuredOutputsParams

__all__ = ["LLM", "AsyncLLM", "Chunk", "EngineError", "Logprob", "RequestStats", "Result", "SamplingParams"]
__all__ += ["Round", "StructuredOutputsParams", "read_prompts"]
__all__ += ["Choice", "HomesPolicy", "Policy", "Proposals", "Ragged", "View"]  # for plug-ins
__all__ += ["DraftRun", "Drafter", "ModuleDrafter"]

_MODULES = {
    "LLM": "llm",
    "AsyncLLM": "llm",
    "SamplingParams": "params",
    "StructuredOutputsParams": "structured.params",
    "read_prompts": "prompts.reading",
    "Chunk": "results",
    "Logprob": "results",
    "RequestStats": "results",
    "Result": "results",
    "Round": "results",
    "EngineError": "runtime.client",
    "Drafter": "model.drafters.base",
    "DraftRun": "model.drafters.base",
    "ModuleDrafter": "model.drafters.module",
    "Choice": "scheduler.policies.view",
    "HomesPolicy": "scheduler.policies.homes",
    "Policy": "scheduler.policies.pooled",
    "Proposals": "scheduler.messages",
    "Ragged": "scheduler.messages",
    "View": "scheduler.policies.view",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nebulasd' has no attribute {name!r}")
    return getattr(import_module(f"nebulasd.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
