"""Where a model's weights come from, pinned so that a worker that restarts loads the same ones."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from nebulasd.model.checkpoint.hub import fetch, fetch_tokenizer, stored_files


@dataclass(frozen=True, kw_only=True)
class Source:
    model: str  # a name, a folder or a user's class
    revision: str | None = None  # the commit of a Hub name that each node fetches for itself
    dummy: bool = False  # the weights are random
    stamps: frozenset[tuple[str, int, int]] = frozenset()

    def stamped(self) -> Self:
        """Return a copy that records the current state of the model's files on this machine."""
        return self if self.dummy else replace(self, stamps=self._stamps())

    def tokenizer_folder(self) -> str:
        return fetch_tokenizer(self.model, self.revision)

    @contextmanager
    def loading(self, pickled: bool = False) -> Iterator[str]:
        """Yield the name or folder to load. Raise if its files changed before the load or during it."""
        self._check()
        if self.revision:
            yield fetch(self.model, weights=True, revision=self.revision, pickled=pickled)
        else:
            yield self.model
        self._check()

    def _stamps(self) -> frozenset[tuple[str, int, int]]:
        """Return (name, size, mtime) for each file that a worker reads. A Hub name has no stamps."""
        if not os.path.isabs(self.model):
            return frozenset()
        files = [Path(self.model, "config.json"), *stored_files(self.model)]
        return frozenset((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file())

    def _check(self) -> None:
        if self.stamps and (changed := self.stamps ^ self._stamps()):
            names = ", ".join(sorted({name for name, _, _ in changed}))
            raise ValueError(
                f"{names} in {self.model} changed after the engine started; "
                "put it back, or start a new engine"
            )
