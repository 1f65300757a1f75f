"""What `--quantization int8` and `int4` change in a model's predictions along a text.

The method is that of llama.cpp's `llama-perplexity --kl-divergence`, so that both can score the same file.
"""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from nebulasd import checks
from nebulasd.bench.common import report
from nebulasd.bench.common.flags import describe, resolve, with_quantization
from nebulasd.bench.engine.workloads import tokenizer_of
from nebulasd.model.checkpoint.quantization import LOAD_QUANTIZATIONS
from nebulasd.model.step.verify import Verifier
from nebulasd.ragged import BLOCK, blocks_for
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.layout import Setup
from nebulasd.runtime.setup.machine import cpu_threads
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.worker.calibrate import synthetic_run
from nebulasd.runtime.worker.steps import load_stage, stage_limits
from nebulasd.scheduler.messages import TARGET, Ragged

CHUNK = 512  # tokens; the second half of each is scored
MOST_CHUNKS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Options, only=("target", "target_devices", "dtype"))
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="plain text, in UTF-8")
    parser.add_argument(
        "--chunks", type=int, default=12, metavar="N", help=f"of {CHUNK} tokens (default: 12)"
    )


def run(args: argparse.Namespace) -> None:
    setup, devices = resolve(from_args(args, Options, draft="none"))
    target, device = setup.stages[TARGET], torch.device(devices[TARGET][0])
    if target.config.quantization:
        raise ValueError(f"--target: {setup.options.target} is quantized already")
    size = min(2 * BLOCK if args.quick else CHUNK, target.max_len)
    chunks = _chunks(args.text, target.model, size, checks.integer("--chunks", args.chunks, 1, MOST_CHUNKS))
    torch.set_num_threads(cpu_threads(setup.options.threads))
    exact = _logprobs(setup, device, chunks)
    rows = []
    for name in LOAD_QUANTIZATIONS:
        quantized = with_quantization(setup, name, str(device))
        ours = _logprobs(quantized, device, chunks)
        # KL(P || Q) = sum of P * (log P - log Q), where p and q are log-probabilities.
        divergence = torch.cat([(p.exp() * (p - q)).sum(1) for p, q in zip(exact, ours)])
        same = torch.cat([p.argmax(1) == q.argmax(1) for p, q in zip(exact, ours)]).float()
        row = dict(weights=name, gb=quantized.weight_bytes(TARGET, str(device)) / 1e9, positions=len(same))
        for key, values in dict(top_1_agreement=same, kl_divergence=divergence).items():
            row |= {key: values.mean().item(), f"{key}_error": values.std().item() / len(values) ** 0.5}
        rows.append(row)
    report.table(
        rows, f"Against the stored weights, with standard errors: {describe(setup, devices[TARGET])}"
    )
    report.save(args.out, "rounding", asdict(setup.options) | dict(text=str(args.text), chunk=size), rows)


def _chunks(file: Path, model: str, size: int, most: int) -> list[list[int]]:
    try:
        text = file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--text: cannot read {str(file)!r} as UTF-8: {error}") from None
    tokens = tokenizer_of(model).for_users.encode(text, add_special_tokens=False, verbose=False)
    if len(tokens) < size:
        raise ValueError(f"--text has {len(tokens)} tokens, and a chunk takes {size}")
    return [tokens[first : first + size] for first in range(0, len(tokens) - size + 1, size)][:most]


def _logprobs(setup: Setup, device: torch.device, chunks: list[list[int]]) -> list[Tensor]:
    model, size = setup.stages[TARGET], len(chunks[0])
    blocks = blocks_for(size)
    pool = torch.empty(blocks + 1, BLOCK, model.kv_width, dtype=getattr(torch, model.dtype), device=device)
    limits = replace(stage_limits(setup, TARGET, str(device), blocks * BLOCK), graphs=False)
    decoder = load_stage(setup, TARGET, device).target
    assert decoder is not None
    verifier = Verifier(decoder, pool, limits)
    scored = []
    for chunk in chunks:
        verifier.verify(replace(synthetic_run(TARGET, 1, size, 0, 0, blocks), tokens=Ragged.of([chunk])))
        logits = verifier.runner.logits(torch.arange(size // 2, size - 1, device=device))
        scored.append(logits.log_softmax(1, dtype=torch.float32).cpu())
    return scored
