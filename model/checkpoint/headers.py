"""The tensors in which a checkpoint stores a module, and checking them from its headers. Needs no torch."""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from nebulasd.model.checkpoint.quantization import INPUT_MULTIPLE, Quantization
from nebulasd.model.checkpoint.stored_names import separate

Shape = tuple[int, ...]
FLOATS = ("F32", "F16", "BF16")
WORDS = ("I32",)
SCALES = dict(awq="scales", gptq="scales", packed="weight_scale", plain="weight_scale")
QUANTIZED_PARTS = ("qweight", "weight_packed", *dict.fromkeys(SCALES.values()))


class Header(NamedTuple):
    shape: Shape
    dtype: str  # as safetensors spells it
    file: Path | None = None
    offset: int = 0  # of its first byte in the file
    size: int = 0  # in bytes
    fused: bool = False  # it is some of the outputs of a stored matrix

    def split(self, rows: list[int]) -> list["Header"]:
        """Into tensors of so many rows each."""
        row = self.size // self.shape[0]
        return [
            self._replace(shape=(count, *self.shape[1:]), offset=self.offset + first * row, size=count * row)
            for count, first in zip(rows, accumulate(rows, initial=0))
        ]


class Part(NamedTuple):
    """What one tensor must be."""

    shape: Shape
    dtypes: tuple[str, ...] = FLOATS


def read_headers(files: Iterable[Path]) -> dict[str, Header]:
    headers = {}
    for file in files:
        try:
            with (
                safe_open(file, "numpy"),
                file.open("rb") as raw,
            ):  # it checks the header, but tells no offsets
                size = int.from_bytes(raw.read(8), "little")
                entries = json.loads(raw.read(size))
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{file} is damaged: {error}") from None
        entries.pop("__metadata__", None)
        for key, entry in entries.items():
            begin, end = entry["data_offsets"]
            headers[key] = Header(tuple(entry["shape"]), entry["dtype"], file, 8 + size + begin, end - begin)
    return separate(headers)


def quantized_parts(quantization: Quantization, outputs: int, inputs: int) -> dict[str, Part]:
    """By their names within the module."""
    storage, per_word = quantization.storage, 32 // quantization.bits
    rows = math.ceil(outputs / (quantization.block or outputs))
    groups = math.ceil(inputs / (quantization.group or inputs))
    packed_outputs = math.ceil(outputs / per_word)
    if storage in ("awq", "gptq"):
        words = (inputs, packed_outputs) if storage == "awq" else (inputs // per_word, outputs)
        parts = dict(qweight=Part(words, WORDS), qzeros=Part((groups, packed_outputs), WORDS))
        parts["scales"] = Part((groups, outputs))
    elif storage == "packed":
        parts = dict(
            weight_packed=Part((outputs, inputs // per_word), WORDS), weight_scale=Part((rows, groups))
        )
        if not quantization.symmetric:
            parts["weight_zero_point"] = Part((packed_outputs, groups), WORDS)
    else:
        parts = dict(weight=Part((outputs, inputs), ("F8_E4M3" if quantization.floating else "I8",)))
        parts[SCALES[storage]] = Part((rows, groups))
        if not quantization.symmetric:
            parts["weight_zero_point"] = Part((rows, groups), ("I8",))
    if quantization.reordered:
        parts[group_index(quantization)] = Part((inputs,), ("I32", "I64"))
    return parts


def group_index(quantization: Quantization) -> str:
    """The part that gives each input's group."""
    return "g_idx" if quantization.storage == "gptq" else "weight_g_idx"


def check_part(name: str, headers: Mapping[str, Header], key: str, part: Part) -> None:
    if key not in headers:
        raise ValueError(f"{name} lacks the tensor {key}")
    shape, dtype, *_ = headers[key]
    if dtype not in part.dtypes:
        raise ValueError(f"{name}: {key} is {dtype}, but config.json implies {' or '.join(part.dtypes)}")
    one_number = math.prod(shape) == math.prod(part.shape) == 1  # a whole tensor's scale has any rank
    if shape != part.shape and not one_number:
        raise ValueError(f"{name}: {key} has shape {list(shape)}, but config.json implies {list(part.shape)}")


def check_matrix(
    name: str, headers: Mapping[str, Header], module: str, shape: Shape, quantization: Quantization | None
) -> bool:
    """Refuse a module whose tensors are wrong, and tell whether it is quantized."""
    found = next((part for part in QUANTIZED_PARTS if f"{module}.{part}" in headers), None)
    if found is None:
        check_part(name, headers, f"{module}.weight", Part(shape))
        return False
    if quantization is None:
        raise ValueError(f"{name} has {module}.{found}, but its config.json has no quantization_config")
    if not module.endswith(("_proj", "lm_head")):
        raise ValueError(f"{name}: {module} is quantized; only projections and lm_head may be")
    if shape[1] % INPUT_MULTIPLE:
        raise ValueError(f"{name}: {module} has {shape[1]} inputs, which is no multiple of {INPUT_MULTIPLE}")
    parts = quantized_parts(quantization, *shape)
    if (
        found == "weight_scale"
        and headers[f"{module}.{found}"].fused
        and shape[0] % (quantization.block or 1)
    ):
        raise ValueError(f"{name}: {module} shares a block of scales with the matrix that it is fused with")
    if f"{module}.{group_index(quantization)}" in headers:
        parts[group_index(quantization)] = Part((shape[1],), ("I32", "I64"))
    for key, part in parts.items():
        check_part(name, headers, f"{module}.{key}", part)
    return True


def check_headers(
    name: str, headers: Mapping[str, Header], tensors: Mapping[str, Shape], quantization: Quantization | None
) -> None:
    """`tensors` has the keys and shapes that the checkpoint would have if nothing were quantized."""
    for key, shape in tensors.items():
        if len(shape) == 2:
            check_matrix(name, headers, key.removesuffix(".weight"), shape, quantization)
        else:
            check_part(name, headers, key, Part(shape))
