"""Tiny random checkpoints, saved by transformers, and its output on them. Nothing is downloaded."""

import copy
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 256 to 258; a byte's id is its value
EOS = 258
VOCAB = 272  # padded past the tokenizer, as real tables are
MAX_LEN = 512
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HYBRID = dict(hidden_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=32, num_hidden_layers=3)
HYBRID |= dict(layer_types=["linear_attention", "full_attention", "linear_attention"])
HYBRID |= dict(
    linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=32, linear_value_head_dim=16
)
SHARED = dict(
    num_experts=6, num_experts_per_tok=2, moe_intermediate_size=64, shared_expert_intermediate_size=128
)
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3": dict(hidden_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=32),
    "llama": dict(hidden_size=96, num_attention_heads=6, num_key_value_heads=2),
    "qwen2": dict(hidden_size=112, num_attention_heads=14, num_key_value_heads=2),
    "mistral": dict(hidden_size=64, num_attention_heads=12, num_key_value_heads=2, head_dim=16),
    "qwen3_moe": dict(hidden_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=32)
    | dict(num_experts=12, num_experts_per_tok=3, moe_intermediate_size=64, norm_topk_prob=True),
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | SHARED,
    "qwen3_next": HYBRID | SHARED,
    "smollm3": dict(hidden_size=64, num_attention_heads=4, num_key_value_heads=2, no_rope_layer_interval=2),
    "gemma3_text": dict(hidden_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=256)
    | dict(sliding_window=7, layer_types=["sliding_attention", "full_attention"], query_pre_attn_scalar=168)
    | dict(rope_scaling=dict(rope_type="linear", factor=8.0)),
    "phi3": dict(hidden_size=128, num_attention_heads=4, num_key_value_heads=2, partial_rotary_factor=0.75)
    | dict(sliding_window=30, original_max_position_embeddings=40)
    | dict(rope_scaling=dict(type="longrope", short_factor=[1.1] * 12, long_factor=[*range(2, 14)])),
    "granite": dict(hidden_size=64, num_attention_heads=4, num_key_value_heads=2, attention_multiplier=0.1)
    | dict(embedding_multiplier=3, residual_multiplier=0.4, logits_scaling=0.7),
}
PERTURBATION = 0.05  # of each matrix's own spread


def make_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # The byte-level alphabet keeps printable bytes as they are, and moves the rest past 255 in order.
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    moved = iter(range(256, 512))
    vocab = {chr(byte if byte in printable else next(moved)): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )


def make_pair(folder: Path, arch: str, **config_overrides: Any) -> tuple[str, str]:
    """Save a target, and a draft that is a perturbed copy of it. Returns their folders."""
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

    settings = dict(
        vocab_size=VOCAB,
        intermediate_size=128,
        num_hidden_layers=2,
        max_position_embeddings=MAX_LEN,
        tie_word_embeddings=False,
        bos_token_id=None,
        pad_token_id=None,
        eos_token_id=EOS,
    )
    config = AutoConfig.for_model(arch, **copy.deepcopy(settings | SHAPES[arch] | config_overrides))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.generation_config = GenerationConfig(do_sample=False, eos_token_id=config.eos_token_id)
    generator = torch.Generator().manual_seed(0)
    tokenizer = make_tokenizer()

    def save(name: str) -> str:
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        return str(folder / name)

    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # from quick to slow decay, so that a stale state shows
                weight.copy_(torch.linspace(0, -5, len(weight)))
            elif weight.ndim > 1:
                weight.normal_(0, 1.5 / weight.shape[-1] ** 0.5, generator=generator)
            else:
                is_centred = "qwen3_5" in arch or arch == "qwen3_next"  # these families add 1 to most norms
                weight.normal_(
                    1 if ("linear_attn.norm" if is_centred else "norm") in name else 0,
                    0.2,
                    generator=generator,
                )
        target = save("target")
        for weight in model.parameters():
            weight += PERTURBATION * weight.std() * torch.randn(weight.shape, generator=generator)
    return target, save("draft")


@functools.cache
def load_reference(folder: str) -> Any:
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)  # and no end token
    return model


def reference(folder: str | Path, prompt_ids: Sequence[int], max_tokens: int) -> list[int]:
    """transformers' greedy continuation, which goes on past end tokens."""
    prompt = torch.tensor([list(prompt_ids)])
    model = load_reference(str(folder))
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=max_tokens)
    return output[0, prompt.shape[1] :].tolist()
