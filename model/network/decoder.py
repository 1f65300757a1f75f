"""One decoder for every architecture. It holds only weights, so the workers of a device share it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nebulasd.kernels.cpu.matrices import look_up
from nebulasd.kernels.cpu.word_panels import WordPanels
from nebulasd.kernels.fused import add_rms_norm
from nebulasd.kernels.packed import Packed, dequantize
from nebulasd.kernels.recurrent.plan import LayerState
from nebulasd.model.checkpoint.quantization import LM_HEAD
from nebulasd.model.checkpoint.tensors import EMBEDDING, Module
from nebulasd.model.network.layers import Layer
from nebulasd.model.network.linear import Linear, narrowest, runs_cpu_kernels
from nebulasd.model.network.loader import Loader
from nebulasd.model.network.mixers import Attention, PagedKv
from nebulasd.model.network.reduced import ReducedLmHead
from nebulasd.model.network.rope import cos_sin_cache
from nebulasd.model.network.shard import Shard
from nebulasd.ragged import BLOCK

MAX_LOADERS = 4  # threads; each holds two copies of a matrix while it packs it


class Decoder:
    """Under tensor parallelism, `config` is this rank's shard, and every rank must make the same calls."""

    def __init__(self, loader: Loader) -> None:
        self.device, self.dtype, self.shard = loader.device, loader.dtype, loader.shard
        self.config = config = loader.config.shard(self.shard.size)

        def layer(index: int) -> Layer:
            spec = config.specs[index]
            return loader.layer(f"model.layers.{index}", sparse=spec.sparse, recurrent=spec.recurrent)

        self.activation_dtype = loader.activation_dtype
        self.embedding, self.output, self.reduced_lm_head = _load_embedding_and_lm_head(loader)
        self.layers = self._load_layers(layer)
        self.norm = loader.norm("model.norm")
        self.cos_sin = [cos_sin_cache(rope, config.max_len).to(self.device) for rope in config.ropes]

    def _load_layers(self, load: Callable[[int], Layer]) -> list[Layer]:
        # Packing weights for a CPU takes longer than reading them, and much of it runs on one core.
        with ThreadPoolExecutor(min(torch.get_num_threads(), MAX_LOADERS)) as threads:
            return list(threads.map(load, range(self.config.layers)))

    @torch.inference_mode()
    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        kv: list[Tensor],
        attentions: Sequence[Attention],
        taps: Sequence[tuple[int, Tensor]] = (),
        states: Sequence[LayerState] = (),
    ) -> Tensor:
        """Store the tokens' KV at `slots` of each layer's KV pool, and return the final hidden states.

        `kv` and `attentions` have an entry for each attention layer, and `states` for each recurrent one.
        Each of `taps` is a layer's index, and a tensor that receives the residual stream before that layer.
        The index after the last layer means the final hidden states.
        `positions` index the cos/sin caches. Tokens whose slots are in the KV pool's last block are padding.
        """
        eps = self.config.eps
        cos_sin = [table.index_select(0, positions) for table in self.cos_sin]
        live = slots < len(kv[0]) - BLOCK if self.config.experts else None
        paged = iter(
            PagedKv(pool, slots, cos_sin[spec.rope], attention)
            for spec, pool, attention in zip(self.config.attention_specs, kv, attentions)
        )
        recurrent = iter(states)
        x = self._embed(tokens)
        residual = torch.zeros_like(x)
        gain = 1.0  # multiplies `x` as it is added to the residual stream
        for index, (layer, spec) in enumerate(zip(self.layers, self.config.specs)):
            x = add_rms_norm(x, residual, layer.attention_norm, eps, gain)
            for tapped, out in taps:
                if tapped == index:
                    out.copy_(residual)
            x = layer(x, residual, next(recurrent if spec.recurrent else paged), live)
            gain = layer.gain
        x = add_rms_norm(x, residual, self.norm, eps, gain)
        for tapped, out in taps:
            if tapped == self.config.layers:
                out.copy_(x)
        return x

    def logits(self, states: Tensor) -> Tensor:
        """Apply lm_head to final hidden states, from [..., hidden] to [..., vocabulary]."""
        rows = states.to(self.activation_dtype).reshape(-1, states.shape[-1]).contiguous()
        return self.output(_scaled(rows, self.config.scales.logits)).view(*states.shape[:-1], -1)

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the tokens' embeddings in the model's dtype, for drafters."""
        return self._embed(tokens).to(self.dtype)

    def _embed(self, tokens: Tensor) -> Tensor:
        if self.shard.size == 1:
            x = self._look_up(tokens)
        else:
            local_vocab = self.shard.local_slice(self.config.vocab_size)
            rows = tokens - local_vocab.start
            inside = rows.clamp(0, local_vocab.stop - local_vocab.start - 1)
            x = self.shard.all_reduce(self._look_up(inside).masked_fill_((inside != rows)[:, None], 0))
        return _scaled(x, self.config.scales.embedding)

    def _look_up(self, rows: Tensor) -> Tensor:
        if isinstance(self.embedding, WordPanels):
            return look_up(self.embedding, rows.int().contiguous())
        return self.embedding.index_select(0, rows).to(self.activation_dtype)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _load_embedding_and_lm_head(
    loader: Loader,
) -> tuple[Tensor | WordPanels, Linear, Callable[[int], ReducedLmHead]]:
    """Return the embedding, lm_head, and a function that loads lm_head with a reduced vocabulary.

    As in transformers, tying supplies whichever of the two the checkpoint lacks, and replaces neither.
    """
    config = loader.config
    names = [EMBEDDING, LM_HEAD]
    if config.tied:
        names = [name for name in names if loader.weights.stores(f"{name}.weight")] or [EMBEDDING]
    lm_head_module = Module(names[-1], (config.vocab_size,), config.hidden)
    [lm_head] = loader.laid_out(LM_HEAD, partial(loader.by_outputs, [lm_head_module], LM_HEAD))
    embedding: Tensor | WordPanels
    if len(names) == 1 and config.load_quantization:  # the quantized lm_head is the embedding too
        assert isinstance(lm_head, WordPanels | Packed)
        embedding = lm_head if isinstance(lm_head, WordPanels) else _dense_copy(lm_head, loader.dtype)
    elif len(names) == 1 and isinstance(lm_head, Tensor):
        embedding = lm_head
    elif runs_cpu_kernels(loader.device):
        stored = loader.weights.dtype_of(f"{names[0]}.weight")
        embedding = narrowest(loader.table(names[0], config.vocab_size, config.hidden, stored), loader.dtype)
    else:
        embedding = loader.table(names[0], config.vocab_size, config.hidden)
        if isinstance(lm_head, Tensor) and torch.equal(lm_head, embedding):
            lm_head = embedding
    output = loader.linear_of(LM_HEAD, [lm_head])
    if loader.shard.size > 1:
        output = partial(_gather_logits, output, loader.shard, config.vocab_size)
    rows = embedding if len(names) == 1 else lm_head
    dense = rows if isinstance(rows, Tensor) else None
    return embedding, output, partial(ReducedLmHead, loader, lm_head_module, dense=dense)


def _dense_copy(matrix: Packed, dtype: torch.dtype) -> Tensor:
    """Dequantize a few rows at a time, since the whole matrix in float32 could take gigabytes."""
    firsts = range(0, matrix.shape[0], 4096)
    return torch.cat([dequantize(matrix, slice(first, first + 4096)).to(dtype) for first in firsts])


def _gather_logits(local_lm_head: Linear, shard: Shard, vocab: int, x: Tensor) -> Tensor:
    """Compute this rank's logits and all-gather them, padded to the widest rank's part of the vocabulary."""
    widths = [part.stop - part.start for part in shard.parts(vocab)]
    logits = local_lm_head(x)
    if logits.shape[1] < max(widths):
        logits = F.pad(logits, (0, 1))
    return torch.cat([part[:, :width] for part, width in zip(shard.all_gather(logits), widths)], 1)
