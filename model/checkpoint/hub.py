"""Finding a checkpoint's files, in a folder or on the Hub."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from nebulasd.model.checkpoint.download import (
    GENERATION_CONFIG,
    PICKLE,
    TOKENIZER_CONFIG,
    WEIGHT_INDEX,
    WEIGHTS,
    Snapshot,
    snapshot,
)
from nebulasd.model.checkpoint.headers import read_headers
from nebulasd.model.checkpoint.lookalikes import refuse_lookalike

logger = logging.getLogger(__name__)


def fetch(name: str, *, weights: bool, revision: str | None = None, pickled: bool = False) -> str:
    """Return a model's local folder, after downloading its config, tokenizer and, if asked for, weights.

    With `pickled`, the weights may be a pytorch_model.bin, in which some draft heads are published.
    """
    folder = os.path.expanduser(name)
    copy = None
    if not os.path.isdir(folder):
        try:
            copy = snapshot(name, revision)
        except ValueError:
            refuse_lookalike(name, Path(folder))
            raise
        folder = str(copy.folder)
        if copy.hub_error:
            copy.get(["config.json"])  # raises with the Hub's error, unless the file is cached
    if not Path(folder, "config.json").is_file():
        refuse_lookalike(name, Path(folder))
        raise ValueError(f"{name} has no config.json")
    if weights:
        if copy:
            _fetch_weights(copy, pickled)
        files = weight_files(folder)
        if pickled and not files[0].is_file():
            if not Path(folder, PICKLE).is_file():
                raise ValueError(f"{name} has no {files[0].name} and no {PICKLE}")
            return folder
        for file in files:
            if not file.is_file():
                refuse_lookalike(name, Path(folder))
                raise ValueError(f"{name} has no {file.name}; only safetensors weights can be loaded")
    return folder


def _fetch_weights(copy: Snapshot, pickled: bool) -> None:
    if copy.has(WEIGHT_INDEX) or copy.has(WEIGHTS):
        copy.get([file.name for file in weight_files(str(copy.folder))], progress=True)
    elif pickled and copy.has(PICKLE):
        copy.get([PICKLE], progress=True)
    elif copy.hub_error:
        copy.get([WEIGHT_INDEX if any(copy.folder.glob("*.safetensors")) else WEIGHTS])
    if copy.hub_error and copy.has(TOKENIZER_CONFIG) and not copy.has(GENERATION_CONFIG):
        logger.warning(
            "%s has no %s in the cache, and the Hub cannot say whether there is one: %s",
            *(copy.name, GENERATION_CONFIG, copy.hub_error),
        )


def fetch_tokenizer(name: str, revision: str | None = None) -> str:
    """Return a tokenizer's local folder, downloading it if need be. It needs no config.json beside it."""
    local = os.path.expanduser(name)
    if os.path.isdir(local):
        return local
    copy = snapshot(name, revision)
    vocabulary = "tokenizer.model" if copy.has("tokenizer.model") else "tokenizer.json"
    if copy.hub_error and (copy.has(vocabulary) or copy.has(TOKENIZER_CONFIG)):  # a draft head has neither
        copy.get([vocabulary, TOKENIZER_CONFIG])
    return str(copy.folder)


def has_tokenizer(folder: str) -> bool:
    # Given a config alone, transformers builds an empty tokenizer rather than fail.
    return any(Path(folder, name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def stored_files(folder: str) -> list[Path]:
    """Return the weight files of a fetched folder: its safetensors, or else its pytorch_model.bin."""
    files = weight_files(folder)
    return files if files[0].is_file() else [Path(folder, PICKLE)]


def weight_files(folder: str) -> list[Path]:
    index = Path(folder, WEIGHT_INDEX)
    if Path(folder, WEIGHTS).is_file() or not index.is_file():
        return [Path(folder, WEIGHTS)]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{index} is damaged: it has no weight_map")
    return [Path(folder, shard) for shard in sorted(set(map(str, shards.values())))]


def tensor_names(name: str, revision: str | None = None) -> set[str]:
    """Return the names of a checkpoint's tensors. The weights are downloaded only if they have no index."""
    folder = fetch(name, weights=False, revision=revision)
    if weight_files(folder) != [Path(folder, WEIGHTS)]:
        return set(read_json(Path(folder, WEIGHT_INDEX))["weight_map"])
    return set(read_headers(weight_files(fetch(name, weights=True, revision=revision))))


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} is damaged: it is not a JSON object")
    return value
