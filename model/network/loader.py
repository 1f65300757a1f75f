"""From a checkpoint's modules to layers. A rank reads only its own part of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from nebulasd.kernels.cpu import moe as cpu
from nebulasd.kernels.cpu.panels import to_panels
from nebulasd.kernels.cpu.tape import in_python
from nebulasd.kernels.dispatch import INTERPRETED
from nebulasd.kernels.moe import mix, mix_each
from nebulasd.kernels.packed import ALL, Matrix, stack, stackable
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.quantization import rounding_of
from nebulasd.model.checkpoint.tensors import Module, expert_modules, layer_modules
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
        """An offset is added in float32, since 16 bits would lose much of a small weight."""
        offset = self.config.family.norm_offset
        dtype = torch.float32 if offset else None
        return self._dense(f"{name}.weight", (width or self.config.hidden,), dtype=dtype).add_(offset)

    def table(self, name: str, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
        """This rank's rows of a table that is looked up, and so is never quantized."""
        return self._dense(f"{name}.weight", (rows, columns), self.shard.own(rows), dtype)

    def rounded(self, name: str, matrix: Matrix, inputs: slice = ALL) -> Matrix:
        """Those inputs of a module's matrix, rounded if it is dense and the config says so."""
        if self.config.rounding and isinstance(matrix, Tensor):
            return round_matrix(matrix, rounding_of(name, self.config.rounding), inputs)
        return matrix

    def by_outputs(self, modules: Sequence[Module]) -> list[Matrix]:
        """This rank's part of the outputs of each matrix that they hold."""
        return [self._matrix(module, rows, ALL) for module in modules for rows in self._own_rows(module)]

    def linear(self, name: str, outputs: int, inputs: int, biased: bool = False) -> Linear:
        return self.product([Module(name, (outputs,), inputs, biased)])

    def product(self, modules: Sequence[Module]) -> Linear:
        """`by_outputs`, as one product."""
        biases = [
            self._dense(f"{module.name}.bias", module.shape[:1], rows)
            for module in modules
            for rows in self._own_rows(module)
            if module.biased
        ]
        return stacked_linear(self.by_outputs(modules), self.dtype, torch.cat(biases) if biases else None)

    def layer(self, prefix: str, inputs: int | None = None, sparse: bool = False) -> Layer:
        """`inputs` is the width that Q, K and V are made from, if that is not the hidden size."""
        config = self.config
        roles = layer_modules(config, prefix, inputs, sparse)
        if sparse:
            mlp: Mlp | Mixture = self._mixture(prefix, *roles["router"])
        else:
            mlp = Mlp(self.product(roles["gate_up"]), self._summand(*roles["down"]), config.gelu)
        return Layer(
            eps=config.eps,
            gain=config.scales.residual,
            qkv=self.product(roles["qkv"]),
            qk_norms=self._qk_norms(*roles["qk_norms"]) if "qk_norms" in roles else None,
            out=self._summand(*roles["out"]),
            mlp=mlp,
            all_reduce=self.shard.all_reduce,
            **{role: self.norm(modules[0].name) for role, modules in roles.items() if role.endswith("_norm")},
        )

    def _own_rows(self, module: Module) -> list[slice]:
        spans = zip(accumulate(module.outputs, initial=0), map(self.shard.own, module.outputs))
        return [slice(first + own.start, first + own.stop) for first, own in spans]

    def _qk_norms(self, q: Module, k: Module) -> Tensor:
        own = self.config.shard(self.shard.size)
        q_norm, k_norm = (self.norm(module.name, own.head_dim) for module in (q, k))
        return torch.cat([q_norm.expand(own.heads, -1), k_norm.expand(own.kv_heads, -1)])

    def _mixture(self, prefix: str, scorer: Module) -> Mixture:
        experts = self.config.experts
        assert experts
        count = experts.count
        router = make_linear(self._dense(f"{scorer.name}.weight", scorer.shape), self.dtype)
        each = [expert_modules(self.config, prefix, index) for index in range(count)]
        firsts = [matrix for roles in each for matrix in self.by_outputs(roles["gate_up"])]
        downs = [self._by_inputs(*roles["down"]) for roles in each]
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
            raise ValueError(f"the experts of {prefix}.mlp are not all quantized alike, which a GPU needs")
        return Mixture(experts, router, partial(mix, gate_up=stack(firsts), down=stack(downs)))

    def _summand(self, module: Module) -> Linear:
        """The product of this rank's part of the inputs. The ranks' results add up, so one has the bias."""
        biased = module.biased and self.shard.rank == 0
        bias = self._dense(f"{module.name}.bias", module.outputs) if biased else None
        return make_linear(self._by_inputs(module), self.dtype, bias)

    def _by_inputs(self, module: Module) -> Matrix:
        return self._matrix(module, ALL, self.shard.own(module.inputs))

    def _matrix(self, module: Module, outputs: slice, inputs: slice) -> Matrix:
        config, name = self.config, module.name
        as_stored = config.rounding or runs_cpu_kernels(self.device, self.dtype)
        matrix = self.weights.matrix(
            name,
            (sum(module.outputs), module.inputs),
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
