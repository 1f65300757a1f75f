"""Seeded fault simulation: the real scheduler among workers that do everything in a random order.

    python -m tests.scheduler.world FIRST_SEED COUNT

A position's KV is a hash of the tokens up to it, and a model's sample is a function of that hash. So
any wrong, stale or overwritten KV is seen, and the right output is known in advance. Each seed runs
with the built-in policies, and again with a policy and a lookup that choose at random, and some grammars.
"""

import math
import multiprocessing
import random
import sys
import traceback
from collections import Counter, defaultdict, deque
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from nebulasd.ragged import BLOCK
from nebulasd.scheduler import messages as m
from nebulasd.scheduler.core import Scheduler
from nebulasd.scheduler.cost import Cost, Network
from nebulasd.scheduler.messages import DRAFT, TARGET, Request
from nebulasd.scheduler.settings import Settings
from nebulasd.scheduler.tables.workers import StateSlots, WorkerSpec
from tests.scheduler import chaos
from tests.scheduler.fake_states import FakeStates

VOCAB, STOP, POISON = 50, 0, 99
COST = Cost((1, 32), (0.001, 0.02), 1e-6, 1e-4, 1000, 1e9, 1e9)


def extend(value, token):
    return (value * 1_000_003 + token + 1) % 2_147_483_647


def kv_of(tokens):
    return list(accumulate(tokens, extend, initial=7))[1:]


def sample(value, stage=TARGET):
    return (value + (stage == DRAFT and value % 7 < 2)) % VOCAB


def confidence(tokens):
    """Arbitrary, so that proposals are cut anywhere."""
    return (1 - (tokens.values / VOCAB) ** 3).astype(np.float32)


def expected(request, max_len):
    value, output = kv_of(request.prompt)[-1], []
    while len(output) < min(request.max_tokens, max_len - len(request.prompt)):
        output.append(sample(value))
        if output[-1] in request.stop_ids:
            break
        value = extend(value, output[-1])
    return output


def spec(
    id,
    stage,
    *,
    pair=0,
    node=0,
    blocks=64,
    host_blocks=64,
    rows=8,
    tokens=64,
    max_len=None,
    cost=COST,
    device=None,
):
    return WorkerSpec(
        id,
        stage,
        pair,
        node,
        device or str(id),
        blocks,
        host_blocks,
        rows,
        tokens,
        max_len or blocks * BLOCK,
        cost,
    )


def copy(destination, source, segments, backwards=False):
    for one, other, count in segments.reshape(-1, 3).tolist():
        to, origin = (other, one) if backwards else (one, other)
        for i in range(count):
            destination[to + i] = source.get(origin + i)


class Memory:
    """A pool's slots, from `offset` on in the cells of a device."""

    def __init__(self, cells, offset):
        self.cells, self.offset = cells, offset

    def get(self, slot):
        return self.cells.get(self.offset + slot)

    __getitem__ = get

    def __setitem__(self, slot, value):
        self.cells[self.offset + slot] = value


class FakeWorker:
    """Each method is one thing that can happen next; `actions` lists those that are possible."""

    def __init__(self, world, spec):
        self.world, self.spec, self.pool = world, spec, {}
        if world.nested:  # a draft's pool is its target's spare blocks
            self.pool = Memory(world.devices[spec.pair], world.nested * BLOCK * (spec.stage == DRAFT))
        self.host = world.hosts[spec.stage, spec.node]
        self.inbox, self.outbox = deque(), deque()  # rings, which may stay full for any time
        self.fetches, self.exports, self.runs = [], [], deque()
        self.running, self.dead = None, False
        self.states = FakeStates(self.pool, spec, world.seen) if spec.states else None
        self.matchers = {}  # by slot: a grammar, and its request's output

    def actions(self):
        fetching = {fetch.batch for fetch in self.fetches}
        can_start = self.runs and not self.running and self.runs[0].batch not in fetching
        possible = [(self.outbox, self.report), (self.exports, self.export)]  # a dying process still copies
        if self.dead:
            possible.append((True, self.reap))
        else:
            possible += [(self.inbox, self.receive), (self.fetches, self.fetch)]
            possible += [(can_start, self.start), (self.running, self.finish)]
        return [action for condition, action in possible if condition]

    def receive(self):
        command = self.inbox.popleft()
        {m.Prepare: self.fetches, m.Export: self.exports, m.Run: self.runs}[type(command)].append(command)

    def report(self):
        self.world.scheduler.handle(self.outbox.popleft())

    def fetch(self):
        command = self.fetches.pop()
        copy(self.pool, self.host, command.segments)
        self.outbox.append(m.Fetched(command.batch, self.world.now, self.world.now))

    def export(self):
        command = self.exports.pop(self.world.rng.randrange(len(self.exports)))
        copy(self.host, self.pool, command.segments, backwards=True)
        self.outbox.append(m.Exported(command.batch, self.world.now, self.world.now))

    def start(self):
        run = self.runs.popleft()
        self.running = run, self.world.now
        if self.spec.states:
            self.states.begin(run)
        self.outbox.append(m.Started(run.batch, self.world.now))
        if self.spec.stage == TARGET and POISON in run.tokens.values:
            self.dead = True

    def finish(self):
        (run, began), self.running = self.running, None
        self.computed = []  # for each sequence, the KV of all its positions
        assert len(run.held) <= self.spec.max_rows and len(run.tokens.values) <= self.spec.max_tokens
        if len(run.parents):
            run = self.accepted_paths(run)
        num_logits = run.picks if self.spec.stage == TARGET else run.depth
        sequences = zip(
            run.ids.tolist(),
            self.world.premises.pop(run.batch),
            run.tokens.split(),
            num_logits.tolist(),
            run.tables.split(),
        )
        tokens = m.Ragged.of(
            [
                self.forward(id, premise, fed.tolist(), count, table.tolist())
                for id, premise, fed, count, table in sequences
            ]
        )
        forced = m.Ragged.of([*self.follow(run, tokens)])
        answer = dict(verified=m.Verified(tokens, num_valid=self.num_valid(run, tokens), forced=forced))
        if self.spec.stage == DRAFT:
            answer = dict(proposals=m.Proposals(tokens, confidence(tokens), np.maximum(tokens.counts - 1, 0)))
            if run.runners_up or (self.world.plug_ins and self.spec.id % 2):  # a plug-in needs no asking
                answer["proposals"] = self.with_leaves(answer["proposals"])
        elif self.spec.head:
            proposed = m.Ragged.of([*self.head(run, tokens)])
            answer["proposals"] = m.Proposals(proposed, confidence(proposed))
        if self.spec.states:
            self.states.end(run, self.computed)
        self.outbox.append(m.Done(batch=run.batch, began=began, at=self.world.now, **answer))

    def accepted_paths(self, run):
        """Cut trees down to their accepted paths. Every slot that a tree took is spoilt first."""
        layout, tokens, num_logits = run.layout, [], []
        assert run.picks.max() <= self.spec.tree_size + 1
        for slot in layout.slots[layout.logits_tokens].tolist():
            assert slot // BLOCK not in self.world.scheduler.workers[self.spec.id].pool._key_of
            self.pool[slot] = None
        for i, (id, fed) in enumerate(zip(run.ids.tolist(), run.tokens.split())):
            assert layout.lengths[i] <= min(run.tables.counts[i] * BLOCK, self.world.limits[id])
            truth, first = self.world.truth[id], layout.logits_starts[i]
            path = [first] if run.picks[i] else []
            for row in range(first + 1, first + run.picks[i]):
                at = layout.positions[layout.logits_tokens[row]] - 1
                if (
                    layout.parents[row] == path[-1]
                    and at < len(truth)
                    and layout.draft_tokens[row] == sample(truth[at])
                ):
                    path.append(row)
            self.world.seen["accepted branches"] += bool(path) and path[-1] - first >= len(path)
            tokens.append([*fed[: len(fed) - run.picks[i]], *layout.draft_tokens[path]])
            num_logits.append(len(path))
        return replace(
            run, tokens=m.Ragged.of(tokens), picks=np.array(num_logits, np.int32), parents=m.NO_INTS
        )

    def with_leaves(self, chains):
        """Where a draft is wrong, the target's token is the one before its own."""
        trunks = [trunk.tolist() for trunk in chains.tokens.split()]
        tokens = m.Ragged.of([trunk + [(token - 1) % VOCAB for token in trunk] for trunk in trunks])
        parents = m.Ragged.of([[*range(-1, len(trunk) - 1)] * 2 for trunk in trunks])
        return m.Proposals(tokens, confidence(tokens), chains.kept, parents=parents)

    def forward(self, id, premise, tokens, num_logits, table):
        slots = [block * BLOCK + offset for block in table for offset in range(BLOCK)]
        values = [self.pool.get(slot) for slot in slots[: len(premise)]]
        assert tokens and values == premise, "a batch ran on KV that disagrees with its tokens"
        self.computed.append(values)
        shared = self.world.scheduler.workers[self.spec.id].pool._key_of

        def run(token):
            assert len(values) < min(self.spec.max_len, self.world.limits[id]), "a position past the limit"
            assert slots[len(values)] // BLOCK not in shared, "a published block was written"
            values.append(extend(values[-1] if values else 7, token))
            self.pool[slots[len(values) - 1]] = values[-1]
            return sample(values[-1], self.spec.stage)

        picked = [run(token) for token in tokens][
            len(tokens) - (num_logits if self.spec.stage == TARGET else 1) :
        ]
        if not num_logits:
            return []
        if self.spec.stage == DRAFT:
            count = self.world.rng.choice([num_logits] * 5 + [self.world.rng.randrange(num_logits)])
            while len(picked) < count:
                picked.append(run(picked[-1]))
            return picked[:count]
        proposal = tokens[len(tokens) - num_logits + 1 :]
        return picked[
            : 1 + next((i for i, token in enumerate(proposal) if token != picked[i]), num_logits - 1)
        ]

    def num_valid(self, run, verified):
        """A target may lose the KV of accepted tokens, as when it lies in a rejected sibling's slot."""
        num_valid = run.layout.anchors + verified.counts
        if self.spec.stage == TARGET and self.world.plug_ins:
            for i, table in enumerate(run.tables.split()):
                if verified.counts[i] > 1 and self.world.rng.random() < 0.3:
                    num_valid[i] -= self.world.rng.randrange(1, verified.counts[i])
                    for position in range(num_valid[i], run.layout.lengths[i]):
                        self.pool[int(table[position // BLOCK]) * BLOCK + position % BLOCK] = None
                    self.world.seen["lost KV"] += 1
        return num_valid

    def follow(self, run, verified):
        """Checks what each matcher is told, and yields some of the tokens to come as forced."""
        for slot in run.slots.released.tolist():
            self.matchers.pop(slot, None)
        guided, picking = run.guided, run.picks if self.spec.stage == TARGET else run.depth
        assert guided.sequences.tolist() == [
            i for i, id in enumerate(run.ids) if self.world.grammars[id] and picking[i]
        ]
        parts = (
            run.slots.numbers[guided.sequences],
            guided.grammars.texts(),
            guided.known,
            guided.tokens.split(),
            guided.forced,
        )
        for sequence, slot, grammar, known, tokens, most in zip(guided.sequences, *parts):
            if grammar:
                self.matchers[slot] = grammar, []
            id, (grammar, output) = run.ids[sequence], self.matchers[slot]
            wanted = self.world.wanted[id]
            assert grammar == self.world.grammars[id] and output[:known] == wanted[:known]
            output[known:] = tokens.tolist()
            first = run.held[sequence] + run.tokens.counts[sequence] - max(run.picks[sequence] - 1, 0)
            assert first == len(self.world.truth[id]) - len(wanted) + len(output)
            assert self.spec.stage == DRAFT or output == wanted[: len(output)]
            forced = wanted[len(output) + verified.counts[sequence] :][: self.world.rng.randint(0, most)]
            self.world.seen["forced"] += len(forced)
            yield forced

    def head(self, run, verified):
        """Return each sequence's proposal. Drafting it spoils the slots from the new anchor on."""
        anchors = run.layout.anchors + verified.counts
        for id, anchor, depth, table in zip(
            run.ids.tolist(), anchors.tolist(), run.depth, run.tables.split()
        ):
            truth, proposal = self.world.truth[id], []
            if depth and anchor < len(truth):
                for position in range(anchor, min(anchor + self.spec.reach, self.world.limits[id])):
                    self.pool[int(table[position // BLOCK]) * BLOCK + position % BLOCK] = None
                value = truth[anchor]
                for _ in range(min(depth, self.spec.reach)):
                    proposal.append(sample(value, DRAFT))
                    value = extend(value, proposal[-1])
                self.world.seen["head proposals"] += 1
            yield proposal

    def reap(self):
        world = self.world
        while self.outbox and (world.poisoned or world.rng.random() < 0.7):
            self.report()
        del world.workers[self.spec.id]
        world.scheduler.lose(self.spec.id, world.now)
        world.later += [lambda event=event: world.scheduler.handle(event) for event in self.outbox]
        world.later.append(lambda: world.join(self.spec))


class World:
    def __init__(self, seed, plug_ins=False):
        rng = self.rng = random.Random(seed)
        self.plug_ins = plug_ins
        topology = rng.choice(["pooled"] * 4 + ["paired", "colocated"])
        settings = Settings(
            topology=topology,
            cohorts=rng.randint(1, 2),
            kv=rng.choice(["retain", "evict"]),
            depth=rng.choice([0, 1, 4, 8, "auto", "auto"]),
            draft_ahead=["off", "on", "auto", "on", "on"][seed % 5],
            tree_size=["auto", 8, 64][seed % 3] if plug_ins else "auto",
            enable_prefix_caching=rng.random() < 0.8,
            policy="tests.scheduler.chaos:RandomPolicy" if plug_ins and seed % 4 else None,
        )
        chaos.rng.seed(seed)
        lookup = (
            partial(chaos.RandomLookup, lambda tokens: sample(kv_of(tokens)[-1]), VOCAB)
            if plug_ins and seed % 3 != 1
            else None
        )
        targets, nodes = rng.randint(1, 3), rng.choice([1, 1, 2])
        sizes = [rng.randint(0, 3) if topology == "pooled" else targets, targets]
        blocks = [rng.choice([2, 5, 40]), rng.choice([4, 6, 40])]
        shape = dict(
            host_blocks=rng.choice([0, 1, 6, 100]), rows=rng.choice([1, 3, 8]), tokens=rng.choice([32, 100])
        )
        shape["host_blocks"] *= topology == "pooled"
        shape["device"] = rng.choice([None, "shared"])
        recurrent = (
            [[], [TARGET], [DRAFT], [DRAFT, TARGET]][seed // 4 % 4] if plug_ins and settings.retains else []
        )
        self.max_len = min(blocks[TARGET] * BLOCK, 90)
        self.scheduler = Scheduler(
            settings, self.max_len, Network(1e-5, rng.choice([1e5, 1e12])), lookup, recurrent_stages=recurrent
        )
        self.now, self.wake, self.workers, self.later = 0.0, math.inf, {}, []
        self.hosts, self.seen = defaultdict(dict), Counter()
        self.devices = defaultdict(dict)
        self.nested = (
            blocks[TARGET]
            if shape["device"] and sizes[DRAFT] == targets and seed % 3 and not recurrent
            else 0
        )
        for stage, size in enumerate(sizes):
            spare = blocks[DRAFT] if self.nested and stage == TARGET else 0
            states = (
                StateSlots(1 + seed % 5, slot_blocks=3, snapshot_blocks=2) if stage in recurrent else None
            )
            tree_size = (settings.tree_size if seed % 3 else 64) if plug_ins and stage not in recurrent else 0
            for i in range(size):
                worker_spec = spec(
                    3 * stage + i, stage, pair=i, node=i % nodes, blocks=blocks[stage], **shape
                )
                head = dict(head=COST, reach=7) if not sizes[DRAFT] and seed % 2 else {}
                self.join(
                    replace(worker_spec, spare_blocks=spare, states=states, tree_size=tree_size, **head)
                )
        self.poisoned = rng.random() < 0.1
        self.faults = 0 if self.poisoned else rng.choice([0, 2, 5])
        self.outputs, self.wanted, self.truth, self.limits, self.open = {}, {}, {}, {}, set()
        self.deaths, self.records, self.grammars = 0, [], {}
        self.premises = {}  # by batch: the KV that each sequence must have
        common = [rng.randrange(VOCAB) for _ in range(40)]
        for id in range(rng.randint(1, 7)):
            prompt = common[: rng.choice([0, 15, 16, 17, 33])] + rng.choices(
                range(VOCAB), k=rng.randint(1, 18)
            )
            prompt += [POISON] * (self.poisoned and not id)
            request = Request(
                id, prompt, rng.choice([1, 2, 5, 12, 24]), frozenset([STOP][: rng.randint(0, 1)])
            )
            request = replace(request, grammar=f"of {id}" * (plug_ins and (seed + id) % 3 > 0))
            request = replace(request, account=id % (1 + seed % 4) * plug_ins)
            self.later.append(lambda request=request: self.submit(request))

    def join(self, spec):
        self.workers[spec.id] = FakeWorker(self, spec)
        self.scheduler.join(spec)

    def submit(self, request):
        self.outputs[request.id], self.wanted[request.id] = [], expected(request, self.max_len)
        self.truth[request.id] = kv_of([*request.prompt, *self.wanted[request.id]])
        self.limits[request.id] = min(self.max_len, len(request.prompt) + request.max_tokens)
        self.grammars[request.id] = request.grammar
        self.open.add(request.id)
        self.scheduler.submit(request)

    def disturb(self):
        self.faults -= 1
        kind, workers = self.rng.random(), list(self.workers.values())
        if kind < 0.3 and self.open:
            id = self.rng.choice(sorted(self.open))
            self.open.remove(id)
            self.scheduler.cancel(id)
            self.seen["cancellations"] += 1
        elif kind < 0.45 and workers:
            self.scheduler.drain(self.rng.choice(workers).spec.id)
        elif workers:
            self.rng.choice(workers).dead = True
            self.deaths += 1

    def ship(self, ship):
        ok = self.rng.random() < 0.8
        copy(
            self.hosts[ship.stage, ship.destination],
            self.hosts[ship.stage, ship.source] if ok else {},
            ship.segments,
        )
        self.scheduler.handle(m.Shipped(ship.shipment, ok))
        self.seen["shipments"] += 1

    def premises_of(self, batch):
        """Only a batch that runs ahead may hold KV of a proposal."""
        texts = [self.truth[id] for id in batch.run.ids.tolist()]
        if batch.ahead:
            texts = [kv_of(request.tokens) for request in self.scheduler.state.requests.state[batch.rows]]
        return [text[:held] for text, held in zip(texts, batch.run.held.tolist())]

    def do(self, work):
        state = self.scheduler.state
        self.records += work.records
        for command in work.commands:
            if isinstance(command, m.Prepare) and (worker := self.scheduler.workers.get(command.worker)):
                self.seen["restores"] += (
                    bool(worker.spec.states) and command.segments[-3] > worker.spec.blocks * BLOCK
                )
            if isinstance(command, m.Ship):
                self.later.append(lambda command=command: self.ship(command))
            elif command.batch in state.batches:
                self.workers[command.worker].inbox.append(command)
                if isinstance(command, m.Run):
                    self.premises[command.batch] = self.premises_of(state.batches[command.batch])
        for update in [update for updates in work.updates for update in updates]:
            output, wanted = self.outputs[update.id], self.wanted[update.id]
            output += update.tokens
            assert output == wanted[: len(output)], "a token was wrong, repeated or skipped"
            if update.finish == "error":
                assert (self.poisoned and not update.id) or self.deaths >= 3, update.error
                self.seen["failures"] += 1
            else:
                assert (update.finish is not None) == (output == wanted)
            if update.finish:
                self.open.discard(update.id)
        self.seen.update(worker.loan for worker in self.scheduler.workers.values())
        for id in self.workers.keys() - self.scheduler.workers.keys():  # drained
            worker = self.workers.pop(id)
            assert not (worker.inbox or worker.runs or worker.exports or worker.fetches or worker.running)
            self.later.append(lambda worker=worker: self.join(worker.spec))

    def check_blocks(self):
        """No writable block has two owners, and every block is owned, free or cached."""
        for kv in self.scheduler.state.kv:
            owners = {blocks: [] for blocks in [*kv.stores.values(), *(w.pool for w in kv.workers.values())]}
            for site, table, node, host in zip(
                kv.resident_on.tolist(), kv.blocks, kv.host_node.tolist(), kv.host_blocks
            ):
                if site >= 0:
                    owners[kv.workers[site].pool] += table
                if node >= 0:
                    owners[kv.stores[node]] += host
            for shipment in self.scheduler._shipper.shipments.values():
                if shipment.worker.stage == kv.stage:
                    owners[kv.stores[shipment.worker.node]] += shipment.blocks
            for batch in self.scheduler.state.batches.values():
                for snapshot in batch.snapshots if batch.worker.stage == kv.stage else ():
                    owners[kv.stores[batch.worker.node]] += snapshot.blocks
            for store, restoring in filter(None, getattr(kv, "restoring", ())):
                owners[store] += restoring
            for blocks, owned in owners.items():
                distinct = set(owned)
                accounted = len(distinct) + blocks.available - blocks.overdue
                assert accounted == blocks.size, "a block was leaked or freed twice"
                assert distinct.isdisjoint(blocks._free) and distinct.isdisjoint(blocks._cached)
                private = [block for block in owned if block not in blocks._references]
                assert len(private) == len(set(private)), "a writable block has two owners"

    def run(self):
        rng, quiet = self.rng, 0
        for _ in range(20_000):
            actions = [action for worker in self.workers.values() for action in worker.actions()]
            if self.later and (not actions or rng.random() < 0.15):
                action = self.later.pop(rng.randrange(len(self.later)))
            elif self.faults and rng.random() < 0.02:
                action = self.disturb
            elif actions:
                action = rng.choice(actions)
            elif quiet and self.wake == math.inf:
                assert not self.open, f"requests {self.open} hang"
                assert not self.scheduler.state.batches and not self.scheduler.state.requests.live.any()
                return self
            else:
                action, self.now = None, max(self.now, self.wake if self.wake < math.inf else 0)
            self.now += rng.expovariate(1000)
            quiet = action is None
            if action:
                action()
            if not action or getattr(action, "__name__", "") not in (
                "receive",
                "fetch",
                "export",
                "start",
                "finish",
            ):
                self.do(self.scheduler.advance(self.now))
                if not action or rng.random() < 0.6:
                    work = self.scheduler.plan(self.now)
                    self.do(work)
                    self.wake, quiet = work.wake, quiet and not work.commands
                self.check_blocks()
        raise AssertionError(f"requests {self.open} starve")


def failure(seed):
    """What went wrong with this seed, if anything did."""
    try:
        World(seed).run()
        World(seed, plug_ins=True).run()
    except Exception:
        return f"{traceback.format_exc()}replay with: python -m tests.scheduler.world {seed} 1"
    return None


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with multiprocessing.Pool() as pool:
        for report in pool.imap(failure, range(first, first + count), chunksize=20):
            if report:
                sys.exit(report)
    print(f"{count} seeds passed")
