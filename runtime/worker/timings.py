"""A CPU worker's start-up timings, kept on disk, since measuring them again would take seconds."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nebulasd.files import replacing
from nebulasd.kernels.cpu import host
from nebulasd.kernels.cpu.compiler import cache_folder, source_digest
from nebulasd.model import __file__ as model_file
from nebulasd.scheduler.cost import Cost

VERSION = 1
BUSY_FACTOR = 1.5  # stored times that are this much slower than today's were taken on a busy machine


def remembered_cost(variant: object, probe_s: float, measure: Callable[[], Cost]) -> Cost:
    """Return the cost that is cached for this `variant`, or else call `measure` and cache its result.

    `probe_s` is what the smallest batch takes now, and shows whether the cached times were taken on a busy
    machine. A damaged or unwritable file only costs time. The scheduler corrects the cost as batches run.
    """
    code = source_digest() + source_digest(Path(model_file).parent)
    digest = hashlib.sha256(code + repr((VERSION, host.NAME, host.FEATURES, variant)).encode()).hexdigest()
    file = cache_folder("timings") / digest[:32]
    with suppress(OSError, ValueError):
        checksum, text = file.read_bytes().split(b"\n")
        if checksum == _checksum(text) and (stored := json.loads(text))["seconds"][0] < BUSY_FACTOR * probe_s:
            del stored["version"]
            return Cost(**stored | dict(tokens=tuple(stored["tokens"]), seconds=tuple(stored["seconds"])))
    cost = measure()
    text = json.dumps(dict(version=VERSION) | vars(cost)).encode()
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial:
            partial.write_bytes(_checksum(text) + b"\n" + text)
    return cost


def _checksum(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest().encode()
