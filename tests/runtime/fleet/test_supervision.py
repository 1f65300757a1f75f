"""The node and the supervisor, with processes and fleets that do as each test says."""

import os
import select
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from nebulasd.model.checkpoint import hub
from nebulasd.runtime.fleet import node
from nebulasd.runtime.fleet.fleet import TICK_S, Down, Up
from nebulasd.runtime.fleet.links import BEAT, COMPUTE
from nebulasd.runtime.fleet.supervisor import Supervisor
from nebulasd.runtime.setup.layout import Group, Role, read_stages
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.setup.placement import Device
from nebulasd.scheduler.messages import DRAFT, TARGET
from tests.runtime.support import setup_of
from tests.scheduler.world import spec


class LingeringProcess:
    """A fake process that survives `kill` until `end` is called, like one that is freeing GPU memory."""

    pid, exitcode, killed = 1, None, False

    def __init__(self, target, args, daemon):
        self.control = os.dup(args[2].fileno())
        self.sentinel, self._ended = os.pipe()

    def start(self):
        pass

    def kill(self):
        self.killed = True

    def end(self, code):
        self.exitcode = code
        os.close(self._ended)

    def is_alive(self):
        return self.exitcode is None

    def close(self):
        os.close(self.sentinel)


@pytest.fixture
def local(pairs, monkeypatch):
    """A node with one group, whose process lingers."""
    from multiprocessing import Pipe

    monkeypatch.setattr(
        node, "start_forkserver", lambda: SimpleNamespace(Pipe=Pipe, Process=LingeringProcess)
    )
    monkeypatch.setattr(node, "ForkWatch", lambda timeout: SimpleNamespace(failure=None))
    setup = setup_of(pairs["llama"], ["cpu"], draft_devices="cpu", target_devices="cpu")
    made = node.Node(setup.placement)
    made.open(setup)
    made.start(Group(0, Device(0, "cpu"), (Role(0, TARGET, 0),)))
    made.poll()
    return made


@pytest.mark.parametrize(
    ("number", "name"), [(signal.SIGSEGV, "SIGSEGV"), (signal.SIGRTMIN + 1, "signal 35")]
)
def test_a_dying_process_holds_nobody_up_and_is_reported_once_it_is_gone(local, number, name):
    [process] = local._groups[0].processes
    os.close(process.control)
    assert local.poll() == local.poll() == [] and process.killed  # it has no `join` to wait in
    assert not select.select([local], [], [], 0)[0]
    process.end(-number)
    assert select.select([local], [], [], 0)[0]
    assert local.poll() == [Down(0, f"process 1 was killed by {name}")]


def test_ranks_that_wait_for_each_other_at_start_up_are_ended(local):
    """The process keeps sending heartbeats, but completes no further collective."""
    running = local._groups[0]
    status = local._rows[running.rows[0]]
    status[COMPUTE] = 1
    for check in range(int(node.STUCK_TIMEOUTS * 10 / TICK_S) + 2):
        assert running.cause is None
        status[BEAT] = check + 1
        local._check_heartbeats()
    assert "its ranks waited over 300 s for each other" in running.cause


def test_a_group_that_cannot_be_started_is_down_and_the_node_goes_on(local, monkeypatch):
    def refuse(*_):
        raise OSError("Too many open files")

    monkeypatch.setattr(os, "eventfd", refuse)
    local.start(Group(1, Device(0, "cpu"), (Role(1, TARGET, 1),)))
    assert local.poll() == [Down(1, "it could not be started: Too many open files")]
    assert list(local._groups) == [0]


class Scripted:
    """A fleet, and the supervisor that it reports to."""

    def __init__(self, setup):
        self.starting, self.stopped = [], []
        self.supervisor = Supervisor(setup, self)
        while self.starting:
            self.up()

    def devices(self, stage):
        return [Device(0, "cpu")]

    def open(self, setup):
        pass

    def start(self, group):
        self.starting.append(group)

    def stop(self, group):
        self.stopped.append(group)

    def up(self):
        group = self.starting.pop(0)
        self.supervisor.handle(Up(group.id, tuple(spec(r.id, r.stage, pair=r.pair) for r in group.roles)), 0)

    def fail(self):
        self.supervisor.handle(Down(self.starting.pop(0).id, "no room", True), 0)

    def settle(self):
        """The ids of each stage's workers, once everything that was begun has ended."""
        self.supervisor.scheduler.plan(0)
        self.supervisor.tick(0)
        while self.stopped:
            assert not self.supervisor.settled
            self.supervisor.handle(Down(self.stopped.pop(), "it was stopped"), 0)
        assert self.supervisor.settled
        listed = self.supervisor.workers()
        assert {worker.id for worker in listed} == self.supervisor.scheduler.workers.keys()
        return [[worker.id for worker in listed if worker.stage == stage] for stage in ("draft", "target")]


@pytest.mark.parametrize(("topology", "sizes"), [("paired", (3, 3)), ("pooled", (4, 1)), ("pooled", (0, 4))])
@pytest.mark.parametrize("steps", [("up", "fail"), ("fail",), ("up", "up")], ids="-".join)
def test_a_resize_is_all_or_nothing(pairs, topology, sizes, steps):
    fleet = Scripted(setup_of(pairs["llama"], topology=topology, draft_workers=2, target_workers=2))
    before = fleet.settle()
    fleet.supervisor.resize(sizes)
    for step in steps:
        assert [worker.id for worker in fleet.supervisor.scheduler.workers.values() if worker.serving] == [
            0,
            1,
            2,
            3,
        ]
        getattr(fleet, step)()
    after = fleet.settle()
    if "fail" in steps:
        assert after == before and "no room" in str(fleet.supervisor.failure)
    else:
        assert (len(after[DRAFT]), len(after[TARGET])) == sizes and fleet.supervisor.failure is None


def test_every_node_fetches_the_commit_that_the_engine_saw(pairs, monkeypatch):
    folder, asked = pairs["llama"][0], []
    monkeypatch.setattr(
        hub, "snapshot", lambda name, revision: asked.append(revision) or hub.Snapshot(name, Path(folder))
    )
    stage = read_stages(Options(target="some/model", draft="none", executor="ray"))[TARGET]
    asked.clear()
    with stage.loading() as name:
        assert (name, asked) == (folder, [os.path.basename(folder)])


def test_a_depth_with_no_draft_is_pointed_out(pairs, capsys):
    for depth in "auto", 0, 4:
        read_stages(Options(target=pairs["llama"][0], draft="none", depth=depth))
        assert ("name a model or `ngram` as --draft" in capsys.readouterr().err) == (depth == 4)
