"""The command line of `scripts/bench`."""

import signal
from pathlib import Path

import click
from msgspec import json

from benchmark import publishing, reading, report, scale, writing
from benchmark.cases import Result, run_case
from benchmark.rig import Rig, is_installed

_ROOT = Path(__file__).resolve().parents[2]
_RESULTS = _ROOT / ".tools/bench/results"
_CASES = [*reading.CASES, *writing.CASES, *scale.CASES]
_GROUPS = list(dict.fromkeys(case.group for case in _CASES))
_NAMES = "\n\n".join(
    f"{group}: {' '.join(case.name for case in _CASES if case.group == group)}" for group in _GROUPS
)


@click.command(epilog=_NAMES)
@click.argument("names", nargs=-1, metavar="[CASE|GROUP]...")
@click.option("--runs", default=3, type=click.IntRange(1), show_default=True, help="Runs of each contender.")
@click.option("--quick", is_flag=True, help="One run on little data, to see that everything works.")
@click.option("--only", multiple=True, help="Run only this contender, such as clonefs or JuiceFS.")
@click.option("--publish", is_flag=True, help="Put the newest result of every case into docs/performance.md.")
def main(names: tuple[str, ...], runs: int, quick: bool, only: tuple[str, ...], publish: bool) -> None:
    """Time clonefs beside its peers, on MinIO behind 30 ms of latency and 90 MB/s a connection.

    JuiceFS takes part if `juicefs` is on PATH. Generated tables and every sample are kept in .tools/bench.
    """
    if unknown := set(names) - {*_GROUPS, *(case.name for case in _CASES)}:
        raise click.UsageError(f"there is no case or group {min(unknown)!r}.")
    if publish and (quick or only):
        raise click.UsageError("--publish takes only whole results: leave out --quick and --only.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def is_wanted(contender: str) -> bool:
        return is_installed(contender) and (not only or contender in only)

    results = []
    _RESULTS.mkdir(parents=True, exist_ok=True)
    with Rig(_RESULTS.parent, quick=quick) as rig:
        rig.start()
        for case in _CASES:
            if not names or {case.name, case.group} & set(names):
                results.append(result := run_case(rig, case, 1 if quick else runs, is_wanted))
                click.echo(report.details(result), err=True)
                if not (quick or only):
                    (_RESULTS / f"{case.name}.json").write_bytes(json.encode(result))
    click.echo(report.table(results))
    if publish:
        kept = [path for case in _CASES if (path := _RESULTS / f"{case.name}.json").exists()]
        if len(kept) < len(_CASES):
            raise click.ClickException("some cases have no result yet. Run `scripts/bench --publish` alone.")
        publishing.publish([json.decode(path.read_bytes(), type=Result) for path in kept], _ROOT / "docs")


main(prog_name="scripts/bench")
