"""From a benchmark's flags to models, devices and lists of sizes."""

from collections.abc import Sequence
from dataclasses import replace

from nebulasd.bench.common.roofline import Machine, Roofline
from nebulasd.model.checkpoint.config import ModelConfig
from nebulasd.model.checkpoint.quantization import LOAD_QUANTIZATIONS
from nebulasd.runtime.setup.layout import Setup, first_workers, read_stages, with_models
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.setup.placement import Device
from nebulasd.runtime.setup.preflight import check_machine
from nebulasd.scheduler.messages import DRAFT, TARGET
from nebulasd.scheduler.sim.profile import StageProfile

MODEL_FLAGS = ("target", "draft", "target_devices", "draft_devices", "dtype", "load_format")


def sizes(flag: str, text: str | None, default: Sequence[int], low: int, high: int) -> list[int]:
    """Parse a flag such as `--batches 1,8,32` into distinct numbers in ascending order."""
    if text is None:
        return list(default)
    parts = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 10 and low <= int(word) <= high for word in parts):
        raise ValueError(f"{flag} must be integers from {low} to {high} with commas between, not {text!r}")
    return sorted(set(map(int, parts)))


def resolve(options: Options) -> tuple[Setup, list[list[str]]]:
    """Return the setup that a local engine would have and, for each stage, its workers' or ranks' devices."""
    options = with_models(options)
    check_machine(options)
    setup = Setup(options, read_stages(options), None, False)
    cards = setup.placement.gpu_count()
    offered = [[Device(0, name) for name in setup.placement.offered(s, cards)] for s in (DRAFT, TARGET)]
    setup, placed = first_workers(setup, offered)
    return setup, [[name for device in devices for name in device.names] for devices in placed]


def resolve_pair(options: Options, heads: bool = False) -> tuple[Setup, list[str]]:
    """Return a setup with a draft model, and each stage's first device. `heads` also allows a draft head."""
    setup, devices = resolve(options)
    if not (setup.drafter and setup.drafter.shape) or not (heads or DRAFT in setup.stages):
        what = "a model or a head" if heads else "a model"
        raise ValueError(f"--draft must name {what} here, not {setup.options.draft!r}")
    return setup, [(names or devices[TARGET])[0] for names in devices]


def with_quantization(setup: Setup, name: str, device: str) -> Setup:
    """Return the setup moved to `device`, with the target quantized as by `--quantization name`."""
    model = setup.stages[TARGET]
    model = replace(
        model,
        config=replace(model.config, load_quantization=LOAD_QUANTIZATIONS[name]),
        dtype=model.config.dtype,
    )
    changed = replace(setup, stages=setup.stages | {TARGET: model})
    return first_workers(changed, [[Device(0, device)]] * 2)[0]


def stage_roofline(setup: Setup, stage: int, device: str, machine: Machine) -> Roofline:
    """Return the roofline of a stage's model, with the weights as this device stores them."""
    config, itemsize = setup.config_on(stage, device), setup.stages[stage].itemsize
    return Roofline(config, itemsize, machine, setup.weight_itemsize(stage, device), on_cpu=device == "cpu")


def with_states(stage: StageProfile, config: ModelConfig) -> StageProfile:
    """Add the sizes of the model's recurrent state, if it has one, to its profile."""
    if not config.delta:
        return stage
    state = config.delta.state_bytes()
    return replace(stage, state_bytes=state, record_bytes=config.delta.state_bytes(records=1) - state)


def is_exact(setup: Setup, device: str) -> bool:
    """Whether speculation must give plain decoding's tokens. On a GPU in 16 bits, a near tie may differ."""
    return device == "cpu" or setup.stages[TARGET].dtype == "float32"


def proposers(options: Options) -> str:
    """Name the drafter and the lookup, for a title."""
    names = [f"draft {options.draft}"] if options.has_drafter else []
    if options.lookup_name != "none":
        names.append(f"lookup {options.lookup_name}")
    return " and ".join(names) or "draft none"


def describe(setup: Setup, devices: Sequence[str], with_lookup: bool = False) -> str:
    """Name the models, dtype and devices, for a title. Pass `with_lookup` if a whole engine runs."""
    options = setup.options
    parts = [f"target {options.target}", proposers(options) if with_lookup else f"draft {options.draft}"]
    if options.load_format == "dummy":
        parts.append("random weights")
    if setup.stages[TARGET].config.load_quantization:
        parts.append(f"target quantized to {options.quantization}")
    return f"{', '.join(parts)}, in {setup.stages[TARGET].dtype} on {', '.join(dict.fromkeys(devices))}"
