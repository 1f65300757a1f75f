"""What one ATen operator does on a GPU: it is checked, gets memory for its results, and joins a stream."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.standin.cuda import cublas, memory, streams
from tests.standin.cuda.memory import gpu_of

SEQUENCES = list, tuple
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, SEQUENCES):
            found += tensors_in(value)
    return found


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, SEQUENCES):
        return [map_tensors(function, item) for item in value]
    return value


def write_results(destinations, results):
    for destination, result in zip(tensors_in([destinations]), tensors_in([results]), strict=True):
        destination.copy_(result)


def copy(destination, source, non_blocking=False):
    """Between the host and a GPU, or two GPUs. Only a copy of pinned memory can leave the host running."""
    gpus = [gpu for gpu in map(gpu_of, (source, destination)) if gpu is not None]
    first, last = streams.current_stream(gpus[0]), streams.current_stream(gpus[-1])
    if first is not last:
        first.wait_stream(last)
    first.issue(lambda: destination.copy_(source))
    if first is not last:
        last.wait_stream(first)
    for end in source, destination:
        if gpu_of(end) is None and not (non_blocking and memory.is_pinned(end)):
            first.synchronize()
    return destination


class OnGpu(TorchDispatchMode):
    """Entered for each call of torch that has a tensor on this GPU, or asks for one."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    # The inherited pair also keeps state for torch's compiler, which takes longer than most operators.
    def __enter__(self):
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *error):
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch would import its compiler

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _is_composite(operator):  # seen only in inference mode
            with self:
                return operator.decompose(*args, **kwargs)
        name = operator.overloadpacket.__name__
        if _is_view(operator):
            return operator(*args, **kwargs)
        if (
            name == "copy_"
            and gpu_of(args[0]) != gpu_of(args[1])
            and (args[1].ndim or gpu_of(args[0]) is None)
        ):
            return copy(*args, **kwargs)
        if not name.startswith("new_") and not name.endswith("_like"):  # these read only a shape
            args = self._checked(name, args, kwargs)
        return self._issue(name, operator, args, kwargs)

    def _checked(self, name, args, kwargs):
        """The host may supply scalars and indices. They are read now, as a launch would."""
        tensors = tensors_in([*args, *kwargs.values()])
        strangers = [tensor for tensor in tensors if gpu_of(tensor) != self.gpu]
        if name.rstrip("_") == "addcmul" and None in map(gpu_of, args[:2]):
            raise RuntimeError("on a GPU, addcmul takes a scalar of the host only as its last tensor")
        for tensor in strangers:
            on_host = gpu_of(tensor) is None
            if on_host and name in INDEXING and any(tensor is index for index in args[1]):
                streams.current_stream(self.gpu).synchronize()
            elif not on_host or tensor.ndim:
                other = "cpu" if on_host else f"cuda:{gpu_of(tensor)}"
                raise RuntimeError(
                    f"{name} needs tensors on the same device, not cuda:{self.gpu} and {other}"
                )
        return map_tensors(lambda t: t.clone() if gpu_of(t) is None else t, args) if strangers else args

    def _issue(self, name, operator, args, kwargs):
        stream = streams.current_stream(self.gpu)
        waits = _shape_depends_on_data(name, operator, args)
        if waits:
            stream.synchronize()
        if name.rstrip("_") in cublas.PRODUCTS:
            cublas.use_workspace(stream)
        if operator._schema.is_mutable:
            stream.issue(lambda: operator(*args, **kwargs))
            return _written(operator, args, kwargs)
        # A dry run finds the results' shapes. Integers may not have been written yet, and 0 is a safe index.
        results = operator(*(args if waits else map_tensors(_zero_integers, args)), **kwargs)
        outputs = [memory.place(tensor, self.gpu) for tensor in tensors_in([results])]
        if outputs and "empty" not in name:
            stream.issue(lambda: write_results(outputs, operator(*args, **kwargs)))
        return results


@functools.cache
def _is_composite(operator):
    return operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd")


@functools.cache
def _is_view(operator):
    unmarked = operator is torch.ops.aten._unsafe_view.default
    return operator.is_view or torch.Tag.inplace_view in operator.tags or unmarked


def _zero_integers(tensor):
    is_index = tensor.dtype in (torch.int32, torch.int64) and gpu_of(tensor) is not None
    return torch.zeros_like(tensor) if is_index else tensor


def _shape_depends_on_data(name, operator, args):
    """As for `item` and `nonzero`, which must wait for the GPU to know what to return."""
    if name == "index":
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def _written(operator, args, kwargs):
    """What an operator returns that works in place, or into `out`."""
    outs = tuple(kwargs[argument.name] for argument in operator._schema.arguments if argument.is_out)
    return outs if len(outs) > 1 else (*outs, *args)[0]
