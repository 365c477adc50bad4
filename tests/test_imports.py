import subprocess
import sys


def modules_after(script):
    report = "import sys; print(*{name.partition('.')[0] for name in sys.modules})"
    return set(subprocess.check_output([sys.executable, "-c", f"{script}\n{report}"], text=True).split())


def test_importing_clonefs_loads_neither_fuse_nor_any_slow_library():
    loaded = modules_after("from clonefs import Volume")
    assert "clonefs" in loaded
    assert not loaded & {
        "pyfuse3",
        "clonefs_mount",
        "trio",
        "pyarrow",
        "boto3",
        "duckdb",
        "sqlglot",
        "psycopg",
    }


def test_reading_and_writing_need_no_fuse(tmp_path):
    loaded = modules_after(f"""
import clonefs, fsspec, pyarrow as pa, pyarrow.parquet as pq
lake = clonefs.init({str(tmp_path / "lake")!r})
fs = fsspec.filesystem("clonefs", volume=lake)
pq.write_table(pa.table({{"id": [1]}}), "db/s/t/a.parquet", filesystem=fs)
assert lake.clone("db.s.t", "db.s.copy").to_pyarrow_dataset().count_rows() == 1
assert b"numRecords" in fs.cat("db/s/copy@delta/_delta_log/{1:020}.json")
""")
    assert not loaded & {"pyfuse3", "clonefs_mount", "trio"}
