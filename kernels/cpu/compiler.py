# mypy: allow-untyped-defs
"""Compile a CPU kernel from Python to machine code, cache the code on disk, and load it.

Numba's own cache would miss a change to any file but the kernel's, and fails where it cannot write.
"""

import functools
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types
from numba.extending import intrinsic

from nebulasd.kernels.cpu import host
from nebulasd.kernels.cpu.pointers import I64

ENTRY = "entry"  # void entry(int64 *arguments, int64 program)
DIGEST_BYTES = 32  # a cached file starts with the SHA-256 of its code
OPTIONS = dict(error_model="numpy", _nrt=False)  # nothing raises or allocates, so the code needs no runtime

_compiling = threading.Lock()

if numba.config.DISABLE_JIT:
    raise ValueError("the CPU's kernels must be compiled, and Numba is told not to; unset NUMBA_DISABLE_JIT")


def device(function: Callable[..., Any]) -> Any:
    """Mark a function that kernels call. It is inlined, specialized to each call's types and constants."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **OPTIONS)(function)


def to_ir(function: Any, kinds: Sequence[types.Type]) -> llvm.ModuleRef:
    """Return an LLVM module whose ENTRY calls `function` with a program id and arguments of these types."""
    arguments = types.Tuple(kinds)

    @intrinsic
    def unpack(_, words):
        def build(context, builder, signature, args):
            def argument(index, kind):
                if isinstance(kind, types.Literal):
                    return context.get_constant(kind.literal_type, kind.literal_value)
                word = builder.gep(args[0], [I64(index)])
                return builder.load(builder.bitcast(word, context.get_value_type(kind).as_pointer()))

            return context.make_tuple(builder, arguments, [argument(*pair) for pair in enumerate(kinds)])

        return arguments(words), build

    @numba.cfunc(types.void(types.CPointer(types.int64), types.int64), **OPTIONS)
    def entry(words, program):
        function(program, *unpack(words))

    module = llvm.parse_assembly(entry.inspect_llvm())
    module.get_function(entry.native_name).name = ENTRY
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != ENTRY:
            value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine(), llvm.create_pipeline_tuning_options()))
    return module


def machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(host.NAME, host.FEATURES, opt=3, jit=True)


def cache_folder(kind: str = "kernels") -> Path:
    """Return the folder of one kind of cache: under NUMBA_CACHE_DIR if set, else in the user's cache."""
    shared = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(shared, "nebulasd", kind)


@functools.cache
def source_digest(folder: Path = Path(__file__).parents[1]) -> bytes:
    """Hash the code and data in a folder of this package, to invalidate caches when they change."""
    files = sorted(file for pattern in ("*.py", "*.json") for file in folder.rglob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _file(function: Any, kinds: Sequence[types.Type]) -> Path:
    names = [
        kind.dispatcher.__qualname__ if isinstance(kind, types.Dispatcher) else str(kind) for kind in kinds
    ]
    facts = function.__module__, names, host.NAME, host.FEATURES, numba.__version__, llvm.llvm_version_info
    source = Path(function.__code__.co_filename).read_bytes()  # it may lie outside this package
    digest = hashlib.sha256(source_digest() + source + repr(facts).encode()).hexdigest()
    return cache_folder() / f"{function.__name__.strip('_')}-{digest[:32]}"


def _read(file: Path) -> bytes | None:
    with suppress(OSError):
        stored = file.read_bytes()
        if hashlib.sha256(stored[DIGEST_BYTES:]).digest() == stored[:DIGEST_BYTES]:
            return stored[DIGEST_BYTES:]
    return None


def _write(file: Path, code: bytes) -> None:
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            Path(folder, file.name).write_bytes(hashlib.sha256(code).digest() + code)
            Path(folder, file.name).replace(file)


@functools.cache
def _loaded(function: Any, kinds: tuple[types.Type, ...]) -> llvm.ExecutionEngine:
    file = _file(function, kinds)
    if (code := _read(file)) is None:
        code = machine().emit_object(to_ir(function, kinds))
        _write(file, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def address_of(function: Any, kinds: tuple[types.Type, ...]) -> int:
    """Return the address of the compiled ENTRY (see `to_ir`), which is valid as long as the process lives."""
    with _compiling:
        return _loaded(function, kinds).get_function_address(ENTRY)
