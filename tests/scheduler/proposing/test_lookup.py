import numpy as np
import pytest

from nebulasd.scheduler import messages as m
from nebulasd.scheduler.proposing.lookup import NgramLookup
from tests.scheduler.test_scripts import D, Script, T, request


@pytest.mark.parametrize(
    ("tokens", "proposal"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([7, 7], [7, 7, 7]),
        ([1, 2, 3, 1], [2, 3, 1]),
        ([1, 2, 4, 5, 6, 9, 2, 8, 1, 2], [4, 5, 6]),
        ([2, 4, 0, 2, 5, 6, 7, 2], [5, 6, 7]),
        ([5, 256, 0, 9, 1], []),  # the last token's bytes also lie across the second and third
        ([*range(30), 14, 15], [16, 17, 18]),
    ],
)
def test_ngram_continues_the_latest_longest_match(tokens, proposal):
    answer = NgramLookup().propose(np.array([0]), [np.array(tokens, np.int32)], np.array([3]))
    assert answer.tokens.values.tolist() == proposal


def test_a_hit_skips_the_draft_which_catches_up_at_the_next_miss():
    s = Script(lookup=NgramLookup())
    s.submit(request())
    s.run(T, [3])
    assert s.take(m.Run, D) is None
    assert s.run(T, [4, 5, 60]).tokens.values.tolist() == [3, 4, 5, 6, 7]
    assert s.run(D, [61]).tokens.values.tolist() == [*range(20), 3, 4, 5, 60]


def test_with_no_draft_worker_a_miss_is_decoded_plainly():
    s = Script(lookup=NgramLookup())
    s.scheduler.lose(D, 0)
    s.submit(request())
    s.run(T, [50])
    assert s.run(T, [3]).tokens.values.tolist() == [50]
    assert s.run(T, [60]).tokens.values.tolist() == [3, 4, 5, 6, 7]
