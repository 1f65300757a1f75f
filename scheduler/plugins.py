"""Plug-ins, which are users' classes: loading them, checking their answers, and reporting their faults."""

import operator
import pickle
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from reprlib import repr as brief
from typing import Any

import numpy as np

from nebulasd.ragged import common_length, owners, starts
from nebulasd.scheduler import trees
from nebulasd.scheduler.messages import MAX_TREE, NO_FLOATS, Ints, Proposals, Ragged

UNWRAPPED = "A plug-in raised this, and the engine has ended."  # a note on the exception


class GivenClass(str):
    """The name of a class that was given as an object, as `module:Class`. It carries the class with it.

    Other processes cannot import a class from a script or a notebook, so cloudpickle sends them its code.
    """

    _kind: type | None = None  # None in another process, until it is loaded
    _pickled = b""

    @classmethod
    def of(cls, kind: type) -> "GivenClass":
        name = cls(f"{kind.__module__}:{kind.__name__}")
        name._kind = kind
        return name

    def pack(self, option: str) -> None:
        """Pickle the class and the globals that it uses, as they are now, for other processes."""
        instead = "name it as package.module:Class, or use executor='inline'"
        try:
            import cloudpickle
        except ImportError:
            raise ValueError(
                f"{option} {self} is sent to other processes with cloudpickle; install that, {instead}"
            ) from None
        try:
            self._pickled = cloudpickle.dumps(self.load())
        except Exception as error:
            raise ValueError(
                f"{option} {self} cannot be sent to other processes, since it uses something that cannot be "
                f"pickled ({error}); make that inside a method, {instead}"
            ) from None

    def load(self) -> type:
        if self._kind is None:
            self._kind = pickle.loads(self._pickled)
        return self._kind

    def __getstate__(self) -> dict[str, bytes]:
        return {"_pickled": self._pickled}

    def __deepcopy__(self, memo: object) -> "GivenClass":
        return self


def names_a_class(name: str | None) -> bool:
    return isinstance(name, GivenClass) or bool(re.fullmatch(r"\w+(\.\w+)*:\w+", name or ""))


def load_class(option: str, name: str, methods: Sequence[str]) -> Any:
    """Return a class that has `methods`. A name is sought in packages, then in the working directory."""
    module, _, attribute = name.partition(":")
    if module == "__main__" and not isinstance(name, GivenClass):
        raise ValueError(
            f"{option} {name}: other processes import it, so put it in a module of its own, "
            "or give LLM the class itself"
        )
    if "" not in sys.path:
        sys.path.append("")
    with blaming(option, name):
        found = name.load() if isinstance(name, GivenClass) else getattr(import_module(module), attribute)
    if missing := [method for method in methods if not callable(getattr(found, method, None))]:
        raise ValueError(f"{option} {name} has no method {missing[0]}")
    return found


class Illegal(Exception):
    """An answer that breaks the rules of its interface."""


class PluginError(ValueError):
    """A user's class raised, or answered illegally. Starting its worker again would only repeat that."""


@contextmanager
def blaming(option: str, name: str) -> Iterator[None]:
    """Turn any exception in the block into a `PluginError` that names the option and the plug-in."""
    try:
        yield
    except Illegal as error:
        raise PluginError(f"{option} {name} answered illegally: {error}") from None
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__)[2:] if "importlib" not in f.filename]
        where = "".join(traceback.format_list(frames))
        raise PluginError(f"{option} {name} raised {error!r}\n{where}".rstrip()) from error


@contextmanager
def unwrapping() -> Iterator[None]:
    """Undo `blaming`, so that a plug-in's own exception reaches the caller, with its traceback."""
    try:
        yield
    except PluginError as error:
        if error.__cause__ is None:
            raise
        original = error.__cause__
    else:
        return
    original.add_note(UNWRAPPED)
    raise original  # outside the handler, so that the wrapper does not become its context


def integers(what: str, answer: Any, count: int | None = None) -> np.ndarray:
    """Check that a plug-in's answer is a list of integers, and return a copy that it cannot change."""
    values = np.array(answer)
    if (
        values.ndim != 1
        or (len(values) and values.dtype.kind not in "iu")
        or count not in (None, len(values))
    ):
        raise Illegal(f"{what} must be {'' if count is None else f'{count} '}integers, not {brief(answer)}")
    return values.astype(np.int64)


def legal_count(answer: Any, most: int) -> int:
    """Check that an answer is an integer from 0 to `most`. A tensor or an array of one integer will do."""
    try:
        count = operator.index(answer)
    except TypeError:
        count = -1
    if not 0 <= count <= most:
        raise Illegal(f"accept must return an integer from 0 to {most}, not {brief(answer)}")
    return count


def _legal_trees(
    given: Ragged, tokens: Ragged, confidence: np.ndarray, kept: Any, depth: Ints, vocab: int
) -> Proposals:
    """Cut each path at its depth and before any id outside the vocabulary, and list trunks first."""
    counts = tokens.counts
    if integers("parents.counts", given.counts).tolist() != counts.tolist():
        raise Illegal(f"parents must have an entry for each token, not counts of {brief(given.counts)}")
    values = integers("parents.values", given.values, len(tokens.values))
    if ((values < -1) | (values >= np.arange(len(values)) - starts(counts).repeat(counts))).any():
        raise Illegal(f"a parent must be -1 or the index of an earlier token, not {brief(values.tolist())}")
    ranking = np.nan_to_num(confidence, nan=1).clip(0, 1) if len(confidence) else np.ones(len(values))
    nodes, new_parents, new_kept = [], [], []
    for first, count, most, written in zip(starts(counts), counts, depth, np.broadcast_to(kept, len(counts))):
        span = slice(first, first + count)
        parents = values[span].tolist()
        usable = (
            (np.array(trees.depths(parents)) <= most)
            & (tokens.values[span] >= 0)
            & (tokens.values[span] < vocab)
        )
        order = trees.trunk_first(parents, usable.tolist(), ranking[span].tolist(), MAX_TREE)
        nodes += [first + node for node in order]
        new_parents.append(trees.renumbered(parents, order))
        # The drafter wrote KV for its first nodes. That KV is valid only as far as they are the trunk.
        in_place = common_length(order, range(trees.trunk_length(new_parents[-1]) - 1))
        new_kept.append(min(max(written, 0), in_place))
    legal_parents = Ragged.of(new_parents)
    return Proposals(
        tokens=Ragged(legal_parents.counts, tokens.values[nodes].astype(np.int32)),
        confidence=confidence[nodes] if len(confidence) else NO_FLOATS,
        kept=np.array(new_kept, np.int32),
        parents=legal_parents,
    )


def legal_proposals(answer: Any, depth: Ints, vocab: int) -> Proposals:
    """Check a plug-in's proposals, and cut each at its depth and before any id outside the vocabulary."""
    if not isinstance(answer, Proposals) or not isinstance(answer.tokens, Ragged):
        raise Illegal(f"propose must return Proposals(Ragged(...)), not {brief(answer)}")
    counts = integers("tokens.counts", answer.tokens.counts, len(depth))
    if counts.min() < 0:
        raise Illegal("tokens.counts must not be negative")
    values = integers("tokens.values", answer.tokens.values, int(counts.sum()))
    kept = integers("kept", answer.kept, len(depth)) if len(answer.kept) else 0
    confidence = np.array(answer.confidence, np.float32)
    if confidence.shape not in ((0,), values.shape):
        raise Illegal(f"confidence must be empty or {len(values)} numbers, not {brief(answer.confidence)}")
    if not isinstance(answer.parents, Ragged):
        raise Illegal(f"parents must be a Ragged, not {brief(answer.parents)}")
    if len(answer.parents.counts):
        return _legal_trees(answer.parents, Ragged(counts, values), confidence, kept, depth, vocab)
    sequence = owners(counts)
    place = np.arange(len(values)) - starts(counts)[sequence]
    unknown = (values < 0) | (values >= vocab)
    counts = np.minimum(counts, depth)
    np.minimum.at(counts, sequence[unknown], place[unknown])
    keep = place < counts[sequence]
    return Proposals(
        tokens=Ragged(counts.astype(np.int32), values[keep].astype(np.int32)),
        confidence=confidence[keep] if len(confidence) else NO_FLOATS,
        kept=np.clip(kept, 0, np.maximum(counts - 1, 0)).astype(np.int32),
    )
