"""How many programs of a compiled kernel one multiprocessor (SM) holds at once."""

from dataclasses import dataclass
from typing import Any

# These hold for every GPU from sm_80 on.
SM_REGISTERS = 65536
REGISTER_UNIT = 8  # a thread's registers are rounded up to a multiple of this
RESERVED_SHARED_BYTES = 1024  # that CUDA adds to each program's shared memory
WARP = 32


@dataclass(frozen=True)
class Footprint:
    """The resources that one program takes of its SM."""

    shared_bytes: int
    thread_registers: int
    warps: int

    @classmethod
    def of(cls, kernel: Any) -> "Footprint":
        """Measure a compiled kernel. It is loaded on the GPU, since only the driver reports registers."""
        kernel._init_handles()
        return cls(kernel.metadata.shared, kernel.n_regs, kernel.metadata.num_warps)

    def per_sm(self, sm_shared_bytes: int) -> int:
        registers = -(-self.thread_registers // REGISTER_UNIT) * REGISTER_UNIT * WARP * self.warps
        return min(SM_REGISTERS // registers, sm_shared_bytes // (self.shared_bytes + RESERVED_SHARED_BYTES))
