"""Which devices a node offers each stage, and how the first workers are dealt round them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nebulasd.runtime.setup.machine import gpus
from nebulasd.runtime.setup.options import Options, split_devices
from nebulasd.scheduler.messages import DRAFT, STAGES, TARGET


class Device(NamedTuple):
    node: int
    name: str  # under tensor parallelism, a target's names one for each rank: `cuda:0,cuda:1`, `cpu,cpu`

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
    stages: tuple[int, ...]  # those that have workers: a lookup or a head has none

    @classmethod
    def before_reading(cls, options: Options) -> "Placement":
        """Until its spec is read, a drafter is taken to need workers of its own."""
        return cls(options, (DRAFT, TARGET) if options.has_drafter else (TARGET,))

    def gpu_count(self) -> int:
        """Not even asked for if every model was put on the CPU, so that a broken driver does no harm."""
        return 0 if all(set(self._named(stage)) == {"cpu"} for stage in self.stages) else len(gpus())

    def _named(self, stage: int) -> list[str]:
        options = self.options
        flag = f"{STAGES[stage]}_devices"
        named = split_devices(flag, getattr(options, flag))
        if not named and self._colocated:
            return split_devices(flag, options.target_devices or options.draft_devices)
        return named

    def offered(self, stage: int, cards: int) -> list[str]:
        """The devices that a node with this many GPUs offers a stage."""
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
        return (
            self._draft_devices_beside_targets(cards)
            if self._ranks > 1 and not has_own_devices
            else named or self._default_devices(stage, cards)
        )

    @property
    def _colocated(self) -> bool:
        return self.options.topology == "colocated"

    @property
    def _ranks(self) -> int:
        return self.options.tensor_parallel_size

    def _default_devices(self, stage: int, cards: int) -> list[str]:
        """Every GPU. Under `paired` the stages take turns, and GPUs too few for a target are left over."""
        size, every = self._ranks, [f"cuda:{i}" for i in range(cards)]
        if self.options.topology == "paired" and cards > size and DRAFT in self.stages:
            paired = every[: cards - cards % (size + 1)]
            drafts = paired[:: size + 1]
            return drafts if stage == DRAFT else [name for name in paired if name not in drafts]
        if stage == TARGET and cards:
            return every[: cards - cards % size]
        return every or ["cpu"]

    def _bundles(self, names: list[str]) -> list[str]:
        """The devices of each target worker."""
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
        """For drafts beside targets of several GPUs: the first of each target's, or those that are left."""
        targets = [bundle.split(",") for bundle in self.offered(TARGET, cards)]
        firsts, used = [bundle[0] for bundle in targets], {name for bundle in targets for name in bundle}
        left = [name for i in range(cards) if (name := f"cuda:{i}") not in used]
        if self._colocated:
            return firsts
        if self.options.topology == "paired":
            return left[: len(targets) or None] or firsts or ["cpu"]
        return [name for name in firsts if name != "cpu"] + left or ["cpu"]

    def check_room(self, targets: int, devices: Sequence[Device]) -> None:
        """Two targets on the same GPUs could each wait for the other in a collective."""
        size = self._ranks
        if size > 1 and targets > len(devices) and not any(device.on_cpu for device in devices):
            raise ValueError(
                f"tensor_parallel_size is {size}, so each target worker needs {size} GPUs of its own, on one "
                f"machine; the devices have room for {len(devices)} such workers, not {targets}"
            )

    def deal(self, devices: Sequence[Sequence[Device]]) -> list[list[Device]]:
        """The device of each first worker of each stage."""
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
        if DRAFT not in self.stages:  # a lookup or a head takes draft_workers, and needs none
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
