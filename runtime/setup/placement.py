"""Which devices a node offers each stage, and how the initial workers are placed on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nebulasd.runtime.setup.machine import gpus
from nebulasd.runtime.setup.options import Options, split_devices
from nebulasd.scheduler.messages import DRAFT, STAGES, TARGET


class Device(NamedTuple):
    node: int
    name: str  # under tensor parallelism, a target has one device for each rank: `cuda:0,cuda:1`, `cpu,cpu`

    @property
    def names(self) -> list[str]:
        return self.name.split(",")

    @property
    def on_cpu(self) -> bool:
        return self.names[0] == "cpu"

    def within(self, other: "Device") -> bool:
        return self.node == other.node and set(self.names) <= set(other.names)


@dataclass(frozen=True)
class Placement:
    options: Options
    stages: tuple[int, ...]  # the stages that have workers; a lookup or a draft head needs no draft stage

    @classmethod
    def before_reading(cls, options: Options) -> "Placement":
        """Return the placement before the drafter's config is read, assuming that it needs draft workers."""
        return cls(options, (DRAFT, TARGET) if options.has_drafter else (TARGET,))

    def gpu_count(self) -> int:
        """Count the GPUs. If every stage is put on the CPU, skip NVML, so a broken driver does no harm."""
        return 0 if all(set(self._named(stage)) == {"cpu"} for stage in self.stages) else len(gpus())

    def _named(self, stage: int) -> list[str]:
        options = self.options
        flag = f"{STAGES[stage]}_devices"
        named = split_devices(flag, getattr(options, flag))
        if not named and self._colocated:
            return split_devices(flag, options.target_devices or options.draft_devices)
        return named

    def offered(self, stage: int, cards: int) -> list[str]:
        """Return the devices that a node with this many GPUs offers a stage."""
        if stage not in self.stages:
            return []
        named = self._named(stage)
        for name in named:
            if name != "cpu" and int(name[5:]) >= cards:
                raise ValueError(
                    f"{STAGES[stage]}_devices names {name}, but there are {cards} GPUs; "
                    f"change --{STAGES[stage]}-devices"
                )
        if stage == TARGET:
            return self._bundles(named or self._default_devices(stage, cards))
        has_own_devices = self.options.draft_devices and (self.options.target_devices or not self._colocated)
        if self._ranks > 1 and not has_own_devices:
            return self._draft_devices_beside_targets(cards)
        return named or self._default_devices(stage, cards)

    @property
    def _colocated(self) -> bool:
        return self.options.topology == "colocated"

    @property
    def _ranks(self) -> int:
        return self.options.tensor_parallel_size

    def _default_devices(self, stage: int, cards: int) -> list[str]:
        """Return a stage's devices when none are named: every GPU, or else the CPU.

        Under `paired`, the GPUs alternate between a draft and a target. Those too few for one more
        tensor-parallel target are left over.
        """
        size = self._ranks
        every = [f"cuda:{i}" for i in range(cards)]
        if self.options.topology == "paired" and cards > size and DRAFT in self.stages:
            paired = every[: cards - cards % (size + 1)]
            drafts = paired[:: size + 1]
            return drafts if stage == DRAFT else [name for name in paired if name not in drafts]
        if stage == TARGET and cards:
            return every[: cards - cards % size]
        return every or ["cpu"]

    def _bundles(self, names: list[str]) -> list[str]:
        """Return each target worker's devices, one for each rank, joined by commas."""
        size = self._ranks
        if size == 1 or set(names) == {"cpu"}:
            return [",".join([name] * size) for name in names]
        if "cpu" in names or len(set(names)) < len(names) or len(names) % size:
            raise ValueError(
                f"tensor_parallel_size is {size}, so target_devices must be `cpu`, or name {size} different "
                f"GPUs for each worker; not {','.join(names)}"
            )
        return [",".join(names[first : first + size]) for first in range(0, len(names), size)]

    def _draft_devices_beside_targets(self, cards: int) -> list[str]:
        """Return the drafts' devices under tensor parallelism: each target's first GPU, or unused GPUs."""
        targets = [bundle.split(",") for bundle in self.offered(TARGET, cards)]
        firsts = [bundle[0] for bundle in targets]
        used = {name for bundle in targets for name in bundle}
        left = [name for i in range(cards) if (name := f"cuda:{i}") not in used]
        if self._colocated:
            return firsts
        if self.options.topology == "paired":
            return left[: len(targets) or None] or firsts or ["cpu"]
        return [name for name in firsts if name != "cpu"] + left or ["cpu"]

    def check_room(self, targets: int, devices: Sequence[Device]) -> None:
        """Refuse tensor-parallel targets that would share GPUs, since their collectives could deadlock."""
        size = self._ranks
        if size > 1 and targets > len(devices) and not any(device.on_cpu for device in devices):
            raise ValueError(
                f"tensor_parallel_size is {size}, so each target worker needs {size} GPUs of its own, on one "
                f"machine; the devices have room for {len(devices)} such workers, not {targets}"
            )

    def deal(self, devices: Sequence[Sequence[Device]]) -> list[list[Device]]:
        """Return the device of each initial worker of each stage, assigned round-robin."""
        counts = self._counts(devices)
        for stage in self.stages:
            if counts[stage] and not devices[stage]:
                raise ValueError(f"no node offers a device for {STAGES[stage]} workers")
        self.check_room(counts[TARGET] or 1, devices[TARGET])
        placed = [
            [offered[i % len(offered)] for i in range(count)] for count, offered in zip(counts, devices)
        ]
        if DRAFT in self.stages:
            self._check_pairs(*placed)
        return placed

    def _counts(self, devices: Sequence[Sequence[Device]]) -> list[int]:
        asked = [self.options.draft_workers, self.options.target_workers]
        if self.options.topology != "pooled":
            asked = [asked[DRAFT] or asked[TARGET], asked[TARGET] or asked[DRAFT]]
        if DRAFT not in self.stages:  # a lookup or a draft head accepts draft_workers, but starts none
            asked[DRAFT] = 0
        return [len(offered) if count is None else count for count, offered in zip(asked, devices)]

    def _check_pairs(self, drafts: list[Device], targets: list[Device]) -> None:
        topology = self.options.topology
        if topology != "pooled" and len(drafts) != len(targets):
            raise ValueError(
                f"topology {topology} needs as many draft_workers as target_workers, "
                f"not {len(drafts)} and {len(targets)}"
            )
        if self._colocated and not all(map(Device.within, drafts, targets)):
            raise ValueError("topology colocated needs the same draft_devices as target_devices")
