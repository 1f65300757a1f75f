"""Loads a decoder from a checkpoint, quantizing it on the way or finding it in the cache."""

import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor
from tqdm import tqdm

from nebulasd.kernels.cpu import host
from nebulasd.kernels.cpu.dots import HAS_BFLOAT16_DOT
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.network.cache import Build, WeightCache
from nebulasd.model.network.calibration import measure_importance
from nebulasd.model.network.decoder import Decoder
from nebulasd.model.network.linear import LaidOut, runs_cpu_kernels
from nebulasd.model.network.loader import Loader, Preparation
from nebulasd.model.network.shard import WHOLE, Shard
from nebulasd.model.network.weights import Checkpoint, DummyWeights

BAR_DELAY_S = 1  # work that ends sooner shows no progress bar


class _Cached(Preparation):
    """A preparation that calibrates, quantizes and repacks only if the weight cache lacks a matrix."""

    def __init__(self, loader: Loader, weights: Checkpoint) -> None:
        self._config = loader.config
        self._weights = weights
        self._quiet = loader.shard.rank > 0
        on_cpu = runs_cpu_kernels(loader.device)
        layout = on_cpu and (host.LANES, host.REGISTERS, HAS_BFLOAT16_DOT and loader.dtype == torch.bfloat16)
        is_all_quantized_here = loader.config.load_quantization and not loader.config.quantization
        dense_dtype = None if is_all_quantized_here else loader.dtype
        variant = loader.config, loader.shard.rank, loader.shard.size, layout, dense_dtype
        self._cache = WeightCache(weights.folder, variant)
        self._importance: dict[str, Tensor] | None = None
        self._calibrating = threading.Lock()
        self._bar: tqdm | None = None

    def matrices(self, name: str, build: Build) -> Sequence[LaidOut]:
        def build_and_count() -> Sequence[LaidOut]:
            built = build()
            if self._bar is None:
                self._bar = self._progress(
                    "quantizing" if self._config.load_quantization else "repacking",
                    (5 if self._config.family.hybrid else 4) * self._config.layers + 1,
                )
            self._bar.update()
            return built

        return self._cache.get(name, build_and_count)

    def importance(self, name: str) -> Tensor | None:
        if not (self._config.load_quantization and self._config.load_quantization.calibrated):
            return None
        with self._calibrating:
            if self._importance is None:
                self._importance = self._calibrate()
        return self._importance.get(name)

    def _calibrate(self) -> dict[str, Tensor]:
        """Return the inputs' importance, from one cache entry for every bit width, rank and device."""
        dense = replace(self._config, load_quantization=None)

        def measure() -> list[Tensor]:
            with self._progress("calibrating", len(dense.attention_specs)) as bar:
                found = measure_importance(dense, self._weights, bar.update)
            listing = " ".join(f"{name}:{len(values)}" for name, values in found.items())
            return [torch.tensor(list(listing.encode()), dtype=torch.uint8), torch.cat(list(found.values()))]

        listing, values = WeightCache(self._weights.folder, dense).get("importance", measure)
        assert isinstance(listing, Tensor) and isinstance(values, Tensor)
        names, widths = zip(*(item.split(":") for item in listing.numpy().tobytes().decode().split()))
        return dict(zip(names, values.split(list(map(int, widths)))))

    def _progress(self, what: str, total: int) -> tqdm:
        form = "nebulasd: {desc}, only this once: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        return tqdm(
            desc=what, total=total, bar_format=form, delay=BAR_DELAY_S, mininterval=0.5, disable=self._quiet
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.update(self._bar.total - self._bar.n)  # another worker may have done the rest
            self._bar.close()


def load_decoder(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    *,
    dummy: bool,
    config: ModelConfig | None = None,
    shard: Shard = WHOLE,
) -> Decoder:
    """Load the model `name`. If `config` is given, it replaces the checkpoint's own."""
    weights = DummyWeights(device) if dummy else Checkpoint(name)
    config = config or ModelConfig.load(name, dummy=dummy)
    loader = Loader(config, weights, device, dtype, shard)
    if isinstance(weights, Checkpoint):
        config.check(name, weights.headers)
    if isinstance(weights, Checkpoint) and loader.prepares_on_cpu:
        with closing(_Cached(loader, weights)) as preparation:
            decoder = Decoder(replace(loader, preparation=preparation))
    else:
        decoder = Decoder(loader)
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # workers read the weights on streams of their own
    return decoder
