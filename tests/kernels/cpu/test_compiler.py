"""The cache of machine code, and CPUs other than this one. Each of those takes a process of its own."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numba
import pytest
import torch
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen

from nebulasd.kernels.cpu import (
    attention,
    compiler,
    dot_matmul,
    float_matmul,
    fused,
    host,
    matrices,
    moe,
    panels,
    quantizer,
    recurrent,
    row_quantization,
    sampling,
    vocabulary,
)
from nebulasd.kernels.cpu.float_types import FLOAT_ACCESS
from nebulasd.kernels.cpu.launch import Kernel
from nebulasd.kernels.cpu.pointers import Floats

ROOT = Path(__file__).parents[3]
AVX2 = "+avx,+avx2,+fma,+f16c"
SSE4 = "+sse4.2"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86 code")


def _fill(program: int, out: Floats, value: float) -> None:
    out[program] = value


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Runs a kernel as a new process would, and tells whether that took compiling."""
    Kernel(_fill)[1](torch.zeros(1), 1.0)  # the team's code is then loaded
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compiled, to_ir = [], compiler.to_ir
    monkeypatch.setattr(compiler, "to_ir", lambda *args: compiled.append(args) or to_ir(*args))

    def run():
        compiled.clear()
        out = torch.zeros(3)
        Kernel(_fill)[3](out, 2.5)
        assert out.tolist() == [2.5] * 3
        return bool(compiled)

    return run


def test_code_is_compiled_once_for_each_source_and_cpu(compiles, monkeypatch):
    assert compiles() and not compiles()
    monkeypatch.setattr(compiler, "source_digest", lambda: b"edited")
    assert compiles() and not compiles()
    monkeypatch.setattr(host, "NAME", "generic")
    assert compiles()


def test_a_damaged_or_unwritable_cache_only_costs_time(compiles, tmp_path):
    compiles()
    [file] = compiler.cache_folder().iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert compiles() and not compiles()
    (tmp_path / "nebulasd").rename(tmp_path / "moved")
    (tmp_path / "nebulasd").touch()  # no folder can be made here, even by root
    assert compiles() and compiles()


def run_for(name, features, *arguments):
    environment = os.environ | dict(NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    result = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]


def runs(features):
    """The marks of a case that needs these features of the CPU."""
    missing = [feature for feature in features.split(",") if not host.has(feature[1:])]
    return [pytest.mark.skipif(bool(missing), reason=f"this CPU lacks {missing}")]


@on_x86
@pytest.mark.parametrize(
    ("name", "features"),
    [
        pytest.param("haswell", AVX2, marks=pytest.mark.skipif(host.LANES == 8, reason="the rest ran so")),
        # LLVM heeds the last word on a feature. So these are the tiles of AVX-512 and of NEON, in AVX2.
        pytest.param("haswell", f"+avx512f,{AVX2},-avx512f", marks=pytest.mark.slow),
        pytest.param("haswell", "+neon", marks=pytest.mark.slow),
        pytest.param("x86-64-v2", SSE4, marks=pytest.mark.slow),
    ],
)
def test_the_kernels_at_another_width(name, features):
    files = [
        f"tests/kernels/cpu/test_{part}.py"
        for part in ("float_matmul", "dot_matmul", "attention", "references")
    ]
    run_for(name, features, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *files)


@on_x86
@pytest.mark.parametrize(
    ("entry", "name", "features"),
    [
        pytest.param(entry, name, features, marks=runs(features) + [pytest.mark.slow] * slow)
        for entry, name, features, slow in [
            ("AVX-512", "skylake-avx512", f"+avx512f,+avx512bw,{AVX2}", True),
            ("AVX-VNNI", "alderlake", f"+avxvnni,{AVX2}", True),
            ("portable", "haswell", "+avx,+fma", False),  # which has no float16 conversion either
        ]
    ],
)
def test_each_byte_dot_gives_the_same_bits(entry, name, features):
    chosen = f"from nebulasd.kernels.cpu.dots import BYTE_DOT; assert BYTE_DOT.name == {entry!r}"
    tests = [
        "-qx",
        "-k",
        "formula or saturate or float16",
        "tests/kernels/cpu/test_dot_matmul.py",
        "tests/kernels/cpu/test_halves.py",
    ]
    run_for(name, features, "-c", f"{chosen}; import pytest; raise SystemExit(pytest.main({tests}))")


@pytest.mark.parametrize(
    ("triple", "name", "features", "instruction", "forms"),
    [
        ("aarch64-linux-gnu", "generic", "+neon,+dotprod", r"sdot\s+v\d+\.4s", "integer"),
        pytest.param(
            "aarch64-linux-gnu", "generic", "+neon", r"fmla\s+v\d+\.4s", "all", marks=pytest.mark.slow
        ),
        pytest.param(
            "x86_64-linux-gnu",
            "skylake-avx512",
            "+avx512f",
            r"vfmadd\w+\s.*zmm",
            "all",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_kernels_compile_for(triple, name, features, instruction, forms):
    run_for(name, features, "-m", __name__, triple, instruction, forms)


def compile_for(triple, instruction, forms):
    # Numba would also emit code for this machine, which lacks the other's instructions.
    JITCodeLibrary._finalize_specific = lambda self: None
    JITCodeLibrary.get_pointer_to_function = lambda self, name: self._ensure_finalized() or 1
    JITCPUCodegen.set_env = lambda *_: None
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(host.NAME, host.FEATURES, opt=3)
    kernels = [(dot_matmul._matmul, (dot_matmul.ADDERS[bits], bits)) for bits in (4, 8)]
    if forms == "all":
        read, write = FLOAT_ACCESS[torch.float16]
        constants = {attention._attend: (read,), quantizer._quantize: (read,), fused._rope_store: (write,)}
        modules = attention, fused, matrices, moe, panels, quantizer, row_quantization, sampling
        modules += recurrent, vocabulary
        constants[vocabulary._score_ids] = (read,)
        found = [value for module in modules for value in vars(module).values() if isinstance(value, Kernel)]
        kernels += [(kernel, constants.get(kernel, ())) for kernel in found]
        kernels += [(float_matmul._multiply, form[:2]) for form in panels.FORMS.values()]
    for kernel, constants in kernels:
        module = compiler.to_ir(kernel.function, kernel.kinds(*constants))
        called = {function.name for function in module.functions if function.is_declaration}
        assert all(name.startswith("llvm.") for name in called - {"sqrt"}), called  # none of Numba's runtime
        module.triple, module.data_layout = triple, str(machine.target_data)
        if kernel in (float_matmul._multiply, dot_matmul._matmul, attention._attend, sampling._sample):
            assert re.search(instruction, machine.emit_assembly(module)), kernel.function
        else:
            assert machine.emit_object(module)


if __name__ == "__main__":
    compile_for(*sys.argv[1:])
