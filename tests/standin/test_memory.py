"""The stand-in's account of device memory and of pinned memory."""

import gc

import pytest
import torch

from nebulasd.model.step import graphs

pytestmark = pytest.mark.standin

MIB = 1 << 20


def allocate(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda:1")


@pytest.fixture
def free():
    """Of cuda:1, which is made the current GPU, with nothing cached."""
    with torch.cuda.device(1):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        yield torch.cuda.mem_get_info()[0]


def test_freed_memory_stays_reserved_until_the_cache_is_emptied(free):
    before, other = torch.cuda.memory_allocated(), torch.cuda.mem_get_info(0)
    view = allocate(8)[:1]
    assert torch.cuda.memory_allocated() == before + 8 * MIB
    assert torch.cuda.mem_get_info(0) == other
    del view
    assert torch.cuda.memory_allocated() == before
    assert torch.cuda.mem_get_info()[0] == free - 8 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == free
    assert torch.cuda.max_memory_reserved() == before + 8 * MIB
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_reserved() == torch.cuda.memory_reserved() == before


def test_graphs_of_one_pool_take_the_memory_of_the_largest(free):
    record = graphs.recorder(torch.device("cuda:1"))
    replays = [record(lambda mib=mib: allocate(mib)) for mib in (8, 6, 5)]
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == free - 8 * MIB
    del record, replays
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == free


def test_a_gpu_runs_out_of_memory(free, monkeypatch):
    monkeypatch.setenv("STANDIN_GPU_BYTES", str(torch.cuda.memory_allocated() + 10 * MIB))
    kept = allocate(6)
    with pytest.raises(torch.OutOfMemoryError):
        allocate(6)
    del kept
    allocate(6)


def test_pinning_fails_above_the_limit_and_covers_only_its_range(monkeypatch):
    monkeypatch.setenv("STANDIN_PIN_BYTES", str(MIB))
    host, runtime = torch.empty(2 * MIB, dtype=torch.uint8), torch.cuda.cudart()
    assert runtime.cudaHostRegister(host.data_ptr(), 2 * MIB, 3) == 2
    assert not host[:1].is_pinned()
    assert runtime.cudaHostRegister(host.data_ptr(), MIB // 2, 3) == 0
    assert host[: MIB // 2].is_pinned() and not host[: MIB // 2 + 1].is_pinned()
    assert runtime.cudaHostRegister(host.data_ptr() + 1, 1, 3) == 712
    assert runtime.cudaHostUnregister(host.data_ptr()) == 0
    assert not host[:1].is_pinned()
