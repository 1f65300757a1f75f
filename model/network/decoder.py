"""One decoder for every architecture. It holds only weights, so the workers of a device share it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nebulasd.kernels.dispatch import BLOCK
from nebulasd.kernels.fused import add_rms_norm
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.quantization import HEAD
from nebulasd.model.checkpoint.tensors import EMBEDDING, Module
from nebulasd.model.network.layers import Attention, Layer
from nebulasd.model.network.linear import Linear, make_linear, narrowest, runs_cpu_kernels
from nebulasd.model.network.loader import Loader
from nebulasd.model.network.rope import rotation_table
from nebulasd.model.network.shard import WHOLE, Shard
from nebulasd.model.network.weights import Checkpoint, DummyWeights

MAX_LOADERS = 4  # threads; each holds two copies of a matrix while it packs it


class Decoder:
    """With a shard, `config` has the rank's own heads, and every rank must make the same calls."""

    def __init__(self, loader: Loader) -> None:
        self.device, self.dtype, self.shard = loader.device, loader.dtype, loader.shard
        self.config = config = loader.config.shard(self.shard.size)

        def layer(index: int) -> Layer:
            return loader.layer(f"model.layers.{index}", sparse=config.specs[index].sparse)

        # Packing weights for a CPU takes longer than reading them, and runs on one core.
        with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_LOADERS)) as threads:
            tables = threads.submit(_load_tables, loader)
            self.layers = list(threads.map(layer, range(config.layers)))
        self.embedding, self.output = tables.result()
        self.norm = loader.norm("model.norm")
        self.rotations = [rotation_table(rope, config.max_len).to(self.device) for rope in config.ropes]

    @torch.inference_mode()
    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        kv: list[Tensor],
        attentions: Sequence[Attention],
        taps: Sequence[tuple[int, Tensor]] = (),
    ) -> Tensor:
        """Store the tokens' KV at `slots` of each layer's pool, and return the states that `logits` takes.

        Each of `taps` is a layer's number, and a tensor that gets the residual stream before that layer.
        The number after the last stands for the states that are returned.
        `positions` are rows of the rotation tables. Rows with slots in the pool's last block are padding.
        """
        eps = self.config.eps
        rotations = [table.index_select(0, positions) for table in self.rotations]
        live = slots < len(kv[0]) - BLOCK if self.config.experts else None
        x = self.embed(tokens)
        residual = torch.zeros_like(x)
        gain = 1.0
        for index, (layer, pool, attention) in enumerate(zip(self.layers, kv, attentions)):
            x = add_rms_norm(x, residual, layer.attention_norm, eps, gain)
            for tapped, out in taps:
                if tapped == index:
                    out.copy_(residual)
            x = layer(x, residual, rotations[self.config.specs[index].rope], slots, pool, attention, live)
            gain = layer.gain
        x = add_rms_norm(x, residual, self.norm, eps, gain)
        for tapped, out in taps:
            if tapped == len(self.layers):
                out.copy_(x)
        return x

    def logits(self, states: Tensor) -> Tensor:
        """From [..., hidden] to [..., vocabulary]."""
        rows = states.to(self.dtype).reshape(-1, states.shape[-1]).contiguous()
        return self.output(_scaled(rows, self.config.scales.logits)).view(*states.shape[:-1], -1)

    def embed(self, tokens: Tensor) -> Tensor:
        return _scaled(self._look_up(tokens), self.config.scales.embedding)

    def _look_up(self, tokens: Tensor) -> Tensor:
        if self.shard.size == 1:
            return self.embedding.index_select(0, tokens).to(self.dtype)
        rows = tokens - self.shard.own(self.config.vocab_size).start
        own = rows.clamp(0, len(self.embedding) - 1)
        x = self.embedding.index_select(0, own).to(self.dtype)
        return self.shard.all_reduce(x.masked_fill_((own != rows)[:, None], 0))


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _load_tables(loader: Loader) -> tuple[Tensor, Linear]:
    """As in transformers, tying supplies whichever table the checkpoint lacks, and replaces neither."""
    config = loader.config
    names = [EMBEDDING, HEAD]
    if config.tied:
        names = [name for name in names if loader.weights.stores(f"{name}.weight")] or [EMBEDDING]
    narrows = runs_cpu_kernels(loader.device, loader.dtype)
    dtype = loader.weights.dtype_of(f"{names[0]}.weight") if narrows else None
    embedding = loader.table(names[0], config.vocab_size, config.hidden, dtype)
    if narrows:
        embedding = narrowest(embedding)
    (head,) = (
        loader.by_outputs([Module(HEAD, (config.vocab_size,), config.hidden)]) if names[1:] else [embedding]
    )
    if isinstance(head, Tensor) and torch.equal(head, embedding):
        head = embedding
    own = make_linear(loader.rounded(HEAD, head), loader.dtype)
    return embedding, own if loader.shard.size == 1 else partial(
        _all_logits, own, loader.shard, config.vocab_size
    )


def _all_logits(own: Linear, shard: Shard, vocab: int, x: Tensor) -> Tensor:
    widths, logits = [part.stop - part.start for part in shard.parts(vocab)], own(x)
    if logits.shape[1] < max(widths):
        logits = F.pad(logits, (0, 1))
    return torch.cat([part[:, :width] for part, width in zip(shard.all_gather(logits), widths)], 1)


def load_decoder(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    *,
    dummy: bool,
    config: ModelConfig | None = None,
    shard: Shard = WHOLE,
) -> Decoder:
    """`config` replaces the checkpoint's own."""
    weights = DummyWeights(device) if dummy else Checkpoint(name)
    config = config or ModelConfig.load(name, dummy=dummy)
    if isinstance(weights, Checkpoint):
        config.check(name, weights.headers)
    decoder = Decoder(Loader(config, weights, device, dtype, shard))
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # workers read the weights on streams of their own
    return decoder
