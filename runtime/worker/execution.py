"""The process that runs one device's workers: it loads the models, then sets up and runs each worker."""

import fcntl
import gc
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue

import torch
from tqdm import tqdm

from nebulasd.model.drafters.steps import Step
from nebulasd.model.step.limits import BufferLimits
from nebulasd.ragged import BLOCK
from nebulasd.runtime.fleet.links import Child, Link
from nebulasd.runtime.fleet.shared import Arena
from nebulasd.runtime.setup.layout import LARGE_FROM, Group, Role, Setup
from nebulasd.runtime.setup.machine import cpu_threads
from nebulasd.runtime.worker.allocator import keep_freed_memory, return_freed_memory
from nebulasd.runtime.worker.calibrate import calibrate, calibrate_head, link_rate, smallest_batch_s, warm_up
from nebulasd.runtime.worker.collectives import ALONE, Ranks
from nebulasd.runtime.worker.memory import Pool, load_group
from nebulasd.runtime.worker.movers import Mover, SideStream, connect
from nebulasd.runtime.worker.steps import Loaded, make_step, stage_limits
from nebulasd.runtime.worker.timings import remembered_cost
from nebulasd.runtime.worker.worker import Worker
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.tables.workers import WorkerSpec

# A debugging aid: with this set, pools start as NaN, so that reading an unwritten slot fails loudly.
POISON = "NEBULASD_POISON_KV"


def execution_main(
    control: Connection, status: Arena, row: int, setup: Setup, links: Sequence[Link], group: Group
) -> None:
    gc.freeze()  # or each full collection walks all of torch, and copies pages shared with the fork server
    sys.setswitchinterval(2e-4)  # so that a thread with work to launch gets the GIL soon
    tqdm.set_lock(threading.RLock())  # a drafter's progress bar would leave a semaphore behind
    Execution(Child(control, status, row), status, setup, group).start(links)
    threading.Event().wait()


class GroupSetup:
    """Sets up the workers of one device. It starts no thread, so the inline executor uses it too."""

    def __init__(self, setup: Setup, group: Group) -> None:
        self._setup = setup
        self._group = group
        self._device = torch.device(group.device.name)
        self._on_cpu = self._device.type == "cpu"
        self._threaded = self._on_cpu and setup.stages[group.roles[0].stage].config.parameters > LARGE_FROM
        self._threads = cpu_threads(setup.options.threads)
        self._ranks = ALONE  # the tensor-parallel ranks of this device's target

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Set this thread up for the device."""
        cores = max(1, self._threads // self._setup.stages[self._group.roles[-1].stage].ranks)
        torch.set_num_threads(cores if self._threaded or not self._on_cpu else 1)
        if not self._on_cpu:
            if not torch.cuda.is_available():
                raise ValueError(f"torch {torch.__version__} cannot use {self._device}; name `cpu` devices")
            torch.cuda.set_device(self._device)
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise ValueError(
                f"{self._device} ran out of memory at start-up; lower --max-num-batched-tokens, "
                f"--device-kv-tokens or --gpu-memory-utilization. {error}"
            ) from None

    def set_up_worker(
        self,
        role: Role,
        loaded: Loaded,
        pool: Pool,
        stream: SideStream,
        movers: tuple[Mover, ...],
        host_blocks: int,
    ) -> tuple[Step, WorkerSpec]:
        """Build a worker's step and time it. Return it, and what the scheduler must know of the worker."""
        setup = self._setup
        group = self._group
        model = setup.stages[role.stage]
        ranks = self._ranks if role.stage == TARGET else ALONE
        limits = self._limits(role.stage, pool)
        draft = model.drafter if role.stage == DRAFT else None
        tapped = None if role.stage == DRAFT else model.drafter
        unshared_pool = pool.tensor[: pool.blocks + 1]  # without the spare blocks, which a draft may use
        rate = link_rate(movers[0], unshared_pool, host_blocks) if movers else float("inf")
        with ranks.in_step(), stream.awaited():
            step = make_step(setup, loaded, pool.kv, replace(limits, states=pool.state_memory))
            if not self._on_cpu:
                warm_up(step, role.stage, limits, unshared_pool)
            timing = limits, unshared_pool, rate
            one_pass = bool(draft and draft.one_pass)
            measure = partial(calibrate, step, role.stage, *timing, one_pass, ranks.slowest, model.config)
            if variant := self._timing_variant(role.stage, limits):
                cost = remembered_cost(variant, smallest_batch_s(step, role.stage, unshared_pool), measure)
                cost = replace(cost, fetch_bytes_per_s=rate, write_bytes_per_s=rate)
            else:
                cost = measure()
            head_cost = calibrate_head(step, tapped, *timing, ranks.slowest) if tapped else None
            if os.environ.get(POISON):
                pool.tensor.fill_(float("nan"))
        spec = WorkerSpec(
            id=role.id,
            stage=role.stage,
            pair=role.pair,
            node=group.device.node,
            device=group.device.name,
            blocks=pool.blocks,
            host_blocks=host_blocks,
            max_rows=limits.rows,
            max_tokens=limits.tokens,
            max_len=limits.length,
            cost=cost,
            stops_early=bool(self._on_cpu and model.drafter and model.drafter.stops_early),
            spare_blocks=pool.spare_blocks,
            head=head_cost,
            states=pool.states,
            tree_size=limits.tree,
            keeps_state=bool(model.drafter and model.drafter.keeps_state),
            reach=model.drafter.reach(limits) if model.drafter else 0,
        )
        return step, spec

    def _timing_variant(self, stage: int, limits: BufferLimits) -> object:
        """Return the key under which this worker's timings are cached, or None to measure at every start.

        A GPU measures quickly, ranks must measure together, and a plug-in's code may have changed, so none of
        those is cached.
        """
        model, options = self._setup.stages[stage], self._setup.options
        if not self._threaded or model.ranks > 1 or options.draft_is_class or options.custom_verifier:
            return None
        drafter = model.drafter and (model.drafter.kind, model.drafter.config, model.drafter.vocab_size)
        config = self._setup.config_on(stage, "cpu")
        return config, drafter, model.dtype, self._threads, limits.rows, limits.tokens, limits.graphs

    def _limits(self, stage: int, pool: Pool) -> BufferLimits:
        limits = stage_limits(self._setup, stage, self._group.device.name, pool.blocks * BLOCK)
        if stage == TARGET and limits.length < self._group.min_len:
            raise ValueError(
                f"{self._device} has room for {limits.length} tokens of KV, "
                f"but a request may have {self._group.min_len}"
            )
        return limits


class Execution(GroupSetup):
    """Runs one device's workers, each on threads of its own."""

    def __init__(self, child: Child, status: Arena, setup: Setup, group: Group) -> None:
        super().__init__(setup, group)
        self._child = child
        self._status = status
        self._loaded: SimpleQueue[tuple[dict[int, Loaded], list[Pool]]] = SimpleQueue()
        self._specs: SimpleQueue[WorkerSpec] = SimpleQueue()

    def start(self, links: Sequence[Link]) -> None:
        # Load on a thread that ends, so that its OpenMP team ends too. With more threads than cores, OpenMP
        # stops spinning between operators, which slows a CPU worker's batches by a tenth.
        self._child.spawn(partial(self._load, links))
        loaded, pools = self._loaded.get()
        specs = []
        for link, pool in zip(links, pools):
            stage = link.role.stage
            blocks = sum(
                other_pool.blocks for other, other_pool in zip(links, pools) if other.role.stage == stage
            )
            self._child.spawn(partial(self._work, link, loaded[stage], pool, blocks))
            specs.append(self._specs.get())
        self._child.report(specs)

    @contextmanager
    def _starting(self, *, timed: bool) -> Iterator[None]:
        """A lock ensures that a CPU worker is timed only while no other is loading or being timed."""
        # Ranks are timed together, under the first's lock.
        if self._on_cpu and (not timed or self._ranks.shard.rank == 0):
            fcntl.lockf(self._status.fd.number, fcntl.LOCK_EX if timed else fcntl.LOCK_SH)
        with self.on_device():
            yield
        fcntl.lockf(self._status.fd.number, fcntl.LOCK_UN)

    def _load(self, links: Sequence[Link]) -> None:
        with self._starting(timed=False):
            if target := next((link for link in links if link.rendezvous), None):
                size = self._setup.stages[TARGET].ranks
                self._ranks = Ranks(target, size, self._device, self._child.own_status)
            loaded = load_group(self._setup, self._group, self._ranks)
        return_freed_memory()  # left over from repacking the weights
        if self._on_cpu:
            keep_freed_memory()
        self._loaded.put(loaded)

    def _work(self, link: Link, loaded: Loaded, pool: Pool, stage_blocks: int) -> None:
        """Set up, calibrate and run one worker.

        The same thread captures the worker's graphs and replays them, since they use that thread's cuBLAS
        handle.
        """
        model = self._setup.stages[link.role.stage]
        with self._starting(timed=True):
            stream = SideStream(self._device)
            movers, host_blocks = connect(link, model, pool.tensor, pool.arena, stage_blocks)
            step, spec = self.set_up_worker(link.role, loaded, pool, stream, movers, host_blocks)
        worker = Worker(self._child, link, step, stream, movers, self._threads if self._threaded else 0)
        self._specs.put(spec)
        worker.run()
