"""Parsing a checkpoint's `quantization_config`, and the schemes for quantizing at load."""

import functools
import math
import re
from dataclasses import dataclass
from reprlib import repr as brief
from typing import Any

from nebulasd import checks

PREFIX = "quantization_config"
INPUT_MULTIPLE = 16  # must divide a quantized matrix's inputs, its group size, and each rank's inputs
ROW_MULTIPLE = 64  # a packed row is padded to a multiple of this many inputs, as in kernels/packed.py
GRID = 32  # inputs that share a step and an offset, as in kernels/packed.py
MAX_GROUP = 2**24
LM_HEAD = "lm_head"
ANY_PARENT = r"(?:.*\.)?"

# Keys that tell how the weights were made, or how another engine should run them or quantize activations.
IGNORED_KEYS = frozenset(
    """act_bits act_data_type act_dynamic act_group_size act_sym amp autoround_version backend batch_size
    block_name_to_quantize cache_block_outputs damp_auto_increment damp_percent dataset do_fuse
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input exllama_config fuse_max_seq_len
    global_compression_ratio gradient_accumulate_steps iters low_gpu_mem_usage lr max_input_length meta
    minmax_lr model_file_base_name model_name_or_path model_seqlen module_name_preceding_first_block
    modules_in_block_to_quantize modules_to_fuse mse nsamples observer observer_kwargs pad_token_id provider
    quant_method scale_dtype scale_fmt seqlen static_groups to_quant_block_names tokenizer true_sequential
    use_cuda_fp16 use_exllama version zp_dtype
    act_group_aware auto_forward_data_parallel dequantize expert_dtype fallback foem gc_mode gptaq gptaq_alpha
    hessian mock_quantization modules_to_convert offload_to_disk offload_to_disk_path pack_impl
    quant_block_list static_attention_granularity static_kv_granularity supported_types v2 v2_alpha
    vram_strategy""".split()  # noqa: SIM905
)


@dataclass(frozen=True, kw_only=True)
class Quantization:
    storage: str  # the tensors' names and packing: awq, gptq, packed (compressed-tensors) or plain (bytes)
    bits: int
    floating: bool = False  # FP8 e4m3, and not integers
    symmetric: bool = True
    group: int | None = None  # inputs that share a scale; None is all
    block: int | None = 1  # outputs that share a scale; None is all
    zero_offset: int = 0  # GPTQ's v1 format subtracts this from every zero point in a packed word
    reordered: bool = False  # a group's inputs are not contiguous (desc_act)
    calibrated: bool = False  # at load, errors are weighted by the size of activations on a calibration text
    gridded: bool = False  # each 32 inputs also have a step and an offset, as in kernels/packed.py
    targets: tuple[str, ...] = (r".*_proj$",)  # patterns of the modules that the config says are quantized
    ignored: tuple[str, ...] = ()

    def covers(self, module: str) -> bool:
        """Whether the config says that `module` is quantized.

        This serves memory estimates and dummy weights. In a real checkpoint, the stored tensors decide.
        """
        return _matches(self.targets, module) and not _matches(self.ignored, module)

    def shard_problem(self, inputs: int) -> str | None:
        """Return why a matrix cannot be sharded into parts of `inputs` inputs each, or None if it can."""
        if self.reordered:
            return "desc_act (actorder) scatters each group over all inputs, so the inputs cannot be cut"
        if inputs % INPUT_MULTIPLE:
            return f"quantized inputs are cut in multiples of {INPUT_MULTIPLE}, which {inputs} is not"
        return None

    def stored_group(self, inputs: int) -> int:
        """Return the group size in memory for a matrix of `inputs` inputs, or 0 for one group in each row.

        It is a power of two that divides both `group` and `inputs`, so that sharding splits no group.
        """
        return math.gcd(self.group, inputs, MAX_GROUP) if self.group and inputs % INPUT_MULTIPLE == 0 else 0

    def matrix_bytes(self, outputs: int, inputs: int, *, on_cpu: bool = False) -> int:
        """Return the bytes that a quantized matrix, or a rank's part of one, takes in memory."""
        groups = inputs // (self.stored_group(inputs) or inputs)
        words = math.ceil(inputs / ROW_MULTIPLE) * ROW_MULTIPLE * self.bits // 32
        zeros = 0 if self.symmetric else groups
        grids = max(inputs // GRID, groups) if self.gridded else 0
        row_bytes = 4 * (words + groups + zeros) + grids * (2 if on_cpu else 4)
        return outputs * row_bytes + (4 * inputs if self.reordered else 0)


# The schemes to which dense matrices may be quantized as they load.
LOAD_QUANTIZATIONS = {
    "int8": Quantization(storage="plain", bits=8, group=128, calibrated=True),
    "int4": Quantization(storage="plain", bits=4, group=128, calibrated=True, gridded=True),
}
INT8_DRAFT = Quantization(storage="plain", bits=8)  # with a scale for each output


def is_projection(module: str) -> bool:
    """Whether a module is one of the matmuls that may be quantized."""
    return module == LM_HEAD or "_proj" in module.rpartition(".")[2]


def quantization_of(module: str, load_quantization: Quantization) -> Quantization:
    """Return the scheme to which `module` is quantized at load.

    lm_head keeps 8 bits: it is a small part of the weights, and its errors reach the logits undamped.
    """
    return (
        LOAD_QUANTIZATIONS["int8"] if module == LM_HEAD and load_quantization.bits < 8 else load_quantization
    )


def _matches(patterns: tuple[str, ...], module: str) -> bool:
    return any(pattern.match(module) for pattern in _compile(patterns))


@functools.cache
def _compile(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    """Compile the patterns, merging all plain names into one.

    That is for speed: a config may name every router, and a model has thousands of experts to match.
    """
    names = [pattern.removeprefix(ANY_PARENT) for pattern in patterns if pattern.startswith(ANY_PARENT)]
    others = [pattern for pattern in patterns if not pattern.startswith(ANY_PARENT)]
    if names:
        others.append(f"{ANY_PARENT}({'|'.join(names)})")
    return [re.compile(pattern) for pattern in others]


class _Section:
    """Reads one JSON object of the config. `finish` refuses any key that is set but was never read."""

    def __init__(self, name: str, raw: Any) -> None:
        self.name = name
        self._unread = dict(checks.mapping(name, raw))

    def take(self, key: str, default: Any = None) -> Any:
        value = self._unread.pop(key, None)
        return default if value is None else value

    def has(self, key: str) -> bool:
        return self._unread.get(key) is not None

    def choose(self, key: str, *choices: Any, default: Any = None) -> Any:
        value = self.take(key, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            supported = ", ".join(repr(choice) for choice in choices)
            raise ValueError(f"{self.name}.{key} {brief(value)} is not supported; it may be {supported}")
        return value

    def switch(self, key: str, default: bool) -> bool:
        return checks.boolean(f"{self.name}.{key}", self.take(key, default))

    def group(self, key: str, value: Any) -> int | None:
        size = checks.integer(f"{self.name}.{key}", value, -1, MAX_GROUP)
        if size != -1 and (size == 0 or size % INPUT_MULTIPLE):
            raise ValueError(
                f"{self.name}.{key} {size} is not supported; it may be -1 or a multiple of {INPUT_MULTIPLE}"
            )
        return None if size == -1 else size

    def block(self, key: str) -> tuple[int, int | None]:
        """Return how many outputs and how many inputs share a scale."""
        sizes = self.take(key)
        if not isinstance(sizes, list) or len(sizes) != 2:
            raise ValueError(f"{self.name}.{key} must be a block's two sizes, not {brief(sizes)}")
        return checks.integer(f"{self.name}.{key}", sizes[0], 1, MAX_GROUP), self.group(key, sizes[1])

    def modules(self, key: str) -> tuple[str, ...]:
        """Return a list of modules as regular expressions. A plain name matches whole parts of a path."""
        patterns = []
        for name in checks.items(f"{self.name}.{key}", self.take(key, [])):
            if checks.text(f"{self.name}.{key}", name) == "Linear":
                patterns.append(rf".*_proj$|{LM_HEAD}$")
            else:
                patterns.append(
                    name[3:] if name.startswith("re:") else rf"{ANY_PARENT}{re.escape(name)}(\.|$)"
                )
            try:
                re.compile(patterns[-1])
            except re.error as error:
                raise ValueError(f"{self.name}.{key}: {brief(name)} is no pattern: {error}") from None
        return tuple(patterns)

    def finish(self) -> None:
        for key, value in self._unread.items():
            if value and key not in IGNORED_KEYS:
                raise ValueError(f"{self.name}.{key} is not supported, and is set to {brief(value)}")


def _parse_fp8(section: _Section) -> Quantization:
    section.choose("fmt", "e4m3", default="e4m3")
    # Either scheme will do, since we never quantize activations to FP8.
    section.choose("activation_scheme", "dynamic", "static", default="dynamic")
    block, group = section.block("weight_block_size") if section.has("weight_block_size") else (None, None)
    # AutoRound repeats the format under keys of its own, which must agree.
    repeated = dict(bits=8, data_type="fp", sym=True, group_size=[block, group] if block else 0)
    for key, value in repeated.items():
        section.choose(key, value, default=value)
    ignored = section.modules("modules_to_not_convert") + section.modules("ignored_layers")
    return Quantization(storage="plain", bits=8, floating=True, group=group, block=block, ignored=ignored)


def _parse_awq(section: _Section) -> Quantization:
    section.choose("version", "gemm", default="gemm")
    section.choose("format", "gemm", default="gemm")
    section.choose("checkpoint_format", "gemm", default="gemm")
    section.choose("pack_dtype", "int32", default="int32")
    section.choose("data_type", "int", default="int")
    section.switch("zero_point", True)  # the file holds zero points either way
    section.switch("sym", False)
    return Quantization(
        storage="awq",
        bits=section.choose("bits", 4, default=4),
        symmetric=False,
        group=section.group("group_size", section.take("group_size", 128)),
        targets=(r".*_proj$", LM_HEAD) if section.switch("lm_head", False) else (r".*_proj$",),
        ignored=section.modules("modules_to_not_convert"),
    )


def _parse_gptq(section: _Section) -> Quantization:
    formats = "gptq", "gptq_v2"
    default = section.choose("format", *formats, default="gptq")
    section.choose("pack_dtype", "int32", default="int32")
    section.choose("data_type", "int", default="int")
    group = section.group("group_size", section.take("group_size", 128))
    in_order = section.switch("static_groups", False) or group is None
    return Quantization(
        storage="gptq",
        bits=section.choose("bits", 4, 8),
        symmetric=section.switch("sym", True),
        group=group,
        zero_offset=int(section.choose("checkpoint_format", *formats, default=default) == "gptq"),
        reordered=section.switch("desc_act", False) and not in_order,
        targets=(r".*_proj$", LM_HEAD) if section.switch("lm_head", False) else (r".*_proj$",),
    )


def _parse_compressed(section: _Section) -> Quantization:
    section.choose("quantization_status", "compressed", "frozen", default="compressed")
    sparsity = checks.mapping(f"{PREFIX}.sparsity_config", section.take("sparsity_config", {}))
    if sparsity.get("format", "dense") != "dense":  # dense only notes that many weights are zero
        raise ValueError(f"{PREFIX}.sparsity_config {brief(sparsity['format'])} is not supported")
    layout = section.choose("format", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
    schemes = []
    targets: tuple[str, ...] = ()
    for name, raw in checks.mapping(f"{PREFIX}.config_groups", section.take("config_groups")).items():
        group = _Section(f"{PREFIX}.config_groups.{name}", raw)
        group.choose("format", layout, default=layout)
        group.take("input_activations")  # ignored: a config cannot make us quantize activations
        targets += group.modules("targets")
        schemes.append(_parse_scheme(_Section(f"{group.name}.weights", group.take("weights")), layout))
        group.finish()
    if not schemes or any(scheme != schemes[0] for scheme in schemes):
        raise ValueError(f"{PREFIX}.config_groups must give all quantized weights one scheme")
    targets = tuple(dict.fromkeys(targets))  # AutoRound names every module in every group
    return Quantization(**schemes[0], targets=targets, ignored=section.modules("ignore"))


def _parse_scheme(weights: _Section, layout: str) -> dict[str, Any]:
    packed = layout == "pack-quantized"
    floating = weights.choose("type", *(["int"] if packed else ["int", "float"]), default="int") == "float"
    strategy = weights.choose("strategy", "tensor", "channel", "group", "block")
    group_size = weights.take("group_size")
    block: int | None = None if strategy == "tensor" else 1
    group = weights.group("group_size", group_size) if strategy == "group" else None
    if strategy == "block":
        block, group = weights.block("block_structure")
    order = weights.choose("actorder", False, "weight", "static", True, "group", "dynamic", default=False)
    may_have_zeros = not floating and (block == 1 or not packed)
    scheme = dict(
        storage="packed" if packed else "plain",
        bits=weights.choose("num_bits", *([4, 8] if packed else [8])),
        floating=floating,
        symmetric=weights.choose("symmetric", *([True, False] if may_have_zeros else [True]), default=True),
        group=group,
        block=block,
        reordered=order in (True, "group", "dynamic") and group is not None,
    )
    weights.finish()
    return scheme


PARSERS = {"fp8": _parse_fp8, "awq": _parse_awq, "gptq": _parse_gptq, "compressed-tensors": _parse_compressed}


def parse_quantization(raw: dict[str, Any]) -> Quantization | None:
    """Return the quantization that a whole config.json describes, or None if the model is dense."""
    if not raw.get(PREFIX):
        return None
    section = _Section(PREFIX, raw[PREFIX])
    method = section.choose("quant_method", *PARSERS)
    section.choose("method", method, default=method)
    quantization = PARSERS[method](section)
    section.finish()
    return quantization
