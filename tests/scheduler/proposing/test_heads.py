"""Targets that draft for themselves."""

from dataclasses import replace

import numpy as np
import pytest

from nebulasd.ragged import BLOCK
from nebulasd.scheduler import messages as m
from nebulasd.scheduler.cost import BatchShape, Cost
from nebulasd.scheduler.messages import TARGET
from tests.scheduler.test_scripts import D, Script, T, request
from tests.scheduler.world import COST, spec

HEAD = Cost((1, 101), (0.001, 0.002), 0, 0, 1, 1, 1, one_pass=True)


class HeadScript(Script):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.scheduler.lose(D, 0)
        self.scheduler.lose(T, 0)
        self.scheduler.join(replace(spec(T, TARGET), head=HEAD, reach=7))

    def round(self, verified, proposal, seconds=0.0, drafting_s=0.0):
        run = self.start(T)
        answer = dict(
            verified=m.Verified(m.Ragged.of([verified]), run.layout.anchors + len(verified)),
            proposals=m.Proposals(m.Ragged.of([proposal])),
        )
        self.step(m.Done(batch=run.batch, began=0.0, at=seconds, drafting_s=drafting_s, **answer))
        if copy := self.take(m.Export, T):
            self.step(m.Exported(copy.batch, self.now, self.now))
        return run


def test_a_head_proposes_after_the_first_token_and_after_each_verification():
    s = HeadScript()
    s.submit(request())
    assert s.round([50], [51, 52, 53, 54]).depth.tolist() == [4]
    assert s.round([51, 60], [61]).tokens.values.tolist() == [50, 51, 52, 53, 54]
    assert s.round([70], []).tokens.values.tolist() == [60, 61]
    assert s.round([80], []).tokens.values.tolist() == [70]


def test_a_chunk_of_a_prefill_proposes_nothing():
    s = HeadScript()
    s.submit(request(length=100))
    assert [s.round(tokens, []).depth.tolist() for tokens in ([], [50])] == [[0], [4]]


@pytest.mark.parametrize(
    ("length", "max_tokens", "blocks"), [(BLOCK - 7, 50, 1), (BLOCK - 6, 50, 2), (BLOCK - 6, 6, 1)]
)
def test_the_heads_reach_is_reserved_up_to_the_limit(length, max_tokens, blocks):
    s = HeadScript()
    s.submit(request(length=length, max_tokens=max_tokens))
    assert s.start(T).tables.counts.tolist() == [blocks]


def test_a_heads_proposal_shrinks_to_the_limit():
    s = HeadScript()
    s.submit(request(max_tokens=4))
    s.round([50], [51, 52, 53, 54])
    assert s.start(T).tokens.values.tolist() == [50, 51, 52]


def test_the_time_of_a_head_is_predicted_and_corrected_apart_from_its_targets():
    s = HeadScript()
    worker = s.scheduler.workers[T]
    plain, drafting = BatchShape(1, 1, 0), BatchShape(1, 1, 0, steps=4)
    assert worker.predict(drafting) == pytest.approx(COST.forward_s(1) + HEAD.forward_s(1))
    s.submit(request(length=1))
    for _ in range(40):
        s.round([50], [], seconds=0.001 + 0.003, drafting_s=0.003)
    np.testing.assert_allclose([worker.predict(plain), worker.predict(drafting)], [0.001, 0.004], rtol=0.05)


def test_a_lookup_hears_once_of_each_end_with_the_committed_tokens():
    class Listener:
        def propose(self, ids, tokens, depth):
            return m.Proposals(m.Ragged.of([[9]] * len(ids)))

        def finish(self, id, tokens, prompt_len):
            heard.append((id, tokens.tolist(), prompt_len))

    heard = []
    s = Script(lookup=Listener())
    s.submit(request(0, length=2, max_tokens=1))
    s.run(T, [50])
    s.submit(request(1, length=1))
    s.run(T, [60])
    s.scheduler.cancel(1)
    s.scheduler.cancel(1)
    assert heard == [(0, [0, 1, 50], 2), (1, [100, 60], 1)]
