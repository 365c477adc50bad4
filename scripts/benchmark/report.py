"""Results as Markdown tables."""

from statistics import geometric_mean

from tabulate import tabulate

from benchmark.cases import Result, Target
from benchmark.rig import CLONEFS, JUICEFS, LOCAL, RCLONE

_COLUMNS = (CLONEFS, LOCAL, JUICEFS, RCLONE)
_MEAN_TARGET = 3
_RESOURCES = ("requests", "MB fetched", "CPU s", "peak MB")


def table(results: list[Result]) -> str:
    rows = [
        [result.title, *(_seconds(result, name) for name in (*_COLUMNS, _other(result))), _verdicts(result)]
        + (_resources(result, CLONEFS) if CLONEFS in result.samples else [])
        for result in results
    ]
    text = tabulate(
        rows, ["work", *_COLUMNS, "other", "speed (target)", *_RESOURCES], "pipe", disable_numparse=True
    )
    cold = [result.speedup(result.targets[0]) for result in results if result.group == "cold"]
    if speedups := [found[0] for found in cold if found]:
        mean = _judged(geometric_mean(speedups), "the faster peer", _MEAN_TARGET)
        text += f"\n\nGeometric mean of the {len(speedups)} cold reads: {mean}."
    return text


def details(result: Result) -> str:
    """Every contender's own figures."""
    rows = [
        [name, len(samples), _seconds(result, name), *_resources(result, name)]
        for name, samples in result.samples.items()
    ]
    text = tabulate(rows, [result.name, "runs", "seconds", *_RESOURCES], disable_numparse=True)
    return f"{text}\n{_verdicts(result)}\n"


def _other(result: Result) -> str:
    return next((name for name in result.samples if name not in _COLUMNS), "")


def _seconds(result: Result, contender: str) -> str:
    if contender not in result.samples:
        return ""
    times = [sample.seconds for sample in result.samples[contender]]
    spread = f" ±{(max(times) - min(times)) / 2:.2f}" if len(times) > 1 else ""
    return f"{result.median(contender):.2f}{spread}"


def _resources(result: Result, contender: str) -> list[str]:
    fetched, asked = (result.median(contender, field) / 1e6 for field in ("fetched_bytes", "asked_bytes"))
    return [
        f"{result.median(contender, 'requests'):.0f}",
        f"{fetched:.0f}" + (f" ({fetched / asked:.1f}x)" if asked else ""),
        f"{result.median(contender, 'cpu_seconds'):.2f}",
        f"{max(sample.peak_bytes for sample in result.samples[contender]) / 1e6:.0f}",
    ]


def _verdicts(result: Result) -> str:
    def verdict(target: Target) -> str | None:
        found = result.speedup(target)
        return _judged(*found, target.speedup) if found else None

    return "; ".join(filter(None, map(verdict, result.targets)))


def _judged(speedup: float, rival: str, target: float) -> str:
    text = f"{speedup:.2f}x {rival} ({round(target, 2):g})"
    return text if speedup >= target else f"**missed: {text}**"
