"""What the benchmarks share: flags, timing, floors, rigs and reports."""
