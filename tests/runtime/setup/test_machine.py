"""What the machine offers, and what is said when it lacks something."""

import sysconfig
from types import SimpleNamespace

import pynvml
import pytest

from nebulasd import LLM
from nebulasd.runtime.setup import machine, preflight
from nebulasd.runtime.setup.options import Options
from nebulasd.runtime.setup.placement import Placement


def failing(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def nvml(monkeypatch):
    """Two GPUs, whose driver runs CUDA 12.8. Returns a function that replaces more of NVML."""

    def patch(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    patch(
        Init=lambda: None,
        DeviceGetCount=lambda: 2,
        DeviceGetHandleByIndex=lambda index: index,
        DeviceGetUUID="GPU-{}".format,
        DeviceGetName="card {}".format,
        DeviceGetMemoryInfo=lambda handle: SimpleNamespace(free=80 << 30),
        SystemGetCudaDriverVersion_v2=lambda: 12080,
        SystemGetDriverVersion=lambda: "570.86",
    )
    return patch


def test_gpus_under_mig_are_still_gpus(nvml, monkeypatch):
    nvml(DeviceGetMemoryInfo=failing(pynvml.NVML_ERROR_NO_PERMISSION))
    assert [gpu.index for gpu in machine.gpus()] == [0, 1]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-abc")
    nvml(DeviceGetHandleByUUID=str, DeviceGetDeviceHandleFromMigDeviceHandle=lambda _: 1, DeviceGetIndex=int)
    assert machine.gpus() == [machine.Gpu("card MIG-abc", 0, 1)]


def test_only_a_machine_without_nvml_selects_the_cpu_in_silence(nvml, monkeypatch, capsys):
    nvml(Init=failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert machine.gpus() == [] and not capsys.readouterr().err
    machine._warn_once.cache_clear()
    nvml(Init=failing(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    assert machine.gpus() == [] and "driver is not loaded" in capsys.readouterr().err
    nvml(Init=failing(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    with pytest.raises(ValueError, match=r"version mismatch.*CUDA_VISIBLE_DEVICES"):
        machine.gpus()
    assert Placement.before_reading(Options(draft="none", target_devices="cpu")).gpu_count() == 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine.gpus() == []


@pytest.mark.parametrize(
    ("lack", "cure"),
    [
        ("compiler", "apt install gcc"),
        ("headers", r"Python\.h.*-dev"),
        ("driver", "CUDA 13.0, and driver 570.86.* 580 or later"),
        ("build", "install a CUDA build"),
    ],
)
def test_what_a_gpu_needs_is_checked_before_any_download(nvml, monkeypatch, tmp_path, lack, cure):
    (tmp_path / "gcc").touch(0o755 if lack != "compiler" else 0o644)
    (tmp_path / ("Python.h" if lack != "headers" else "other.h")).touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(
        preflight, "sysconfig", SimpleNamespace(**vars(sysconfig) | dict(get_path=lambda *_: tmp_path))
    )
    monkeypatch.setattr(preflight, "torch_cuda", lambda: dict(driver="13.0", build=None).get(lack, "12.9"))
    monkeypatch.setattr("nebulasd.model.checkpoint.hub.snapshot", lambda *_: pytest.fail("it downloaded"))
    with pytest.raises(ValueError, match=cure) as error:
        LLM(target="some/model", draft="none")
    assert str(error.value).count(";") == 1
    preflight.check_machine(Options(draft="none", target_devices="cpu"))


def test_torchs_cuda_is_read_without_importing_it():
    import torch

    assert preflight.torch_cuda() == torch.version.cuda


def test_a_containers_limits_are_respected(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.usable_memory() > 2**20 and machine.usable_cores() >= 1
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text(f"{2**20}\n")
    assert (machine.usable_cores(), machine.usable_memory()) == (1, 2**20)


@pytest.mark.parametrize(
    "line, folder, limit, used, cached",
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        (
            "4:memory:/job/step",
            "memory/job",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_active_file",
        ),
    ],
)
def test_memory_that_a_parent_cgroup_uses_is_not_free(
    line, folder, limit, used, cached, monkeypatch, tmp_path
):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "own").write_text(line)
    for name, content in (limit, 9000), (used, 7000), ("memory.stat", f"anon 6000\n{cached} 1000"):
        (tmp_path / folder / name).write_text(f"{content}\n")
    assert machine.usable_memory() == 3000


def test_threads_are_the_option_else_omp_num_threads_else_the_physical_cores(monkeypatch, tmp_path):
    for cpu, siblings in enumerate(["0,2", "1,3", "0,2", "1,3", "4"]):
        (tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}" / "topology" / "thread_siblings_list").write_text(siblings + "\n")
    monkeypatch.setattr(machine, "CPUS", tmp_path)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 2, 3, 4, 9})
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert machine.cpu_threads() == 4
    monkeypatch.setenv("OMP_NUM_THREADS", "6,2")
    assert (machine.cpu_threads(), machine.cpu_threads(3)) == (6, 3)
    monkeypatch.setenv("OMP_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="OMP_NUM_THREADS must be a positive whole number, not 'many'"):
        machine.cpu_threads()
