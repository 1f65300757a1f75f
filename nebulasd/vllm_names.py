"""Translates vLLM's keywords and command-line flags into ours. All such translation is in this file.

A vLLM option is renamed, or dropped if it asks for what happens anyway, or refused with a hint at our nearest
equivalent. NebulaSD's own names pass through unchanged.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from reprlib import repr as brief
from typing import Any

from nebulasd import checks
from nebulasd.ragged import BLOCK
from nebulasd.scheduler.messages import MAX_DEPTH


@dataclass(frozen=True)
class Unsupported:
    """A vLLM option that we lack. It is ignored if its value is None or `harmless`, and else refused."""

    instead: str  # the error's hint: what to do instead
    harmless: tuple[Any, ...] = ()


EITHER = Unsupported("", (False, True))
QUANTIZED = "name a quantized checkpoint; its format is read from its config.json"

PARSERS = ("hermes", "qwen3_coder", "qwen3_xml", "llama3_json", "mistral", "granite")
REASONING_PARSERS = ("qwen3", "deepseek_r1", "granite", "mistral")

RENAMED = {
    "model": "target",
    "max_num_seqs": "max_target_batch",
    "data_parallel_size": "target_workers",
    "distributed_executor_backend": "executor",
}
SPECULATIVE = {  # the keys of `speculative_config` that are also top-level options
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
SIZES = ("max_model_len", "max_num_batched_tokens")  # 4k is 4,000 and 4K is 4,096
VALUES: dict[str, dict[str, str | None]] = {
    "dtype": {
        "half": "float16",
        "float": "float32",
        **{name: name for name in ("bfloat16", "float16", "float32")},  # given as torch's own types
    },
    "load_format": {"safetensors": "auto"},
    "executor": {"mp": "local", "uni": "local"},
    "max_model_len": {"auto": None, "-1": None},
}
ENGINE = {
    "trust_remote_code": EITHER,  # no checkpoint's code is ever run
    "disable_log_stats": EITHER,
    "disable_custom_all_reduce": EITHER,
    "async_scheduling": Unsupported("the next batch is always planned while one runs", (True,)),
    "enable_chunked_prefill": Unsupported("raise max_num_batched_tokens to prefill in one piece", (True,)),
    "enable_auto_tool_choice": Unsupported("a request can set tool_choice to none", (True,)),
    "enable_prompt_tokens_details": Unsupported("usage always has the cached tokens", (True,)),
    "enable_expert_parallel": Unsupported("tensor_parallel_size divides every expert", (False,)),
    "skip_tokenizer_init": Unsupported("give token ids as prompts, and read token_ids", (False,)),
    "tool_call_parser": Unsupported("the chat template tells how calls are read", PARSERS),
    "reasoning_parser": Unsupported("the chat template tells how reasoning is read", REASONING_PARSERS),
    "pipeline_parallel_size": Unsupported("tensor_parallel_size spreads a model over devices", (1,)),
    "block_size": Unsupported(f"a KV block has {BLOCK} tokens", (BLOCK,)),
    "kv_cache_dtype": Unsupported("the KV has the type that dtype names", ("auto",)),
    "kv_cache_memory_bytes": Unsupported("set device_kv_tokens"),
    "num_gpu_blocks_override": Unsupported("set device_kv_tokens"),
    "swap_space": Unsupported("set host_kv_tokens", (0, 4)),
    "cpu_offload_gb": Unsupported(f"set tensor_parallel_size, or {QUANTIZED}", (0,)),
    "tokenizer_mode": Unsupported("tokenizer names another Hugging Face tokenizer", ("auto", "hf")),
    "tokenizer_revision": Unsupported("revision covers the target's own tokenizer; else name a folder"),
    "generation_config": Unsupported("set the sampling values in each request", ("auto",)),
    "override_generation_config": Unsupported("set the sampling values in each request"),
    "chat_template_content_format": Unsupported("templates get each message as a string", ("auto", "string")),
    "structured_outputs_config": Unsupported("llguidance enforces every grammar, and needs no setting"),
    "guided_decoding_backend": Unsupported("llguidance enforces every grammar", ("auto", "guidance")),
    "attention_backend": Unsupported("attention is one Triton kernel"),
    "compilation_config": Unsupported("nothing is compiled by torch; enforce_eager turns CUDA graphs off"),
    "scheduling_policy": Unsupported("policy names a scheduling rule", ("fcfs",)),
    "max_logprobs": Unsupported("a request may ask for up to 20", (20,)),
    "runner": Unsupported("only text is generated", ("auto", "generate")),
    "task": Unsupported("only text is generated", ("auto", "generate")),
    "enable_lora": Unsupported("merge the adapter into its base model", (False,)),
    "lora_modules": Unsupported("merge the adapter into its base model"),
    "limit_mm_per_prompt": Unsupported("prompts are text alone"),
    "logits_processors": Unsupported("use logit_bias or structured_outputs"),
    "download_dir": Unsupported("set HF_HUB_CACHE in the environment"),
    "hf_token": Unsupported("set HF_TOKEN in the environment"),
    "device_ids": Unsupported("set target_devices and draft_devices"),
    "config": Unsupported("give the file's options as flags"),
    "uvicorn_log_level": Unsupported("the log has one level", ("info",)),
    "ssl_keyfile": Unsupported("end TLS at a proxy"),
    "ssl_certfile": Unsupported("end TLS at a proxy"),
}
DRAFTING = {
    "parallel_drafting": EITHER,  # the checkpoint decides this
    "draft_tensor_parallel_size": Unsupported("a draft worker has one device; draft_workers adds more", (1,)),
    "quantization": Unsupported(f"set draft_quantization, or {QUANTIZED}"),
    "revision": Unsupported("download that revision, and name its folder"),
    "rejection_sample_method": Unsupported("verification is always exact", ("standard",)),
    "suffix_decoding_max_tree_depth": Unsupported("matches of up to 32 tokens are compared", (24, 32)),
    "suffix_decoding_max_cached_requests": Unsupported(
        "enable_prefix_caching says if outputs are kept", (10000,)
    ),
    "suffix_decoding_corpus_tokens": Unsupported("enable_prefix_caching says if outputs are kept", (2**20,)),
    "suffix_decoding_max_spec_factor": Unsupported("depth auto chooses each proposal's length", (1,)),
    "suffix_decoding_min_token_prob": Unsupported("depth auto chooses each proposal's length", (0.1,)),
}
LOOKUPS = {"ngram": "ngram", "ngram_gpu": "ngram", "suffix": "suffix"}
MODEL_METHODS = ("draft_model", "eagle3", "dflash", "dspark")
MTP_METHODS = ("mtp", "qwen3_5_mtp", "qwen3_next_mtp")
NGRAM_WINDOW = {"prompt_lookup_min": "shortest", "prompt_lookup_max": "longest"}
CALL = {
    "lora_request": ENGINE["lora_modules"],
    "priority": ENGINE["scheduling_policy"],
    "chat_template": Unsupported("give it to LLM()"),
    "chat_template_content_format": ENGINE["chat_template_content_format"],
    "tokenization_kwargs": Unsupported("set add_special_tokens, or give token ids"),
}
SAMPLING = {
    "best_of": "ask for n outputs with logprobs, and choose",
    "use_beam_search": "ask for n outputs with logprobs, and choose",
    "allowed_token_ids": "use logit_bias, or structured_outputs with a choice",
    "bad_words": "use logit_bias",
    "logits_processors": "use logit_bias or structured_outputs",
    "guided_decoding": "use structured_outputs",
    "structural_tag": "use a grammar",
    "detokenize": "read token_ids, and leave the text",
    "output_kind": "LLM.stream yields what is new",
    "truncate_prompt_tokens": "cut what LLM.encode returns",
}
SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
}


def engine_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the keywords of `LLM` into our option names and values."""
    rest = _drop_unsupported(given, ENGINE)
    ours: dict[str, Any] = {}
    speculative = dict(checks.mapping("speculative_config", rest.pop("speculative_config", None) or {}))
    for name, key in SPECULATIVE.items():
        _put(speculative, key, rest.pop(name, None), name)
    for name in RENAMED:
        _put(ours, RENAMED[name], rest.pop(name, None), name)
    for name, value in _drafting(speculative).items():
        _put(ours, name, value, "speculative_config")
    for name, value in rest.items():
        source = next((key for key in RENAMED if RENAMED[key] == name), "speculative_config")
        _put(ours, name, value, source)
        ours.setdefault(name, None)
    return {name: _value(name, value) for name, value in ours.items()}


def _drop_unsupported(
    given: Mapping[str, Any], table: dict[str, Unsupported], prefix: str = ""
) -> dict[str, Any]:
    for name, value in given.items():
        if name in table and value is not None and value not in (harmless := table[name].harmless):
            limit = f"is supported only as {' or '.join(map(str, harmless))}"
            raise ValueError(
                f"{prefix}{name} {limit if harmless else 'is not supported'}: {table[name].instead}"
            )
    return {name: value for name, value in given.items() if name not in table}


def _put(values: dict[str, Any], name: str, value: Any, source: str) -> None:
    if value is None:
        return
    if values.get(name) is not None:
        raise ValueError(f"{source} sets {name}, which is given too; leave one of them out")
    values[name] = value


def _value(name: str, value: Any) -> Any:
    text = str(value).removeprefix("torch.")
    if name in SIZES and (size := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKmM])", text)):
        return int(Decimal(size[1]) * {"k": 1000, "K": 2**10, "m": 10**6, "M": 2**20}[size[2]])
    return VALUES.get(name, {}).get(text, value)


def _drafting(config: dict[str, Any]) -> dict[str, Any]:
    """Translate a `speculative_config` into our options `draft`, `depth` and `draft_config`."""
    config = _drop_unsupported(config, DRAFTING, "speculative_config: ")
    config = {key: value for key, value in config.items() if value is not None}
    if not config:
        return {}
    model, depth = config.pop("model", None), config.pop("num_speculative_tokens", None)
    window = {NGRAM_WINDOW[key]: config.pop(key) for key in NGRAM_WINDOW if key in config}
    draft = _draft(config.pop("method", "ngram" if window and not model else None), model)
    config.pop("max_model_len", None)  # the draft's limit; past it a request goes on without speculation
    if config:
        keys = "model, method, num_speculative_tokens, prompt_lookup_min and prompt_lookup_max"
        raise ValueError(f"speculative_config: {brief(next(iter(config)))} is not supported; {keys} are")
    if window and draft != "ngram":
        raise ValueError("speculative_config: prompt_lookup_min and prompt_lookup_max need the method ngram")
    if window:  # as in vLLM, a bound that is given alone sets both bounds
        window = dict.fromkeys(NGRAM_WINDOW.values(), next(iter(window.values()))) | window
    if depth is not None:
        name = "speculative_config: num_speculative_tokens"
        if draft in LOOKUPS:  # for a lookup this is only an upper bound, so it can be lowered
            depth = min(checks.integer(name, depth, 1), MAX_DEPTH)
        depth = checks.integer(name, depth, 1, MAX_DEPTH)
    return {"draft": draft, "depth": depth, "draft_config": window or None}


def _draft(method: Any, model: Any) -> Any:
    if lookup := LOOKUPS.get(str(method or model)):
        if model is not None and str(model) not in LOOKUPS:
            raise ValueError(f"speculative_config: the method {lookup} takes no model; see the option lookup")
        return lookup
    if method in MTP_METHODS:
        if model is not None:
            raise ValueError(
                f"speculative_config: the method {method} takes no model, since it uses the target's own head"
            )
        return "mtp"
    if method not in (None, *MODEL_METHODS):
        methods = ", ".join((*MODEL_METHODS, "mtp", "ngram", "suffix"))
        raise ValueError(f"speculative_config: the method {brief(method)} is not supported; {methods} are")
    if model is None:
        raise ValueError("speculative_config needs a model, or the method mtp, ngram or suffix")
    return model


def call_keywords(ours: dict[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Merge vLLM's keywords for `LLM.generate` or `LLM.chat` (`theirs`) into our arguments (`ours`)."""
    ours = dict(ours)
    for name, value in _drop_unsupported(theirs, CALL).items():
        if (renamed := {"sampling_params": "params", "messages": "conversations"}.get(name)) in ours:
            _put(ours, str(renamed), value, name)
        elif name in ("add_generation_prompt", "continue_final_message") and "chat_template_kwargs" in ours:
            variables = checks.mapping("chat_template_kwargs", ours["chat_template_kwargs"] or {})
            ours["chat_template_kwargs"] = variables | {name: checks.boolean(name, value)}
        else:
            raise TypeError(f"unexpected keyword argument {name!r}")
    return ours


def plain_prompt(prompt: Any) -> Any:
    """Unwrap a prompt that is given in vLLM's dictionary form."""
    if isinstance(prompt, Mapping) and list(prompt) in (["prompt"], ["prompt_token_ids"]):
        return next(iter(prompt.values()))
    return prompt


def refuse_sampling_keywords(keywords: Mapping[str, Any]) -> None:
    """Refuse vLLM's sampling keywords that we lack, with the TypeError of any unknown keyword."""
    for name in keywords.keys() & SAMPLING.keys():
        raise TypeError(f"{name} is not supported: {SAMPLING[name]}")


def command_line(argv: list[str]) -> list[str]:
    """Translate vLLM's flags in a command line into ours."""
    end = argv.index("--") if "--" in argv else len(argv)
    arguments = map(_dashed, argv[:end])
    theirs: dict[str, Any] = {}
    kept = [each for argument in arguments for each in _translated(argument, arguments, theirs)]
    given = {_keyword(argument): "" for argument in kept if argument.startswith("--")}
    added = {name: value for name, value in engine_keywords(given | theirs).items() if name not in given}
    return [*kept, *(_flag(name, value) for name, value in added.items()), *argv[end:]]


def _dashed(argument: str) -> str:
    """Return a flag by its long name, with dashes for underscores. Any other argument is unchanged."""
    if flag := re.fullmatch(r"(?s)(--[a-z][a-z0-9_-]*|-[a-z]+)((?:\.[\w-]+)?(?:=.*)?)", argument):
        return SHORT_FLAGS.get(flag[1], flag[1]).replace("_", "-") + flag[2]
    return argument


def _translated(argument: str, following: Iterator[str], theirs: dict[str, Any]) -> list[str]:
    """Return the arguments that replace one argument. A flag that only vLLM has moves into `theirs`."""
    name, _, key = _keyword(argument).partition(".") if argument.startswith("--") else ("", "", "")
    switch = name.removeprefix("no_")
    if switch in ENGINE and any(isinstance(value, bool) for value in ENGINE[switch].harmless):
        if "=" in argument:
            theirs[switch] = _parsed(argument.partition("=")[2].lower())
        else:
            theirs[switch] = not name.startswith("no_")
        return []
    is_ours = name in VALUES or name in SIZES
    if not (is_ours or name in (*RENAMED, *SPECULATIVE, *ENGINE, "speculative_config")):
        return [argument]
    flag, equals, text = argument.partition("=")
    if not equals and (text := next(following, "--")).startswith("--"):
        raise ValueError(f"{flag} needs a value")
    if is_ours:
        return [] if (value := _value(name, text)) is None else [_flag(name, value)]
    if key:
        checks.mapping(flag, theirs.setdefault(name, {}))[key] = text if key == "model" else _parsed(text)
    elif name == "speculative_config":
        theirs[name] = checks.mapping(flag, checks.json_text(flag, text))
    else:
        theirs[name] = text if name.endswith("model") else _parsed(text)
    return []


def _parsed(text: str) -> Any:
    try:
        return checks.json_text("it", text)
    except ValueError:
        return text


def _keyword(flag: str) -> str:
    return flag[2:].partition("=")[0].replace("-", "_")


def _flag(name: str, value: Any) -> str:
    return f"--{name.replace('_', '-')}={json.dumps(value) if isinstance(value, dict) else value}"
