import re

import pytest
import torch
from safetensors.torch import save_file

from nebulasd.kernels.packed import ALL, dequantize
from nebulasd.model.checkpoint.quantization import parse_quantization
from nebulasd.model.network.weights import Checkpoint, DummyWeights
from tests.quantize import FORMATS, quantize_matrix

CPU = torch.device("cpu")
MODULE, SHAPE = "model.layers.0.mlp.up_proj", (72, 160)


def scheme(form):
    return parse_quantization(dict(quantization_config=FORMATS[form]))


def saved(folder, parts):
    (folder / "config.json").write_text("{}")
    save_file({f"{MODULE}.{name}": part for name, part in parts.items()}, folder / "model.safetensors")
    return Checkpoint(str(folder))


def read(weights, form, cut=(ALL, ALL), shape=SHAPE):
    return weights.matrix(MODULE, shape, cut, quantization=scheme(form), device=CPU, dtype=torch.float32)


def in_order(matrix):
    return dequantize(matrix) if matrix.order is None else dequantize(matrix)[:, matrix.order.argsort()]


@pytest.fixture
def weight():
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("form", FORMATS)
def test_every_slice_is_repacked_without_loss_into_the_predicted_bytes(form, weight, tmp_path):
    parts, dense = quantize_matrix(weight, FORMATS[form])
    dummy = DummyWeights(CPU)
    cuts = [(ALL, ALL), (slice(36, 72), ALL), (slice(3, 4), ALL)]
    if not scheme(form).reordered:  # 80 splits a group
        cuts += [(ALL, slice(80, 160)), (slice(18, 36), slice(32, 64))]
    for weights, whole in (saved(tmp_path, parts), dense), (dummy, in_order(read(dummy, form))):
        for cut in cuts:
            matrix = read(weights, form, cut)
            assert torch.equal(in_order(matrix), whole[cut])
            assert matrix.nbytes == scheme(form).matrix_bytes(*whole[cut].shape)


def decompressed(parts, form):
    """Dequantize with compressed-tensors, which knows its own layouts."""
    from compressed_tensors.compressors import NaiveQuantizationCompressor, PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme

    compressor = PackedQuantizationCompressor if "weight_packed" in parts else NaiveQuantizationCompressor
    library_scheme = QuantizationScheme(**FORMATS[form]["config_groups"]["group_0"])
    parts = parts | dict(weight_scale=parts["weight_scale"].float())
    return compressor.decompress(parts, library_scheme)["weight"]


@pytest.mark.parametrize("form", [form for form in FORMATS if not re.search("gptq|actorder|fp8-", form)])
def test_compressed_tensors_reads_the_same_weights(form, tmp_path):
    convert = pytest.importorskip("compressed_tensors.entrypoints.convert")
    parts, _ = quantize_matrix(
        torch.randn(64, 160, generator=torch.Generator().manual_seed(0)), FORMATS[form]
    )
    ours = in_order(read(saved(tmp_path, parts), form, shape=(64, 160)))
    named = {f"{MODULE}.{name}": part for name, part in parts.items()}
    if form == "fp8":
        converter = convert.FP8BlockDequantizer(
            targets=[MODULE], weight_block_size=(32, 32), dtype=torch.float32
        )
        theirs = converter.process(named)[f"{MODULE}.weight"]
    elif form == "awq":
        packed = convert.AutoAWQConverter(group_size=32).process(named)
        theirs = decompressed({key.rpartition(".")[2]: part for key, part in packed.items()}, "packed4-zeros")
    else:
        theirs = decompressed(parts, form)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("form", "more"),
    [
        ("awq", dict(data_type="int", sym=True, zero_point=False, provider="auto-round")),
        ("awq", dict(version="GEMM", backend="autoawq", do_fuse=False, modules_to_not_convert=None)),
        ("gptq4", dict(data_type="int", lm_head=False, damp_percent=0.01, meta=dict(quantizer=["any"]))),
        ("fp8", dict(bits=8, data_type="fp", sym=True, group_size=[32, 32], act_bits=8, act_dynamic=True)),
        ("fp8", dict(expert_dtype="fp8", dequantize=False, scale_fmt="float")),
        ("gptq4", dict(act_group_aware=True, method="gptq", pack_impl="cpu")),
        ("awq", dict(checkpoint_format="gemm", pack_dtype="int32", method="awq", lm_head=False)),
    ],
)
def test_what_a_quantizer_adds_to_the_config_changes_nothing(form, more):
    assert parse_quantization(dict(quantization_config=FORMATS[form] | more)) == scheme(form)


def weights_of(form, **changes):
    group = FORMATS[form]["config_groups"]["group_0"]
    return group | dict(weights=group["weights"] | changes)


@pytest.mark.parametrize(
    ("form", "change", "cause"),
    [
        ("awq", dict(version="gemv"), "version 'gemv'"),
        ("awq", dict(bits=8), "bits 8"),
        ("awq", dict(group_size=24), "group_size 24"),
        ("awq", dict(data_type="mx_fp"), "data_type 'mx_fp'"),
        ("gptq4", dict(bits=3), "bits 3"),
        ("gptq4", dict(checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        ("gptq4", dict(dynamic={"+:.*mlp.*": dict(bits=8)}), "dynamic is not supported"),
        ("fp8", dict(fmt="e5m2"), "fmt 'e5m2'"),
        ("fp8", dict(weight_block_size=128), "weight_block_size"),
        ("awq", dict(checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        ("awq", dict(method="exl3"), "method 'exl3'"),
        ("fp8", dict(bits=4), "bits 4"),
        ("packed4", dict(format="nvfp4-pack-quantized"), "format 'nvfp4"),
        ("packed4", dict(kv_cache_scheme=dict(num_bits=8)), "kv_cache_scheme"),
        ("packed4", dict(sparsity_config=dict(format="sparse-24-bitmask")), "sparsity_config"),
        ("packed4", dict(transform_config=dict(config_groups=dict(u={}))), "transform_config"),
        ("packed4", dict(ignore=["re:("]), "ignore: .* is no pattern"),
        (
            "packed4",
            dict(config_groups=dict(a=weights_of("packed4", type="float"))),
            "a.weights.type 'float'",
        ),
        ("packed4", dict(config_groups=dict(a=weights_of("packed4"), b=weights_of("packed8"))), "one scheme"),
    ],
)
def test_any_other_config_is_refused_by_name(form, change, cause):
    with pytest.raises(ValueError, match=f"^quantization_config.*{cause}"):
        parse_quantization(dict(quantization_config=FORMATS[form] | change))


@pytest.mark.parametrize(
    ("form", "part", "value", "cause"),
    [
        ("fp8", "weight", torch.nan, "holds NaN"),
        ("gptq4", "qzeros", 0, "contradicts"),
        ("gptq4", "g_idx", 0, "no desc_act"),
        ("gptq-desc-act", "g_idx", 0, "does not make groups"),
    ],
)
def test_values_that_contradict_the_config_are_refused(form, part, value, cause, weight, tmp_path):
    parts, _ = quantize_matrix(weight, FORMATS[form])
    parts[part] = torch.full(parts[part].shape, value).to(parts[part].dtype)
    with pytest.raises(ValueError, match=cause):
        read(saved(tmp_path, parts), form)


@pytest.mark.parametrize("form", [None, "fp8"])
def test_fused_experts_are_read_as_separate_ones(form, tmp_path):
    stored, expected, generator = {}, {}, torch.Generator().manual_seed(0)
    for fused, names in ("gate_up", ["gate", "up"]), ("down", ["down"]):
        weights = torch.randn(3, 64 * len(names), 96, generator=generator)
        experts = [
            quantize_matrix(each, FORMATS[form]) if form else (dict(weight=each), each) for each in weights
        ]
        for part in experts[0][0]:
            stored[f"m.experts.{fused}_proj{part[6:]}"] = torch.stack([parts[part] for parts, _ in experts])
        for index, (_, dense) in enumerate(experts):
            expected |= {f"m.experts.{index}.{name}_proj": half for name, half in zip(names, dense.split(64))}
    (tmp_path / "config.json").write_text("{}")
    save_file(stored, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(str(tmp_path))
    for module, dense in expected.items():
        matrix = checkpoint.matrix(
            module, (64, 96), quantization=form and scheme(form), device=CPU, dtype=torch.float32
        )
        assert torch.equal(in_order(matrix) if form else matrix, dense)
