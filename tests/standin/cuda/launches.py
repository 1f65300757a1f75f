"""Triton kernels. The real launcher runs, its launches only check their pointers, and the twin computes."""

import dataclasses
import functools
from types import SimpleNamespace

import torch

from tests.standin.cuda import memory, streams
from tests.standin.cuda.operators import write_results


def check_launch(kernel, *args, grid, warmup, num_warps=4, **kwargs):
    """A kernel runs on the current GPU, whatever its arguments, and reaches only that and pinned memory."""
    with streams.on_host():
        for name, value in [*zip(kernel.arg_names, args), *kwargs.items()]:
            if not isinstance(value, torch.Tensor) or not value.numel():
                continue
            gpu = memory.gpu_of(value)
            if gpu is None and not memory.is_pinned(value):
                raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
            if gpu not in (None, streams.current.gpu):
                raise RuntimeError(
                    f"{name} is on cuda:{gpu}, but the launch is on cuda:{streams.current.gpu}"
                )
    metadata = SimpleNamespace(shared=0, num_warps=num_warps)
    return SimpleNamespace(metadata=metadata, n_regs=128, _init_handles=lambda: None)


def _afresh(argument):
    """A replay finds new values in the same tensors, so a plan must forget what it had derived from them."""
    return dataclasses.replace(argument) if dataclasses.is_dataclass(argument) else argument


def patch_triton(triton):
    triton.JITFunction.run = check_launch


def patch_dispatch(dispatch):
    with_twin = dispatch.with_twin

    def decorate(reference, on_cpu, launcher):
        @functools.wraps(launcher)
        def launch(*args, **kwargs):
            results = launcher(*args, **kwargs)
            streams.current_stream().issue(
                lambda: write_results(results, reference(*map(_afresh, args), **kwargs))
            )
            return results

        return with_twin(reference, on_cpu)(launch)

    dispatch.with_twin = lambda reference, on_cpu=None: functools.partial(decorate, reference, on_cpu)
