import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from nebulasd.model.network import cache, loader, loading
from nebulasd.model.network.cache import WeightCache
from tests.model.network.test_decoder import prompt_scores
from tests.model.network.test_quantize import load_quantized
from tests.tiny import make_pair


@pytest.fixture
def folder(target, tmp_path):
    return str(shutil.copytree(target, tmp_path / "model"))


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda kind: tmp_path / "cache" / kind)
    monkeypatch.delenv("NEBULASD_CACHE_GB")
    return tmp_path / "cache" / "weights"


@pytest.fixture
def load(folder, monkeypatch):
    """Returns a quantized model's scores, and how many times that calibrated and quantized."""
    calls = []

    def counted(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: calls.append(name) or function(*args))

    counted(loading, "measure_importance")
    counted(loader, "quantize_matrix")

    def run(name="int4"):
        calls.clear()
        scores = prompt_scores(load_quantized(folder, name))[1]
        return scores.tolist(), calls.count("measure_importance"), calls.count("quantize_matrix")

    return run


def test_a_second_start_maps_the_same_weights_and_another_bit_width_shares_the_calibration(load, root):
    scores, calibrations, matrices = load()
    assert calibrations == 1 and matrices > 0 and load() == (scores, 0, 0)
    other = load("int8")
    assert other[0] != scores and other[1:] == (0, matrices) and load() == (scores, 0, 0)
    assert root.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("arch", ["qwen3", "qwen3_moe"])
def test_unquantized_weights_are_repacked_once_for_each_dtype(arch, tmp_path, monkeypatch):
    def scores(dtype):
        return prompt_scores(loading.load_decoder(folder, torch.device("cpu"), dtype, dummy=False))[
            1
        ].tolist()

    folder, dtypes = make_pair(tmp_path, arch)[0], (torch.float32, torch.bfloat16, torch.float16)
    first = [*map(scores, dtypes)]
    assert first[0] != first[1] != first[2] != first[0]
    monkeypatch.setattr(loader.Loader, "by_outputs", lambda *_: pytest.fail("it read a matrix again"))
    assert [*map(scores, dtypes)] == first


def test_an_edit_that_keeps_size_and_time_is_seen_and_the_old_copy_is_deleted(load, folder, root):
    scores, *work = load()
    file, old = Path(folder, "model.safetensors"), set(root.iterdir())
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(-4000, os.SEEK_END)
        opened.write(bytes(4000))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    edited, *work_again = load()
    assert edited != scores and work_again == work and old.isdisjoint(root.iterdir())


def flip(data):
    data[len(data) // 2] ^= 1
    return data


DAMAGE = dict(
    flipped=flip,
    cut=lambda data: data[:-4096],
    ragged=lambda data: data[:-5],
    empty=lambda data: b"",
    header=lambda data: data.replace(b'"group": ', b'"group":1'),
    swapped=lambda data: data[:4096] + data[8192:12288] + data[4096:8192] + data[12288:],
)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_only_costs_time(damage, load, root):
    scores = load()[0]
    [file] = root.glob("*/lm_head")
    file.write_bytes(DAMAGE[damage](bytearray(file.read_bytes())))
    assert load() == (scores, 0, 1) and load() == (scores, 0, 0)


def test_a_cache_that_is_off_or_cannot_be_written_only_costs_time(load, root, monkeypatch):
    monkeypatch.setenv("NEBULASD_CACHE_GB", "0")
    first = load()
    assert load() == first and not root.exists()
    monkeypatch.delenv("NEBULASD_CACHE_GB")
    root.parent.touch()  # no folder can be made here, even by root
    assert load() == first and load() == first


@pytest.mark.parametrize("text", ["lots", "-1", "nan"])
def test_a_bad_limit_is_refused(text, folder, monkeypatch):
    monkeypatch.setenv("NEBULASD_CACHE_GB", text)
    with pytest.raises(ValueError, match=f"NEBULASD_CACHE_GB must be .* not '{text}'"):
        WeightCache(folder, None)


def test_least_recently_used_entries_are_evicted_but_not_for_one_that_cannot_fit(folder, root, monkeypatch):
    monkeypatch.setenv("NEBULASD_CACHE_GB", "0.001")
    built = []

    def use(variant, size=400_000):
        WeightCache(folder, variant).get("x", lambda: built.append(variant) or [torch.ones(size // 4)])
        assert sum(file.stat().st_size for file in root.glob("*/*")) <= 10**6
        for entry in root.iterdir():  # file times are coarser than this test is quick
            os.utime(entry, (0, entry.stat().st_mtime - 10))

    for variant in "abac":
        use(variant)
    use("huge", 2_000_000)
    for variant in "acb":
        use(variant)
    assert built == ["a", "b", "c", "huge", "b"]


def test_of_several_workers_one_builds_and_all_map_the_file(folder):
    built = []

    def get(_):
        return WeightCache(folder, None).get("x", lambda: built.append(1) or [torch.arange(5000)])[0]

    with ThreadPoolExecutor(4) as workers:
        tensors = list(workers.map(get, range(4)))
    assert built == [1] and all(np.array_equal(tensor, np.arange(5000)) for tensor in tensors)
    assert Path("/proc/self/maps").read_text().count(str(cache.cache_folder("weights"))) == 4
