"""What `scripts/demo` does, with the commands that a user would type."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path

import click
import duckdb
from humanfriendly import format_size
from local_servers import Minio, use_local_credentials

from clonefs.store.interface import Store
from clonefs.store.locate import open_store

PROGRAMS = Path(sys.executable).parent
BASE, CLONE = "prod.tpch.lineitem", "dev.me.lineitem"


def clonefs(*words: str, shown: bool = True) -> str:
    if shown:
        click.secho(f"$ clonefs {shlex.join(words)}", bold=True)
    done = subprocess.run([PROGRAMS / "clonefs", *words], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    click.echo(done.stdout if shown else "", nl=False)
    return done.stdout


def step(title: str) -> None:
    click.secho(f"\n== {title}", fg="cyan", bold=True)


def show_store(store: Store) -> None:
    """From a listing of the store itself, not from the catalog."""
    listing = list(store.list())
    data = [listed.size for listed in listing if listed.key.startswith("data/")]
    rest = sum(listed.size for listed in listing) - sum(data)
    click.secho(
        f"   in the store: {sum(data):,} bytes of data in {len(data)} objects, and {format_size(rest)} of"
        " journal",
        fg="green",
    )


def data_files(name: str) -> list[Path]:
    """By name, as a table may hold files that are not its rows."""
    listed = json.loads(clonefs("files", name, "--json", shown=False))
    return [Path("lake", *name.split("."), file["path"]) for file in listed if file["data"] and file["rows"]]


def rows_of(files: list[Path]) -> duckdb.DuckDBPyRelation:
    return duckdb.read_parquet([str(file) for file in files], union_by_name=True, hive_partitioning=False)


def query(name: str) -> None:
    files, start = data_files(name), time.monotonic()
    [(count, checksum)] = (
        rows_of(files).set_alias("t").aggregate("count(*), sum(hash(t)) % 1000000").fetchall()
    )
    where = Path("lake", *name.split("."))
    click.echo(
        f"DuckDB on {where}: {count:,} rows, checksum {checksum:06} ({time.monotonic() - start:.1f} s)"
    )


def generate(scale: float) -> Path:
    click.echo(f"Generating TPC-H lineitem at scale {scale}, partitioned by year.")
    generator = [
        str(PROGRAMS / "tpchgen-cli"),
        "parquet",
        "-s",
        str(scale),
        "--tables=lineitem",
        "--output-dir=tpch",
    ]
    subprocess.run(generator, check=True, capture_output=True)
    rows = rows_of([Path("tpch/lineitem.parquet")]).project("*, year(l_shipdate) AS year")
    rows.write_parquet("lineitem", partition_by=["year"])
    return Path("lineitem")


def rewrite_one_partition() -> None:
    if not (files := data_files(CLONE)):
        raise click.ClickException("that directory holds no Parquet file with rows.")
    partition = files[0].parent
    old = [file for file in files if file.parent == partition] if "=" in partition.name else files[:1]
    [(count,)] = rows_of(old).count("*").fetchall()
    new = partition / f"rewritten-{time.time_ns()}.parquet"
    rows_of(old).limit((count + 1) // 2).write_parquet(str(new))
    for file in old:
        file.unlink()
    click.echo(
        f"DuckDB wrote half of the {count:,} rows of {partition if len(old) > 1 else old[0]} to {new.name}."
    )


def walk_through(source: Path, store: Store, undo: ExitStack) -> None:
    clonefs("mount", "lake")
    undo.callback(clonefs, "umount", "lake", shown=False)

    step("Import a table")
    clonefs("import", str(source), BASE)
    show_store(store)

    step("Clone it: no data moves")
    clonefs("clone", BASE, CLONE)
    show_store(store)

    step("Rewrite one partition of the clone: only that is stored")
    rewrite_one_partition()
    clonefs("commit", CLONE, "-m", "halve a partition")
    show_store(store)

    step("Query both, and the clone's earlier version")
    for name in (BASE, CLONE, f"{CLONE}@v1"):
        query(name)
    clonefs("ls", "--tree")
    show_store(store)

    step("Drop the base and collect, without the usual 7 days of grace")
    clonefs("set", "retention=0s")
    clonefs("drop", BASE)
    clonefs("gc")
    show_store(store)

    step("The clone is whole")
    query(CLONE)
    show_store(store)


@click.command()
@click.argument("directory", required=False, type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--s3", is_flag=True, help="Keep the data on a MinIO server, started on loopback.")
@click.option("--scale", default=1.0, help="TPC-H's scale factor, if no DIRECTORY is named.")
def main(directory: Path | None, s3: bool, scale: float) -> None:
    """Clone, change, read and collect a table: TPC-H lineitem, or the Parquet files in DIRECTORY.

    DIRECTORY is only read. All that the demo makes is removed when it ends.
    """
    use_local_credentials()
    with ExitStack() as undo:
        work = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="clonefs-demo-")))
        undo.enter_context(chdir(work))
        os.environ["CLONEFS_VOLUME"] = str(work / "volume")
        step("Make a volume and mount it")
        source = directory or generate(scale)
        if s3:
            server = undo.enter_context(Minio())
            store = open_store(f"{server.new_bucket()}/lake", server.endpoint)
            clonefs("init", "--store", store.url, "--endpoint", server.endpoint)
        else:
            clonefs("init")
            store = open_store(str(work / "volume/store"))
        walk_through(source, store, undo)


if __name__ == "__main__":
    main(prog_name="scripts/demo")
