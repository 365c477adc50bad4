"""The cases that read tables: cold, warm, and on data of other shapes."""

import shutil
from functools import partial

from benchmark import measuring
from benchmark.cases import Case, Contender, Target
from benchmark.measuring import Sample, metered, query
from benchmark.queries import every_byte
from benchmark.rig import CLONEFS, DIRECT, JUICEFS, LOCAL, ON_POSTGRES, RCLONE, Rig
from benchmark.systems import Clonefs

PEERS = (JUICEFS, RCLONE)
TWICE_THE_PEERS = Target(PEERS, 2)
_LIKE_THE_PEERS = Target(PEERS, 1)
_NEAR_DIRECT = Target((DIRECT,), 1 / 1.25)
_NEAR_LOCAL = Target((LOCAL,), 1 / 1.2)
_LIKE_JUICEFS = Target((JUICEFS,), 1)


def _cold(system: str, name: str, tables: list[str], rig: Rig, cache_mb: int | None = None) -> Sample:
    with rig.system(system, *tables).mounted(cache_mb) as mount:
        sample = metered(partial(query, name, mount.root), rig.link, mount.daemon)
        if system in (CLONEFS, ON_POSTGRES):
            sample.asked_bytes = sum(measuring.bytes_in_page_cache(mount.root / table) for table in tables)
        return sample


def _direct(name: str, tables: list[str], rig: Rig) -> Sample:
    return metered(partial(query, name, rig.rclone(*tables).bucket, AWS_ALLOW_HTTP="true"), rig.link)


def download(rig: Rig, table: str = "large") -> Sample:
    rclone, copy = rig.rclone(table), rig.new_path()
    sample = metered(partial(rclone.copy, f"{rclone.remote}/{table}", copy), rig.link)
    sample.answer = every_byte(copy)
    shutil.rmtree(copy)
    return sample


def _warm(system: str, name: str, table: str, rig: Rig) -> Sample:
    with rig.system(system, table).mounted() as mount:
        metered(partial(query, name, mount.root), rig.link)
        return metered(partial(query, name, mount.root), rig.link, mount.daemon)


def _warm_base(system: str, name: str, table: str, rig: Rig) -> Sample:
    with rig.system(system, table).mounted() as mount:
        query(name, mount.root)
        clones = (mount.root.parent if system == CLONEFS else mount.root) / f"clones{rig.new_path().name}"
        clones.mkdir()
        if system == CLONEFS:
            rig.clonefs().command("cp", "-r", mount.root / table, clones / table)
        else:
            measuring.run("juicefs", "--no-agent", "clone", mount.root / table, clones / table)
        return metered(partial(query, name, clones), rig.link, mount.daemon)


def _unmounted(name: str, table: str, rig: Rig) -> Sample:
    clonefs = rig.clonefs(table)
    clonefs.empty_cache()
    root = f"clonefs://{Clonefs.SCHEMA.replace('.', '/')}"
    return metered(partial(query, name, root, CLONEFS_VOLUME=str(clonefs.volume)), rig.link)


def _mounts(name: str, tables: str, cache_mb: int | None = None) -> dict[str, Contender]:
    systems = (CLONEFS, LOCAL, *PEERS)
    return {system: partial(_cold, system, name, tables.split(), cache_mb=cache_mb) for system in systems}


def _scan(group: str, name: str, title: str, tables: str, *targets: Target) -> Case:
    contenders = _mounts(name, tables)
    if any(DIRECT in target.rivals for target in targets):
        contenders[DIRECT] = download if name == "every-byte" else partial(_direct, name, tables.split())
    return Case(name, group, title, contenders, targets)


def _rescans(name: str, title: str, table: str, target: Target) -> list[Case]:
    local = {LOCAL: partial(_cold, LOCAL, name, [table])}
    return [
        Case(
            f"{kind}-{name}",
            "warm",
            f"{title}, {words}",
            {**{system: partial(how, system, name, table) for system in (CLONEFS, JUICEFS)}, **local},
            (target,),
        )
        for kind, words, how in (("warm", "again", _warm), ("clone", "on a new clone", _warm_base))
    ]


def _variant(name: str, title: str, of: str, table: str, clonefs: Contender) -> Case:
    """Beside JuiceFS alone, which runs the plain query `of`."""
    peers = {JUICEFS: partial(_cold, JUICEFS, of, [table])}
    return Case(name, "wide", title, {CLONEFS: clonefs} | peers, (TWICE_THE_PEERS,))


_cold_scan, _wide_scan = partial(_scan, "cold"), partial(_scan, "wide")
CASES = [
    _cold_scan("q6", "DuckDB, TPC-H Q6, large", "large", TWICE_THE_PEERS),
    _cold_scan("polars", "Polars, 3 columns, large", "large", TWICE_THE_PEERS, _NEAR_DIRECT),
    _cold_scan("pyarrow", "pyarrow, 2 columns, large", "large", TWICE_THE_PEERS, _NEAR_DIRECT),
    _cold_scan("duckdb-small", "DuckDB, small", "small", TWICE_THE_PEERS),
    _cold_scan("polars-small", "Polars, small", "small", TWICE_THE_PEERS, Target((DIRECT,), 2)),
    _cold_scan("every-byte", "every byte, large", "large", TWICE_THE_PEERS, _NEAR_DIRECT),
    _scan("lookup", "row-group", "pyarrow, one row group", "large", _LIKE_THE_PEERS),
    _scan("lookup", "partition", "Polars, one partition", "small", _LIKE_THE_PEERS),
    _scan("lookup", "key", "DuckDB, one order by its key", "large", _LIKE_THE_PEERS),
    *_rescans("q6", "DuckDB Q6", "large", _NEAR_LOCAL),
    *_rescans("polars-small", "Polars, small", "small", _LIKE_JUICEFS),
    _wide_scan("500-columns", "pyarrow, 3 of 500 columns", "wide", TWICE_THE_PEERS),
    _wide_scan("nested", "DuckDB, 3 nested columns", "nested", TWICE_THE_PEERS),
    _variant(
        "5gb-file",
        "DuckDB, 3 columns of one 5 GB file",
        "5gb-file",
        "huge",
        partial(_cold, CLONEFS, "5gb-file", ["huge"]),
    ),
    _wide_scan("1mb-groups", "DuckDB, 3 columns, 1 MB row groups", "groups_1mb", TWICE_THE_PEERS),
    _wide_scan("500mb-groups", "Polars, 3 columns, 500 MB row groups", "groups_500mb", TWICE_THE_PEERS),
    _wide_scan("two-queries", "DuckDB Q6 and Polars at once", "large", TWICE_THE_PEERS),
    _wide_scan("join", "DuckDB, a join of 3 tables", "large orders customer", TWICE_THE_PEERS),
    Case(
        "small-cache", "wide", "DuckDB Q6, a cache of 64 MiB", _mounts("q6", "large", 64), (TWICE_THE_PEERS,)
    ),
    _variant(
        "postgres-q6",
        "DuckDB Q6, PostgreSQL 1 ms away",
        "q6",
        "large",
        partial(_cold, ON_POSTGRES, "q6", ["large"]),
    ),
    _variant(
        "postgres-small",
        "Polars, small, PostgreSQL 1 ms away",
        "polars-small",
        "small",
        partial(_cold, ON_POSTGRES, "polars-small", ["small"]),
    ),
    _variant(
        "fsspec-pyarrow",
        "pyarrow, 2 columns, through fsspec",
        "pyarrow",
        "large",
        partial(_unmounted, "pyarrow", "large"),
    ),
    _variant(
        "fsspec-small",
        "DuckDB, small, through fsspec",
        "duckdb-small",
        "small",
        partial(_unmounted, "duckdb-small", "small"),
    ),
    _variant("sql-q6", "Q6 through `Volume.sql`", "q6", "large", partial(_unmounted, "sql-q6", "large")),
]
