"""The two sources of weights, a checkpoint and dummy weights. Both can give a slice of any tensor."""

import math
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nebulasd.kernels.packed import ALL, Matrix, pack
from nebulasd.model.checkpoint.download import PICKLE
from nebulasd.model.checkpoint.headers import (
    Header,
    Part,
    Shape,
    group_index,
    matrix_faults,
    part_faults,
    quantized_part,
    read_headers,
    refuse,
)
from nebulasd.model.checkpoint.hub import fetch, stored_files
from nebulasd.model.checkpoint.quantization import Quantization
from nebulasd.model.checkpoint.stored_names import plain_name
from nebulasd.model.network.repack import StoredModule, kind_of

DUMMY_PERIOD = 1_048_573  # a prime, so that no two rows of a matrix are equal
DUMMY_STD = 0.02  # the weights' standard deviation
DTYPES = dict(F32=torch.float32, F16=torch.float16, BF16=torch.bfloat16, F8_E4M3=torch.float8_e4m3fn)
DTYPES |= dict(I8=torch.int8, I32=torch.int32, I64=torch.int64)

Cut = tuple[slice, ...]  # a slice of each of a tensor's first dimensions


class Checkpoint:
    def __init__(self, name: str, pickled: bool = False) -> None:
        self._name = name
        self.folder = fetch(name, weights=True, pickled=pickled)
        files = stored_files(self.folder)
        if files[0].name == PICKLE:
            self._unpickled = {plain_name(key): tensor for key, tensor in _unpickle(files[0]).items()}
            names = {dtype: name for name, dtype in DTYPES.items()}
            self.headers = {
                key: Header(tuple(tensor.shape), names.get(tensor.dtype, str(tensor.dtype)))
                for key, tensor in self._unpickled.items()
            }
        else:
            self.headers = read_headers(files)
        self.shapes = {key: header.shape for key, header in self.headers.items()}

    def stores(self, key: str) -> bool:
        return key in self.shapes

    def dtype_of(self, key: str) -> torch.dtype:
        """Return the dtype in which a dense tensor is stored."""
        return DTYPES.get(self.headers[key].dtype, torch.float32) if key in self.headers else torch.float32

    def fill(self, key: str, out: Tensor, shape: Shape | None = None, cut: Cut = ()) -> None:
        """Copy the slice `cut` of a tensor into `out`. `shape` is the whole tensor's, by default `out`'s."""
        refuse(self._name, part_faults(self.headers, key, Part(shape or tuple(out.shape))))
        out.copy_(self._read(key, cut))

    def matrix(
        self,
        module: str,
        shape: tuple[int, int],
        cut: tuple[slice, slice] = (ALL, ALL),
        *,
        quantization: Quantization | None,
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> Matrix:
        """Read a slice of a module's outputs and inputs. The stored tensors decide whether it is quantized.

        With no `dtype`, a dense matrix is a view of the file, which is read only as far as it is used.
        """
        refuse(self._name, matrix_faults(self.headers, module, shape, quantization))
        if not quantized_part(self.headers, module) or quantization is None:
            if dtype is None:
                return self._read(f"{module}.weight", cut)
            return _dense(self, module, shape, cut, device, dtype)

        def read(part: str, rows: slice, columns: slice) -> Tensor:
            key = f"{module}.{part}"
            stored = self._read(key, (rows, columns)) if len(self.shapes[key]) == 2 else self._read(key)
            return torch.atleast_2d(stored).to(device)

        outputs, inputs = _spans(module, shape, cut, quantization)
        index = group_index(quantization)
        return StoredModule(
            name=f"{self._name}: {module}",
            quantization=quantization,
            read=read,
            outputs=outputs,
            inputs=inputs,
            group_index=read(index, ALL, ALL)[0] if self.stores(f"{module}.{index}") else None,
        ).repack()

    def target_ids(self, count: int, vocab: int) -> Tensor:
        """Return the target's id for each token of a draft head's reduced vocabulary. d2t stores offsets."""
        ids = torch.arange(count) + self._read("d2t").long()
        if ids.min() < 0 or ids.max() >= vocab or len(ids.unique()) < count:
            raise ValueError(f"{self._name}: d2t does not lead to {count} different ids below {vocab}")
        return ids

    def _read(self, key: str, cut: Cut = ()) -> Tensor:
        if key not in self.shapes:
            raise ValueError(f"{self._name} lacks the tensor {key}")
        shape, name, file, offset, size, _ = self.headers[key]
        if file is None:
            return self._unpickled[key][cut]
        if name not in DTYPES:
            raise ValueError(f"{self._name}: {key} is {name}, which is not supported")
        # Mapped for each tensor, since a mapping's pages count as this process's memory until it closes.
        # Only the slice's pages are read. safetensors would parse the header anew, and an MoE's is long.
        mapped = np.memmap(file, np.uint8, "c", offset, size)
        return torch.from_numpy(mapped).view(DTYPES[name]).view(shape)[cut]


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
    """Random weights for `--load-format dummy`, which are quick to make and the same in every process.

    Each tensor repeats one seeded sequence of numbers, from an offset that depends on its name. The numbers
    are bfloat16, as a checkpoint's are, so that a CPU stores them in the same layout.
    """

    def __init__(self, device: torch.device) -> None:
        numbers = torch.randn(DUMMY_PERIOD, generator=torch.Generator().manual_seed(0))
        self._period = numbers.mul_(DUMMY_STD).to(device, torch.bfloat16)
        self._codes: dict[str, tuple[Tensor, float]] = {}

    def stores(self, key: str) -> bool:
        return False

    def dtype_of(self, key: str) -> torch.dtype:
        return self._period.dtype

    def target_ids(self, count: int, vocab: int) -> Tensor:
        return torch.arange(count) * (vocab // count)

    def fill(self, key: str, out: Tensor, shape: Shape | None = None, cut: Cut = ()) -> None:
        if key.endswith("norm.weight"):
            out.fill_(1)
        elif shape is None or shape == out.shape:
            _repeat(self._period, key, out)
        else:  # the ranks' parts must make up the tensor that one device would hold
            out.copy_(_repeat(self._period, key, self._period.new_empty(shape))[cut])

    def matrix(
        self,
        module: str,
        shape: tuple[int, int],
        cut: tuple[slice, slice] = (ALL, ALL),
        *,
        quantization: Quantization | None,
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> Matrix:
        if quantization is None or not quantization.covers(module):
            return _dense(self, module, shape, cut, device, dtype or self._period.dtype)
        outputs, inputs = _spans(module, shape, cut, quantization)
        kind = kind_of(quantization)
        if kind not in self._codes:
            self._codes[kind] = _dummy_codes(self._period, quantization)
        period, scale = self._codes[kind]
        codes = _repeat(period, f"{module}.weight", period.new_empty(shape))[outputs, inputs]
        width = codes.shape[1]
        group = quantization.stored_group(width)
        scales = torch.full((len(codes), width // (group or width)), scale, device=device)
        zeros = None if quantization.symmetric else torch.full_like(scales, 2 ** (quantization.bits - 1))
        order = torch.arange(width - 1, -1, -1, device=device).int() if quantization.reordered else None
        return pack(kind, codes, scales, zeros, group, order)


Weights = Checkpoint | DummyWeights


def _dummy_codes(numbers: Tensor, quantization: Quantization) -> tuple[Tensor, float]:
    """Quantize the numbers, and return their codes and the one scale that they share."""
    levels = 448 if quantization.floating else 2 ** (quantization.bits - 1) - 1
    scale = 2.0 ** round(math.log2(4 * DUMMY_STD / levels))
    values = (numbers.cpu().float() / scale).clamp_(-levels, levels)
    if quantization.floating:
        return values.to(torch.float8_e4m3fn).view(torch.uint8).to(numbers.device), scale
    return values.round_().add_(levels + 1).byte().to(numbers.device), scale


def _repeat(period: Tensor, key: str, out: Tensor) -> Tensor:
    numbers = period.roll(zlib.crc32(key.encode()) % DUMMY_PERIOD)
    for piece in out.view(-1).split(DUMMY_PERIOD):
        piece.copy_(numbers[: len(piece)])
    return out


def _dense(
    weights: Weights, module: str, shape: Shape, cut: Cut, device: torch.device, dtype: torch.dtype
) -> Tensor:
    out = torch.empty([len(range(size)[span]) for size, span in zip(shape, cut)], device=device, dtype=dtype)
    weights.fill(f"{module}.weight", out, shape, cut)
    return out


def _spans(module: str, shape: Shape, cut: Cut, quantization: Quantization) -> tuple[slice, slice]:
    """Return the slices of outputs and inputs with explicit bounds. Raise if the inputs cannot be split."""
    outputs, inputs = (slice(*span.indices(size)[:2]) for size, span in zip(shape, cut))
    width = inputs.stop - inputs.start
    assert inputs.start % width == 0, "inputs are cut into equal parts"
    if width < shape[1] and (problem := quantization.shard_problem(width)):
        raise ValueError(f"{module}: {problem}")
    return outputs, inputs
