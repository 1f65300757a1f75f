"""What a kind of device makes of a model pair: the simulator's input, and its file format."""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import pairwise
from reprlib import repr as brief
from typing import Any

from nebulasd.scheduler.cost import Cost
from nebulasd.scheduler.messages import STAGES
from nebulasd.scheduler.settings import Settings

VERSION = 1
MAX_BYTES = 10**15
MAX_SECONDS = 3600
RANGES = {
    "device_bytes": (1, MAX_BYTES),
    "weight_bytes": (0, MAX_BYTES),
    "token_bytes": (1, 10**9),
    "max_rows": (1, 2**20),
    "max_tokens": (32, 2**24),
    "tokens": (1, 2**24),
    "seconds": (1e-9, MAX_SECONDS),
    "latency_s": (0, MAX_SECONDS),
    "context_s": (0, MAX_SECONDS),
    "catch_up_s": (0, MAX_SECONDS),
    "fetch_bytes_per_s": (1, 1e18),
    "write_bytes_per_s": (1, 1e18),
    "overlap": (1, 1024),
    "sm_active": (0, 2**20),
}


@dataclass(frozen=True)
class StageProfile:
    cost: Cost
    weight_bytes: int
    sm_active: tuple[tuple[float, float], ...] = ()  # (requests in a batch, share of SMs active), if known


@dataclass(frozen=True)
class Profile:
    name: str
    stages: tuple[StageProfile, StageProfile]
    device_bytes: int  # for weights and KV
    max_rows: int  # the engine's default limits on this device
    max_tokens: int
    latency_s: float = 0.0  # of a message between engine and worker
    settings: dict[str, Any] = field(default_factory=dict)  # defaults for `Settings`
    overlap: float = 1.0  # the work done while batches run side by side, against taking turns

    def to_dict(self) -> dict[str, Any]:
        content = asdict(self)
        return {"version": VERSION, **dict(zip(STAGES, content.pop("stages"))), **content}

    @classmethod
    def from_dict(cls, raw: object) -> "Profile":
        """A ValueError names the field that is missing or wrong."""
        top = _Fields(raw, "")
        if top.get("version") != VERSION:
            raise ValueError(
                f"version is {brief(top.get('version'))}, and this release reads version {VERSION}"
            )
        settings = _Fields(top.raw.get("settings", {}), "settings.").raw
        if unknown := sorted(settings.keys() - {spec.name for spec in fields(Settings)}):
            raise ValueError(f"settings.{unknown[0]} is not a scheduling option")
        try:
            Settings(**settings)
        except ValueError as error:
            raise ValueError(f"settings.{error}") from None
        if not isinstance(top.get("name"), str):
            raise ValueError("name must be text")
        draft, target = (_stage(top.part(name)) for name in STAGES)
        sizes = top.count("device_bytes"), top.count("max_rows"), top.count("max_tokens")
        overlap = top.number("overlap") if "overlap" in top.raw else 1.0
        return cls(top.get("name"), (draft, target), *sizes, top.number("latency_s"), settings, overlap)


class _Fields:
    def __init__(self, raw: object, path: str) -> None:
        if not isinstance(raw, dict):
            raise ValueError(f"{path.rstrip('.') or 'a profile'} must be a JSON object")
        self.raw, self.path = raw, path

    def get(self, name: str) -> Any:
        if name not in self.raw:
            raise ValueError(f"{self.path}{name} is missing")
        return self.raw[name]

    def part(self, name: str) -> "_Fields":
        return _Fields(self.get(name), f"{self.path}{name}.")

    def number(self, name: str) -> float:
        return _number(self.get(name), self.path + name, *RANGES[name])

    def count(self, name: str) -> int:
        return int(self.number(name))

    def numbers(self, name: str) -> tuple[float, ...]:
        return _numbers(self.get(name), self.path + name, *RANGES[name])


def _number(value: Any, name: str, low: float, high: float) -> float:
    if type(value) not in (int, float) or not low <= value <= high:
        raise ValueError(f"{name} must be a number from {low:.9g} to {high:.9g}, not {brief(value)}")
    return value


def _numbers(values: Any, name: str, low: float, high: float) -> tuple[float, ...]:
    if not isinstance(values, list | tuple) or len(values) < 2:
        raise ValueError(f"{name} must be a list of at least 2 numbers")
    return tuple(_number(value, f"{name}[{i}]", low, high) for i, value in enumerate(values))


def _stage(stage: _Fields) -> StageProfile:
    cost = stage.part("cost")
    tokens = tuple(map(int, cost.numbers("tokens")))
    seconds = cost.numbers("seconds")
    if any(a >= b for a, b in pairwise(tokens)):
        raise ValueError(f"{cost.path}tokens must rise")
    if len(seconds) != len(tokens) or seconds[-1] < seconds[-2]:
        raise ValueError(
            f"{cost.path}seconds must have one entry for each of tokens, and not fall at the end"
        )
    slopes = cost.number("context_s"), cost.number("catch_up_s")
    rates = cost.number("fetch_bytes_per_s"), cost.number("write_bytes_per_s")
    points, name = stage.raw.get("sm_active", []), stage.path + "sm_active"
    if not isinstance(points, list | tuple):
        raise ValueError(f"{name} must be a list of [requests, share] pairs")
    pairs = [_numbers(point, f"{name}[{i}]", *RANGES["sm_active"]) for i, point in enumerate(points)]
    if any(pair[1] > 1 for pair in pairs):
        raise ValueError(f"{name} holds a share above 1")
    activity = tuple(sorted((pair[0], pair[1]) for pair in pairs))
    model = Cost(tokens, seconds, *slopes, cost.count("token_bytes"), *rates)
    return StageProfile(model, stage.count("weight_bytes"), activity)


def free_migration(cost: Cost) -> Cost:
    """The paper's ideal estimator (appendix H)."""
    return replace(cost, fetch_bytes_per_s=math.inf, write_bytes_per_s=math.inf)


# Qwen3-0.6B and 8B on an RTX 4090, from the paper's tables 1 and 3 and appendices C, D and G.2.
# It gives a draft round at depth 4, flat up to 512 requests, and verifications of 32, 64 and 128
# requests of 5 tokens. Below 32 we continue the slope, which it does not state.
_FORWARD, _WRITE = 86.38e-3 / 4, 2**30 / 40.8e-3
_VERIFY = (28.93e-3 - 159 * (46.3e-3 - 28.93e-3) / 160, 28.93e-3, 46.3e-3, 82.8e-3)
PAPER = Profile(
    name="paper",
    stages=(
        StageProfile(
            Cost(
                (1, 512, 1024), (_FORWARD, _FORWARD, _FORWARD * 38.6 / 17), 0, 0, 112 << 10, 19.91e9, _WRITE
            ),
            weight_bytes=1_192_000_000,
            sm_active=((1, 0.091), (32, 0.1222), (96, 0.2072), (128, 0.2549), (512, 0.868), (1024, 0.951)),
        ),
        StageProfile(
            Cost((1, 160, 320, 640), _VERIFY, 0, 0, 144 << 10, 18.65e9, _WRITE),
            weight_bytes=16_381_000_000,
            sm_active=((1, 0.741), (32, 0.8751), (64, 0.932), (128, 0.957)),
        ),
    ),
    device_bytes=int(0.9 * 24 * 2**30),
    max_rows=512,
    max_tokens=65536,
    settings=dict(depth=4, kv="evict", max_draft_batch=128, max_target_batch=32)
    | dict(draft_interval_ms=160, target_interval_ms=130, slack_ms=30),
)
