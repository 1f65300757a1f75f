"""The shape of Qwen3.5's recurrent layers (Gated DeltaNet), and the size of their state."""

from dataclasses import dataclass
from reprlib import repr as brief

from nebulasd import checks
from nebulasd.model.checkpoint.fields import Raw, read_size

CONV_WIDTH = 4
MAX_KEY_DIM = 256  # the kernels keep a strip of a head's state in registers or in the first cache
MAX_VALUE_HEADS = 512
LINEAR, FULL = "linear_attention", "full_attention"


@dataclass(frozen=True)
class DeltaNet:
    layers: frozenset[int]  # the others are attention layers
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The width of q, k and v together, which the convolution runs over."""
        return 2 * self.keys + self.values

    @property
    def input_width(self) -> int:
        """The floats of one token's record in one layer: q, k and v, and two gates for each value head."""
        return self.channels + 2 * self.value_heads

    @property
    def matrix_floats(self) -> int:
        return len(self.layers) * self.values * self.key_dim

    def state_bytes(self, records: int = 0) -> int:
        """Return the size of one request's state in all layers, with room for so many tokens' records."""
        return 4 * (self.matrix_floats + (CONV_WIDTH - 1 + records) * len(self.layers) * self.input_width)


def parse_delta_net(raw: Raw, layers: int) -> DeltaNet | None:
    """Return None if every layer is an attention layer."""
    every = read_size(raw, "full_attention_interval", 4)
    kinds = checks.items("config.json: layer_types", raw.get("layer_types") or [])
    kinds = kinds or [LINEAR if (index + 1) % every else FULL for index in range(layers)]
    if unknown := [kind for kind in kinds if kind not in (LINEAR, FULL)]:
        raise ValueError(f"layer_types has {brief(unknown[0])}, which is not supported")
    if len(kinds) < layers:
        raise ValueError(f"layer_types names {len(kinds)} of its {layers} layers")
    if FULL not in kinds[:layers]:
        raise ValueError("a model with no attention layer is not supported")
    if LINEAR not in kinds[:layers]:
        return None
    if (width := read_size(raw, "linear_conv_kernel_dim", CONV_WIDTH)) != CONV_WIDTH:
        raise ValueError(f"linear_conv_kernel_dim is {width}; only {CONV_WIDTH} is supported")
    delta = DeltaNet(
        layers=frozenset(index for index in range(layers) if kinds[index] == LINEAR),
        key_heads=read_size(raw, "linear_num_key_heads", 16),
        value_heads=read_size(raw, "linear_num_value_heads", 32, MAX_VALUE_HEADS),
        key_dim=read_size(raw, "linear_key_head_dim", 128, MAX_KEY_DIM),
        value_dim=read_size(raw, "linear_value_head_dim", 128),
    )
    if delta.value_heads % delta.key_heads:
        raise ValueError(
            f"{delta.value_heads} value heads over {delta.key_heads} key heads are not supported"
        )
    return delta
