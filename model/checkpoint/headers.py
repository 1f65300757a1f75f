"""Reading safetensors headers, and checking them against the tensors that a config implies."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from nebulasd.model.checkpoint.quantization import INPUT_MULTIPLE, Quantization, is_projection
from nebulasd.model.checkpoint.stored_names import separate

Shape = tuple[int, ...]
FLOATS = ("F32", "F16", "BF16")
INT32 = ("I32",)
MAX_LINES = 100  # of an error message
SCALES = dict(awq="scales", gptq="scales", packed="weight_scale", plain="weight_scale")
QUANTIZED_PARTS = ("qweight", "weight_packed", *dict.fromkeys(SCALES.values()))


class Header(NamedTuple):
    shape: Shape
    dtype: str  # as safetensors spells it
    file: Path | None = None
    offset: int = 0  # of its first byte in the file
    size: int = 0  # in bytes
    fused: bool = False  # whether this is the gate or up half of a stored gate_up tensor

    def split(self, rows: list[int]) -> list["Header"]:
        """Split the tensor along its first dimension, into tensors with these numbers of rows."""
        row = self.size // self.shape[0]
        return [
            self._replace(shape=(count, *self.shape[1:]), offset=self.offset + first * row, size=count * row)
            for count, first in zip(rows, accumulate(rows, initial=0))
        ]


class Part(NamedTuple):
    """The shape that one of a module's tensors must have, and the dtypes that it may have."""

    shape: Shape
    dtypes: tuple[str, ...] = FLOATS


def read_headers(files: Iterable[Path]) -> dict[str, Header]:
    headers = {}
    for file in files:
        try:
            # safe_open validates the header, but does not expose the tensors' offsets.
            with safe_open(file, "numpy"), file.open("rb") as raw:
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
    """Return the tensors that store a quantized matrix, by their names within its module."""
    storage = quantization.storage
    per_word = 32 // quantization.bits
    rows = math.ceil(outputs / (quantization.block or outputs))
    groups = math.ceil(inputs / (quantization.group or inputs))
    packed_outputs = math.ceil(outputs / per_word)
    if storage in ("awq", "gptq"):
        words = (inputs, packed_outputs) if storage == "awq" else (inputs // per_word, outputs)
        parts = dict(qweight=Part(words, INT32), qzeros=Part((groups, packed_outputs), INT32))
        parts["scales"] = Part((groups, outputs))
    elif storage == "packed":
        parts = dict(
            weight_packed=Part((outputs, inputs // per_word), INT32), weight_scale=Part((rows, groups))
        )
        if not quantization.symmetric:
            parts["weight_zero_point"] = Part((packed_outputs, groups), INT32)
    else:
        parts = dict(weight=Part((outputs, inputs), ("F8_E4M3" if quantization.floating else "I8",)))
        parts[SCALES[storage]] = Part((rows, groups))
        if not quantization.symmetric:
            parts["weight_zero_point"] = Part((rows, groups), ("I8",))
    if quantization.reordered:
        parts[group_index(quantization)] = Part((inputs,), ("I32", "I64"))
    return parts


def group_index(quantization: Quantization) -> str:
    """Return the name of the tensor that gives each input's group."""
    return "g_idx" if quantization.storage == "gptq" else "weight_g_idx"


def part_faults(headers: Mapping[str, Header], key: str, part: Part) -> Iterator[str]:
    if key not in headers:
        yield f"it lacks the tensor {key}, of shape {list(part.shape)}"
        return
    shape, dtype, *_ = headers[key]
    if dtype not in part.dtypes:
        yield f"{key} is {dtype}, but config.json implies {' or '.join(part.dtypes)}"
    one_number = math.prod(shape) == math.prod(part.shape) == 1  # a per-tensor scale may have any rank
    if shape != part.shape and not one_number:
        yield f"{key} has shape {list(shape)}, but config.json implies {list(part.shape)}"


def quantized_part(headers: Mapping[str, Header], module: str) -> str | None:
    """Return the name of a tensor that shows that the module is stored quantized, or None if it is dense."""
    return next((part for part in QUANTIZED_PARTS if f"{module}.{part}" in headers), None)


def matrix_faults(
    headers: Mapping[str, Header], module: str, shape: Shape, quantization: Quantization | None
) -> Iterator[str]:
    if (found := quantized_part(headers, module)) is None:
        yield from part_faults(headers, f"{module}.weight", Part(shape))
    elif quantization is None:
        yield f"it has {module}.{found}, but its config.json has no quantization_config"
    elif not is_projection(module):
        yield f"{module} is quantized; only projections and lm_head may be"
    elif shape[1] % INPUT_MULTIPLE:
        yield f"{module} has {shape[1]} inputs, which is no multiple of {INPUT_MULTIPLE}"
    elif (
        found == "weight_scale"
        and headers[f"{module}.{found}"].fused
        and shape[0] % (quantization.block or 1)
    ):
        yield f"{module} shares a block of scales with the matrix that it is fused with"
    else:
        parts = quantized_parts(quantization, *shape)
        if f"{module}.{group_index(quantization)}" in headers:
            parts[group_index(quantization)] = Part((shape[1],), ("I32", "I64"))
        for key, part in parts.items():
            yield from part_faults(headers, f"{module}.{key}", part)


def surplus_faults(keys: Iterable[str]) -> list[str]:
    return [f"it has the tensor {key}, which its config.json does not imply" for key in keys]


def check_headers(
    name: str,
    headers: Mapping[str, Header],
    tensors: Mapping[str, Shape],
    quantization: Quantization | None,
    spare: Iterable[str] = (),
) -> None:
    """Raise if the checkpoint lacks a tensor, or has one of the wrong shape or dtype.

    `tensors` has the keys and shapes that the checkpoint would have if nothing were quantized, and `spare`
    has keys that it may have too. As in transformers, surplus tensors do no harm. They are listed beside any
    fault, since they may be the missing ones under other names.
    """
    faults: list[str] = []
    for key, shape in tensors.items():
        if len(shape) == 2:
            faults += matrix_faults(headers, key.removesuffix(".weight"), shape, quantization)
        else:
            faults += part_faults(headers, key, Part(shape))
    if faults:
        modules = {key.rpartition(".")[0] for key in (*tensors, *spare)}
        refuse(name, faults + surplus_faults(key for key in headers if key.rpartition(".")[0] not in modules))


def refuse(name: str, faults: Iterable[str]) -> None:
    """Raise one error for all faults, if any. Faults that differ only in a layer's number share a line."""
    alike: dict[str, list[str]] = {}
    for fault in faults:
        alike.setdefault(re.sub(r"\.\d+\.", ".N.", fault), []).append(fault)
    lines = [_one_line(pattern, similar) for pattern, similar in alike.items()]
    lines = [line if line.isprintable() else ascii(line) for line in lines]
    if len(lines) > MAX_LINES:
        lines[MAX_LINES:] = [f"and {len(lines) - MAX_LINES} more"]
    if lines:
        raise ValueError(
            f"{name}: {lines[0]}" if len(lines) == 1 else "\n  ".join([f"{name} does not fit:", *lines])
        )


def _one_line(pattern: str, faults: list[str]) -> str:
    if len(faults) == 1:
        return faults[0]
    numbers = ["/".join(re.findall(r"\.(\d+)(?=\.)", fault)) for fault in faults]
    listed = numbers if len(numbers) <= MAX_LINES else [*numbers[:8], f"and {len(numbers) - 8} more"]
    return f"{pattern}, for N = {', '.join(listed)}"
