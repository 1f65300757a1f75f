"""A real engine under a benchmark's load. Token ids go in, and no text is made."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from nebulasd.runtime.client import Client, EngineError
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import Request, Sampling, Update
from nebulasd.scheduler.records.metrics import Metrics, Timing, latencies, steady_window, summarize
from nebulasd.scheduler.records.speculation import Speculation, Verdict, figures
from nebulasd.scheduler.records.stats import Record
from nebulasd.scheduler.sim.scenario import Traffic


@dataclass
class Served:
    """What an engine produced for one load. Times are on the monotonic clock."""

    outputs: list[list[int]]
    timings: list[Timing]
    records: list[Record]
    devices: dict[int, object]  # by worker id
    gains: list[int] = field(default_factory=list)  # the number of tokens in each update, in order of arrival
    verdicts: Counter[Verdict] = field(default_factory=Counter)
    # With `explain`, by place in the load: each round that had a proposal, and the output's length before it.
    rounds: dict[int, list[tuple[int, Update]]] = field(default_factory=dict)

    @property
    def speculation(self) -> Speculation:
        rounds = len(self.gains) - len(self.outputs)
        counts = Speculation(rounds, tokens_per_round=(sum(self.gains) - len(self.outputs)) / max(rounds, 1))
        counts.count(self.verdicts.copy())
        return counts

    @property
    def seconds(self) -> float:
        return max(timing.last for timing in self.timings) - self.timings[0].arrived

    def metrics(self, in_flight: int | None = None) -> Metrics:
        """Return the run's figures, most of which cover only its steady window.

        Latencies, acceptance and `overall_tokens_per_s` cover the whole run. The service fraction (Eq. H.2)
        assumes `in_flight` requests at a time, by default all of them.
        """
        requests = in_flight or len(self.timings)
        steady = summarize(self.records, steady_window(self.records), self.devices, requests)
        overall = sum(map(len, self.outputs)) / self.seconds
        shares = figures(self.speculation)
        whole = {name: shares[name] for name in ("tokens_per_round", "acceptance")}
        return dict(overall_tokens_per_s=overall) | whole | steady | latencies(self.timings)


def random_prompts(lengths: np.ndarray, vocab: int, seed: int) -> list[list[int]]:
    """Return random token ids. Give each run on an engine its own seed, or prefix caching skips prefills."""
    rng = np.random.default_rng([seed, 2])
    return [rng.integers(vocab, size=int(length)).tolist() for length in lengths]


class EngineRig:
    """An engine that serves one load after another."""

    def __init__(self, options: Options, synthetic_acceptance: float | None = None) -> None:
        if synthetic_acceptance is not None and not 0 <= synthetic_acceptance <= 1:
            raise ValueError(f"synthetic_acceptance must be from 0 to 1, not {synthetic_acceptance}")
        self._changed = threading.Condition()
        self._served = Served([], [], [], {})
        self._index: dict[int, int] = {}  # from the id of a request in flight to its place in the load
        self._failure: str | None = None
        self._ids = count()
        self.client = Client(
            options,
            self._on_updates,
            self._on_failure,
            synthetic_acceptance=synthetic_acceptance,
            record=True,
        )
        self.client.wait_ready()

    def __enter__(self) -> "EngineRig":
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()

    def _on_updates(self, updates: list[Update]) -> None:
        now = time.monotonic()
        served = self._served
        with self._changed:
            for update in updates:
                i = self._index[update.id]
                if update.proposed:
                    served.rounds.setdefault(i, []).append((len(served.outputs[i]), update))
                served.outputs[i] += update.tokens
                served.timings[i].note(now, len(update.tokens))
                if update.tokens:
                    served.gains.append(len(update.tokens))
                    verdict = update.drafted, update.accepted, update.sources, tuple(update.parents)
                    served.verdicts[verdict] += 1
                if update.finish:
                    del self._index[update.id]
                    self._failure = self._failure or update.error
                    self._changed.notify()

    def _on_failure(self, error: EngineError) -> None:
        with self._changed:
            self._failure = str(error)
            self._changed.notify()

    def run(
        self,
        traffic: Traffic,
        prompts: Sequence[Sequence[int]] | None = None,
        stop_ids: frozenset[int] = frozenset(),
        lengths: Sequence[int] | None = None,
        grammars: Sequence[str] = (),
        **request_fields: Any,
    ) -> Served:
        """Submit the traffic's requests as they arrive, and return when all have finished.

        `prompts` and the output `lengths` have an entry for each request, and replace the random ones.
        `request_fields` are set on every `Request`, which is otherwise greedy.
        """
        arrivals, inputs, drawn = traffic.draw()
        outputs = lengths or drawn.tolist()
        prompts = prompts or random_prompts(inputs, self.client.vocab, traffic.seed + next(self._ids))
        if (longest := max(len(p) + n for p, n in zip(prompts, outputs))) > self.client.max_len:
            raise ValueError(f"a request of {longest} tokens is past {self.client.max_len_reason}")
        served = self._served = Served([[] for _ in prompts], [], [], {})
        began = time.monotonic()
        most = traffic.concurrency or len(prompts)
        with self._changed:
            while not self._failure and (self._index or len(served.timings) < len(prompts)):
                now = time.monotonic()
                due = []
                while (i := len(served.timings)) < len(prompts) and len(self._index) < most:
                    if began + arrivals[i] > now:
                        break
                    id = next(self._ids)  # also its seed, from which synthetic acceptance is drawn
                    request = Request(id, prompts[i], int(outputs[i]), stop_ids, Sampling(seed=id))
                    request = replace(request, **request_fields)
                    due.append(replace(request, grammar=grammars[i]) if grammars else request)
                    self._index[id] = i
                    served.timings.append(Timing(now))
                if due:
                    self.client.submit(due)
                full = i == len(prompts) or len(self._index) == most
                self._changed.wait(None if full else began + arrivals[i] - now)
        if self._failure:
            raise EngineError(self._failure)
        served.records = [record for record in self.client.records() if record.prepared >= began]
        # A tensor-parallel target counts as its first device, which it may share with a draft.
        served.devices = {w.id: (w.node, w.device.split(",")[0]) for w in self.client.workers()}
        return served
