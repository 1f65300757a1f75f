"""One stage's model and KV pool, set up as in a worker but with no engine around them."""

import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import cast

import torch

from nebulasd.bench.common.activity import PERIOD_S, Activity
from nebulasd.kernels.routing import Routing
from nebulasd.model.drafters.autoregressive import ModelDrafter
from nebulasd.model.drafters.checked import CheckedDrafter
from nebulasd.model.drafters.steps import Step
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.layers import Layer, Mixture
from nebulasd.ragged import BLOCK
from nebulasd.runtime.fleet.node import CPU_KV_SHARE
from nebulasd.runtime.fleet.shared import Arena
from nebulasd.runtime.setup.layout import Setup
from nebulasd.runtime.setup.machine import cpu_threads, gpus
from nebulasd.runtime.worker.calibrate import link_rate
from nebulasd.runtime.worker.memory import free_bytes, working_bytes
from nebulasd.runtime.worker.movers import SideStream, kernel_mover, kv_tensor, pin
from nebulasd.runtime.worker.steps import load_stage, make_step, stage_limits
from nebulasd.scheduler.messages import STAGES, TARGET, Run
from nebulasd.scheduler.tables.workers import STATE_SHARE

LINK_BLOCKS = 64


class StageRig:
    """One stage's loaded model. It sets its process's threads and device, so build it under `isolated`."""

    def __init__(self, setup: Setup, stage: int, device: str) -> None:
        sys.setswitchinterval(2e-4)
        torch.set_num_threads(cpu_threads(setup.options.threads))
        self.setup = setup
        self.stage = stage
        self.model = setup.stages[stage]
        self.device = torch.device(device)
        self.dtype = getattr(torch, self.model.dtype)
        self.weight_bytes = setup.weight_bytes(stage, device)
        self.on_gpu = self.device.type == "cuda"
        if self.on_gpu:
            if not torch.cuda.is_available():
                raise ValueError(f"torch {torch.__version__} cannot use {device}; install a CUDA build")
            torch.cuda.set_device(self.device)
        free = free_bytes(self.device)
        self.usable_bytes = int(free * setup.options.gpu_memory_utilization)
        if self.weight_bytes > self.usable_bytes:
            raise ValueError(
                f"--{STAGES[stage]} has {self.weight_bytes:,} bytes of weights, "
                f"but {device} has {self.usable_bytes:,} to use"
            )
        self._loaded = load_stage(setup, stage, self.device)
        if isinstance(self._loaded.drafter, CheckedDrafter):  # a user's class has no config to count from
            self.weight_bytes += self._loaded.drafter.weight_bytes()
        self.head = self.model.drafter if stage == TARGET else None
        self.one_pass = bool(stage != TARGET and self.model.drafter and self.model.drafter.one_pass)
        self.workspace_bytes = 0
        if self.on_gpu:
            self.workspace_bytes = working_bytes(setup, stage, self._loaded, self.device)
        left = self.usable_bytes - self.weight_bytes - self.workspace_bytes
        self._states = self._make_states(left * STATE_SHARE[self.device.type])
        self.state_bytes = 0 if self._states is None else self._states.nbytes
        left -= self.state_bytes
        self.kv_bytes = left if self.on_gpu else min(left, free // CPU_KV_SHARE)  # for the KV pool
        self.stream = SideStream(self.device)

    @property
    def decoder(self) -> Decoder:
        """The stage's network. The draft stage of a user's class has none."""
        return self._loaded.target or cast(ModelDrafter, self._loaded.drafter).decoder

    def _make_states(self, room: float) -> torch.Tensor | None:
        """Return the recurrent states that all steps use. Sequences share slots if too few fit in `room`."""
        if not self.model.delta:
            return None
        limits = stage_limits(self.setup, self.stage, str(self.device), self.model.max_len)
        slot_bytes = self.model.delta.state_bytes(limits.records)
        slots = max(1, min(limits.rows, int(room / slot_bytes)))
        return torch.empty(slots, slot_bytes // 4, device=self.device)

    def make_pool(self, blocks: int, shared: bool = False) -> tuple[torch.Tensor, Arena | None]:
        """Return a KV pool full of noise, on which a GPU draws its real power.

        With `shared`, a CPU's pool lies in the arena that is also returned, which other processes can map.
        """
        shape = blocks + 1, BLOCK, self.model.kv_width
        in_arena = shared and not self.on_gpu
        arena = Arena((blocks + 1) * BLOCK * self.model.token_bytes) if in_arena else None
        with self.stream.awaited():
            if arena:
                pool = kv_tensor(arena, self.model)
            else:
                pool = torch.empty(shape, dtype=self.dtype, device=self.device)
            pool[:] = torch.randn(shape[1:], dtype=self.dtype, device=self.device)
        return pool, arena

    def make_step(self, pool: torch.Tensor, graphs: bool, plain: bool = False) -> Step:
        """Return a step, to be called inside `stream.awaited()`. `plain` leaves out the draft head."""
        limits = stage_limits(self.setup, self.stage, str(self.device), (len(pool) - 1) * BLOCK)
        loaded = self._loaded._replace(drafter=None) if plain and self.head else self._loaded
        with self.stream.awaited():
            return make_step(self.setup, loaded, pool, replace(limits, graphs=graphs, states=self._states))

    def experts_touched(self, pool: torch.Tensor, runs: Iterable[Run]) -> list[float]:
        """For each run, return the mean number of experts that an MoE layer reads in a forward.

        Tokens do not choose experts uniformly, so the experts are counted, in a separate pass without graphs.
        """
        layers = self.decoder.layers
        counts: list[torch.Tensor] = []

        def counting(layer: Layer) -> Layer:
            if not isinstance(mlp := layer.mlp, Mixture):
                return layer

            def mix(x: torch.Tensor, routing: Routing) -> torch.Tensor:
                counts.append(routing.counts)
                return mlp.mix(x, routing)

            return replace(layer, mlp=replace(mlp, mix=mix))

        step = self.make_step(pool, graphs=False, plain=True)
        touched = []
        self.decoder.layers = list(map(counting, layers))
        with self.stream.awaited():
            for run in runs:
                step(run)
                touched.append(int(torch.stack(counts).count_nonzero()) / len(counts))
                counts.clear()
        self.decoder.layers = layers
        return touched

    def sm_active(self, task: Callable[[], object]) -> float | None:
        """The share of SMs that a task keeps busy, where a GPU has the counters."""
        if not self.on_gpu:
            return None
        with Activity([gpus()[self.device.index].index]) as activity:
            began = time.monotonic()
            while time.monotonic() < began + 3 * PERIOD_S:
                task()
        return activity.mean((began, time.monotonic()))

    def link_rates(self, pool: torch.Tensor) -> list[float]:
        """Measure the bytes per second of KV copies to the device and back, with the default mover.

        This leaves torch with one thread.
        """
        host = kv_tensor(Arena(LINK_BLOCKS * BLOCK * self.model.token_bytes), self.model)
        if self.on_gpu:
            pin(host)
        torch.set_num_threads(1)  # as in a worker's copy threads
        return [link_rate(kernel_mover(pool, host, to_host), pool, LINK_BLOCKS) for to_host in (False, True)]
