"""One engine serves one set of weights, however often its workers restart."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nebulasd.model.checkpoint.hub import fetch, stored_files
from nebulasd.runtime.setup.layout import Setup, Source, StageModel


def stamped(setup: Setup) -> Setup:
    """The setup with a note of what each model's folder holds now on this machine."""
    if setup.options.load_format == "dummy":
        return setup
    stages = {index: _stamped(stage) for index, stage in setup.stages.items()}
    return replace(setup, stages=stages)


def _stamped(stage: StageModel) -> StageModel:
    head = stage.head and replace(stage.head, stamps=_stamps(stage.head.model))
    return replace(stage, stamps=_stamps(stage.model), head=head)


def _stamps(folder: str) -> frozenset[tuple[str, int, int]]:
    """The name, size and time of change of each file that a worker reads. A name has none."""
    if not os.path.isabs(folder):
        return frozenset()
    files = [Path(folder, "config.json"), *stored_files(folder)]
    return frozenset((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file())


@contextmanager
def loading(source: Source, pickled: bool = False) -> Iterator[str]:
    """Yields what to load. Refuses files that have changed, before or during the load."""
    _check(source)
    if source.revision:
        yield fetch(source.model, weights=True, revision=source.revision, pickled=pickled)
    else:
        yield source.model
    _check(source)


def _check(source: Source) -> None:
    if source.stamps and (changed := source.stamps ^ _stamps(source.model)):
        names = ", ".join(sorted({name for name, _, _ in changed}))
        raise ValueError(
            f"{names} in {source.model} changed after the engine started; put it back, or start a new engine"
        )
