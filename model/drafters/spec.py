"""All that the rest of the engine knows of a drafter. Importing this costs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nebulasd import checks
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.quantization import Quantization
from nebulasd.model.checkpoint.source import Source
from nebulasd.model.drafters.heads.config import HeadConfig
from nebulasd.model.drafters.heads.formats import MAX_TAPS, load_head_config
from nebulasd.scheduler.messages import MAX_DEPTH
from nebulasd.scheduler.plugins import blaming, load_class

if TYPE_CHECKING:
    from nebulasd.model.drafters.base import Drafter

MAX_KV_WIDTH = 2**24
DIGITS = 3  # of a token id that lies in a pool, in base 256: a 16-bit float holds each exactly
ALIGNMENT = 16  # of the columns that a drafter adds to a target's pool; the kernels' loads are that wide


@dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    kind: str  # its class in this folder, which is built from the target's config and this spec
    source: Source
    config: ModelConfig | HeadConfig | None = None  # of its checkpoint; a user's class loads its own
    keywords: Mapping[str, Any] = field(default_factory=dict)
    kv_width: int
    taps: tuple[int, ...] = ()
    one_pass: bool = False
    max_depth: int = MAX_DEPTH
    block: int = 0  # if any, the positions that it runs whatever the depth
    stops_early: bool = False  # on a CPU, it heeds `Run.min_confidence`
    keeps_state: bool = False  # whether it needs a slot for each request

    def reach(self, depth: int) -> int:
        """The positions, from the latest token on, to which proposing may write."""
        return self.block or depth

    @property
    def shape(self) -> ModelConfig | None:
        """Of the network that a pass runs, if that is known."""
        if isinstance(self.config, HeadConfig):
            return replace(self.config.shape, vocab_size=self.config.draft_vocab, tied=False)
        return self.config

    @property
    def is_causal_lm(self) -> bool:
        """Whether transformers would propose the same from its checkpoint, a token a forward."""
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
        """This draft model, for a target with another tokenizer. Each argument builds a `Spelling`."""
        return replace(
            self,
            kind="translating:TranslatingDrafter",
            keywords=dict(draft_spelling=draft_spelling, target_spelling=target_spelling),
            kv_width=DIGITS,
            one_pass=False,
            stops_early=True,
            keeps_state=True,
        )

    def weight_bytes(self, itemsize: int) -> int:
        return self.config.weight_bytes(itemsize) if self.config else 0

    def build(self, target: ModelConfig) -> "Drafter":
        module, _, name = self.kind.partition(":")
        return getattr(import_module(f"{__package__}.{module}"), name)(target, self)


def checkpoint_spec(source: Source, target: ModelConfig) -> DrafterSpec:
    """From a config.json."""
    if head := load_head_config(source.model, target, dummy=source.dummy):
        return DrafterSpec(
            kind="heads.drafter:HeadDrafter",
            source=source,
            config=head,
            kv_width=head.kv_width,
            taps=head.taps,
            one_pass=head.one_pass,
            max_depth=min(head.max_depth, MAX_DEPTH),
            block=head.block,
        )
    config = ModelConfig.load(source.model, dummy=source.dummy)
    spec = DrafterSpec(kind="", source=source, config=config, kv_width=config.kv_width)
    if config.pard_token is not None:
        return replace(spec, kind="parallel:ParallelDrafter", one_pass=True)
    return replace(spec, kind="autoregressive:ModelDrafter", stops_early=True)


def class_spec(name: str, keywords: Mapping[str, Any], target: ModelConfig) -> DrafterSpec:
    """From an object of a user's class."""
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
