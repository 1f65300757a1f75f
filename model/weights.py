"""Sources of weights. Each fills a tensor that the decoder has allocated, so loading makes no second copy."""

import zlib
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from nebulasd.model.hub import PICKLE, fetch, stored_shapes, weight_files

DUMMY_PERIOD = 1_048_573  # a prime, so that no two rows of a matrix are equal
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Checkpoint:
    def __init__(self, name: str, pickled: bool = False) -> None:
        self._name = name
        self._files: dict[str, Path] = {}
        folder = fetch(name, weights=True, pickled=pickled)
        files = weight_files(folder)
        self._unpickled = {} if files[0].is_file() else _unpickle(Path(folder, PICKLE))
        self.shapes = {key: tuple(tensor.shape) for key, tensor in self._unpickled.items()}
        for file in files if files[0].is_file() else ():
            shapes = stored_shapes(file)
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, file)

    def stores(self, key: str) -> bool:
        return key in self.shapes

    def fill(self, key: str, out: Tensor) -> None:
        stored = self._read(key)
        if stored.dtype not in FLOATS:
            raise ValueError(f"{self._name}: {key} is {stored.dtype}; quantized weights are not supported")
        if stored.shape != out.shape:
            shapes = f"{list(stored.shape)}, but config.json implies {list(out.shape)}"
            raise ValueError(f"{self._name}: {key} has shape {shapes}")
        out.copy_(stored)

    def target_ids(self, count: int, vocab: int) -> Tensor:
        """Those of a head's reduced vocabulary. The checkpoint holds them as offsets."""
        ids = torch.arange(count) + self._read("d2t").long()
        if ids.min() < 0 or ids.max() >= vocab or len(ids.unique()) < count:
            raise ValueError(f"{self._name}: d2t does not lead to {count} different ids below {vocab}")
        return ids

    def _read(self, key: str) -> Tensor:
        if key not in self.shapes:
            raise ValueError(f"{self._name} lacks the tensor {key}")
        if key in self._unpickled:
            return self._unpickled[key]
        # Opened for each tensor: the pages of a mapping count as this process's memory until it closes.
        with safe_open(self._files[key], "pt") as tensors:
            return tensors.get_tensor(key)


def _unpickle(file: Path) -> dict[str, Tensor]:
    """`weights_only` lets the file run no code."""
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"{file} is damaged, or holds more than tensors: {type(error).__name__}") from None
    if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise ValueError(f"{file} is not a dictionary of tensors")
    return tensors


class DummyWeights:
    """One seeded run of numbers, repeated from each tensor's own offset: quick, and alike everywhere.

    They are bfloat16, as a checkpoint's are, so that a CPU holds them in the same form.
    """

    def __init__(self, device: torch.device) -> None:
        numbers = torch.randn(DUMMY_PERIOD, generator=torch.Generator().manual_seed(0))
        self._period = numbers.mul_(0.02).to(device, torch.bfloat16)

    def stores(self, key: str) -> bool:
        return False

    def target_ids(self, count: int, vocab: int) -> Tensor:
        return torch.arange(count) * (vocab // count)

    def fill(self, key: str, out: Tensor) -> None:
        if key.endswith("norm.weight"):
            out.fill_(1)
            return
        numbers = self._period.roll(zlib.crc32(key.encode()) % DUMMY_PERIOD)
        for piece in out.view(-1).split(DUMMY_PERIOD):
            piece.copy_(numbers[: len(piece)])


Weights = Checkpoint | DummyWeights
