"""The transformers baselines, on the same weights and requests. They are greedy and ignore end tokens."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nebulasd.bench.engine.workloads import RequestSet
from nebulasd.kernels.packed import Packed, dequantize
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.network.weights import DummyWeights
from nebulasd.runtime.setup.layout import Setup, StageModel
from nebulasd.runtime.setup.machine import cpu_threads
from nebulasd.scheduler.messages import DRAFT, TARGET

Outputs = list[list[int]]


def serve(
    system: str, setup: Setup, device: str, loads: Sequence[RequestSet], graphs: bool = False
) -> list[tuple[Outputs, float]]:
    """Return each load's outputs and seconds. Loading, cache set-up and warm-up are not timed."""
    torch.set_num_threads(cpu_threads(setup.options.threads))
    on_gpu = device != "cpu"
    dummy = setup.options.load_format == "dummy"
    if on_gpu:
        torch.cuda.set_device(device)
    results = []
    model = load_model(setup.stages[TARGET], device, dummy)
    draft = load_model(setup.stages[DRAFT], device, dummy) if system == "assisted" else None
    with _runner(system, model, draft, graphs) as run:
        for load in loads:
            # A GPU captures graphs and chooses kernels for each new shape; a CPU has only lazy set-up.
            run(load if on_gpu else replace(load, prompts=load.prompts[:1], lengths=[2]))
            began = time.perf_counter()
            results.append((run(load), time.perf_counter() - began))
    return results


def load_model(stage: StageModel, device: str, dummy: bool) -> Any:
    from transformers import AutoModelForCausalLM, GenerationConfig, logging

    logging.disable_progress_bar()
    dtype = getattr(torch, stage.dtype)
    if dummy:
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(_config(stage.config), dtype=dtype)
        _fill(model, stage.config, torch.device(device))
    else:
        model = AutoModelForCausalLM.from_pretrained(stage.model, dtype=dtype).to(device)
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
    return model.eval()


def _fill(model: Any, config: ModelConfig, device: torch.device) -> None:
    """Fill the model with the engine's random weights, dequantizing those that are quantized."""
    weights = DummyWeights(device)
    for key, weight in _as_stored(model):
        if weight.ndim != 2:
            weights.fill(key, weight)
            continue
        module, shape = key.removesuffix(".weight"), (weight.shape[0], weight.shape[1])
        matrix = weights.matrix(
            module, shape, quantization=config.quantization, device=device, dtype=weight.dtype
        )
        order = matrix.order if isinstance(matrix, Packed) else None
        weight[:, slice(None) if order is None else order] = dequantize(matrix).to(weight.dtype)


def _as_stored(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the model's weights under their checkpoint names, splitting experts that transformers fuses."""
    for key, weight in model.named_parameters():
        if ".experts." not in key:
            yield key, weight.data
            continue
        module, _, fused = key.rpartition(".")
        names = fused.removesuffix("_proj").split("_")
        for index, expert in enumerate(weight.data):
            for name, part in zip(names, expert.chunk(len(names))):
                yield f"{module}.{index}.{name}_proj.weight", part


def _config(ours: ModelConfig) -> Any:
    """Build a transformers config from ours, since the built-in model shapes have no config.json."""
    from transformers import AutoConfig

    rope = ours.ropes[0]
    scaling = None if rope["rope_type"] == "default" else {key: rope[key] for key in rope.keys() - {"pairs"}}
    raw = ours.raw | dict(rope_scaling=scaling, rope_theta=rope["rope_theta"], eos_token_id=None)
    raw.pop("rope_parameters", None)
    raw.pop("quantization_config", None)
    return AutoConfig.for_model(**raw)


@contextmanager
def _runner(system: str, model: Any, draft: Any, graphs: bool) -> Iterator[Callable[[RequestSet], Outputs]]:
    if system != "generate_batch":
        yield partial(_generate, model, draft)
        return
    from transformers import ContinuousBatchingConfig

    # This is the loop inside `generate_batch`. Called directly, it takes a length for each request, and
    # keeps its cache between runs. Like our engine here, it reuses no prefixes.
    model.generation_config.eos_token_id = -1
    # Left to itself, it would take most of a host's memory for the cache.
    small = dict(num_blocks=64, max_batch_tokens=512) if model.device.type == "cpu" else {}
    config = ContinuousBatchingConfig(use_cuda_graph=graphs, allow_block_sharing=False, **small)
    with model.continuous_batching_context_manager(continuous_batching_config=config, timeout=5) as manager:
        yield partial(_generate_batch, manager)


def _generate(model: Any, draft: Any, load: RequestSet) -> Outputs:
    """Run left-padded static batches, one after another. Assisted generation takes one request at a time."""
    size = load.concurrency if draft is None else 1
    outputs: Outputs = []
    for first in range(0, len(load.prompts), size):
        prompts, lengths = load.prompts[first : first + size], load.lengths[first : first + size]
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        with torch.inference_mode():
            rows = model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=max(lengths),
                assistant_model=draft,
            )
        outputs += [row[width : width + length] for row, length in zip(rows.tolist(), lengths)]
    return outputs


def _generate_batch(manager: Any, load: RequestSet) -> Outputs:
    ids: list[str] = []
    done: dict[str, list[int]] = {}
    while len(done) < len(load.prompts):
        while (i := len(ids)) < len(load.prompts) and i - len(done) < load.concurrency:
            ids.append(manager.add_request(load.prompts[i], max_new_tokens=load.lengths[i]))
        result = manager.get_result(timeout=1)
        if result is None:
            if not manager.is_running():
                raise RuntimeError("transformers' batching thread has stopped")
        elif result.error:
            raise RuntimeError(f"transformers failed a request: {result.error}")
        elif result.is_finished():
            done[result.request_id] = result.generated_tokens
    return [done[id] for id in ids]
