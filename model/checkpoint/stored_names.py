"""Tools spell and group the same tensors in several ways. This gives each one name. It needs no torch."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nebulasd.model.checkpoint.headers import Header

_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(?:[._](weight|(?:weight_)?scale(?:_inv)?))?")
_RENAMED = {  # beside a vision tower; in a draft head; and FP8's scale, which multiplies under either name
    r"^(language_model\.model|model\.language_model)\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^midlayer\.": "layers.0.",
    r"^(markov_w[12]\.)": r"markov_head.\1",
    r"^confidence_proj\.": "confidence_head.proj.",
    r"\.weight_scale_inv$": ".weight_scale",
}


def plain_name(key: str) -> str:
    for pattern, plain in _RENAMED.items():
        key = re.sub(pattern, plain, key)
    return key


def separate(headers: Mapping[str, "Header"]) -> dict[str, "Header"]:
    """Each matrix of each expert gets a header of its own, into the tensor that holds them all."""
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
