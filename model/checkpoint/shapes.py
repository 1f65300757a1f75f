"""The config.json of the checkpoints that `--load-format dummy` knows without any file."""

from typing import Any


def _qwen3(hidden: int, mlp: int, layers: int, heads: int, tied: bool = False) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": tied,
        "rope_theta": 1e6,
        "dtype": "bfloat16",
        "eos_token_id": [151645, 151643],
    }


QWEN3_SHAPES = {
    "Qwen/Qwen3-0.6B": _qwen3(1024, 3072, 28, 16, tied=True),
    "Qwen/Qwen3-1.7B": _qwen3(2048, 6144, 28, 16, tied=True),
    "Qwen/Qwen3-4B": _qwen3(2560, 9728, 36, 32, tied=True),
    "Qwen/Qwen3-8B": _qwen3(4096, 12288, 36, 32),
    "Qwen/Qwen3-14B": _qwen3(5120, 17408, 40, 40),
    "Qwen/Qwen3-32B": _qwen3(5120, 25600, 64, 64),
}
MOE_SHAPES = {
    "Qwen/Qwen3-30B-A3B": _qwen3(2048, 6144, 48, 32)
    | dict(model_type="qwen3_moe", num_key_value_heads=4, head_dim=128, norm_topk_prob=True)
    | dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
}


def _qwen3_5(
    hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, value_heads: int
) -> dict[str, Any]:
    return _qwen3(hidden, mlp, layers, heads, tied=hidden < 4096) | {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "num_key_value_heads": kv_heads,
        "linear_num_value_heads": value_heads,
        "max_position_embeddings": 262144,
        "rope_theta": 1e7,
        "eos_token_id": [248046, 248044],
    }


HYBRID_SHAPES = {
    "Qwen/Qwen3.5-0.8B": _qwen3_5(1024, 3584, 24, 8, 2, 16),
    "Qwen/Qwen3.5-2B": _qwen3_5(2048, 6144, 24, 8, 2, 16),
    "Qwen/Qwen3.5-4B": _qwen3_5(2560, 9216, 32, 16, 4, 32),
    "Qwen/Qwen3.5-9B": _qwen3_5(4096, 12288, 32, 16, 4, 32),
    "Qwen/Qwen3.5-27B": _qwen3_5(5120, 17408, 64, 24, 4, 48),
    "Qwen/Qwen3.5-35B-A3B": _qwen3_5(2048, 512, 40, 16, 2, 32)
    | dict(model_type="qwen3_5_moe_text", tie_word_embeddings=False),
}

PARD_SHAPES = {
    "amd/PARD-Qwen3-0.6B": _qwen3(1024, 3072, 28, 16, tied=True) | dict(spd_type="pard", pard_token=151670),
}

_BLOCK_HEAD = _qwen3(4096, 12288, 5, 32) | dict(
    num_target_layers=36, target_layer_ids=[1, 9, 17, 25, 33], mask_token_id=151669
)
HEAD_SHAPES = {
    "AngelSlim/Qwen3-8B_eagle3": _qwen3(4096, 12288, 1, 32)
    | dict(architectures=["LlamaForCausalLMEagle3"], model_type="llama", draft_vocab_size=32000),
    "z-lab/Qwen3-8B-DFlash-b16": _BLOCK_HEAD | dict(architectures=["DFlashDraftModel"], block_size=16),
    "deepseek-ai/dspark_qwen3_8b_block7": _BLOCK_HEAD
    | dict(architectures=["Qwen3DSparkModel"], block_size=7, markov_rank=256, enable_confidence_head=True),
}
