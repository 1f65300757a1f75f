"""Measured figures beside the project's speed targets."""

from nebulasd.bench import report

TITLE = "Targets. Apart from the CPU's, they are set for Qwen3-0.6B and 8B in bfloat16 on an H100 or H200."


def at_most(what: str, measured: float | None, bound: float) -> report.Row:
    return _row(what, measured, f"<= {bound:g}", measured is not None and measured <= bound)


def at_least(what: str, measured: float | None, bound: float) -> report.Row:
    return _row(what, measured, f">= {bound:g}", measured is not None and measured >= bound)


def _row(what: str, measured: float | None, target: str, met: bool) -> report.Row:
    verdict = "not measured" if measured is None else "met" if met else "missed"
    return dict(what=what, measured=measured, target=target, verdict=verdict)
