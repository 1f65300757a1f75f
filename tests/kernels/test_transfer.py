import mmap
import os
from types import SimpleNamespace

import pytest
import torch

from nebulasd.kernels.transfer import copy_int32, copy_kv, copy_kv_reference, copy_programs

SEGMENTS = [(16, 48, 16), (3, 15, 1), (37, 18, 11), (63, 0, 1)]


@pytest.fixture
def arena(device):
    """Host memory as the engine has it: a shared mapping, registered where there is a GPU."""
    descriptor = os.memfd_create("test")
    os.ftruncate(descriptor, 2**21)
    memory = torch.frombuffer(mmap.mmap(descriptor, 2**21), dtype=torch.uint8)
    os.close(descriptor)
    if device.type == "cuda":
        portable_and_mapped = 3
        assert (
            int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), portable_and_mapped))
            == 0
        )
    yield memory
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


@pytest.mark.parametrize("to_host", [False, True])
@pytest.mark.parametrize(("width", "kind"), [(1, torch.int32), (3000, torch.bfloat16), (1024, torch.float32)])
def test_copy_kv(width, kind, to_host, device, arena):
    pool, reference_host = (100 * torch.randn(2, 4, 16, width)).to(kind)
    host = arena.view(kind)[: pool.numel()].view(pool.shape).copy_(reference_host)
    reference_pool, pool = pool.clone(), pool.to(device)
    segments = torch.tensor(SEGMENTS, dtype=torch.int32)
    copy_kv(pool, host, segments[:0].to(device), to_host=to_host)
    copy_kv(pool, host, segments.to(device), to_host=to_host)
    copy_kv_reference(reference_pool, reference_host, segments, to_host=to_host)
    assert torch.equal(pool.cpu(), reference_pool) and torch.equal(host, reference_host)
    assert torch.equal(reference_pool[2, 5:], host[1, 2:13])


@pytest.mark.parametrize("sms", [14, 58, 132, 188])
def test_a_copy_leaves_most_sms_to_compute(sms, monkeypatch):
    gpu = SimpleNamespace(multi_processor_count=sms)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    assert 1 <= copy_programs(torch.device("cuda")) <= sms / 10


@pytest.mark.parametrize("count", [1, 1024, 1025])
def test_copy_int32(count, device):
    sent, back = (torch.ones(count, dtype=torch.int32, pin_memory=device.type == "cuda") for _ in range(2))
    sent.random_(2, 1000)
    near = torch.zeros(2000, dtype=torch.int32, device=device)
    copy_int32(near, sent, to_host=False)
    copy_int32(near, back, to_host=True)
    assert not near[count:].any()
    assert torch.equal(back, sent)
