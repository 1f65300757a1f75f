import threading
import time

import pynvml
import pytest

from nebulasd.bench.common import activity
from nebulasd.bench.common.activity import Activity


@pytest.fixture
def driver(monkeypatch):
    """NVML, with GPU i busy for 20 * (i + 1) percent. Returns its live samples, and a count of reads."""
    live, owners, read = [], {}, threading.Semaphore(0)

    def allocate():
        live.append(pynvml.c_nvmlGpmSample_t(pynvml.struct_c_nvmlGpmSample_t()))
        return live[-1]

    def address(sample):
        return bytes(sample)

    def metrics(query):
        assert address(query.sample1) != address(query.sample2)
        assert query.metrics[0].metricId == pynvml.NVML_GPM_METRIC_SM_UTIL
        [gpu] = {owners[address(query.sample1)], owners[address(query.sample2)]}
        query.metrics[0].value = 20 * (gpu + 1)
        read.release()

    monkeypatch.setattr(activity, "PERIOD_S", 0.001)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    monkeypatch.setattr(pynvml, "nvmlGpmSampleAlloc", allocate)
    monkeypatch.setattr(pynvml, "nvmlGpmSampleFree", live.remove)
    monkeypatch.setattr(pynvml, "nvmlGpmSampleGet", lambda gpu, sample: owners.update({address(sample): gpu}))
    monkeypatch.setattr(pynvml, "nvmlGpmMetricsGet", metrics)
    return live, read


def test_the_mean_over_gpus_inside_the_window(driver):
    live, read = driver
    began = time.monotonic()
    with Activity([0, 2]) as sampler:
        assert all(read.acquire(timeout=60) for _ in range(4))
    assert sampler.mean((began, time.monotonic())) == pytest.approx(0.4)
    assert sampler.mean((0, began)) is None
    assert not live


def test_a_gpu_without_the_counters_gives_none(driver, monkeypatch):
    def refuse(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlGpmSampleGet", refuse)
    with Activity([0]) as sampler:
        pass
    assert sampler.mean((0, time.monotonic())) is None and not driver[0]


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_a_busy_gpu_shows_activity():
    import torch

    from nebulasd.runtime.setup.machine import gpus

    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("GPM counters need Hopper")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    began = time.monotonic()
    with Activity([gpus()[0].index]) as sampler:
        while time.monotonic() < began + 2:
            (matrix @ matrix)[0, 0].item()
    busy = sampler.mean((began, time.monotonic()))
    if busy is None:
        pytest.skip("this driver offers no GPM counters")
    assert 0.3 < busy <= 1
