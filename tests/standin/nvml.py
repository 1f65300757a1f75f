"""NVML's view of the stand-in: idle GPUs, with no activity counters."""

from types import SimpleNamespace

from tests.standin import settings

NAME = "Stand-in"


def patch_pynvml(pynvml):
    def memory(handle):
        return SimpleNamespace(total=settings.gpu_bytes(), free=settings.gpu_bytes(), used=0)

    def unsupported(*args):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    vars(pynvml).update(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580.65.06",
        nvmlSystemGetCudaDriverVersion=lambda: 13000,
        nvmlSystemGetCudaDriverVersion_v2=lambda: 13000,
        nvmlDeviceGetCount=lambda: settings.GPUS,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda handle: f"GPU-standin-{handle}",
        nvmlDeviceGetName=lambda handle: NAME,
        nvmlDeviceGetMemoryInfo=memory,
        nvmlDeviceGetCudaComputeCapability=lambda handle: (9, 0),
        nvmlGpmSampleAlloc=unsupported,
    )


def patch_preflight(preflight):
    """The installed torch may be a CPU's build."""
    preflight.torch_cuda = lambda: "13.0"
