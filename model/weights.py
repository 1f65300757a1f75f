"""Sources of weights. Each fills a tensor that the decoder has allocated, so loading makes no second copy."""

import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nebulasd.model.hub import fetch, weight_files

DUMMY_PERIOD = 1_048_573  # a prime, so that no two rows of a matrix are equal
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Checkpoint:
    def __init__(self, name: str) -> None:
        self._name = name
        self._files: dict[str, Path] = {}
        for file in weight_files(fetch(name, weights=True)):
            try:
                with safe_open(file, "pt") as tensors:
                    self._files |= dict.fromkeys(tensors.keys(), file)
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{file} is damaged: {error}") from None

    def stores(self, key: str) -> bool:
        return key in self._files

    def fill(self, key: str, out: Tensor) -> None:
        if key not in self._files:
            raise ValueError(f"{self._name} lacks the tensor {key}")
        # Opened for each tensor: the pages of a mapping count as this process's memory until it closes.
        with safe_open(self._files[key], "pt") as tensors:
            stored = tensors.get_tensor(key)
            if stored.dtype not in FLOATS:
                raise ValueError(
                    f"{self._name}: {key} is {stored.dtype}; quantized weights are not supported"
                )
            if stored.shape != out.shape:
                shapes = f"{list(stored.shape)}, but config.json implies {list(out.shape)}"
                raise ValueError(f"{self._name}: {key} has shape {shapes}")
            out.copy_(stored)


class DummyWeights:
    """One seeded run of numbers, repeated from each tensor's own offset: quick, and alike everywhere.

    They are bfloat16, as a checkpoint's are, so that a CPU holds them in the same form.
    """

    def __init__(self, device: torch.device) -> None:
        numbers = torch.randn(DUMMY_PERIOD, generator=torch.Generator().manual_seed(0))
        self._period = numbers.mul_(0.02).to(device, torch.bfloat16)

    def stores(self, key: str) -> bool:
        return False

    def fill(self, key: str, out: Tensor) -> None:
        if key.endswith("norm.weight"):
            out.fill_(1)
            return
        numbers = self._period.roll(zlib.crc32(key.encode()) % DUMMY_PERIOD)
        for piece in out.view(-1).split(DUMMY_PERIOD):
            piece.copy_(numbers[: len(piece)])


Weights = Checkpoint | DummyWeights
