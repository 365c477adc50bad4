import shutil
import subprocess
import sys

from lakes import contents, import_files, parquet

SCRIPT = """import clonefs, fsspec, os, signal, sys
lake = clonefs.open(sys.argv[1])
fs = fsspec.filesystem("clonefs", volume=lake)
lake.table("db.s.read").to_pyarrow_dataset().to_table()
opened, unfinished = fs.open("db/s/opened/a"), fs.open("db/s/parent/a", "wb")
unfinished.write(b"parent"), unfinished.flush()
if not os.fork():
    signal.alarm(30)
    print(lake.table("db.s.cold").to_pyarrow_dataset().to_table().to_pylist(), opened.read())
    fs.pipe("db/s/child/a", fs.cat("db/s/named/a"))
    sys.exit()
print(os.wait()[1])
unfinished.close()"""


def test_a_forked_child_reads_and_writes_through_what_its_parent_opened(s3_lake):
    files = {"read": parquet(id=[1]), "cold": parquet(id=[2]), "opened": b"opened", "named": b"named"}
    for table, data in files.items():
        import_files(s3_lake, f"db.s.{table}", {"a": data})
    shutil.rmtree(s3_lake.engine.cache_directory, ignore_errors=True)
    done = subprocess.run(
        [sys.executable, "-Wignore::DeprecationWarning", "-c", SCRIPT, s3_lake.directory],
        capture_output=True,
        text=True,
    )
    assert (done.stdout, done.stderr) == ("[{'id': 2}] b'opened'\n0\n", "")
    assert contents(s3_lake, "db.s.child@v1") == {"a": b"named"}
    assert contents(s3_lake, "db.s.parent@v1") == {"a": b"parent"}
