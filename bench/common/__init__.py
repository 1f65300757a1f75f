"""What the benchmarks share: flags, timing, rooflines, reports, and rigs that run a stage or an engine."""
