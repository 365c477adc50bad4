"""The cases about many files: cloning, listing and collecting them, and each command beside a million."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial

import synthetic
from local_servers import Minio

import clonefs
from benchmark.cases import Case, Target
from benchmark.measuring import Sample, metered, run
from benchmark.rig import CLONEFS, JUICEFS, Rig
from benchmark.systems import Clonefs, JuiceFS
from clonefs.catalog.objects import DATA_FOLDER

_MANY = f"{Clonefs.SCHEMA}.many"
_HUNDRED_THOUSAND, _MILLION, _GARBAGE, _VERSIONS = 100_000, 1_000_000, 20_000, 10_000
_PER_DIRECTORY = 1000
_DELTA, _SMALL = "delta-rs", "a small volume"
_VACUUM = """import sys, deltalake
print(len(deltalake.DeltaTable(sys.argv[1]).vacuum(0, dry_run=False, enforce_retention_duration=False)))"""


@cache
def _clonefs(rig: Rig, *, files: int, on_s3: bool) -> Clonefs:
    system = rig.new_clonefs() if on_s3 else Clonefs(rig.new_path())
    with clonefs.open(system.volume) as volume:
        synthetic.fill(volume, _MANY, rig.scaled(files), per_directory=rig.scaled(_PER_DIRECTORY))
        volume.gc()
    os.sync()
    return system


@cache
def _juicefs(rig: Rig) -> JuiceFS:
    system = JuiceFS(rig.new_path(), None)
    with system.mounted() as mount:
        (first := mount.root / "many/0").mkdir(parents=True)
        for number in range(rig.scaled(_PER_DIRECTORY)):
            (first / f"part-{number:09}.parquet").write_bytes(synthetic.bytes_of(_MANY, number))
        for number in range(1, _HUNDRED_THOUSAND // _PER_DIRECTORY):
            system.command("clone", first, first.with_name(str(number)))
    os.sync()
    return system


def _unanswered(system: Clonefs, rig: Rig, words: Iterable[str]) -> Sample:
    sample = metered(partial(system.command, *words), rig.link)
    sample.answer = ""
    return sample


def _clone(rig: Rig, *, on_s3: bool = False) -> Sample:
    system = _clonefs(rig, files=_HUNDRED_THOUSAND, on_s3=on_s3)
    return _unanswered(system, rig, ["clone", _MANY, f"{_MANY}{rig.new_path().name}"])


def _clone_in_juicefs(rig: Rig) -> Sample:
    with _juicefs(rig).mounted() as mount:
        clone = partial(_juicefs(rig).command, "clone", mount.root / "many", mount.root / rig.new_path().name)
        sample = metered(clone, rig.link, mount.daemon)
    sample.answer = ""
    return sample


def _find(name: str, rig: Rig, *, times: int = 1, files: int = _HUNDRED_THOUSAND) -> Sample:
    system = _juicefs(rig) if name == JUICEFS else _clonefs(rig, files=files, on_s3=files == _MILLION)
    with system.mounted() as mount:
        find = partial(run, "find", mount.root / "many", "-type", "f", "-size", "+0", "-printf", ".")
        sample = [metered(find, rig.link, mount.daemon) for _ in range(times)][-1]
    sample.answer = str(len(sample.answer))
    return sample


def _plant(minio: Minio, url: str, keys: Iterable[str]) -> None:
    """Copies of one small object, made in MinIO's directory: as many PUTs would take minutes."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    minio.client().put_object(Bucket=bucket, Key="seed", Body=b"seed")
    top = minio.directory / "data" / bucket
    seed = (top / "seed/xl.meta").read_bytes()
    for key in keys:
        (top / prefix / key).mkdir(parents=True)
        (top / prefix / key / "xl.meta").write_bytes(seed)
    os.sync()


def _collect(live_files: int, rig: Rig) -> Sample:
    system, table = (
        _clonefs(rig, files=live_files, on_s3=True),
        f"{Clonefs.SCHEMA}.garbage{rig.new_path().name}",
    )
    with clonefs.open(system.volume) as volume:
        volume.gc()
        synthetic.fill(volume, table, rig.scaled(_GARBAGE))
        url = volume.engine.store.url
        _plant(rig.minio, url, (file.url.removeprefix(f"{url}/") for file in volume.files(table) if file.url))
        volume.set(table, retention="0s")
        volume.drop(table)
        sample = metered(partial(system.command, "gc", "--json"), rig.link)
        if any(volume.engine.store.list(DATA_FOLDER)):
            raise RuntimeError("gc left objects in the store")
    sample.answer = str(json.loads(sample.answer)["objects_deleted"])
    return sample


def _vacuum(rig: Rig) -> Sample:
    import deltalake
    import pyarrow as pa

    url = f"{rig.minio.new_bucket()}/table"
    names = [f"part-{number:09}.parquet" for number in range(rig.scaled(_GARBAGE))]
    deltalake.DeltaTable.create(url, pa.schema([("id", pa.int64())]), storage_options={"allow_http": "true"})
    removals = [{"remove": {"path": name, "deletionTimestamp": 1, "dataChange": True}} for name in names]
    rig.minio.client().put_object(
        Bucket=url.split("/")[2],
        Key=f"table/_delta_log/{1:020}.json",
        Body="\n".join(map(json.dumps, removals)),
    )
    _plant(rig.minio, url, names)
    sample = metered(partial(run, sys.executable, "-c", _VACUUM, url, AWS_ALLOW_HTTP="true"), rig.link)
    sample.answer = sample.answer.strip()
    return sample


@cache
def _with_history(rig: Rig, versions: int) -> Clonefs:
    system = _clonefs.__wrapped__(rig, files=1000, on_s3=False)
    with clonefs.open(system.volume) as volume:
        for number in range(rig.scaled(versions)):
            volume.set(_MANY, comment=str(number))
    return system


def _on_a_new_clone(commands: list[str], volume: Callable[[Rig], Clonefs], rig: Rig) -> Sample:
    """The slowest of the commands, so that none can hide behind the others."""
    system, clone = volume(rig), f"{Clonefs.SCHEMA}.clone{rig.new_path().name}"
    lines = [command.format(base=_MANY, clone=clone).split() for command in commands]
    return max((_unanswered(system, rig, words) for words in lines), key=lambda sample: sample.seconds)


def _at_any_size(
    name: str, title: str, commands: list[str], volumes: dict[str, Callable[[Rig], Clonefs]]
) -> Case:
    contenders = {label: partial(_on_a_new_clone, commands, volume) for label, volume in volumes.items()}
    return Case(name, "scale", title, contenders, (Target((_SMALL,), 1 / 1.5),), most_runs=1)


_LOOKING = ["ls", "ls --tree", "describe {base}", "log {base} --limit=20", "status", "diff {base}@v1 {base}"]
_CHANGING = [
    "clone {base}@v1 {clone}",
    "set {clone} comment=changed",
    "commit {clone}",
    "tag {clone} kept",
    "restore {clone}@v1",
    "rename {clone} {clone}b",
    "drop {clone}b",
    "undrop {clone}b",
    "gc",
]
_BY_FILES: dict[str, Callable[[Rig], Clonefs]] = {
    CLONEFS: partial(_clonefs, files=_MILLION, on_s3=True),
    _SMALL: partial(_clonefs, files=1000, on_s3=True),
}
_BY_VERSIONS: dict[str, Callable[[Rig], Clonefs]] = {
    CLONEFS: partial(_with_history, versions=_VERSIONS),
    _SMALL: partial(_with_history, versions=0),
}


def _finding(name: str, title: str, times: int, speedup: float) -> Case:
    contenders = {system: partial(_find, system, times=times) for system in (CLONEFS, JUICEFS)}
    return Case(name, "scale", title, contenders, (Target((JUICEFS,), speedup),))


CASES = [
    Case(
        "clone",
        "scale",
        "`clone`, 100,000 files, local store",
        {CLONEFS: _clone, JUICEFS: _clone_in_juicefs},
        (Target((JUICEFS,), 30),),
    ),
    Case("clone-s3", "scale", "`clone`, 100,000 files, S3", {CLONEFS: partial(_clone, on_s3=True)}),
    _finding("find", "`find -size`, 100,000 files", 1, 1),
    _finding("find-warm", "`find -size`, again", 2, 2),
    Case(
        "find-million",
        "scale",
        "`find -size`, 1,000,000 files",
        {CLONEFS: partial(_find, CLONEFS, files=_MILLION)},
    ),
    Case(
        "gc",
        "scale",
        "`gc` of 20,000 objects beside 1,000",
        {CLONEFS: partial(_collect, 1000), _DELTA: _vacuum},
        (Target((_DELTA,), 1),),
        most_runs=1,
    ),
    Case(
        "gc-million",
        "scale",
        "`gc` of 20,000 objects beside 1,000,000",
        {CLONEFS: partial(_collect, _MILLION)},
        most_runs=1,
    ),
    _at_any_size("commands", "slowest of 15 commands, 1,000,000 files", _LOOKING + _CHANGING, _BY_FILES),
    _at_any_size("versions", "slowest of 15 commands, 10,000 versions", _LOOKING + _CHANGING, _BY_VERSIONS),
]
