"""All that the rest of the engine knows about a drafter. This module does not import torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nebulasd import checks
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.quantization import Quantization
from nebulasd.model.checkpoint.source import Source
from nebulasd.model.checkpoint.tensors import body_tensors, elements, expert_tensors
from nebulasd.model.drafters.heads.config import HeadConfig, MtpConfig
from nebulasd.model.drafters.heads.formats import MAX_TAPS, load_head_config
from nebulasd.scheduler.messages import MAX_DEPTH
from nebulasd.scheduler.plugins import blaming, load_class

if TYPE_CHECKING:
    from nebulasd.model.drafters.base import Drafter
    from nebulasd.model.step.limits import BufferLimits

MTP = "mtp"  # as a draft's name, the target's own head
AUTO_VOCAB_SIZE = 32768
MAX_KV_WIDTH = 2**24
DIGITS = 3  # a KV pool stores a token id as this many base-256 digits, each exact in a 16-bit float
ALIGNMENT = 16  # of the columns that a drafter adds to a target's KV pool; kernels load this many at once


@dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    kind: str  # "module:Class" in this package; the class takes the target's config and this spec
    source: Source
    config: ModelConfig | HeadConfig | None = None  # of its checkpoint; a user's class loads its own
    keywords: Mapping[str, Any] = field(default_factory=dict)
    kv_width: int
    taps: tuple[int, ...] = ()
    one_pass: bool = False
    max_depth: int = MAX_DEPTH
    block: int = 0  # for a block drafter, the positions that it runs whatever the depth; otherwise 0
    stops_early: bool = False  # whether, on a CPU, it obeys `Run.min_confidence`
    keeps_state: bool = False  # whether it needs a slot for each request
    vocab_size: int = 0  # if not 0, it scores only the first so many ids, and those of each request's text
    can_expand: bool = False  # whether it can draft on from a tree's branches

    def reach(self, limits: "BufferLimits") -> int:
        """Return how many cache indices it may write KV to, from the latest token's on.

        It is 0 where that is just the depth that a draft worker is asked for, which the scheduler knows.
        """
        if limits.expands and not self.one_pass:
            return limits.tree
        return (self.block or limits.depth) if self.taps else 0

    @property
    def shape(self) -> ModelConfig | None:
        """The shape of the network that one draft pass runs, or None for a user's class."""
        if isinstance(self.config, HeadConfig):
            return replace(self.config.shape, vocab_size=self.config.draft_vocab, tied=False)
        return self.config

    @property
    def is_causal_lm(self) -> bool:
        """Whether the drafter is a plain causal LM, so that transformers would propose the same tokens."""
        return self.kind == "autoregressive:ModelDrafter"

    @property
    def can_quantize(self) -> bool:
        return isinstance(self.config, ModelConfig)

    def quantized(self, load_quantization: Quantization) -> "DrafterSpec":
        assert isinstance(self.config, ModelConfig)
        return replace(self, config=replace(self.config, load_quantization=load_quantization))

    def translating(
        self, draft_spelling: Callable[[], Any], target_spelling: Callable[[], Any]
    ) -> "DrafterSpec":
        """Adapt this draft model to a target with another tokenizer. Each argument builds a `Spelling`."""
        return replace(
            self,
            kind="translating:TranslatingDrafter",
            keywords=dict(draft_spelling=draft_spelling, target_spelling=target_spelling),
            kv_width=DIGITS,
            one_pass=False,
            stops_early=True,
            keeps_state=True,
            can_expand=False,
        )

    def with_vocabulary(self, size: int | str) -> "DrafterSpec":
        """Apply `draft_vocab_size`. A user's class, or a head with a reduced vocabulary, ignores it.

        `auto` reduces the vocabulary only where that at least halves the weights that a draft step reads.
        A smaller saving would not make up for the tokens that can no longer be drafted.
        """
        shape = self.shape
        if not shape or size == "full" or (isinstance(self.config, HeadConfig) and self.config.is_reduced):
            return self
        if isinstance(size, str):
            experts = shape.experts.chosen * elements(expert_tensors(shape)) if shape.experts else 0
            read = elements(body_tensors(shape)) + experts + shape.vocab_size * shape.hidden
            if (shape.vocab_size - AUTO_VOCAB_SIZE) * shape.hidden < read / 2:
                return self
            size = AUTO_VOCAB_SIZE
        return replace(self, vocab_size=size, keeps_state=True) if size < shape.vocab_size else self

    def weight_bytes(self, itemsize: int) -> int:
        if not (self.config and self.shape):
            return 0
        return self.config.weight_bytes(itemsize) + self.vocab_size * self.shape.hidden * itemsize

    def build(self, target: ModelConfig) -> "Drafter":
        module, _, name = self.kind.partition(":")
        return getattr(import_module(f"{__package__}.{module}"), name)(target, self)


def checkpoint_spec(source: Source, target: ModelConfig) -> DrafterSpec:
    """Return the spec of a draft head or a draft model, from its config.json."""
    head = (
        MtpConfig.of(target)
        if source.model == MTP
        else load_head_config(source.model, target, dummy=source.dummy)
    )
    if head:
        return DrafterSpec(
            kind="heads.drafter:HeadDrafter",
            source=source,
            config=head,
            kv_width=head.kv_width,
            taps=head.taps,
            one_pass=head.one_pass,
            max_depth=min(head.max_depth, MAX_DEPTH),
            block=head.block,
            stops_early=not head.one_pass,
            can_expand=head.one_pass or not any(mask.window for mask in head.attention_masks),
        )
    config = ModelConfig.load(source.model, dummy=source.dummy)
    spec = DrafterSpec(kind="", source=source, config=config, kv_width=config.kv_width)
    if config.pard_token is not None:
        return replace(spec, kind="parallel:ParallelDrafter", one_pass=True, can_expand=True)
    # A recurrent state follows one path, and a window needs the positions of ancestors from earlier forwards.
    can_expand = not (config.delta or any(each.window for each in config.attention_specs))
    return replace(spec, kind="autoregressive:ModelDrafter", stops_early=True, can_expand=can_expand)


def class_spec(name: str, keywords: Mapping[str, Any], target: ModelConfig) -> DrafterSpec:
    """Return the spec of a user's drafter class, by building an instance and reading its attributes."""
    drafter = build_class(name, keywords, target)

    def read(attribute: str, default: Any) -> tuple[str, Any]:
        with blaming("draft", name):
            return f"{attribute} of draft {name}", getattr(drafter, attribute, default)

    what, layers = read("taps", ())
    taps = tuple(checks.integer(what, tap, 0, target.layers) for tap in checks.items(what, layers, MAX_TAPS))
    return DrafterSpec(
        kind="checked:CheckedDrafter",
        source=Source(model=name),
        keywords=keywords,
        kv_width=checks.integer(*read("kv_width", None), 1, MAX_KV_WIDTH),
        taps=taps,
        keeps_state=True,
        one_pass=checks.boolean(*read("one_pass", False)),
        max_depth=min(checks.integer(*read("max_depth", MAX_DEPTH), 1), MAX_DEPTH),
    )


def build_class(name: str, keywords: Mapping[str, Any], target: ModelConfig) -> Any:
    kind = load_class("draft", name, ["load", "propose"])
    with blaming("draft", name):
        return kind(target, **keywords)
