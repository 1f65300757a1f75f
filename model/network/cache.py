"""A disk cache of matrices that were quantized or repacked for a CPU, in the layout that their matmul reads.

Later starts mmap the files, so they repeat none of that work, and all workers share one copy in memory. An
entry is a folder with a file for each matrix. Its name is a hash of all that the matrices depend on, so an
entry is never used after its checkpoint or this code has changed. The cache can only save time: a file that
is missing, damaged or cannot be written is computed again.
"""

import fcntl
import hashlib
import json
import mmap
import os
import shutil
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nebulasd import checks
from nebulasd.kernels.cpu.compiler import cache_folder, source_digest
from nebulasd.kernels.cpu.panels import Panels
from nebulasd.kernels.cpu.word_panels import WordPanels
from nebulasd.kernels.packed import Packed
from nebulasd.model.checkpoint.hub import stored_files
from nebulasd.model.network.linear import LaidOut

VERSION = 1
LIMIT_VARIABLE, DEFAULT_LIMIT_GB = "NEBULASD_CACHE_GB", 64
SOURCE = "source.json"  # records an entry's checkpoint folder, and the stamps of the files there
PAGE = 4096
ALIGNMENT = 64  # of a tensor in its file
PREFIX = struct.Struct("32sq")  # a file's checksum, and the length of the JSON that lists its tensors
CLASSES = {kind.__name__: kind for kind in (Packed, Panels, WordPanels)}

Build = Callable[[], Sequence[LaidOut]]


class WeightCache:
    """One cache entry. `variant` is whatever else the matrices depend on; its `repr` goes into the hash."""

    def __init__(self, checkpoint: str, variant: object) -> None:
        checkpoint = os.path.realpath(checkpoint)
        self._source = dict(version=VERSION, checkpoint=checkpoint, stamps=_stamps(checkpoint))
        code = source_digest() + source_digest(Path(__file__).parents[1])
        digest = hashlib.sha256(code + repr((self._source, variant)).encode()).hexdigest()
        self._folder = cache_folder("weights") / digest[:32]
        self._limit = _limit_bytes()
        with suppress(OSError):
            os.utime(self._folder)  # the entries used longest ago are deleted first

    def get(self, name: str, build: Build) -> Sequence[LaidOut]:
        """Return the cached result of `build`. If several processes miss, one builds and the others wait."""
        file = self._folder / name
        if not self._limit:
            return build()
        if stored := _read(file):
            return stored
        with self._locked():
            if stored := _read(file):
                return stored
            built = build()
            with suppress(OSError):
                self._write(file, built)
        return _read(file) or built

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(OSError):
                self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # weights may be private
                self._folder.mkdir(exist_ok=True)
                descriptor = os.open(self._folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def _write(self, file: Path, matrices: Sequence[LaidOut]) -> None:
        """Write to a temporary file and rename it, since other processes may have mapped the old file."""
        content = _encode(matrices)
        if self._make_room(len(content)):
            partial = self._folder / "partial"
            for path, data in (self._folder / SOURCE, json.dumps(self._source).encode()), (file, content):
                partial.write_bytes(data)
                partial.replace(path)

    def _make_room(self, size: int) -> bool:
        """Evict stale entries, then the least recently used, until `size` more bytes fit.

        Return False, having evicted only the stale ones, if this entry alone would pass the limit.
        """
        root = self._folder.parent
        others = sorted((entry for entry in root.iterdir() if entry != self._folder), key=os.path.getmtime)
        for entry in filter(_is_stale, others):
            shutil.rmtree(entry, ignore_errors=True)
        sizes = {entry: sum(file.stat().st_size for file in entry.glob("*")) for entry in root.iterdir()}
        used = sum(sizes.values())
        limit = min(self._limit, (used + shutil.disk_usage(root).free) // 2)
        if sizes[self._folder] + size > limit:
            return False
        for entry in others:
            if used + size > limit:
                shutil.rmtree(entry, ignore_errors=True)
                used -= sizes.get(entry, 0)
        return True


def _limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    try:
        return int(1e9 * checks.number(LIMIT_VARIABLE, float(text), 0, 1e9))
    except ValueError:
        raise ValueError(f"{LIMIT_VARIABLE} must be a number of gigabytes from 0 up, not {text!r}") from None


def _stamps(checkpoint: str) -> list[list[Any]]:
    """Return the name, inode, size and times of each file of the weights, the config and the tokenizer.

    No edit can keep both a file's inode and its ctime.
    """
    patterns = "config.json", "*token*.json", "tokenizer.model", "vocab.json", "merges.txt", "chat_template.*"
    small = [file for pattern in patterns for file in Path(checkpoint).glob(pattern)]
    stats = [(file.name, file.stat()) for file in sorted([*small, *stored_files(checkpoint)])]
    return [[name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for name, stat in stats]


def _is_stale(entry: Path) -> bool:
    try:
        source = json.loads((entry / SOURCE).read_bytes())
        checkpoint, stamps = source["checkpoint"], source["stamps"]
    except (OSError, ValueError, LookupError, TypeError):
        return False  # another process may have just created the entry
    try:
        return _stamps(checkpoint) != stamps
    except (OSError, ValueError):
        return True


def _checksum(content: Tensor) -> bytes:
    """Return the checksum of a file, leaving out the first 32 bytes, where it is stored.

    After the first page, only each page's sum is hashed, which runs at memory bandwidth.
    """
    sums = content[PAGE:].view(torch.int64).view(-1, PAGE // 8).sum(1)
    return hashlib.sha256(content[32:PAGE].numpy().tobytes() + sums.numpy().tobytes()).digest()


def _encode(matrices: Sequence[LaidOut]) -> memoryview:
    """Return a cache file's bytes: one page with PREFIX and the JSON listing, and then the tensors."""
    tensors: dict[int, Tensor] = {}  # by offset
    end = PAGE

    def describe(value: Any) -> Any:
        nonlocal end
        if type(value) in CLASSES.values():
            return dict(
                cls=type(value).__name__, fields={key: describe(field) for key, field in vars(value).items()}
            )
        if not isinstance(value, Tensor):
            return value
        offset = end
        end += value.nbytes + ALIGNMENT - value.nbytes % ALIGNMENT
        tensors[offset] = value.flatten().view(torch.uint8)
        return dict(offset=offset, dtype=str(value.dtype).removeprefix("torch."), shape=list(value.shape))

    listing = json.dumps([describe(matrix) for matrix in matrices]).encode()
    assert PREFIX.size + len(listing) <= PAGE
    # Pad to the start of the next page, because a matmul may read a few bytes past a tensor.
    content = torch.zeros(end + PAGE - end % PAGE, dtype=torch.uint8)
    for offset, tensor in tensors.items():
        content[offset : offset + len(tensor)] = tensor
    data = content.numpy().data
    data[32 : PREFIX.size + len(listing)] = PREFIX.pack(b"", len(listing))[32:] + listing
    data[:32] = _checksum(content)
    return data


def _read(file: Path) -> list[LaidOut] | None:
    try:
        with file.open("rb") as opened:
            mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, ValueError):  # an empty file cannot be mapped
        return None
    with suppress(OSError):
        mapped.madvise(mmap.MADV_HUGEPAGE)
    content = torch.frombuffer(mapped, dtype=torch.uint8)
    if len(content) % PAGE or _checksum(content) != mapped[:32]:
        return None

    def restore(entry: dict[str, Any]) -> Any:
        if "offset" in entry:
            values = content[entry["offset"] :].view(getattr(torch, entry["dtype"]))
            return values[: torch.Size(entry["shape"]).numel()].view(entry["shape"])
        return CLASSES[entry["cls"]](**entry["fields"]) if "cls" in entry else entry

    length = PREFIX.unpack_from(mapped)[1]
    return json.loads(mapped[PREFIX.size : PREFIX.size + length], object_hook=restore)
