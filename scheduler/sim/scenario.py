"""What the simulator is asked to run: traffic, and the machines that serve it."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from nebulasd.ragged import BLOCK
from nebulasd.scheduler.cost import Cost, Network
from nebulasd.scheduler.messages import DRAFT, STAGES, TARGET
from nebulasd.scheduler.proposing.lookup import LOOKUPS
from nebulasd.scheduler.settings import MAX_KV_TOKENS, MAX_MS, Checked, Settings, option
from nebulasd.scheduler.sim.profile import Profile, StageProfile, free_migration
from nebulasd.scheduler.sim.recording import Recording
from nebulasd.scheduler.tables.workers import STATE_SHARE, StateSlots, WorkerSpec


@dataclass(frozen=True, kw_only=True)
class Traffic(Checked):
    requests: int = option(512, "how many", int, low=1, high=1_000_000)
    input_len: int = option(32, "mean prompt tokens", int, low=1, high=1 << 20)
    output_len: int = option(128, "mean output tokens", int, low=1, high=1 << 20)
    length_spread: float = option(0.0, "sigma of log-normal lengths; 0 is all alike", float, low=0, high=3)
    request_rate: float | None = option(
        None, "Poisson arrivals a second; unset is all at once", float, low=1e-6, high=1e12
    )
    burst: int = option(1, "requests that arrive together, at the same mean rate", int, low=1, high=1_000_000)
    concurrency: int | None = option(None, "most requests in flight; the rest wait outside", int, low=1)
    seed: int = option(0, "seed of every random choice", int, low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        tokens = min(self.requests, self.concurrency or self.requests) * self.input_len
        if tokens > MAX_KV_TOKENS:
            raise ValueError(
                f"requests times input_len puts {tokens} prompt tokens in flight, and the limit is "
                f"{MAX_KV_TOKENS}; lower either, or set concurrency"
            )

    def draw(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each request's arrival time, prompt length and output length."""
        rng = np.random.default_rng(self.seed)
        sigma = self.length_spread
        scale = rng.lognormal(-(sigma**2) / 2, sigma, (2, self.requests)).clip(max=16)
        inputs, outputs = np.maximum(1, np.rint(scale * [[self.input_len], [self.output_len]])).astype(int)
        gaps = rng.exponential(self.burst / self.request_rate if self.request_rate else 0, self.requests)
        gaps[np.arange(self.requests) % self.burst > 0] = gaps[0] = 0
        return np.cumsum(gaps), inputs, outputs


@dataclass(frozen=True, kw_only=True)
class Conditions(Checked):
    acceptance: float = option(0.89, "acceptance rate of proposed tokens", float, low=0, high=1)
    acceptance_spread: float = option(0.0, "the rate's deviation across requests", float, low=0, high=1)
    lookup: str = option("none", "tried before the draft; it needs --replay", choices=("none", *LOOKUPS))
    jitter: float = option(0.0, "relative deviation of stage times", float, low=0, high=1)
    free_migration: bool = option(False, "KV moves in no time", bool)
    prefill: bool = option(True, "charge for prompts; the paper's requests arrive prefilled", bool)
    network_latency_ms: float = option(2.0, "between nodes", float, low=0, high=MAX_MS)
    network_gbps: float = option(8.0, "between nodes, in gigabits a second", float, low=1e-6, high=1e12)
    # Assumed, for Qwen3-8B over NVLink: 73 all-reduces of 10 us, and of 8 KiB a token at 200 GB/s.
    all_reduce_ms: float = option(0.73, "of a target's forward on several GPUs", float, low=0, high=MAX_MS)
    all_reduce_token_us: float = option(
        3.0, "added to that for each token, on 2 GPUs", float, low=0, high=MAX_MS
    )

    @property
    def network(self) -> Network:
        return Network(self.network_latency_ms / 1e3, self.network_gbps * 1e9 / 8)

    def token_us(self, size: int) -> float:
        """The all-reduce time per token. In a ring, each of `size` GPUs sends 2 (size - 1) / size of it."""
        return self.all_reduce_token_us * 2 * (size - 1) / size


def measured_size(profile: Profile) -> int:
    """Return the tensor-parallel size at which the profile's target was timed."""
    return profile.settings.get("tensor_parallel_size", 1)


@dataclass(frozen=True)
class Scenario:
    settings: Settings
    profiles: tuple[Profile, ...]  # one for every node, or one for all
    traffic: Traffic = field(default_factory=Traffic)
    conditions: Conditions = field(default_factory=Conditions)
    # Per node; by default one node with GPUs for each worker, or for each co-located pair. Targets
    # take the GPUs in order and drafts the next ones, going round again if there are too few.
    gpus: tuple[int, ...] = ()
    replay: Recording | None = None  # its answers replace the traffic's lengths and the acceptance

    def __post_init__(self) -> None:
        if self.conditions.lookup != "none" and not (self.replay and self.replay.has_text):
            raise ValueError(f"lookup {self.conditions.lookup} needs text: --replay a file that holds tokens")
        if len({profile.head for profile in self.profiles}) > 1:
            raise ValueError("profile: either every node's drafter is a head, or none is")
        size = self.settings.tensor_parallel_size
        if len({tuple(bool(stage.state_bytes) for stage in each.stages) for each in self.profiles}) > 1:
            raise ValueError("profile: either every node's model has recurrent layers, or none has")
        if self.recurrent_stages and not self.settings.retains:
            raise ValueError("kv evict is not supported for a model with recurrent layers; use kv retain")
        if TARGET in self.recurrent_stages and size > 1:
            raise ValueError(
                f"tensor_parallel_size {size} is not supported for a target with recurrent layers"
            )
        for profile in self.profiles:
            if measured_size(profile) not in (1, size):
                raise ValueError(
                    f"tensor_parallel_size is {size}, but profile {profile.name} has the times of "
                    f"{measured_size(profile)}; use that size, or a profile of one GPU"
                )

    @property
    def assumption(self) -> str | None:
        """A caveat to print with the results, if a target's times on several GPUs are derived from one's."""
        size = self.settings.tensor_parallel_size
        given = self.conditions
        if all(measured_size(profile) == size for profile in self.profiles):
            return None
        return (
            f"assumed, not measured: a target on {size} GPUs computes {size} times as fast, and adds "
            f"{given.all_reduce_ms:g} ms a forward and {given.token_us(size):.3g} us a token for all-reduces"
        )

    @property
    def has_head(self) -> bool:
        return self.profiles[0].head and self.settings.depth != 0

    @property
    def tree_size(self) -> int:
        """The most tokens of a tree that a target verifies. Only a recording's runners-up make trees."""
        possible = self.replay and self.replay.has_runners_up and TARGET not in self.recurrent_stages
        return self.settings.max_tree if possible and self.settings.grows_trees else 0

    @property
    def recurrent_stages(self) -> list[int]:
        return [stage for stage, model in enumerate(self.profiles[0].stages) if model.state_bytes]

    def order(self) -> np.ndarray:
        """The answer that each request replays. Every pass over the recording is shuffled anew."""
        assert self.replay
        count = len(self.replay.answers)
        passes = np.tile(np.arange(count), (-(-self.traffic.requests // count), 1))
        rng = np.random.default_rng([self.traffic.seed, 3])
        return rng.permuted(passes, axis=1).ravel()[: self.traffic.requests]

    def draw(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each request's arrival time, prompt length and output length."""
        arrivals, inputs, outputs = self.traffic.draw()
        if self.replay:
            lengths = np.array([(answer.prompt_len, len(answer.agreed)) for answer in self.replay.answers])
            inputs, outputs = lengths[self.order()].T
        return arrivals, inputs, outputs

    def profile(self, node: int) -> Profile:
        return self.profiles[node % len(self.profiles)]

    def places(self) -> list[tuple[int, int, int, int]]:
        """Return each worker's stage, its number within the stage, its node and its first GPU."""
        s = self.settings
        targets = s.target_workers or s.draft_workers or 1
        drafts = s.draft_workers
        if drafts is None:
            drafts = 0 if s.depth == 0 else targets
        if self.profiles[0].head:
            if s.draft_workers:
                raise ValueError(f"draft_workers is {drafts}, but the profile's drafter runs on the target")
            drafts = 0
        if s.topology != "pooled" and drafts not in (0, targets):
            raise ValueError(
                f"topology {s.topology} needs as many draft_workers as target_workers, "
                f"not {drafts} and {targets}"
            )
        together = s.topology == "colocated"
        size = s.tensor_parallel_size
        gpus = self.gpus or (targets * size + (0 if together else drafts),)
        if min(gpus) < 1 or len(self.profiles) not in (1, len(gpus)):
            raise ValueError(
                f"gpus must name at least 1 for each node, and one node for each profile: {gpus}"
            )
        nodes = np.repeat(range(len(gpus)), gpus).tolist()
        first_gpus = _first_gpus(gpus, targets, size)
        numbers = [(DRAFT, i, i if together else targets + i) for i in range(drafts)]
        numbers += [(TARGET, i, i) for i in range(targets)]
        placed = [(stage, i, first_gpus[index % len(first_gpus)]) for stage, i, index in numbers]
        return [(stage, i, nodes[gpu], gpu) for stage, i, gpu in placed]

    def gpus_of(self, stage: int) -> list[int]:
        """Return the GPUs of the stage's workers, in order of worker and then of rank."""
        size = self.settings.tensor_parallel_size if stage == TARGET else 1
        return [
            gpu + rank for its_stage, _, _, gpu in self.places() if its_stage == stage for rank in range(size)
        ]

    def _stages(self, profile: Profile) -> tuple[StageProfile, StageProfile]:
        """Return each stage's part on one GPU. If a draft head is used, each target rank has all of it."""
        draft, target = profile.stages
        size = self.settings.tensor_parallel_size
        kv_bytes = target.cost.token_bytes
        if profile.head:
            kv_bytes = max(1, kv_bytes - draft.cost.token_bytes)
        token_bytes = -(-kv_bytes // size)
        weight_bytes = target.weight_bytes // size
        if self.has_head:
            token_bytes += draft.cost.token_bytes
            weight_bytes += draft.weight_bytes
        cost = target.cost if measured_size(profile) == size else self._sharded(target.cost)
        return draft, replace(target, cost=replace(cost, token_bytes=token_bytes), weight_bytes=weight_bytes)

    def _sharded(self, cost: Cost) -> Cost:
        """Derive a target's tensor-parallel times from those on one GPU. Each GPU has its own host link."""
        size = self.settings.tensor_parallel_size
        given = self.conditions
        all_reduce_s = [
            given.all_reduce_ms / 1e3 + tokens * given.token_us(size) / 1e6 for tokens in cost.tokens
        ]
        return replace(
            cost,
            seconds=tuple(seconds / size + more for seconds, more in zip(cost.seconds, all_reduce_s)),
            context_s=cost.context_s / size,
            fetch_bytes_per_s=cost.fetch_bytes_per_s * size,
            write_bytes_per_s=cost.write_bytes_per_s * size,
        )

    def _divide(self, profile: Profile, workers: dict[int, int]) -> tuple[int, dict[int, StateSlots]]:
        """Divide a GPU's memory, as the engine does, among so many `workers` of each stage.

        Returns each worker's tokens of KV, and its slots for recurrent states by stage.
        """
        s = self.settings
        stages = self._stages(profile)
        left = profile.device_bytes - sum(stages[stage].weight_bytes for stage in workers)
        token_bytes = sum(stages[stage].cost.token_bytes * count for stage, count in workers.items())
        recurrent = {stage: count for stage, count in workers.items() if stages[stage].state_bytes}
        room = min(left * STATE_SHARE["cuda"], left - (s.device_kv_tokens or 0) * token_bytes)
        states = {}
        for stage, count in recurrent.items():
            model = stages[stage]
            slots = states[stage] = StateSlots.fitting(
                min(room / sum(recurrent.values()), MAX_KV_TOKENS // 2 * model.cost.token_bytes),
                rows=s.batch_limits(stage, s.max_depth, profile.max_rows, profile.max_tokens)[0],
                token_bytes=model.cost.token_bytes,
                slot_bytes=model.state_bytes + (s.max_depth + 1) * model.record_bytes,
                snapshot_bytes=model.state_bytes,
            )
            left -= count * slots.slots * slots.slot_blocks * BLOCK * model.cost.token_bytes
        return s.device_kv_tokens or left // token_bytes, states

    def specs(self) -> list[WorkerSpec]:
        s = self.settings
        places = self.places()
        specs = []
        sharing = Counter((gpu, stage) for stage, _, _, gpu in places)
        for id, (stage, pair, node, gpu) in enumerate(places):
            profile = self.profile(node)
            stages = self._stages(profile)
            here = {i: sharing[gpu, i] for i in (DRAFT, TARGET) if sharing[gpu, i]}
            tokens, states = self._divide(profile, here)
            if tokens < BLOCK:
                raise ValueError(
                    f"device_bytes of profile {profile.name} leaves a {STAGES[stage]} no room for KV"
                )
            cost = stages[stage].cost
            if stage == TARGET:
                cost = replace(cost, token_bytes=cost.token_bytes * s.tensor_parallel_size)
            head = profile.stages[DRAFT].cost if self.has_head else None
            cost = free_migration(cost) if self.conditions.free_migration else cost
            max_rows, max_tokens = s.batch_limits(stage, s.max_depth, profile.max_rows, profile.max_tokens)
            blocks = min(tokens, MAX_KV_TOKENS) // BLOCK
            spec = WorkerSpec(
                id=id,
                stage=stage,
                pair=pair,
                node=node,
                device=str(gpu),
                blocks=blocks,
                host_blocks=(s.host_kv_tokens or MAX_KV_TOKENS) // BLOCK if s.topology == "pooled" else 0,
                max_rows=max_rows,
                max_tokens=max_tokens,
                max_len=blocks * BLOCK,
                cost=cost,
                stops_early=stage == DRAFT and profile.stops_early,
                head=head,
                states=states.get(stage),
                reach=min(s.max_depth, profile.max_depth) + 1 if head else 0,
                tree_size=self.tree_size if stage == TARGET else 0,
            )
            specs.append(spec)
        return specs


def _first_gpus(gpus: tuple[int, ...], targets: int, size: int) -> list[int]:
    """Return each target's first GPU, and then the unused GPUs. A target's GPUs are adjacent, on one node."""
    starts = accumulate(gpus, initial=0)
    firsts = [start + i * size for start, count in zip(starts, gpus) for i in range(count // size)][:targets]
    if size > 1 and len(firsts) < targets:
        raise ValueError(
            f"tensor_parallel_size is {size}, so each target worker needs {size} GPUs of its own, on one "
            f"node; gpus has room for {len(firsts)} such workers, not {targets}"
        )
    taken = {first + rank for first in firsts for rank in range(size)}
    return firsts + [gpu for gpu in range(sum(gpus)) if gpu not in taken]
