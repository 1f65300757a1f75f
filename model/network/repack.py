"""Repacking AWQ, GPTQ, FP8 and compressed-tensors modules into the one layout of kernels/packed.py."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nebulasd.kernels.packed import ALL, Packed, pack
from nebulasd.model.checkpoint.headers import SCALES
from nebulasd.model.checkpoint.quantization import Quantization

AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # which 4-bit field of an int32 word holds each of its eight outputs


def kind_of(quantization: Quantization) -> str:
    return "fp8" if quantization.floating else f"int{quantization.bits}"


@dataclass(frozen=True, kw_only=True)
class StoredModule:
    """A slice of the outputs and inputs of a quantized module whose headers have been checked."""

    name: str  # for errors
    quantization: Quantization
    read: Callable[[str, slice, slice], Tensor]  # reads rows and columns of one of the module's tensors
    outputs: slice
    inputs: slice
    group_index: Tensor | None  # each input's group (g_idx), for the whole module

    def repack(self) -> Packed:
        quantization = self.quantization
        width = self.inputs.stop - self.inputs.start
        group = quantization.stored_group(width)
        order = self._order()
        codes = self._codes()
        device = codes.device
        # Which of the checkpoint's scales applies to each output, and to each group, of the repacked matrix.
        blocks = _group_ids(self.outputs, 1, quantization.block, device)
        groups = _group_ids(self.inputs, group or width, quantization.group, device)
        scales = self._scales()[blocks][:, groups]
        zeros = self._zeros(blocks, groups)
        if order is not None:
            codes = codes.index_select(1, order)
        return pack(kind_of(quantization), codes, scales, zeros, group, order)

    def _codes(self) -> Tensor:
        """Return the quantized values, as uint8 [outputs, inputs]."""
        storage = self.quantization.storage
        if storage == "awq":
            return self._fields("qweight", self.outputs, self.inputs, along=1).T
        if storage == "gptq":
            return self._fields("qweight", self.inputs, self.outputs, along=0)
        if storage == "packed":
            return self._fields("weight_packed", self.inputs, self.outputs, along=1)
        codes = self.read("weight", self.outputs, self.inputs).view(torch.uint8)
        if not self.quantization.floating:
            return codes ^ 128
        if (codes | 128).max() == 255:  # the kernel would read it as 480
            raise ValueError(f"{self.name}.weight holds NaN")
        return codes

    def _scales(self) -> Tensor:
        """Return the scales as [all blocks, all groups]. Scales and zeros are small, and are read whole."""
        scales = self.read(SCALES[self.quantization.storage], ALL, ALL)
        return scales.T if self.quantization.storage in ("awq", "gptq") else scales

    def _zeros(self, blocks: Tensor, groups: Tensor) -> Tensor | None:
        quantization = self.quantization
        top = 2**quantization.bits - 1
        if quantization.storage in ("awq", "gptq"):
            # GPTQ v1 subtracts the offset from whole words, so a zero point of 0 borrows from its neighbour.
            # Adding it back to whole words undoes that: (2^32 - 1) / top has a 1 in every field.
            offset = quantization.zero_offset * (2**32 - 1) // top
            zeros = self._fields("qzeros", self.outputs, ALL, along=1, offset=offset).T[:, groups]
        elif quantization.symmetric:
            return None
        elif quantization.storage == "packed":
            return self._fields("weight_zero_point", self.outputs, ALL, along=0).T[:, groups]
        else:
            return self.read("weight_zero_point", ALL, ALL).view(torch.uint8)[blocks][:, groups] ^ 128
        if quantization.symmetric and (zeros != top // 2 + 1).any():
            raise ValueError(f"{self.name}.qzeros contradicts config.json's sym, or its checkpoint_format")
        return None if quantization.symmetric else zeros

    def _fields(self, part: str, packed: slice, other: slice, along: int, offset: int = 0) -> Tensor:
        """Unpack to uint8 [other, packed] a tensor whose int32 words pack values along dimension `along`."""
        per_word = 32 // self.quantization.bits
        word_span = slice(packed.start // per_word, -(-packed.stop // per_word))
        words = self.read(part, other, word_span) if along else self.read(part, word_span, other).T
        fields = (words + offset if offset else words).contiguous().view(-1).view(torch.uint8)
        if self.quantization.bits == 4:
            fields = torch.stack([fields & 15, fields >> 4], 1)
        if self.quantization.storage == "awq":
            fields = torch.stack([fields.view(-1, 8)[:, field] for field in AWQ_FIELDS], 1)
        return fields.view(len(words), -1).narrow(1, packed.start % per_word, packed.stop - packed.start)

    def _order(self) -> Tensor | None:
        """Return the permutation that sorts the inputs by group, or None if they are sorted already."""
        index, size = self.group_index, self.quantization.group
        if index is None:
            return None
        regular = _group_ids(slice(0, len(index)), 1, size, index.device)
        if torch.equal(index.long(), regular):
            return None
        if not self.quantization.reordered:
            raise ValueError(f"{self.name} has its groups out of order, but config.json has no desc_act")
        groups, order = index.long().sort(stable=True)
        if not torch.equal(groups, regular):
            raise ValueError(f"{self.name}: its g_idx does not make groups of {size} inputs")
        return order.int()


def _group_ids(span: slice, step: int, size: int | None, device: torch.device) -> Tensor:
    """Return the group of every `step`-th index in `span`, for groups of `size`. None means one group."""
    return torch.arange(span.start, span.stop, step, device=device) // (size or span.stop)
