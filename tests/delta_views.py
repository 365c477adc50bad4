"""Reading a table's Delta view with real engines, and making the versions to read."""

import io
import os
import tempfile
from pathlib import Path

import deltalake
import polars as pl
import pyarrow.parquet as pq
from lakes import import_files, put, remove

from clonefs.catalog import objects
from clonefs.delta.view import DeltaView
from clonefs.tables import namespace

TABLE = "db.s.t"


def parquet_of(table, **options):
    pq.write_table(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


def commit(lake, files, name=TABLE):
    """One version in which each path has these bytes or, for `None`, is gone."""
    if not lake.engine.read(lambda snap: namespace.search(snap, tuple(name.split(".")))):
        import_files(lake, name, files)
        return
    for path, data in files.items():
        remove(lake, name, path) if data is None else put(lake, name, path, data)
    lake.commit(name)


def view_of(lake, name=TABLE):
    return DeltaView(
        lake.engine, lake.engine.read(lambda snap: namespace.find(snap, tuple(name.split(".")))).id
    )


def written_out(lake, view=None):
    """The view as plain files, each of which must be as its listing and its lookup say."""
    view, engine = view or view_of(lake), lake.engine
    top = Path(tempfile.mkdtemp(dir=lake.directory.parent))

    def write(path):
        entries = view.listing(path)
        assert [entry.name for entry in entries] == sorted({entry.name for entry in entries})
        for entry in entries:
            below = (*path, entry.name)
            assert view.lookup(below) == entry
            target = top.joinpath(*below)
            if entry.is_directory:
                target.mkdir()
                write(below)
                continue
            if entry.object:
                [stored] = engine.read(lambda snap, e=entry: objects.load(snap, [e.object])).values()
                target.write_bytes(b"".join(engine.reader.stream(stored)))
            else:
                target.write_bytes(view.generated(below))
            assert target.stat().st_size == entry.size
            os.utime(target, ns=(entry.attributes.mtime,) * 2)

    write(())
    return str(top)


def in_order(rows):
    return sorted((sorted(row.items()) for row in rows), key=repr)


def opened(path, version):
    table = deltalake.DeltaTable(path, version=version if isinstance(version, int) else None)
    if version is not None and not isinstance(version, int):
        table.load_as_version(version)
    return table


def with_deltalake(path, version=None):
    return opened(path, version).to_pyarrow_dataset().to_table().to_pylist()


def with_datafusion(path, version=None):
    return opened(path, version).to_pyarrow_table(engine="datafusion").to_pylist()


def with_polars(path, version=None):
    return pl.read_delta(path, version=version).to_arrow().to_pylist()


READERS = (with_deltalake, with_datafusion, with_polars)


def rows_of(lake, name):
    return lake.table(name).to_pyarrow_dataset().to_table().to_pylist()
