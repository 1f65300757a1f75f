"""Canonical names for a checkpoint's tensors, which different tools spell and fuse in different ways."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nebulasd.model.checkpoint.headers import Header

_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(?:[._](weight|(?:weight_)?scale(?:_inv)?))?")
_RENAMED = {
    # A text model that is stored beside a vision tower.
    r"^(language_model\.model|model\.language_model)\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    # Draft heads.
    r"^midlayer\.": "layers.0.",
    r"^(markov_w[12]\.)": r"markov_head.\1",
    r"^confidence_proj\.": "confidence_head.proj.",
    # FP8's scale multiplies the weights under either name.
    r"\.weight_scale_inv$": ".weight_scale",
}


def plain_name(key: str) -> str:
    for pattern, plain in _RENAMED.items():
        key = re.sub(pattern, plain, key)
    return key


def separate(headers: Mapping[str, "Header"]) -> dict[str, "Header"]:
    """Return the headers under canonical names, with fused experts split into a header for each matrix."""
    return {plain_name(name): part for key, header in headers.items() for name, part in _parts(key, header)}


def _parts(key: str, header: "Header") -> Iterator[tuple[str, "Header"]]:
    if not (fused := _EXPERTS.fullmatch(key)) or not header.shape or not header.shape[0]:
        yield key, header
        return
    part = "weight_scale" if "scale" in (fused[3] or "") else "weight"
    names = fused[2].split("_")
    for index, expert in enumerate(header.split([1] * header.shape[0])):
        expert = expert._replace(shape=expert.shape[1:] or (1,))
        rows = expert.shape[0]
        halves = (
            [expert] * len(names) if rows % len(names) else expert.split([rows // len(names)] * len(names))
        )
        for name, half in zip(names, halves):
            yield f"{fused[1]}.{index}.{name}_proj.{part}", half._replace(fused=len(names) > 1)
