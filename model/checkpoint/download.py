"""Downloading one commit of a Hub model. Files are fetched by name, since a mirror may not list them."""

import functools
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nebulasd.files import replacing
from nebulasd.model.checkpoint.lookalikes import ADAPTER_CONFIG

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
PICKLE = "pytorch_model.bin"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
# The first of these files that the repository has is used to resolve a revision to a commit.
ANCHORS = ("config.json", "tokenizer.json", TOKENIZER_CONFIG, ADAPTER_CONFIG)
SMALL_FILES = (
    *ANCHORS,
    *(GENERATION_CONFIG, WEIGHT_INDEX, "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
    *(f"additional_chat_templates/{name}.jinja" for name in ("default", "tool_use")),
)


@dataclass(frozen=True)
class Snapshot:
    name: str
    folder: Path  # in the Hub's cache, named after the commit
    listed: frozenset[str] = frozenset()  # those of SMALL_FILES, WEIGHTS and PICKLE that the commit has
    hub_error: str | None = None  # why the Hub could not be asked; only cached files can then be used

    def has(self, file: str) -> bool:
        return file in self.listed or (self.folder / file).is_file()

    def get(self, files: Iterable[str], progress: bool = False) -> None:
        for file in files:
            if (self.folder / file).is_file():
                continue
            if not (cause := self.hub_error):
                try:
                    _download(self.name, file, self.folder.name, progress)
                    continue
                except Exception as error:  # the Hub's errors share no base class with its HTTP library's
                    cause = _cause(error)
            raise ValueError(f"{self.name}: {file} is not in the cache, and fetching it failed: {cause}")


@functools.cache
def snapshot(name: str, revision: str | None) -> Snapshot:
    """Resolve a revision to a commit, and download that commit's small files.

    Weights are fetched only after all the small files, so a cached copy that has weights is complete.
    """
    folder = _folder(name, revision)
    try:
        found = Snapshot(name, folder, _listing(name, folder))
    except Exception as error:
        return Snapshot(name, folder, hub_error=_cause(error))
    found.get(file for file in SMALL_FILES if file in found.listed)
    return found


def _folder(name: str, revision: str | None) -> Path:
    """Return the cache folder of the revision's commit.

    If the Hub does not answer, huggingface_hub takes the commit that it last saw under this revision.
    """
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        path = Path(name).expanduser().absolute()
        problem = "is a file" if path.exists() else "does not exist"
        raise ValueError(
            f"{name} is not a folder: {path} {problem}. Nor is it a Hub name like Qwen/Qwen3-8B"
        ) from None
    failures: list[Exception] = []
    for file in ANCHORS:
        with suppress(ValueError):
            cached = isinstance(try_to_load_from_cache(name, file, revision=revision), str)
            if failures and not cached and not _is_absent(failures[-1]):
                continue  # each attempt at an unreachable Hub takes long
        try:
            return Path(_download(name, file, revision)).parent
        except Exception as error:
            failures.append(error)
    raise ValueError(
        f"{name} is not a folder, and fetching its config.json from the Hub failed: {_cause(failures[0])}"
    )


def _listing(name: str, folder: Path) -> frozenset[str]:
    """Return which of the files that we may need exist in the commit.

    The Hub is asked once for each commit. Its answer is saved, to tell a partial copy from a complete one.
    """
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    note = Path(constants.HF_ASSETS_CACHE, "nebulasd", f"{folder.name}.json")
    asked = [*SMALL_FILES, WEIGHTS, PICKLE]
    with suppress(OSError, ValueError, LookupError, TypeError):
        answers = json.loads(note.read_bytes())
        return frozenset(file for file in asked if answers[file])

    def exists(file: str) -> bool:
        try:
            return bool(get_hf_file_metadata(hf_hub_url(name, file, revision=folder.name)))
        except Exception as error:
            if _is_absent(error) and not (folder / file).is_file():
                return False
            raise

    answers = {file: exists(file) for file in asked}
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        with replacing(note) as file:
            file.write_text(json.dumps(answers))
    return frozenset(file for file in asked if answers[file])


def _download(name: str, file: str, revision: str | None, progress: bool = False) -> str:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | dict(disable=True))

    bar: Any = None if progress else Silent
    return str(hf_hub_download(name, file, revision=revision, tqdm_class=bar))


def _is_absent(error: BaseException) -> bool:
    """Whether `error` is a 404. A mirror's lacks the Hub's error code, so it arrives as `__cause__`."""
    responses = (getattr(raised, "response", None) for raised in (error, error.__cause__))
    return any(response is not None and response.status_code == 404 for response in responses)


def _cause(error: BaseException) -> str:
    return " ".join(str(error.__cause__ or error).split())
