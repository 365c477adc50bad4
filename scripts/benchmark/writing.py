"""The cases that bring tables in and take them out. Each run has a new volume, which holds no equal file."""

import shutil
from functools import partial

from benchmark.cases import Case, Target
from benchmark.measuring import Sample, metered, run
from benchmark.queries import every_byte
from benchmark.reading import download
from benchmark.rig import CLONEFS, DIRECT, JUICEFS, Rig
from benchmark.systems import Clonefs, Rclone

_NEAR_RCLONE = Target((DIRECT,), 1 / 1.2)


def _stored_answer(clonefs: Clonefs, table: str, rig: Rig) -> str:
    clonefs.command("export", f"{Clonefs.SCHEMA}.{table}", copy := rig.new_path())
    answer = every_byte(copy)
    shutil.rmtree(copy)
    return answer


def _copy_in(system: str, table: str, rig: Rig) -> Sample:
    source = rig.table(table)
    with rig.temporarily():
        target, answer = rig.new_system(system), every_byte(source)
        with target.mounted() as mount:
            sample = metered(partial(run, "cp", "-r", source, mount.root), rig.link, mount.daemon)
        sample.answer = _stored_answer(target, table, rig) if isinstance(target, Clonefs) else answer
    return sample


def _copy_within(system: str, rig: Rig) -> Sample:
    with rig.system(system, "large").mounted() as mount:
        copy = mount.root / f"copy{rig.new_path().name}"
        sample = metered(partial(run, "cp", "-r", mount.root / "large", copy), rig.link, mount.daemon)
        sample.answer = str(sorted((path.name, path.stat().st_size) for path in copy.iterdir()))
        return sample


def _by_command(table: str, words: list[str], rig: Rig) -> Sample:
    source = rig.table(table)
    command = [str(source) if word == "SOURCE" else word for word in words]
    with rig.temporarily():
        clonefs = rig.new_clonefs()
        # Mounting makes the schema, and reading puts the source in the page cache.
        with clonefs.mounted():
            every_byte(source)
        sample = metered(partial(clonefs.command, *command), rig.link)
        sample.answer = _stored_answer(clonefs, table, rig)
    return sample


def _upload(table: str, rig: Rig) -> Sample:
    source = rig.table(table)
    with rig.temporarily():
        rclone, answer = Rclone(rig.home, rig.minio.new_bucket(), rig.link.endpoint), every_byte(source)
        sample = metered(partial(rclone.copy, source, rclone.remote), rig.link)
    sample.answer = answer
    return sample


def _export(table: str, rig: Rig) -> Sample:
    clonefs, copy = rig.clonefs(table), rig.new_path()
    clonefs.empty_cache()
    sample = metered(partial(clonefs.command, "export", f"{Clonefs.SCHEMA}.{table}", copy), rig.link)
    sample.answer = every_byte(copy)
    shutil.rmtree(copy)
    return sample


def _cases(table: str, mounted: float, under_run: float) -> list[Case]:
    juicefs = {JUICEFS: partial(_copy_in, JUICEFS, table)}
    copy = ["run", "--", "cp", "-r", "SOURCE", f"{{root}}/{Clonefs.SCHEMA.replace('.', '/')}"]
    imported = partial(_by_command, table, ["import", "SOURCE", f"{Clonefs.SCHEMA}.{table}"])
    rows = [
        (
            "cp",
            "`cp -r` in",
            {CLONEFS: partial(_copy_in, CLONEFS, table)} | juicefs,
            Target((JUICEFS,), mounted),
        ),
        (
            "run",
            "`cp -r` in under `run`",
            {CLONEFS: partial(_by_command, table, copy)} | juicefs,
            Target((JUICEFS,), under_run),
        ),
        ("import", "`import`", {CLONEFS: imported, DIRECT: partial(_upload, table)}, _NEAR_RCLONE),
        (
            "export",
            "`export`",
            {CLONEFS: partial(_export, table), DIRECT: partial(download, table=table)},
            _NEAR_RCLONE,
        ),
    ]
    return [
        Case(f"{name}-{table}", "write", f"{title}, {table}", contenders, (target,))
        for name, title, contenders, target in rows
    ]


_WITHIN = {system: partial(_copy_within, system) for system in (CLONEFS, JUICEFS)}
CASES = [
    *_cases("large", 1.3, 2),
    *_cases("small", 1, 5),
    Case("cp-within", "write", "`cp -r` inside the mount, large", _WITHIN),
]
