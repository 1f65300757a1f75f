import tracemalloc
from collections import Counter
from itertools import takewhile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nebulasd.runtime.setup.layout import with_models
from nebulasd.runtime.setup.lookups import lookup_maker
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.proposing import suffix
from nebulasd.scheduler.proposing.suffix import SuffixLookup


def ints(values):
    return np.array(values, np.int32)


def ask(lookup, text, depth=4, id=0):
    proposals = lookup.propose(ints([id]), [ints(text)], ints([depth]))
    return proposals.tokens.values.tolist(), proposals.confidence.tolist()


def substring_counts(texts):
    return Counter(tuple(t[i:j]) for t in texts for i in range(len(t)) for j in range(i + 1, len(t) + 1))


def check_against_counts(history, outputs, depth, proposed, confidence):
    """Ties between children may go either way, so this follows the proposal and judges each step."""
    counts = substring_counts([history, *outputs])

    def children(node):
        return {key[-1]: count for key, count in counts.items() if key[:-1] == node}

    sizes = range(min(len(history), suffix.MAX_MATCH), suffix.SHORT - 1, -1)
    node = next((tuple(history[-size:]) for size in sizes if children(tuple(history[-size:]))), None)
    expected, probability = [], 1.0
    while node and len(expected) < depth and (after := children(node)):
        share = max(after.values()) / (sum(after.values()) + suffix.DOUBT / len(node))
        if (probability := probability * share) < suffix.MIN_PROBABILITY:
            break
        token = proposed[len(expected)]
        assert after[token] == max(after.values())
        expected.append(share)
        node += (token,)
    assert confidence == pytest.approx(expected) and len(proposed) == len(expected)


TEXTS = st.lists(st.sampled_from([0, 1, 256, 2**31 - 1]), min_size=1, max_size=45)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(history=TEXTS, outputs=st.lists(TEXTS, max_size=3), depth=st.integers(1, 8), step=st.integers(5, 17))
def test_proposals_follow_a_dictionary_of_substring_counts(history, outputs, depth, step):
    lookup = SuffixLookup(history_tokens=1024)
    for id, output in enumerate(outputs, 1):
        lookup.finish(id, ints([*history, *output]), prompt_len=len(history))
    known = [output for output in outputs if len(output) > suffix.SHORT]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suffix, "MAX_PLACES", 1000)
        for end in [*range(1, len(history), step), len(history)]:
            check_against_counts(history[:end], known, depth, *ask(lookup, history[:end], depth))


def test_only_the_latest_places_vote():
    def text(sequels):
        return [token for i, sequel in enumerate(sequels) for token in (100 + i, 1, 2, sequel)] + [1, 2]

    assert ask(SuffixLookup(), text([7] * 20 + [8] * suffix.MAX_PLACES), 1)[0] == [8]
    assert ask(SuffixLookup(), text([7] * 3 + [8] * 2), 1)[0] == [7]


def test_requests_of_a_batch_get_their_own_proposals_and_never_anothers_live_text():
    texts = [[1, 2, 3, 4, 5, 6, 1, 2, 3], [9, 1, 2, 3], [7, 8, 9, 7, 8]]
    proposals = SuffixLookup().propose(ints([0, 1, 2]), [*map(ints, texts)], ints([2, 4, 1]))
    assert [run.tolist() for run in proposals.tokens.split()] == [[4, 5], [], [9]]
    assert len(proposals.confidence) == 3


@pytest.mark.parametrize("shares", [True, False])
def test_outputs_are_shared_only_with_prefix_caching_and_prompts_never(shares):
    lookup = lookup_maker(Options(draft="suffix", enable_prefix_caching=shares), 100)()
    lookup.finish(5, ints([1, 2, 3, 4, 11, 12, 13, 14]), prompt_len=4)
    assert ask(lookup, [11, 12], id=0)[0] == [13, 14] * shares
    assert ask(lookup, [1, 2], id=1)[0] == []


def test_a_long_prompt_is_indexed_over_several_calls_and_a_growing_text_keeps_its_past():
    lookup, text = SuffixLookup(), [*range(5000), 4000, 4001]
    waited = list(takewhile(lambda _: not ask(lookup, text)[0], range(10)))
    assert len(waited) == 4002 // (suffix.SPARE_TOKENS + suffix.ROUND_TOKENS)
    ask(lookup, [1, 2, 3], id=1)
    assert ask(lookup, [*range(1, 600), 1, 2], 1, id=1)[0] == [3]


def test_the_oldest_outputs_go_and_memory_stays_within_its_bound():
    history = 4096
    tracemalloc.start()
    lookup = SuffixLookup(history_tokens=history)
    for id in range(100):
        output = ints(range(200 * id, 200 * id + 200))
        ask(lookup, output, id=id)
        lookup.finish(id, output, prompt_len=1)
    for id in range(100, 200):  # with nobody asking, these only queue
        lookup.finish(id, ints(range(200 * id, 200 * id + 200)), prompt_len=1)
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, suffix.__file__)])
    tracemalloc.stop()
    assert sum(trace.size for trace in held.traces) < 33 * history
    assert [ask(lookup, [5, 6], 1)[0] for _ in range(5)] == [[]] * 5
    assert ask(lookup, [39_900, 39_901], 1, id=1)[0] == [39_902]


@pytest.mark.parametrize(
    ("given", "draft", "lookup"),
    [
        (dict(), "suffix", "suffix"),
        (dict(draft="small"), "small", "suffix"),
        (dict(draft="none"), "none", "none"),
        (dict(draft="ngram"), "ngram", "ngram"),
        (dict(lookup="none"), "none", "none"),
        (dict(lookup="ngram"), "none", "ngram"),
        (dict(depth=4), "none", "none"),
        (dict(draft="small", depth=4), "small", "none"),
        (dict(draft_workers=1), "none", "none"),
        (dict(load_format="dummy"), "none", "none"),
        (dict(draft="small", load_format="dummy"), "small", "none"),
        (dict(draft="small", load_format="dummy", lookup="suffix"), "small", "suffix"),
    ],
    ids=str,
)
def test_where_it_is_on_by_default(given, draft, lookup):
    options = with_models(Options(target="large", **given))
    assert (options.draft, options.lookup_name) == (draft, lookup)
    assert with_models(Options(target="large", **given).without_default_lookup()).lookup_name == (
        lookup if lookup in given.values() else "none"
    )


@pytest.mark.parametrize("tree_size", ["auto", "chain"])
def test_less_frequent_continuations_are_leaves_after_the_trunk(tree_size):
    lookup = lookup_maker(Options(draft="suffix", tree_size=tree_size), 100)()
    forked = [90, 1, 2, 3, 5, 91, 1, 2, 3, 4, 92, 1, 2, 3, 4, 93, 1, 2, 6, 94, 1, 2]
    straight = [7, 8, 9, 7]
    assert not len(lookup.propose(ints([0]), [ints(straight)], ints([2])).parents.counts)
    proposals = lookup.propose(ints([1, 0, 2]), [*map(ints, (forked, straight, [1]))], ints([2, 2, 2]))
    tokens, parents = (
        [run.tolist() for run in part.split()] for part in (proposals.tokens, proposals.parents)
    )
    if tree_size == "chain":
        assert tokens == [[3, 4], [8, 9], []] and not any(parents)
    else:
        assert (tokens, parents) == ([[3, 4, 6, 5], [8, 9], []], [[-1, 0, -1, 0], [-1, 0], []])
        assert proposals.confidence[:4] == pytest.approx([3 / 5, 6 / 11, 1 / 5, 3 / 11])
