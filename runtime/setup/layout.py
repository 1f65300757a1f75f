"""Resolving options into a `Setup`: each stage's model, dtype and workers. Nothing here imports torch."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from nebulasd.model.checkpoint.config import ModelConfig, named_errors
from nebulasd.model.checkpoint.headers import read_headers
from nebulasd.model.checkpoint.hub import fetch, tensor_names, weight_files
from nebulasd.model.checkpoint.quantization import INT8_DRAFT, LOAD_QUANTIZATIONS
from nebulasd.model.checkpoint.recurrent import DeltaNet
from nebulasd.model.checkpoint.source import Source
from nebulasd.model.drafters.heads.config import HeadConfig
from nebulasd.model.drafters.spec import ALIGNMENT, MTP, DrafterSpec, checkpoint_spec, class_spec
from nebulasd.runtime.setup.lookups import lookup_maker
from nebulasd.runtime.setup.machine import gpus
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.setup.placement import Device, Placement
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.plugins import load_class, names_a_class
from nebulasd.text.spelling import Spelling, same_ids

LARGE_PAIR = ("Qwen/Qwen3-0.6B", "Qwen/Qwen3-8B")
SMALL_PAIR = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
LARGE_PAIR_BYTES = 23 * 2**30  # their weights, their workspaces and 4,000 tokens of KV
LARGE_FROM = 10**7  # parameters; below this, threads and quantization cost a CPU more than they save


@dataclass(frozen=True, kw_only=True)
class StageModel(Source):
    """One stage's model. All its workers share a dtype, since they share host stores."""

    config: ModelConfig  # after `hf_overrides`; a drafter whose shape is not known has the target's
    dtype: str
    # The elements of KV per token on one rank, including those of a drafter that runs on the target.
    kv_width: int
    max_len: int  # after `max_model_len`
    workers: int = 0  # how many the engine starts with
    ranks: int = 1  # each worker's tensor-parallel size
    drafter: DrafterSpec | None = None  # the drafter that runs on this stage's workers
    delta: DeltaNet | None = None  # the recurrent layers of the model that the stage runs

    @property
    def vocab(self) -> int:
        return self.config.vocab_size

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype.endswith("16") else 4

    @property
    def token_bytes(self) -> int:
        """Bytes of KV per token, on one rank."""
        return self.kv_width * self.itemsize


@dataclass(frozen=True)
class Setup:
    """The options and each stage's model, from which the engine and its workers are built."""

    options: Options
    stages: dict[int, StageModel]  # has no DRAFT when the draft is `none`, a lookup, or a drafter with taps
    synthetic_acceptance: float | None
    record: bool

    @property
    def transfer(self) -> str | None:
        """The KV mover, or None in a topology that never moves KV."""
        options = self.options
        if options.topology != "pooled":
            return None
        by_process = options.kv == "evict" and options.executor != "inline"
        return options.transfer or ("process" if by_process else "stream")

    @property
    def placement(self) -> Placement:
        return Placement(self.options, tuple(sorted(self.stages)))

    def has_store(self, stage: int) -> bool:
        """Whether the stage has a host store for KV.

        A lone worker that retains its KV has nobody to hand it to, so it gets one only if an option asks,
        or for the snapshots of its recurrent states.
        """
        options = self.options
        asked = (
            options.host_kv_tokens or options.transfer or options.kv == "evict" or options.executor == "ray"
        )
        return self.transfer is not None and bool(
            asked or self.stages[stage].workers > 1 or self.stages[stage].delta
        )

    @property
    def depth(self) -> int:
        """The most draft tokens that a proposal may have."""
        return self.options.max_depth if self.options.proposes else 0

    @property
    def tree_size(self) -> int:
        """The most tokens of a tree that a target verifies, or 0 if it gets only chains.

        A recurrent state follows one path, and a verifier plug-in is given a list of tokens.
        """
        options = self.options
        has_plug_in = options.draft_is_class or names_a_class(options.lookup_name)
        if not (self.depth and (options.grows_trees or has_plug_in)):
            return 0
        if self.stages[TARGET].delta or options.custom_verifier:
            return 0
        return options.max_tree

    @property
    def drafter(self) -> DrafterSpec | None:
        """The drafter, on whichever stage it runs."""
        return self.stages.get(DRAFT, self.stages[TARGET]).drafter

    def stamped(self) -> "Setup":
        """Return a copy that records the current state of each model's files on this machine."""
        stages = {}
        for stage, model in self.stages.items():
            drafter = model.drafter and replace(model.drafter, source=model.drafter.source.stamped())
            stages[stage] = replace(model.stamped(), drafter=drafter)
        return replace(self, stages=stages)

    def drafter_on(self, stage: int, device: str) -> DrafterSpec | None:
        """Return the stage's drafter, with the quantization that it gets on this device."""
        model = self.stages[stage]
        asked = self.options.draft_quantization
        if not model.drafter or not model.drafter.can_quantize or asked == "none":
            return model.drafter
        if asked == "auto":
            if (
                device != "cpu"
                or model.config.parameters <= LARGE_FROM
                or model.model == self.stages[TARGET].model
            ):
                return model.drafter
            asked = "int8" if model.drafter.one_pass else "int4"  # the calibration text has no mask tokens
        return model.drafter.quantized(INT8_DRAFT if asked == "int8" else LOAD_QUANTIZATIONS["int4"])

    def config_on(self, stage: int, device: str) -> ModelConfig:
        drafter = self.drafter_on(stage, device)
        return (stage == DRAFT and drafter and drafter.shape) or self.stages[stage].config

    def weight_itemsize(self, stage: int, device: str) -> int:
        """Return the bytes in which `model/network/linear.py` stores each dense weight."""
        model = self.stages[stage]
        return 2 if device == "cpu" and model.config.dtype.endswith("16") else model.itemsize

    def weight_bytes(self, stage: int, device: str) -> int:
        """Return the bytes of weights on one rank. Each rank of a target has a whole copy of its drafter."""
        model = self.stages[stage]
        itemsize = self.weight_itemsize(stage, device)
        drafter = self.drafter_on(stage, device)
        target_bytes = (
            model.config.weight_bytes(itemsize, model.ranks, device == "cpu") if stage == TARGET else 0
        )
        return target_bytes + (drafter.weight_bytes(itemsize) if drafter else 0)

    def batch_limits(self, stage: int, device: str) -> tuple[int, int]:
        """Return the most requests and the most tokens in a batch."""
        return self.options.batch_limits(stage, self.depth, *((64, 512) if device == "cpu" else (512, 2048)))


@dataclass(frozen=True)
class Role:
    """One worker of a `Group`."""

    id: int
    stage: int
    pair: int
    kv_tokens: int | None = None  # the worker's KV capacity before a restart
    rank: int = 0  # which of its group's devices a draft is on; a target is on all


@dataclass(frozen=True)
class Group:
    """Workers that fail together: a GPU's, those on the GPUs of one target, or one on the CPU."""

    id: int
    device: Device
    roles: tuple[Role, ...]
    min_len: int = 0  # after a restart, the request length that the group's targets must have room for

    def device_of(self, role: Role) -> Device:
        return self.device if role.stage == TARGET else Device(self.device.node, self.device.names[role.rank])


def with_models(options: Options) -> Options:
    """Fill in defaults for the models that were not named, and print the choice."""
    if options.target is not None and options.draft is not None and options.draft != MTP:
        return options
    if options.target is not None:
        options = replace(options, draft=MTP if _has_mtp_head(options) else None)
    draft = options.draft or options.default_draft
    target = options.target
    if target is None:
        cards = [] if "cpu" in (options.target_devices or "") else gpus()
        large = cards and all(card.free_bytes >= LARGE_PAIR_BYTES for card in cards)
        pair = LARGE_PAIR if large else SMALL_PAIR
        draft = options.draft or pair[DRAFT]
        target = pair[TARGET]
    print(f"nebulasd: target {target}, draft {draft}", file=sys.stderr)
    return replace(options, target=target, draft=draft)


def _has_mtp_head(options: Options) -> bool:
    """Whether the target's checkpoint has an MTP head. Warn if its family has one and it does not."""
    try:
        config = options.target_config()
    except ValueError:  # `read_stages` reports it, after the checks that need no model
        return options.draft == MTP
    if not config.family.hybrid:
        if options.draft == MTP:
            raise ValueError(
                f"draft mtp needs a Qwen3.5 or Qwen3-Next target, and {options.target} is neither"
            )
        return False
    if options.load_format == "dummy" or "mtp.fc.weight" in tensor_names(
        str(options.target), options.revision
    ):
        return True
    print(
        f"nebulasd: warning: {options.target} has no MTP head (mtp.* tensors), so it runs without one",
        file=sys.stderr,
    )
    return False


def read_stages(options: Options) -> dict[int, StageModel]:
    """Check both models, then download them once, before any worker starts."""
    assert options.target is not None
    config = options.target_config()
    _check_options(options, config)
    drafter = _read_drafter(options, config)
    for name, shape in (options.target, config), (options.draft, drafter and drafter.shape):
        if shape and shape.family.overflows_float16 and options.dtype == "float16":
            raise ValueError(
                f"{name} overflows float16, as its whole family does; use dtype bfloat16 or float32"
            )
        if shape and shape.delta and not options.retains:
            raise ValueError(
                f"kv evict is not supported for {name}, whose recurrent state would move in every round; "
                "use kv retain"
            )
    source = _fetch(options, options.target, config, options.revision)
    ranks = options.tensor_parallel_size
    target = replace(
        _stage_model(options, source, config), kv_width=config.shard(ranks).kv_width, ranks=ranks
    )
    if drafter is None or (drafter.taps and not options.max_depth):
        return {TARGET: target}
    if drafter.config and options.draft == MTP:
        drafter = replace(drafter, source=_fetch(options, options.target, drafter.config, options.revision))
    elif drafter.config:
        draft_source = _fetch(options, drafter.source.model, drafter.config, pickled=bool(drafter.taps))
        tokenizer = Source(model=_located(options.tokenizer)) if options.tokenizer else source
        drafter = _for_tokenizer(replace(drafter, source=draft_source), tokenizer, config.vocab_size)
    if drafter.taps:
        # A draft head's KV follows the target's in the same KV pool, padded to a multiple of ALIGNMENT.
        width = target.kv_width + -(-drafter.kv_width // ALIGNMENT) * ALIGNMENT
        return {TARGET: replace(target, kv_width=width, drafter=drafter)}
    draft = _stage_model(options, drafter.source, drafter.shape or config)
    delta = drafter.shape.delta if drafter.shape else None
    return {TARGET: target, DRAFT: replace(draft, kv_width=drafter.kv_width, drafter=drafter, delta=delta)}


def _read_drafter(options: Options, target: ModelConfig) -> DrafterSpec | None:
    name = options.draft
    if not name or not options.has_drafter:
        return None
    if options.draft_is_class:
        return class_spec(name, options.draft_config or {}, target)
    drafter = checkpoint_spec(Source(model=name, dummy=options.load_format == "dummy"), target)
    if options.draft_quantization in LOAD_QUANTIZATIONS and not drafter.can_quantize:
        raise ValueError(
            f"draft_quantization {options.draft_quantization} is for a draft model, and {name} is a head"
        )
    size = options.draft_vocab_size
    if drafter.taps and options.tensor_parallel_size > 1:  # the target's lm_head is split among the ranks
        if isinstance(size, int):
            raise ValueError(
                "draft_vocab_size is not supported for a head under tensor parallelism; use auto or full"
            )
        return drafter
    return drafter.with_vocabulary(size)


def _check_options(options: Options, target: ModelConfig) -> None:
    if not options.proposes and options.depth not in ("auto", 0):
        print(
            f"nebulasd: warning: --depth {options.depth} does nothing with no draft, so decoding is plain; "
            "name a model or `ngram` as --draft",
            file=sys.stderr,
        )
    if target.quantization and options.load_quantization:
        print(
            f"nebulasd: warning: {options.target} is quantized already, and keeps its "
            f"{target.quantization.bits} bits; on a CPU, --quantization gives it int8 activations",
            file=sys.stderr,
        )
    if options.draft == "none" and options.draft_workers:
        raise ValueError(f"draft_workers is {options.draft_workers}, but the draft is `none`; name a draft")
    if (options.max_model_len or 0) > target.max_len:
        raise ValueError(f"max_model_len is {options.max_model_len}, past the target's {target.max_len}")
    with named_errors(str(options.target)):
        target.shard(options.tensor_parallel_size)
    if make_lookup := lookup_maker(options, target.vocab_size):
        make_lookup()
    if options.custom_verifier:
        load_class("verifier", options.verifier, ["accept"])
        print(
            f"nebulasd: warning: with verifier {options.verifier}, output may not be exact", file=sys.stderr
        )


def _fetch(
    options: Options,
    given: str,
    config: ModelConfig | HeadConfig,
    wanted_revision: str | None = None,
    pickled: bool = False,
) -> Source:
    """Return the model's `Source`, after downloading the weights if workers run on this machine.

    Local safetensors are checked here. Other weights are checked by the worker that loads them.
    """
    name = os.path.expanduser(given)
    revision = None
    dummy = options.load_format == "dummy"
    if not dummy and options.runs_here:
        name = fetch(name, weights=True, revision=wanted_revision, pickled=pickled)
    elif not dummy and not os.path.isdir(name):
        revision = os.path.basename(fetch(name, weights=False, revision=wanted_revision))
    if os.path.isdir(name):
        name = os.path.abspath(name)
        if not dummy and all(file.is_file() for file in weight_files(name)):
            config.check(given, read_headers(weight_files(name)))
    return Source(model=name, revision=revision, dummy=dummy)


def _located(name: str) -> str:
    folder = os.path.expanduser(name)
    return os.path.abspath(folder) if os.path.isdir(folder) else name


def _for_tokenizer(drafter: DrafterSpec, tokenizer: Source, vocab: int) -> DrafterSpec:
    """Return the drafter, as one that translates tokens if its tokenizer differs from the target's."""
    if not isinstance(drafter.config, ModelConfig) or drafter.source.dummy:
        return drafter
    if same_ids(drafter.source.tokenizer_folder(), tokenizer.tokenizer_folder()):
        return drafter
    if drafter.config.delta:
        raise ValueError(
            f"{drafter.source.model} has recurrent layers, so it can draft only for a target with the "
            "same tokenizer"
        )
    return drafter.translating(
        partial(Spelling.load, drafter.source, drafter.config.vocab_size),
        partial(Spelling.load, tokenizer, vocab),
    )


def _stage_model(options: Options, source: Source, config: ModelConfig) -> StageModel:
    return StageModel(
        **vars(source),
        config=config,
        dtype=config.dtype,
        kv_width=config.kv_width,
        delta=config.delta,
        max_len=min(config.max_len, options.max_model_len or config.max_len),
    )


def first_workers(setup: Setup, devices: Sequence[Sequence[Device]]) -> tuple[Setup, list[list[Device]]]:
    """Return the setup with each stage's dtype and worker count, and the device of each initial worker."""
    placed = setup.placement.deal(devices)
    stages = {
        stage: replace(model, dtype=_dtype(setup, stage, devices[stage]), workers=len(placed[stage]))
        for stage, model in setup.stages.items()
    }
    return replace(setup, stages=stages), placed


def _dtype(setup: Setup, stage: int, devices: Sequence[Device]) -> str:
    if setup.options.dtype != "auto":
        return setup.options.dtype
    model = setup.stages[stage]
    on_cpu = [device.on_cpu for device in devices]
    half = "bfloat16" if model.config.family.overflows_float16 else "float16"
    if not any(on_cpu):
        return half if model.dtype == "float16" else model.dtype
    # Beside int8 activations, float16 KV loses next to nothing, and halves what attention reads. Draft heads
    # and plug-ins may store hidden states in the KV pool, which need a wider range.
    only_kv = model.drafter is None or model.drafter.can_quantize
    quantized = setup.config_on(stage, "cpu").int8_activations
    return half if all(on_cpu) and quantized and only_kv else "float32"
