"""From a checkpoint's modules to layers. A rank reads only its own part of each."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nebulasd.kernels.cpu import moe as cpu
from nebulasd.kernels.cpu.panels import to_panels
from nebulasd.kernels.cpu.tape import in_python
from nebulasd.kernels.dispatch import INTERPRETED
from nebulasd.kernels.moe import mix, mix_each
from nebulasd.kernels.packed import ALL, Matrix, stack, stackable
from nebulasd.model.checkpoint.architectures import Experts
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.quantization import rounding_of
from nebulasd.model.network.layers import Layer, Mixture, Mlp
from nebulasd.model.network.linear import Linear, make_linear, narrowest, runs_cpu_kernels, stacked_linear
from nebulasd.model.network.rounding import round_matrix
from nebulasd.model.network.shard import WHOLE, Shard
from nebulasd.model.network.weights import Weights


@dataclass(frozen=True)
class Loader:
    """Reads modules by their names in the checkpoint. `config` and all sizes are the whole model's."""

    config: ModelConfig
    weights: Weights
    device: torch.device
    dtype: torch.dtype
    shard: Shard = WHOLE

    def norm(self, name: str, width: int | None = None) -> Tensor:
        return self._dense(f"{name}.weight", (width or self.config.hidden,))

    def table(self, name: str, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
        """This rank's rows of a table that is looked up, and so is never quantized."""
        return self._dense(f"{name}.weight", (rows, columns), self.shard.own(rows), dtype)

    def rounded(self, name: str, matrix: Matrix, inputs: slice = ALL) -> Matrix:
        """Those inputs of a module's matrix, rounded if it is dense and the config says so."""
        if self.config.rounding and isinstance(matrix, Tensor):
            return round_matrix(matrix, rounding_of(name, self.config.rounding), inputs)
        return matrix

    def by_outputs(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self._matrix(name, (outputs, inputs), (self.shard.own(outputs), ALL))

    def linear(self, outputs: dict[str, int], inputs: int, biased: bool = False) -> Linear:
        """The named modules as one product, which gives this rank's part of the outputs of each."""
        matrices = [self.by_outputs(name, rows, inputs) for name, rows in outputs.items()]
        biases = (
            self._dense(f"{name}.bias", (rows,), self.shard.own(rows)) for name, rows in outputs.items()
        )
        return stacked_linear(matrices, self.dtype, torch.cat(list(biases)) if biased else None)

    def projections(self, module: str, inputs: int, **outputs: int) -> Linear:
        """Some of a layer's Q, K and V."""
        named = {f"{module}.{name}_proj": rows for name, rows in outputs.items()}
        return self.linear(named, inputs, self.config.qkv_bias)

    def layer(self, prefix: str, inputs: int | None = None, experts: Experts | None = None) -> Layer:
        """`inputs` is the width that Q, K and V are made from, if that is not the hidden size."""
        config, attention, mlp = self.config, f"{prefix}.self_attn", f"{prefix}.mlp"
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        return Layer(
            eps=config.eps,
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            qkv=self.projections(attention, inputs or config.hidden, q=q, k=kv, v=kv),
            qk_norms=self._qk_norms(attention) if config.qk_norm else None,
            out=self._summand(f"{attention}.o_proj", q, config.out_bias),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            mlp=self._mixture(mlp, experts) if experts else self._mlp(mlp, config.mlp),
            all_reduce=self.shard.all_reduce,
        )

    def _qk_norms(self, attention: str) -> Tensor:
        own = self.config.shard(self.shard.size)
        q_norm, k_norm = (self.norm(f"{attention}.{name}_norm", own.head_dim) for name in "qk")
        return torch.cat([q_norm.expand(own.heads, -1), k_norm.expand(own.kv_heads, -1)])

    def _mlp(self, module: str, width: int) -> Mlp:
        config = self.config
        outputs = {f"{module}.gate_proj": width, f"{module}.up_proj": width}
        return Mlp(
            gate_up=self.linear(outputs, config.hidden, config.mlp_bias),
            down=self._summand(f"{module}.down_proj", width, config.mlp_bias),
        )

    def _mixture(self, module: str, experts: Experts) -> Mixture:
        hidden, width, count = self.config.hidden, experts.width, experts.count
        router = make_linear(self._dense(f"{module}.gate.weight", (count, hidden)), self.dtype)
        names = [f"{module}.experts.{index}" for index in range(count)]
        firsts = [
            self.by_outputs(f"{name}.{part}_proj", width, hidden) for name in names for part in ("gate", "up")
        ]
        downs = [self._by_inputs(f"{name}.down_proj", width) for name in names]
        alike = stackable(firsts) and stackable(downs)
        if alike and runs_cpu_kernels(self.device, self.dtype):
            gate_up, down = (to_panels(narrowest(stack(matrices)), count) for matrices in (firsts, downs))
            return Mixture(experts, router, partial(cpu.mix, gate_up=gate_up, down=down))
        if self.device.type == "cpu" and not INTERPRETED:
            mlps = [
                Mlp(stacked_linear(pair, self.dtype), make_linear(down, self.dtype))
                for *pair, down in zip(firsts[::2], firsts[1::2], downs)
            ]
            return Mixture(experts, router, partial(in_python, mix_each, lambda index, x: mlps[index](x)))
        if not alike:
            raise ValueError(f"the experts of {module} are not all quantized alike, which a GPU needs")
        return Mixture(experts, router, partial(mix, gate_up=stack(firsts), down=stack(downs)))

    def _summand(self, name: str, inputs: int, biased: bool) -> Linear:
        """The product of this rank's part of the inputs. The ranks' results add up, so one has the bias."""
        bias = self._dense(f"{name}.bias", (self.config.hidden,)) if biased and self.shard.rank == 0 else None
        return make_linear(self._by_inputs(name, inputs), self.dtype, bias)

    def _by_inputs(self, name: str, inputs: int) -> Matrix:
        return self._matrix(name, (self.config.hidden, inputs), (ALL, self.shard.own(inputs)))

    def _matrix(self, name: str, shape: tuple[int, int], cut: tuple[slice, slice]) -> Matrix:
        config, (outputs, inputs) = self.config, cut
        as_stored = config.rounding or runs_cpu_kernels(self.device, self.dtype)
        matrix = self.weights.matrix(
            name,
            shape,
            (outputs, ALL if config.rounding else inputs),
            quantization=config.quantization,
            device=self.device,
            dtype=self.weights.dtype_of(f"{name}.weight") if as_stored else self.dtype,
        )
        return self.rounded(name, matrix, inputs)

    def _dense(
        self, key: str, shape: tuple[int, ...], rows: slice = ALL, dtype: torch.dtype | None = None
    ) -> Tensor:
        out = torch.empty(
            len(range(shape[0])[rows]), *shape[1:], device=self.device, dtype=dtype or self.dtype
        )
        self.weights.fill(key, out, shape, (rows,))
        return out
