"""The figures that the paper states, for Qwen3-0.6B and 8B on four RTX 4090s."""

from typing import Any

from nebulasd.bench.common.report import Row

NOTE = "the paper's figures, for Qwen3 on four RTX 4090s, are in parentheses"
PREFIX = "paper_"
_THREE = ("colocated", "paired", "evict")
_FOUR = (*_THREE, "ideal")


def _of(systems: tuple[str, ...], *values: float) -> dict[str, float]:
    return dict(zip(systems, values, strict=True))


def _rates(*values: float) -> dict[str, dict[str, float]]:
    return dict(rounds_per_s=_of(_THREE, *values))


def _pooled(**values: float) -> dict[str, dict[str, float]]:
    return {metric: dict(evict=value) for metric, value in values.items()}


# For each experiment: the column that names a point, and for each point the metrics of each system.
PUBLISHED: dict[str, tuple[str | None, dict[Any, dict[str, dict[str, float]]]]] = {
    "compare": (  # figure 4, table 1
        None,
        {
            None: dict(
                rounds_per_s=_of(_FOUR, 1109.37, 1273.35, 1914.83, 2218.67),
                sm_activity=_of(_FOUR, 0.301, 0.294, 0.473, 0.541),
                service_fraction=_of(_FOUR, 0.979, 0.566, 0.440, 0.500),
                draft_batch=_of(_FOUR, 32, 128, 89.24, 96),
                target_batch=_of(_FOUR, 32, 32, 31.32, 32),
                draft_ms=_of(_FOUR, 86.37, 87.21, 87.72, 86.38),
                target_ms=_of(_FOUR, 27.83, 27.51, 28.15, 28.93),
                draft_gap_ms=_of(_FOUR, 30.20, 114.96, 4.38, 0),
                target_gap_ms=_of(_FOUR, 89.17, 24.03, 4.45, 0),
            )
        },
    ),
    "kv-growth": (  # figure 10, table 3; its prompts have about 32 tokens
        "context",
        {
            160: _rates(1118.62, 1262.24, 1813.28)
            | _pooled(target_fetched_mib=307.5, target_kv_wait_ms=3.69),
            288: _rates(1086.59, 1244.47, 1625.96) | _pooled(target_fetched_mib=491.6, target_kv_wait_ms=7.3),
            544: _rates(1070.41, 856, 1146.78) | _pooled(target_fetched_mib=911.24, target_kv_wait_ms=23.51),
        },
    ),
    "depth": (  # table 4a
        "depth",
        {3: _rates(1359, 1506, 1968), 4: _rates(1117, 1269, 1884), 5: _rates(976, 1153, 1682)},
    ),
    "concurrency": (  # appendix G.3
        "requests",
        {
            256: _pooled(rounds_per_s=1178, target_gap_ms=25.9),
            384: _pooled(rounds_per_s=1594, target_gap_ms=11.7),
            512: _pooled(rounds_per_s=1875, target_gap_ms=5.9),
        },
    ),
    "draft-size": (  # table 5
        "draft",
        {"default": _rates(1116.65, 1268.98, 1883.99), "larger": _rates(1130.14, 1241.51, 1802.22)},
    ),
    "scheduler": (  # table 4b
        "multiples",
        {
            point: _pooled(rounds_per_s=rate)
            for point, rate in {
                (0.5, 1): 1864,
                (1, 1): 1884,
                (1.5, 1): 1887,
                (1, 0): 1890,
                (1, 2): 1888,
            }.items()
        },
    ),
}


def annotate(name: str, rows: list[Row]) -> bool:
    """Adds `paper_METRIC` to each row for which the paper has a figure. Returns whether any does."""
    column, points = PUBLISHED.get(name, (None, {}))
    for row in rows:
        for metric, by_system in points.get(row.get(column or ""), {}).items():
            if row["system"] in by_system:
                row[PREFIX + metric] = by_system[row["system"]]
    return any(key.startswith(PREFIX) for row in rows for key in row)
