"""What a GPU worker needs of its machine, checked before anything is downloaded."""

import os
import runpy
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from nebulasd.runtime.setup.machine import gpus
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.setup.placement import Device, Placement
from nebulasd.scheduler.messages import TARGET

MIN_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
MIN_CAPABILITY = (8, 0)  # older cards lack bfloat16, and the shared memory that attention's tiles need


def check_machine(options: Options) -> None:
    """Check this machine, for an engine whose workers all run on it."""
    placement = Placement.before_reading(options)
    check_node(placement)
    offered = placement.offered(TARGET, placement.gpu_count())
    placement.check_room(options.target_workers or 1, [Device(0, name) for name in offered])


def check_node(placement: Placement) -> None:
    """Raise one error that names everything that this node lacks to run its GPU workers."""
    cards = placement.gpu_count()
    offered = [name for stage in placement.stages for name in placement.offered(stage, cards)]
    if all(Device(0, name).on_cpu for name in offered):
        return
    # Each check returns a message that says what is missing, or None.
    if faults := [fault for fault in (_cards(offered), _compiler(), _headers(), _driver()) if fault]:
        raise ValueError(
            f"{'. '.join(faults)}. Or run on the CPU, with --target-devices cpu --draft-devices cpu"
        )


def _cards(offered: list[str]) -> str | None:
    used = {name for each in offered for name in Device(0, each).names}
    for index, card in enumerate(gpus()):
        if f"cuda:{index}" in used and card.capability and card.capability < MIN_CAPABILITY:
            major, minor = card.capability
            return (
                f"cuda:{index} is a {card.name} of compute capability {major}.{minor}, and the kernels need "
                "8.0 (Ampere) or later; name other devices"
            )
    return None


def _compiler() -> str | None:
    """Triton builds a small C module for its launches, with CC if that is set, or else gcc or clang."""
    named = os.environ.get("CC")
    if any(map(shutil.which, [named] if named else ["gcc", "clang"])):
        return None
    if named:
        return f"Triton needs a C compiler, and CC is {named!r}, which is not one; correct or unset it"
    return "Triton needs a C compiler; install gcc (`apt install gcc`), or name one in CC"


def _headers() -> str | None:
    # The posix_local scheme has no headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    if header.is_file():
        return None
    return f"Triton needs {header}; install it (`apt install python3.{sys.version_info.minor}-dev`)"


def torch_cuda() -> str | None:
    """Return the CUDA version that torch was built for, without the seconds that importing torch takes."""
    spec = find_spec("torch")
    assert spec is not None and spec.origin is not None
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]


def _driver() -> str | None:
    import pynvml

    built = torch_cuda()
    if built is None:
        return "This torch is built for the CPU alone; install a CUDA build from pytorch.org"
    needed = int(built.split(".")[0])
    offered = pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000
    if offered >= needed:
        return None
    return (
        f"This torch is built for CUDA {built}, and driver {pynvml.nvmlSystemGetDriverVersion()} runs only "
        f"CUDA {offered}; upgrade the driver to {MIN_DRIVER.get(needed, 'the latest')} or later, "
        f"or install a torch for CUDA {offered} from pytorch.org"
    )
