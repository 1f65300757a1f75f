"""Patches each library as it is imported, so that a process that needs no torch does not load it."""

import sys
from importlib import import_module

# The function under this package that patches each module.
PATCHES = {
    "torch": "cuda.api.patch_torch",
    "triton": "cuda.launches.patch_triton",
    "nebulasd.kernels.dispatch": "cuda.launches.patch_dispatch",
    "pynvml": "nvml.patch_pynvml",
    "nebulasd.runtime.setup.preflight": "nvml.patch_preflight",
}


class Patcher:
    """A finder that lets the others find a module, and patches it once it has run."""

    def find_spec(self, name, path, target=None):
        if name not in PATCHES:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            file, function = PATCHES[name].rsplit(".", 1)
            getattr(import_module(f"tests.standin.{file}"), function)(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def install():
    sys.meta_path.insert(0, Patcher())
