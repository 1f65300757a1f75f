"""Every call of torch passes here. It learns which device is meant, and torch itself sees only the CPU."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tests.standin.cuda import memory, streams
from tests.standin.cuda.memory import gpu_of
from tests.standin.cuda.operators import OnGpu, copy, tensors_in

# These touch no data, and make up most calls.
PLAIN = {Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.ndim.__get__, Tensor.__len__, Tensor.size}
PLAIN |= {Tensor.stride, Tensor.view, Tensor.split, Tensor.unbind, Tensor.transpose, Tensor.unsqueeze}
FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


def gpu_named(device):
    return (
        streams.gpu_index(device) if isinstance(device, int) or torch.device(device).type == "cuda" else None
    )


def device_of(tensor):
    gpu = gpu_of(tensor)
    return tensor.device if gpu is None else torch.device("cuda", gpu)


def move(tensor, device, dtype=None, non_blocking=False, copied=False):
    gpu = gpu_named(device)
    if gpu is None and gpu_of(tensor) is None:
        return tensor.to(device, dtype, copy=copied)
    if gpu == gpu_of(tensor):
        with OnGpu(gpu):
            return tensor.to(dtype=dtype, copy=copied)
    moved = torch.empty_like(tensor, dtype=dtype)
    return copy(moved if gpu is None else memory.place(moved, gpu), tensor.detach(), non_blocking)


def to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = device_of(args[0]), args[0].dtype, *args[1:]
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    return move(tensor, device or device_of(tensor), dtype, non_blocking, copy)


def numpy(tensor, *args, **kwargs):
    if gpu_of(tensor) is not None:
        raise TypeError(f"can't convert {device_of(tensor)} device type tensor to numpy")
    return tensor.numpy(**kwargs)


REPLACED = {
    Tensor.device.__get__: device_of,
    Tensor.is_cuda.__get__: lambda tensor: gpu_of(tensor) is not None,
    Tensor.is_cpu.__get__: lambda tensor: device_of(tensor).type == "cpu",
    Tensor.to: to,
    Tensor.cpu: lambda tensor: move(tensor, "cpu"),
    Tensor.cuda: lambda tensor, device="cuda", non_blocking=False: move(tensor, device, None, non_blocking),
    Tensor.tolist: lambda tensor: move(tensor, "cpu").tolist(),
    Tensor.numpy: numpy,
    Tensor.pin_memory: lambda tensor: memory.pin(tensor.clone()),
    Tensor.is_pinned: memory.is_pinned,
}


class Devices(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in PLAIN:
            return function(*args, **kwargs)
        if function in REPLACED:
            return REPLACED[function](*args, **kwargs)
        if function is Tensor.__array__:
            numpy(args[0])
        if kwargs.pop("pin_memory", False):
            made = memory.pin(function(*args, **kwargs))
            return memory.poison(made) if "empty" in function.__name__ else made
        gpu = _gpu_for(function, args, kwargs)
        if gpu is None:
            return function(*args, **kwargs)
        if function in _device._device_constructors() or "device" in kwargs:
            kwargs["device"] = "cpu"
        if function in FROM_DATA and not isinstance(args[-1], Tensor):
            return move(function(*args, **kwargs), gpu)
        with OnGpu(gpu):
            return function(*args, **kwargs)


def _gpu_for(function, args, kwargs):
    """The GPU that the call or `with torch.device(...)` names, or else that of its first tensor on one."""
    device = kwargs.get("device")
    if device is None and _device.CURRENT_DEVICE and function in _device._device_constructors():
        device = _device.CURRENT_DEVICE
    if device is not None and function is not torch._C._nn._parse_to:
        return gpu_named(device)
    for tensor in tensors_in([*args, *kwargs.values()]):
        if (gpu := gpu_of(tensor)) is not None:
            return gpu
    return None
