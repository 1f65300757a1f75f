"""Building the lookup that the `draft` or `lookup` option names. Nothing here imports torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import Ints, Proposals
from nebulasd.scheduler.plugins import blaming, legal_proposals, load_class
from nebulasd.scheduler.proposing.lookup import LOOKUPS, Lookup, built_in_lookup


def lookup_maker(options: Options, vocab: int) -> Callable[[], Lookup] | None:
    option = "draft" if options.draft_is_lookup else "lookup"
    name = options.lookup_name
    if name == "none":
        return None
    config = options.draft_config if option == "draft" else None
    if name in LOOKUPS:
        return partial(
            built_in_lookup, name, options.enable_prefix_caching, options.grows_trees, **config or {}
        )
    return partial(CheckedLookup, option, name, config or {}, vocab)


class CheckedLookup:
    """Wraps a user's lookup class, to validate its proposals and to name it in any error that it raises."""

    def __init__(self, option: str, name: str, config: dict[str, Any], vocab: int) -> None:
        self._who = (option, name)
        self._vocab = vocab
        kind = load_class(option, name, ["propose"])
        with blaming(*self._who):
            self._lookup = kind(**config)

    def propose(self, ids: Ints, tokens: Any, depth: Ints) -> Proposals:
        with blaming(*self._who):
            return legal_proposals(self._lookup.propose(ids, tokens, depth.copy()), depth, self._vocab)

    def finish(self, id: int, tokens: Ints, prompt_len: int) -> None:
        if hasattr(self._lookup, "finish"):
            with blaming(*self._who):
                self._lookup.finish(id, tokens, prompt_len=prompt_len)
