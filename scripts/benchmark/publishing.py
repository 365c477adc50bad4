"""Puts a run's table, hardware and chart into docs/performance.md."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmark import report
from benchmark.cases import Result
from benchmark.measuring import run
from benchmark.rig import CLONEFS, DIRECT, JUICEFS, RCLONE, is_installed

_GENERATED = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
_COLOURS = {CLONEFS: "#0b6bcb", DIRECT: "#e0a030", JUICEFS: "#707880", RCLONE: "#b8bec4"}


def publish(results: list[Result], docs: Path) -> None:
    page = docs / "performance.md"
    text = f"{_hardware()}\n\n{report.table(results)}\n"
    page.write_text(_GENERATED.sub(lambda _: text, page.read_text()))
    _chart([result for result in results if result.group == "cold"], docs / "performance.svg")


def _hardware() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30
    software = [f"{name} {version(name)}" for name in ("duckdb", "polars", "pyarrow", "deltalake")]
    for peer in ("rclone", "juicefs") if is_installed(JUICEFS) else ("rclone",):
        software += [
            f"{peer} {number}" for number in re.findall(r"\d+\.\d+\.\d+", run(peer, "version").answer)[:1]
        ]
    return (
        f"Hardware: {os.cpu_count()} cores of {models[0] if models else platform.machine()}, {memory} GiB,"
        f" Linux {platform.release().partition('-')[0]}, Python {platform.python_version()}.\n"
        f"Software: {', '.join(software)}."
    )


def _chart(results: list[Result], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    for place, (name, colour) in enumerate(_COLOURS.items()):
        rows = {row: result.median(name) for row, result in enumerate(results) if name in result.samples}
        if rows:
            bars = axes.barh(
                [row + (place - 1.5) / 5 for row in rows], list(rows.values()), 0.19, color=colour
            )
            bars.set_label("the reader's own S3 client" if name == DIRECT else name)
            axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), [result.title for result in results])
    axes.invert_yaxis()
    axes.set(title="Cold reads from S3", xlabel="seconds")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(_COLOURS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "clonefs"}):
        figure.savefig(path, metadata={"Date": None})
