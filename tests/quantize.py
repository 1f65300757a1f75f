"""Writers of each published quantized format, from its formula. test_repack.py checks all but GPTQ's."""

import json
import math
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from nebulasd.kernels.packed import BITS, pack


def _compressed(layout, **weights):
    group = dict(targets=["Linear"], weights=dict(type="int", symmetric=True) | weights)
    return dict(
        quant_method="compressed-tensors",
        format=layout,
        config_groups=dict(group_0=group),
        ignore=["lm_head"],
    )


# Each format's quantization_config.
FORMATS = {
    "fp8": dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[32, 32]),
    "fp8-tensor": dict(quant_method="fp8", activation_scheme="static"),
    "awq": dict(quant_method="awq", bits=4, group_size=32, zero_point=True, version="gemm"),
    "gptq4": dict(quant_method="gptq", bits=4, group_size=32, sym=True, desc_act=False),
    "gptq8": dict(quant_method="gptq", bits=8, group_size=-1, sym=False),
    "gptq-v2": dict(quant_method="gptq", bits=4, group_size=16, sym=False, checkpoint_format="gptq_v2"),
    "gptq-desc-act": dict(quant_method="gptq", bits=4, group_size=32, sym=False, desc_act=True),
    "packed4": _compressed("pack-quantized", num_bits=4, strategy="group", group_size=32),
    "packed4-zeros": _compressed(
        "pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False
    ),
    "packed4-actorder": _compressed(
        "pack-quantized", num_bits=4, strategy="group", group_size=32, actorder="group"
    ),
    "packed8": _compressed("pack-quantized", num_bits=8, strategy="channel"),
    "packed8-zeros": _compressed(
        "pack-quantized", num_bits=8, strategy="group", group_size=32, symmetric=False
    ),
    "int8": _compressed("int-quantized", num_bits=8, strategy="channel"),
    "int8-zeros": _compressed("int-quantized", num_bits=8, strategy="tensor", symmetric=False),
    "float-tensor": _compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "float-channel": _compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "float-block": _compressed(
        "float-quantized", num_bits=8, type="float", strategy="block", block_structure=[16, 32]
    ),
}


def _words(fields, bits, order=None):
    """Packed along the last dimension."""
    per_word = 32 // bits
    fields = torch.nn.functional.pad(fields.long(), (0, -fields.shape[1] % per_word))
    shifts = bits * torch.tensor(order or range(per_word))
    return (fields.unflatten(1, (-1, per_word)) << shifts).sum(2).int()


def _scheme(config):
    """Bits, whether FP8, whether symmetric, the outputs and inputs of a scale (-1: all), and desc_act."""
    if config["quant_method"] == "fp8":
        return 8, True, True, *config.get("weight_block_size", (-1, -1)), False
    if config["quant_method"] in ("awq", "gptq"):
        return (
            config["bits"],
            False,
            config.get("sym", False),
            1,
            config["group_size"],
            config.get("desc_act"),
        )
    weights = config["config_groups"]["group_0"]["weights"]
    shares = dict(tensor=(-1, -1), channel=(1, -1), group=(1, weights.get("group_size")))
    block = weights.get("block_structure") or shares[weights["strategy"]]
    return (
        weights["num_bits"],
        weights["type"] == "float",
        weights["symmetric"],
        *block,
        weights.get("actorder"),
    )


def quantize_matrix(weight, config):
    """A module's tensors by their names within it, and the float32 weight that they stand for."""
    bits, floating, symmetric, block, group, shuffled = _scheme(config)
    outputs, inputs = weight.shape
    random = torch.Generator().manual_seed(inputs)  # modules that share inputs share their order, as in GPTQ
    rows = torch.arange(outputs) // (block if block > 0 else outputs)
    groups = torch.arange(inputs) // (group if group > 0 else inputs)
    if shuffled:
        groups = groups[torch.randperm(inputs, generator=random)]
    grid = int(rows.max()) + 1, int(groups.max()) + 1
    cell = rows[:, None] * grid[1] + groups
    largest = torch.zeros(math.prod(grid)).scatter_reduce(
        0, cell.flatten(), weight.abs().flatten().float(), "amax"
    )
    middle = 2 ** (bits - 1)
    scales = (largest.clamp(min=1e-3) / (448 if floating else middle - 1)).view(grid)
    scales = scales.half() if config["quant_method"] in ("awq", "gptq") else scales
    zeros = torch.full(grid, middle) + (0 if symmetric else torch.randint(-2, 3, grid, generator=random))
    if not symmetric and config["quant_method"] == "gptq":
        zeros[::3] = 0
    scale, zero = scales.flatten()[cell].float(), zeros.flatten()[cell]
    if floating:
        codes = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        dense = codes.float() * scale
    else:
        codes = ((weight / scale).round().long() + zero).clamp(0, 2 * middle - 1)
        dense = (codes - zero) * scale
    parts = _store(config, codes, scales, None if floating else zeros, groups.int())
    return {name: part.contiguous() for name, part in parts.items()}, dense


def _store(config, codes, scales, zeros, groups):
    bits, floating, symmetric, block, _, shuffled = _scheme(config)
    if config["quant_method"] == "fp8":
        scale = dict(weight_scale=scales[0, 0]) if block < 0 else dict(weight_scale_inv=scales)
        return dict(weight=codes, **scale)
    if config["quant_method"] == "awq":
        order = [0, 4, 1, 5, 2, 6, 3, 7]
        return dict(qweight=_words(codes.T, 4, order), qzeros=_words(zeros.T, 4, order), scales=scales.T)
    if config["quant_method"] == "gptq":
        offset = {4: 0x11111111, 8: 0x01010101}[bits] * (config.get("checkpoint_format") != "gptq_v2")
        return dict(
            qweight=_words(codes, bits).T,
            qzeros=_words(zeros.T, bits) - offset,
            scales=scales.T,
            g_idx=groups,
        )
    parts = dict(weight_scale=scales.flatten() if block < 0 else scales)
    if config["format"] == "pack-quantized":
        parts |= dict(weight_packed=_words(codes, bits), weight_shape=torch.tensor(codes.shape))
        parts |= {} if symmetric else dict(weight_zero_point=_words(zeros.T, bits).T)
        return parts | (dict(weight_g_idx=groups) if shuffled else {})
    if not symmetric:
        parts["weight_zero_point"] = (zeros - 128).to(torch.int8).view_as(parts["weight_scale"])
    return parts | dict(weight=codes if floating else (codes - 128).to(torch.int8))


def quantize_checkpoint(folder, out, form, chosen=lambda module: module.endswith("_proj")):
    """Two copies of a one-file checkpoint under `out`: in a form of FORMATS, and with those weights dense."""
    quantized, dense = {}, load_file(Path(folder, "model.safetensors"))
    for key, weight in dense.items():
        module = key.removesuffix(".weight")
        if module != key and chosen(module):
            parts, dense[key] = quantize_matrix(weight, FORMATS[form])
            quantized |= {f"{module}.{name}": part for name, part in parts.items()}
        else:
            quantized[key] = weight
    folders = Path(out, form), Path(out, f"{form}-dense")
    for copy, tensors in zip(folders, (quantized, dense)):
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("model.safetensors"))
        save_file(tensors, copy / "model.safetensors", metadata=dict(format="pt"))
    config = json.loads((folders[0] / "config.json").read_text())
    (folders[0] / "config.json").write_text(json.dumps(config | dict(quantization_config=FORMATS[form])))
    return str(folders[0]), str(folders[1])


# A held matrix's kind, its group, and whether it has zero points.
GRIDDED = [("int4", 128, "grids"), ("int4", 32, "grids"), ("int4", 16, "grids")]  # as quantized at load
LAYOUTS = [
    ("int4", 32, True),
    ("int4", 128, False),
    ("int4", 16, False),
    ("int4", 0, True),
    ("int8", 0, False),
    ("int8", 256, True),
    ("fp8", 32, False),
    ("fp8", 0, False),
]


def random_packed(kind, group, zeros, outputs, inputs, device="cpu"):
    """Any code but NaN, and scales that every dtype holds exactly."""
    top, groups = 2 ** BITS[kind], inputs // (group or inputs)
    codes = torch.randint(top, (outputs, inputs), dtype=torch.uint8)
    if kind == "fp8":
        codes[codes & 127 == 127] = 0
    scales = torch.randint(128, 256, (outputs, groups)) * 2.0 ** (-15 if kind == "int4" else -19)
    if zeros == "grids":
        steps = torch.randint(1, 18, (outputs, inputs // min(group, 32)))
        grids = steps | (torch.rand(steps.shape) * (256 - 15 * steps)).long() << 8
        return pack(kind, codes.to(device), scales.to(device) / 16, None, group, grids=grids.to(device))
    points = torch.randint(top, scales.shape).to(device) if zeros else None
    return pack(kind, codes.to(device), scales.to(device), points, group)


def int8_rows(x, span):
    """What a CPU's integer matmul makes of its inputs: each `span` of a row has a scale of its own."""
    spans = torch.nn.functional.pad(x, (0, -x.shape[-1] % span)).unflatten(-1, (-1, span))
    peaks = spans.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return ((spans * (torch.full_like(peaks, 127) / peaks)).round() * (peaks / 127)).flatten(-2)[
        ..., : x.shape[-1]
    ]
