"""The commands `bench`, `simulate` and `plan`. Each is a module with `add_arguments` and `run`."""

import argparse
from importlib import import_module
from pathlib import Path

from nebulasd.files import spare_inputs

# For each command, its module under bench/ and what it measures.
BENCHMARKS = {
    "kernels": ("micro.kernels", "the kernels beside their peers and the memory bandwidth"),
    "stages": ("micro.stages", "draft and verification times beside their rooflines; writes a profile"),
    "steps": ("micro.steps", "a CPU's steps for one request, beside one read of their weights"),
    "rounding": ("micro.rounding", "what --quantization int8 and int4 change in a model's predictions"),
    "throughput": ("engine.throughput", "end to end, beside plain decoding, transformers and other servers"),
    "spec-bench": ("spec_bench.command", "tokens per round and speed-up on Spec-Bench's six tasks"),
    "interference": ("micro.interference", "how background copies slow a stage"),
    "paper": ("paper.paper", "the paper's experiments"),
    "planning": ("engine.scheduler_time", "the scheduler's own time, and how many workers it can feed"),
    "serving": ("engine.serving", "the HTTP server against the same engine offline"),
    "recovery": ("engine.recovery", "how soon service resumes after a worker dies"),
    "footprint": ("engine.footprint", "start-up time, memory and idle CPU"),
    "noise": ("micro.noise", "what sharing noise costs in acceptance"),
}
MODULES = {"simulate": "sim.simulate", "plan": "sim.capacity"}
MODULES |= {name: module for name, (module, _) in BENCHMARKS.items()}
ALSO_WRITES = {"stages": "profile.json", "throughput": "rounds.json"}  # under --out, besides NAME*.json


def main(argv: list[str]) -> None:
    command, rest = argv[0], argv[1:]
    name = command
    if command == "bench":
        listing = "\n".join(f"  {name:13} {what}" for name, (_, what) in BENCHMARKS.items())
        chooser = argparse.ArgumentParser(
            "nebulasd bench", epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        chooser.add_argument("benchmark", choices=BENCHMARKS, metavar="BENCHMARK")
        name, rest = chooser.parse_args(rest[:1]).benchmark, rest[1:]
        command = f"bench {name}"
    module = import_module(f"nebulasd.bench.{MODULES[name]}")
    parser = argparse.ArgumentParser(f"nebulasd {command}", description=module.__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write JSON and plots here")
    if name in BENCHMARKS:
        parser.add_argument("--quick", action="store_true", help="small sizes: a check that it runs")
    module.add_arguments(parser)
    args = parser.parse_args(rest)
    inputs = (vars(args) | dict(out=None, trace=None)).values()
    if trace := getattr(args, "trace", None):
        spare_inputs("--trace", trace, inputs)
    if args.out:
        for file in [
            *args.out.glob(f"{name}*.json*"),
            *args.out.glob(f"{name}*.png"),
            *args.out.glob(ALSO_WRITES.get(name, name)),
        ]:
            spare_inputs("--out", file, inputs)
        try:
            args.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"--out: cannot make {str(args.out)!r}: {error.strerror}") from None
    module.run(args)
