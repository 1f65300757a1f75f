"""Every option of an engine. Each is a keyword of `LLM` and a flag of the commands that start one."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any

from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.quantization import LOAD_QUANTIZATIONS, Quantization
from nebulasd.scheduler.plugins import GivenClass, load_class, names_a_class
from nebulasd.scheduler.proposing.lookup import LOOKUPS
from nebulasd.scheduler.settings import Settings, option

PLUGIN_OPTIONS = ("draft", "lookup", "verifier", "policy")  # these also take a class itself


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    target: str | None = option(None, "Hub name or folder of the target model")
    draft: str | None = option(
        None,
        "Hub name or folder of the draft model, `mtp`, `suffix`, `ngram`, `none` or package.module:Class",
    )
    draft_config: dict[str, Any] | None = option(None, "keywords for the class that --draft names", dict)
    lookup: str = option(
        "auto",
        "tried first: none, suffix, ngram or package.module:Class; auto is suffix under depth auto",
    )
    verifier: str = option("exact", "or package.module:Class, an acceptance rule that may change the output")
    revision: str | None = option(None, "the target's branch, tag or commit on the Hub")
    hf_overrides: dict[str, Any] | None = option(None, "keys that replace those of the target's config", dict)
    quantization: str | None = option(
        None,
        "int8 or int4 quantizes a dense target at load; any other name requires a quantized checkpoint",
    )
    tokenizer: str | None = option(None, "Hub name or folder of a tokenizer to use instead of the target's")
    chat_template: str | None = option(
        None, "a Jinja template, or its file, to use instead of the tokenizer's"
    )
    seed: int | None = option(None, "seeds the requests that have no seed, in order of arrival", int)
    draft_devices: str | None = option(None, "for example cuda:0,cuda:1 or cpu; by default every GPU")
    target_devices: str | None = option(None, "for example cuda:2,cuda:3 or cpu; by default every GPU")
    transfer: str | None = option(
        None, "KV mover; by default stream under retain, process under evict", choices=("process", "stream")
    )
    threads: int | None = option(
        None,
        "CPU threads that the workers share; by default OMP_NUM_THREADS, else the physical cores",
        int,
        low=1,
        high=256,
    )
    dtype: str = option(
        "auto",
        "on a CPU, auto is float32, with float16 KV under --quantization",
        choices=("auto", "bfloat16", "float16", "float32"),
    )
    draft_quantization: str = option(
        "auto", "the draft's weights; auto is int4 on a CPU", choices=("auto", "none", "int8", "int4")
    )
    draft_vocab_size: int | str = option(
        "auto", "how many of the likeliest tokens a drafter scores", int, choices=("auto", "full"), low=16
    )
    load_format: str = option("auto", "dummy is random weights at the real shapes", choices=("auto", "dummy"))
    max_model_len: int | None = option(None, "longest prompt plus output", int, low=2)
    gpu_memory_utilization: float = option(
        0.9, "share of a GPU's free memory to use", float, low=0.01, high=1
    )
    enforce_eager: bool = option(False, "capture no CUDA graphs, and no tapes on a CPU", bool)
    hang_timeout_s: float = option(
        10.0, "silence after which a process counts as dead", float, low=1, high=10**9
    )
    executor: str = option(
        "local",
        "where workers run; inline is the caller's thread, for debugging",
        choices=("local", "ray", "inline"),
    )
    ray_address: str | None = option(None, "Ray cluster to join; `local` starts a private one")
    trace: str | None = option(None, "write a Perfetto timeline to this file on closing")

    def __post_init__(self) -> None:
        for name in (
            "target",
            "draft",
            "tokenizer",
            "chat_template",
            "trace",
            "draft_devices",
            "target_devices",
        ):
            value = getattr(self, name)
            if isinstance(value, os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
            elif isinstance(value, list | tuple) and name.endswith("devices"):
                object.__setattr__(self, name, ",".join(map(str, value)))
        for name in PLUGIN_OPTIONS:
            value = getattr(self, name)
            if isinstance(value, type):
                object.__setattr__(self, name, GivenClass.of(value))
            elif any(hasattr(value, method) for method in ("propose", "accept", "place")):
                raise ValueError(f"{name} must be the class {type(value).__name__}, not an object of it")
        super().__post_init__()
        for name in ("draft_devices", "target_devices"):
            split_devices(name, getattr(self, name))
        if self.target in ("none", "mtp", *LOOKUPS):
            raise ValueError(f"target must be a model, not {self.target!r}")
        if self.ray_address and self.executor != "ray":
            raise ValueError("ray_address needs executor='ray' (--executor ray)")
        if self.executor == "inline":
            self._check_inline()
        if self.lookup not in ("auto", "none", *LOOKUPS) and not names_a_class(self.lookup):
            raise ValueError(
                f"lookup must be auto, none, suffix, ngram or package.module:Class, not {self.lookup!r}"
            )
        if self.custom_verifier and not names_a_class(self.verifier):
            raise ValueError(f"verifier must be exact or package.module:Class, not {self.verifier!r}")
        if self.draft_is_lookup and self.lookup not in ("auto", "none", self.draft):
            raise ValueError(f"draft {self.draft} is a lookup itself, so lookup cannot be {self.lookup}")
        window = self.draft == "ngram" and set(self.draft_config or ()) <= {"shortest", "longest"}
        if self.draft_config and not window and not names_a_class(self.draft):
            raise ValueError(
                "draft_config is for a draft that is named as package.module:Class, "
                "or holds `shortest` and `longest` for ngram"
            )

    def _check_inline(self) -> None:
        counts = {
            name: getattr(self, name) or 0
            for name in ("draft_workers", "target_workers", "tensor_parallel_size")
        }
        for name in ("draft_devices", "target_devices"):
            counts[name] = len(split_devices(name, getattr(self, name)))
        for name, count in counts.items():
            if count > 1:
                raise ValueError(
                    f"executor inline runs one worker of each stage on one device, so {name} cannot be "
                    f"{getattr(self, name)}; use executor local"
                )
        if self.transfer == "process":
            raise ValueError("executor inline starts no process, so transfer cannot be process; use stream")

    @property
    def runs_here(self) -> bool:
        """Whether every worker runs on this machine."""
        return self.executor != "ray" or self.ray_address == "local"

    def target_config(self) -> ModelConfig:
        dummy = self.load_format == "dummy"
        config = ModelConfig.load(
            str(self.target), dummy=dummy, revision=self.revision, overrides=self.hf_overrides
        )
        if config.quantization:
            return replace(config, asks_int8_activations=self.load_quantization is not None)
        if not self.quantization:
            return config
        if not self.load_quantization:
            raise ValueError(
                f"quantization is {self.quantization}, but {self.target} is not quantized; name a quantized "
                "checkpoint, or have this one quantized as it loads, with int8 or int4"
            )
        return replace(config, load_quantization=self.load_quantization)

    @property
    def custom_verifier(self) -> str | None:
        return None if self.verifier == "exact" else str(self.verifier)

    @property
    def load_quantization(self) -> Quantization | None:
        """The scheme to which a dense target is quantized at load."""
        return LOAD_QUANTIZATIONS.get((self.quantization or "").lower())

    @property
    def tokenizer_source(self) -> tuple[str, str | None]:
        """The name and revision of the tokenizer in use."""
        return (self.tokenizer, None) if self.tokenizer else (str(self.target), self.revision)

    @property
    def default_draft(self) -> str:
        """The draft to use when a target is named without one."""
        return "suffix" if self._looks_up_unasked and not self.draft_workers else "none"

    @property
    def _looks_up_unasked(self) -> bool:
        """Whether suffix decoding is on by default.

        It is off for dummy weights, whose output repeats itself and would flatter a lookup.
        """
        return self.lookup == "auto" and self.depth == "auto" and self.load_format != "dummy"

    def without_default_lookup(self) -> "Options":
        """Turn the default lookup off, so that it takes no work from a draft that is being benchmarked."""
        return replace(self, lookup="none") if self.lookup == "auto" else self

    @property
    def draft_is_class(self) -> bool:
        return names_a_class(self.draft) and not os.path.isdir(str(self.draft))

    @property
    def draft_is_lookup(self) -> bool:
        if self.draft_is_class:
            return not hasattr(load_class("draft", self.draft or "", ["propose"]), "load")
        return self.draft in LOOKUPS

    @property
    def has_drafter(self) -> bool:
        return self.draft != "none" and not self.draft_is_lookup

    @property
    def lookup_name(self) -> str:
        """The lookup that runs, whichever option names it, or `none`."""
        if self.draft and self.draft_is_lookup:
            return self.draft
        if self.lookup != "auto":
            return self.lookup
        return "suffix" if self._looks_up_unasked and self.draft != "none" else "none"

    @property
    def proposes(self) -> bool:
        return self.draft != "none" or self.lookup not in ("auto", "none")


def split_devices(name: str, devices: str | None) -> list[str]:
    names = [] if devices is None else [device.strip() for device in devices.split(",")]
    for device in names:
        if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]{0,3}))?", device):
            raise ValueError(f"{name} holds {device!r}; a device is `cpu` or like `cuda:0`")
    return ["cuda:0" if device == "cuda" else device for device in names]
