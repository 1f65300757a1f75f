"""Building layers from a checkpoint's modules. A tensor-parallel rank reads only its own part of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from nebulasd.kernels.cpu import moe as cpu
from nebulasd.kernels.cpu.tape import in_python
from nebulasd.kernels.moe import mix, mix_each
from nebulasd.kernels.packed import ALL, Matrix, Packed, stack, stackable
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.quantization import quantization_of
from nebulasd.model.checkpoint.tensors import Module, Roles, delta_tensors, expert_modules, layer_modules
from nebulasd.model.network.layers import Layer, Mixture, Mlp
from nebulasd.model.network.linear import (
    LaidOut,
    Linear,
    activation_dtype,
    lay_out,
    make_linear,
    runs_cpu_kernels,
)
from nebulasd.model.network.mixers import AttentionMixer, DeltaMixer
from nebulasd.model.network.quantize import quantize_matrix
from nebulasd.model.network.shard import WHOLE, Shard
from nebulasd.model.network.weights import Weights

CPU = torch.device("cpu")

Read = Callable[[], Sequence[Matrix]]


class Preparation:
    """Hooks for the weight cache and for calibration. This base class does neither."""

    def matrices(self, name: str, build: Callable[[], Sequence[LaidOut]]) -> Sequence[LaidOut]:
        return build()

    def importance(self, name: str) -> Tensor | None:
        """Return the importance of each input of the matmul whose first module has this name, if known."""
        return None


class _UnlikeExperts(ValueError):
    pass


@dataclass(frozen=True)
class Loader:
    """Reads modules by their names in the checkpoint. `config` and all sizes are the whole model's."""

    config: ModelConfig
    weights: Weights
    device: torch.device
    dtype: torch.dtype
    shard: Shard = WHOLE
    preparation: Preparation = field(default_factory=Preparation)

    @property
    def activation_dtype(self) -> torch.dtype:
        return activation_dtype(self.device, self.dtype)

    @property
    def prepares_on_cpu(self) -> bool:
        """Whether matrices are repacked or quantized on the CPU, instead of read straight onto their GPU."""
        return runs_cpu_kernels(self.device) or self.config.load_quantization is not None

    def norm(self, name: str, width: int | None = None) -> Tensor:
        """Load a norm's weights. Any offset is added in float32, as 16 bits would blur a small weight."""
        offset = self.config.family.norm_offset
        dtype = torch.float32 if offset else None
        return self._dense(f"{name}.weight", (width or self.config.hidden,), dtype=dtype).add_(offset)

    def table(self, name: str, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
        """Load this rank's rows of an embedding table, without repacking or quantizing them."""
        return self._dense(f"{name}.weight", (rows, columns), self.shard.local_slice(rows), dtype)

    def linear(self, name: str, outputs: int, inputs: int, biased: bool = False) -> Linear:
        return self.fused_linear([Module(name, (outputs,), inputs, biased)])

    def fused_linear(self, modules: Sequence[Module]) -> Linear:
        """Load the modules as one column-parallel matmul, which gives this rank's part of their outputs."""
        biases = [
            self._dense(f"{module.name}.bias", module.shape[:1], rows)
            for module in modules
            for rows in self._local_rows(module)
            if module.biased
        ]
        name = modules[0].alias or modules[0].name
        parts = self.laid_out(name, partial(self.by_outputs, modules, name))
        return self.linear_of(name, parts, torch.cat(biases) if biases else None)

    def linear_of(self, name: str, parts: Sequence[LaidOut], bias: Tensor | None = None) -> Linear:
        """Every matmul but an expert's is made here, so that calibration can watch their inputs by name."""
        return make_linear(parts, bias)

    def laid_out(self, name: str, read: Read, count: int = 1) -> list[LaidOut]:
        """Return `read`'s matrices laid out on the device, stacked unless they are quantized differently."""

        def build() -> list[LaidOut]:
            matrices = read()
            if stackable(matrices):
                matrices = [stack(matrices)]
            elif count > 1:
                raise _UnlikeExperts(f"the experts of {name} are not all quantized alike, which a GPU needs")
            return [self._lay_out(matrix, count) for matrix in matrices]

        parts = self.preparation.matrices(name, build)
        return [part.to(self.device) if isinstance(part, Tensor | Packed) else part for part in parts]

    def by_outputs(self, modules: Sequence[Module], matmul: str) -> list[Matrix]:
        """Read this rank's part of the outputs of each matrix in `modules`.

        `matmul` names the matmul whose inputs they take, and whose calibration therefore applies.
        """
        return [
            self._matrix(module, rows, ALL, matmul) for module in modules for rows in self._local_rows(module)
        ]

    def layer(
        self, prefix: str, inputs: int | None = None, sparse: bool = False, recurrent: bool = False
    ) -> Layer:
        """Load one layer. `inputs` is the input width of QKV, if that is not the hidden size."""
        config = self.config
        roles = layer_modules(config, prefix, inputs, sparse, recurrent)
        mlp: Mlp | Mixture = self._mixture(prefix, *roles["router"]) if sparse else self._mlp(roles)
        if isinstance(mlp, Mixture) and "shared_gate" in roles:
            mlp = replace(mlp, shared=self._mlp(roles), shared_gate=self.fused_linear(roles["shared_gate"]))
        return Layer(
            eps=config.eps,
            gain=config.scales.residual,
            mixer=self._delta_mixer(prefix, roles) if recurrent else self._attention_mixer(roles),
            mlp=mlp,
            all_reduce=self.shard.all_reduce,
            **{role: self.norm(modules[0].name) for role, modules in roles.items() if role.endswith("_norm")},
        )

    def _attention_mixer(self, roles: Roles) -> AttentionMixer:
        return AttentionMixer(
            eps=self.config.eps,
            qkv=self.fused_linear(roles["qkv"]),
            qk_norms=self._qk_norms(*roles["qk_norms"]) if "qk_norms" in roles else None,
            gate=self.fused_linear(roles["gate"]) if "gate" in roles else None,
            out=self._row_parallel_linear(*roles["out"]),
        )

    def _delta_mixer(self, prefix: str, roles: Roles) -> DeltaMixer:
        shapes = delta_tensors(self.config, prefix).items()
        convolution, norm, log_rate, bias = (self._dense(*each, dtype=torch.float32) for each in shapes)
        return DeltaMixer(
            eps=self.config.eps,
            qkvz=self.fused_linear(roles["qkvz"]),
            gates=self.fused_linear(roles["gates"]),
            convolution=convolution[:, 0].T.contiguous(),
            decay=torch.stack([log_rate.double().exp().float(), bias]),
            norm=norm,  # unlike the family's other norms, it has no offset
            out=self._row_parallel_linear(*roles["out"]),
        )

    def _lay_out(self, matrix: Matrix, count: int = 1) -> LaidOut:
        return lay_out(matrix, self.device, self.dtype, self.config.int8_activations, count)

    def _local_rows(self, module: Module) -> list[slice]:
        if module.rows:
            return list(module.rows)
        parts = [self.shard.local_slice(outputs, module.head_dim) for outputs in module.outputs]
        spans = zip(accumulate(module.outputs, initial=0), parts)
        return [slice(first + part.start, first + part.stop) for first, part in spans]

    def _qk_norms(self, q: Module, k: Module) -> Tensor:
        local = self.config.shard(self.shard.size)
        q_norm, k_norm = (self.norm(module.name, local.head_dim) for module in (q, k))
        return torch.cat([q_norm.expand(local.heads, -1), k_norm.expand(local.kv_heads, -1)])

    def _mlp(self, roles: dict[str, list[Module]]) -> Mlp:
        return Mlp(
            self.fused_linear(roles["gate_up"]), self._row_parallel_linear(*roles["down"]), self.config.gelu
        )

    def _mixture(self, prefix: str, router_module: Module) -> Mixture:
        """Load an MoE layer's router and experts.

        The experts' gate_up matmuls have the router's inputs, so they use its calibration. Their down
        matmuls see too few tokens to be calibrated.
        """
        experts = self.config.experts
        assert experts
        router = self.linear_of(
            router_module.name,
            [self._lay_out(self._dense(f"{router_module.name}.weight", router_module.shape))],
        )
        each = [expert_modules(self.config, prefix, index) for index in range(experts.count)]
        firsts = [module for roles in each for module in roles["gate_up"]]
        reads: dict[str, Read] = dict(
            gate_up=partial(self.by_outputs, firsts, router_module.name),
            down=lambda: [self._by_inputs(*roles["down"]) for roles in each],
        )
        on_cpu = runs_cpu_kernels(self.device)
        try:
            matrices: dict[str, Any] = {
                role: self.laid_out(f"{prefix}.mlp.{role}", read, experts.count)[0]
                for role, read in reads.items()
            }
        except _UnlikeExperts as error:
            if not on_cpu:
                raise ValueError(str(error)) from None
            mlps = [self._mlp(roles) for roles in each]
            return Mixture(experts, router, partial(in_python, mix_each, lambda index, x: mlps[index](x)))
        return Mixture(experts, router, partial(cpu.mix if on_cpu else mix, **matrices))

    def _row_parallel_linear(self, module: Module) -> Linear:
        """Load a matmul over this rank's inputs. The ranks' results are summed, so only one has the bias."""
        biased = module.biased and self.shard.rank == 0
        bias = self._dense(f"{module.name}.bias", module.outputs) if biased else None
        return self.linear_of(
            module.name, self.laid_out(module.name, lambda: [self._by_inputs(module)]), bias
        )

    def _by_inputs(self, module: Module) -> Matrix:
        return self._matrix(module, ALL, self.shard.local_slice(module.inputs), module.name)

    def _matrix(self, module: Module, outputs: slice, inputs: slice, matmul: str) -> Matrix:
        config, name = self.config, module.name
        matrix = self.weights.matrix(
            name,
            (sum(module.outputs), module.inputs),
            (outputs, ALL if config.load_quantization else inputs),
            quantization=config.quantization,
            device=CPU if self.prepares_on_cpu else self.device,
            dtype=None if self.prepares_on_cpu else self.dtype,
        )
        if config.load_quantization and isinstance(matrix, Tensor) and not module.stays_dense:
            importance = self.preparation.importance(matmul)
            return quantize_matrix(
                matrix, quantization_of(matmul, config.load_quantization), importance, inputs
            )
        return matrix

    def _dense(
        self, key: str, shape: tuple[int, ...], rows: slice = ALL, dtype: torch.dtype | None = None
    ) -> Tensor:
        size = len(range(shape[0])[rows]), *shape[1:]
        out = torch.empty(size, device=self.device, dtype=dtype or self.activation_dtype)
        self.weights.fill(key, out, shape, (rows,))
        return out
