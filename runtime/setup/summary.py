"""The lines that an engine prints at start-up: what it is loading, and then its KV capacity."""

from collections import Counter
from collections.abc import Sequence

from nebulasd.ragged import BLOCK
from nebulasd.runtime.setup.layout import Setup
from nebulasd.scheduler.messages import STAGES, TARGET
from nebulasd.scheduler.tables.workers import WorkerSpec


def announce(setup: Setup) -> str:
    """Return the line that names the models being loaded."""
    options = setup.options
    form = f" in {str(options.quantization).lower()}" if setup.stages[TARGET].config.load_quantization else ""
    draft = f", and {options.draft} as its draft" if setup.drafter else ""
    return f"nebulasd: loading {options.target}{form}{draft}"


def summarize(setup: Setup, specs: Sequence[WorkerSpec], max_len: int) -> str:
    """Describe the memory for KV and states, and the longest request. Warn if a KV pool limits that."""
    stores = {(spec.stage, spec.node): spec.host_blocks for spec in specs if spec.host_blocks}
    parts = Counter(_describe_kv_pool(spec) for spec in specs)
    parts += Counter(f"{STAGES[stage]} host store {size * BLOCK:,}" for (stage, _), size in stores.items())
    lines = [f"nebulasd: KV in tokens: {_listed(parts)}; the longest request is {max_len:,}"]
    states = Counter(
        f"{STAGES[spec.stage]} on {spec.device} {spec.states.requests:,}" for spec in specs if spec.states
    )
    if states:
        lines.append(f"nebulasd: recurrent states, in requests: {_listed(states)}")
    if max_len < (length := setup.stages[TARGET].max_len):
        on_gpu = any(spec.stage == TARGET and spec.device.startswith("cuda") for spec in specs)
        by_memory = on_gpu and not setup.options.device_kv_tokens
        cure = (
            "--gpu-memory-utilization, or give the draft another GPU" if by_memory else "--device-kv-tokens"
        )
        lines.append(
            f"nebulasd: warning: a target's KV pool limits requests to {max_len:,} of the model's "
            f"{length:,} tokens; raise {cure}"
        )
    return "\n".join(lines)


def _listed(parts: Counter[str]) -> str:
    return ", ".join(f"{part} (x{count})" if count > 1 else part for part, count in parts.items())


def _describe_kv_pool(spec: WorkerSpec) -> str:
    most = f" ({(spec.blocks + spec.spare_blocks) * BLOCK:,} at depth 0)" if spec.spare_blocks else ""
    return f"{STAGES[spec.stage]} on {spec.device} {spec.blocks * BLOCK:,}{most}"
