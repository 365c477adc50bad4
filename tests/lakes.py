"""What many tests do with a volume: fill it, read it back, and run the command."""

import errno
import io
import json
import os
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clonefs.catalog import objects
from clonefs.tables import namespace, operations, permissions, reading
from clonefs.tables.locations import Location

CLONEFS = str(Path(sys.executable).with_name("clonefs"))
DAYS = ("2026-03-01", "2026-03-02", "2026-03-03")


def parquet(**columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue()


def write_files(directory, files):
    for path, data in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(data)
    return directory


def write_orders(directory):
    """300 rows of `id`, `customer` and `amount`, in one file for each of three `day`s."""
    files = {}
    for number, day in enumerate(DAYS):
        ids = range(100 * number, 100 * number + 100)
        files[f"day={day}/part-0.parquet"] = parquet(
            id=list(ids), customer=[i % 50 for i in ids], amount=[i * 1.5 for i in ids]
        )
    return write_files(directory, files)


def import_files(lake, name, files, **options):
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        return lake.import_(write_files(Path(directory), files), name, **options)


def put(lake, table, path, data):
    """Give a head a file as a mount's `close` does: no version is made."""
    engine, parts = lake.engine, tuple(path.split("/"))

    def name(txn, uploads):
        item = namespace.find_table(txn, tuple(table.split(".", 2)))
        attributes = permissions.for_new(
            item.attributes, stat.S_IFREG | 0o666, os.geteuid(), os.getegid(), 0o022, txn.now
        )
        entry = objects.entry_for(parts[-1], attributes, uploads.adopt(txn)[0])
        operations.put(txn, Location(item.id, parts), entry, mtime=txn.now)

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        engine.uploader.store([Path(file.name)], lambda uploads: engine.write(lambda txn: name(txn, uploads)))


def remove(lake, table, path):
    """Take a file from a head as a mount's `unlink` does."""
    *above, name = path.split("/")

    def work(txn):
        directory = Location(namespace.find_table(txn, tuple(table.split(".", 2))).id, tuple(above))
        operations.remove(txn, directory, name, is_directory=False, own=True, mtime=txn.now)

    lake.engine.write(work)


def contents(lake, name):
    """Every regular file of a table or version, by path, read from the store itself."""
    with reading.open_table(lake.engine, lake.resolve(name)) as table:
        return {
            "/".join(file.path): b"".join(lake.engine.reader.stream(file.stored)) if file.stored else b""
            for file in table.walk()
            if file.entry.is_file
        }


def tables_under(lake, top):
    """The `contents` of each table in a schema or database, by its name below that."""
    return {table.name.removeprefix(f"{top}."): contents(lake, table.name) for table in lake.ls(top)}


def change_at_random(lake, chance, schemas, tables, *more):
    """Rename, swap, drop, undrop or overwrite, or do one of `more`. The volume may refuse."""
    choose = chance.choice
    changes = [
        lambda: lake.rename(choose(tables), choose(tables)),
        lambda: lake.swap(choose(tables), choose(tables)),
        lambda: lake.swap(choose(schemas), choose(schemas)),
        lambda: lake.rename(choose(schemas), choose(schemas)),
        lambda: lake.drop(choose(tables + schemas), recursive=True),
        lambda: lake.undrop(choose(tables), choose(tables)),
        lambda: import_files(lake, choose(tables), {"f": chance.randbytes(4)}, replace=True),
    ]
    choose([*changes, *more])()


def files_under(directory):
    directory = Path(directory)
    return {str(p.relative_to(directory)): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


def stored_objects(lake):
    """The size of each data object that is really in the store, by key."""
    return {listed.key: listed.size for listed in lake.engine.store.list(objects.DATA_FOLDER)}


def command(lake, *args, status=0, **options):
    """Run `clonefs` on a volume (or on `None`), and require this exit status and no traceback."""
    volume = ["--volume", str(lake.directory)] if lake else []
    done = subprocess.run([CLONEFS, *volume, *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def command_json(lake, *args, **options):
    return json.loads(command(lake, *args, "--json", **options).stdout)


def eventually(condition, seconds=20):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def shell(script, cwd=None, **variables):
    """Run a script that must succeed, with `$CLONEFS` and these variables, and return what it printed."""
    environment = os.environ | {"CLONEFS": CLONEFS} | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(["sh", "-ec", script], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def fails_with(code):
    with pytest.raises(OSError) as caught:
        yield
    assert errno.errorcode[caught.value.errno] == errno.errorcode[code]
