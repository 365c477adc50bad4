"""Real PySpark, beside the same job on a local disk."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from lakes import CLONEFS, shell

pytestmark = pytest.mark.timeout(400)
STEPS = 4


def start_job(tmp_path, *words):
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_DIRS": str(tmp_path)}
    with open(tmp_path / "spark.log", "w") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        return subprocess.Popen(words, cwd=tmp_path, env=environment, text=True, bufsize=1, **pipes)


def rows_after_step(job, tmp_path):
    """The rows, which are the same on the local disk and in the table."""
    lines = [job.stdout.readline() for _ in range(2)]
    assert all(lines), (tmp_path / "spark.log").read_text()[-4000:]
    local, ours = (json.loads(line)[2] for line in lines)
    assert ours == local != []
    return [row[0] for row in local]


def ids(lake, name):
    return sorted(lake.table(name).to_pyarrow_dataset().to_table()["id"].to_pylist())


JOB = (sys.executable, Path(__file__).with_name("spark_job.py"), "local")


def test_spark_through_a_mount(lake, mnt, tmp_path, monkeypatch):
    monkeypatch.setenv("THEN_FAIL", "yes")
    (mnt / "db/s").mkdir(parents=True)
    finished = []
    with start_job(tmp_path, *JOB, mnt / "db/s/t") as job:
        for step in range(STEPS):
            finished.append(rows_after_step(job, tmp_path))
            if step == 0:
                shell("setfacl -m u:1234:--- t", cwd=mnt / "db/s")
            if step != 1:
                lake.commit("db.s.t")
            print(file=job.stdin)
    assert job.returncode == 1
    assert "partial" in lake.clone("db.s.t", "db.s.wreck").notes[0]
    assert ids(lake, "db.s.t@latest") == finished[-1]
    assert "user:1234:---" in shell("getfacl -n t", cwd=mnt / "db/s")
    whole = [ids(lake, f"db.s.t@v{v.version}") for v in reversed(lake.log("db.s.t")) if v.kind != "partial"]
    assert all(rows in finished for rows in whole)
    assert all(finished[step] in whole for step in (0, 2, 3))


def test_spark_under_run(lake, mnt, tmp_path):
    (mnt / "db/s").mkdir(parents=True)
    with start_job(tmp_path, CLONEFS, "--volume", lake.directory, "run", *JOB, mnt / "db/s/t") as job:
        for _ in range(STEPS):
            rows = rows_after_step(job, tmp_path)
            assert os.listdir(mnt / "db/s") == []
            print(file=job.stdin)
    assert job.returncode == 0
    assert (ids(lake, "db.s.t"), len(lake.log("db.s.t"))) == (rows, 1)
