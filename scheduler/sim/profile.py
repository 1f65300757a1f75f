"""A profile: a model pair's times and sizes on one kind of device. It is the simulator's input file."""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import pairwise
from typing import Any

from nebulasd import checks
from nebulasd.scheduler.cost import Cost
from nebulasd.scheduler.messages import MAX_DEPTH, STAGES
from nebulasd.scheduler.plugins import names_a_class
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.sim.stored import Fields, numbers

# Version 1 has no `head`, `stops_early`, `max_depth` or `one_pass`, and version 2 has no recurrent states.
VERSION = 3
MAX_STATE_TOKENS = 2**16  # a recurrent state may be as large as the KV of so many tokens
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
    "sequence_s": (0, MAX_SECONDS),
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
    state_bytes: int = 0  # of one request's recurrent state, if the model has one
    record_bytes: int = 0  # the bytes that a state's slot needs for each token of a round


@dataclass(frozen=True)
class Profile:
    name: str
    stages: tuple[StageProfile, StageProfile]
    device_bytes: int  # for weights, KV and recurrent states
    max_rows: int  # the engine's default limits on this device
    max_tokens: int
    latency_s: float = 0.0  # of a message between engine and worker
    settings: dict[str, Any] = field(default_factory=dict)  # defaults for `Settings`
    overlap: float = 1.0  # throughput when a device runs batches at once, over that of one at a time
    head: bool = False  # the drafter is a draft head; the target's `token_bytes` then include the head's
    stops_early: bool = False  # the draft ends a proposal once it is unsure
    max_depth: int = MAX_DEPTH  # the longest proposal that the drafter can make

    def to_dict(self) -> dict[str, Any]:
        content = asdict(self)
        return {"version": VERSION, **dict(zip(STAGES, content.pop("stages"))), **content}

    @classmethod
    def from_dict(cls, raw: object) -> "Profile":
        """A ValueError names the field that is missing or wrong."""
        top = Fields("a profile", raw, prefix="")
        top.check_version(VERSION)
        return cls(
            name=top.read("name", checks.text),
            stages=(_stage(top.read("draft", Fields)), _stage(top.read("target", Fields))),
            device_bytes=int(_number(top, "device_bytes")),
            max_rows=int(_number(top, "max_rows")),
            max_tokens=int(_number(top, "max_tokens")),
            latency_s=_number(top, "latency_s"),
            settings=_settings(top.read("settings", checks.mapping, default={})),
            overlap=top.read("overlap", checks.number, *RANGES["overlap"], default=1.0),
            head=top.read("head", checks.boolean, default=False),
            stops_early=top.read("stops_early", checks.boolean, default=False),
            max_depth=top.read("max_depth", checks.integer, 1, MAX_DEPTH, default=MAX_DEPTH),
        )


def _number(part: Fields, key: str) -> float:
    return part.read(key, checks.number, *RANGES[key])


def _at_least_two(name: str, raw: object, low: float, high: float) -> tuple[float, ...]:
    values = numbers(name, raw, low, high)
    if len(values) < 2:
        raise ValueError(f"{name} must be a list of at least 2 numbers")
    return tuple(map(float, values))


def _settings(settings: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(settings.keys() - {spec.name for spec in fields(Settings)}):
        raise ValueError(f"settings.{unknown[0]} is not a scheduling option")
    try:
        policy = Settings(**settings).policy
    except ValueError as error:
        raise ValueError(f"settings.{error}") from None
    if names_a_class(policy):
        raise ValueError("settings.policy names a class, and a file may not run code; give it as --policy")
    return settings


def _cost(cost: Fields) -> Cost:
    tokens = tuple(map(int, cost.read("tokens", _at_least_two, *RANGES["tokens"])))
    seconds = cost.read("seconds", _at_least_two, *RANGES["seconds"])
    if any(a >= b for a, b in pairwise(tokens)):
        raise ValueError(f"{cost.path('tokens')} must rise")
    if len(seconds) != len(tokens) or seconds[-1] < seconds[-2]:
        raise ValueError(
            f"{cost.path('seconds')} must have one entry for each of tokens, and not fall at the end"
        )
    return Cost(
        tokens=tokens,
        seconds=seconds,
        context_s=_number(cost, "context_s"),
        catch_up_s=_number(cost, "catch_up_s"),
        token_bytes=int(_number(cost, "token_bytes")),
        fetch_bytes_per_s=_number(cost, "fetch_bytes_per_s"),
        write_bytes_per_s=_number(cost, "write_bytes_per_s"),
        one_pass=cost.read("one_pass", checks.boolean, default=False),
        sequence_s=cost.read("sequence_s", checks.number, *RANGES["sequence_s"], default=0.0),
    )


def _stage(stage: Fields) -> StageProfile:
    cost = _cost(stage.read("cost", Fields))
    name = stage.path("sm_active")
    points = stage.read("sm_active", checks.items, default=[])
    pairs = [_at_least_two(f"{name}[{i}]", point, *RANGES["sm_active"]) for i, point in enumerate(points)]
    if any(pair[1] > 1 for pair in pairs):
        raise ValueError(f"{name} holds a share above 1")
    activity = tuple(sorted((pair[0], pair[1]) for pair in pairs))
    state_bytes = stage.read("state_bytes", checks.integer, 0, MAX_STATE_TOKENS * cost.token_bytes, default=0)
    record_bytes = stage.read("record_bytes", checks.integer, 0, state_bytes, default=0)
    return StageProfile(cost, int(_number(stage, "weight_bytes")), activity, state_bytes, record_bytes)


def free_migration(cost: Cost) -> Cost:
    """The paper's ideal estimator (appendix H)."""
    return replace(cost, fetch_bytes_per_s=math.inf, write_bytes_per_s=math.inf)


# Qwen3-0.6B and 8B on an RTX 4090, from the paper's tables 1 and 3 and appendices C, D and G.2.
# The paper gives a draft round at depth 4, flat up to 512 requests, and verifications of 32, 64 and 128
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
    settings=dict(depth=4, draft_ahead="off", kv="evict", max_draft_batch=128, max_target_batch=32)
    | dict(draft_interval_ms=160, target_interval_ms=130, slack_ms=30),
)
