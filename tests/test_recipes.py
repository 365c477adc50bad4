"""Runs the commands of docs/recipes.md and docs/cost.md, straight out of the pages."""

import os
import re
from pathlib import Path

import pytest
from instants import now
from lakes import CLONEFS, command, contents, import_files, parquet, put, shell, stored_objects, write_files

import clonefs

ORDERS = "prod.silver.orders"
DOCS = Path(__file__).parent.parent / "docs"


def blocks_in(text):
    return re.findall(r"```sh\n(.*?)```", text, re.DOTALL)


RECIPES = {
    "test_" + re.sub(r"\W+", "_", section.partition("\n")[0].lower()): blocks_in(section)
    for section in (DOCS / "recipes.md").read_text().split("\n## ")[1:]
}


@pytest.fixture
def run(lake, orders, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(CLONEFS).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CLONEFS_VOLUME", str(lake.directory))
    (tmp_path / "work").mkdir()
    return lambda block, **variables: shell(block, tmp_path / "work", **variables)


@pytest.fixture
def step(request, run):
    """Runs the next block of the recipe that the test is named for. None may be left out."""
    blocks = iter(RECIPES[request.node.name])
    yield lambda **variables: run(next(blocks), **variables)
    assert next(blocks, None) is None


def column(lake, name, column):
    return lake.table(name).to_pyarrow_dataset().to_table()[column].to_pylist()


def test_every_recipe_is_run():
    assert RECIPES.keys() <= globals().keys()


def test_a_sandbox_of_production(lake, step):
    before = contents(lake, ORDERS)
    step()
    assert column(lake, "sandbox.silver.orders", "amount").count(0) == 100
    assert lake.du("sandbox").tables[0].charged_bytes == lake.files("sandbox.silver.orders")[0].bytes
    step()
    assert contents(lake, "sandbox.silver.orders") == contents(lake, ORDERS) == before


def test_a_clone_per_pull_request(lake, step, tmp_path):
    (tmp_path / "work/migration.sql").write_text("DELETE FROM silver.orders WHERE id = 7;\n")
    printed = step(PR=1234)
    assert "rows: 300 -> 299" in printed
    assert printed.splitlines()[-1].split()[:2] == ["-", "7"]
    step(PR=1234)
    assert [(table.name, table.rows) for table in lake.ls()] == [(ORDERS, 300)]


def test_write_audit_publish(lake, step, run, mount_volume, tmp_path):
    def deliver(amount):
        day = {"day=2026-03-04/part-0.parquet": parquet(id=[300], customer=[1], amount=[amount])}
        write_files(tmp_path / "work/incoming", day)

    mount_volume(lake, path=tmp_path / "work/lake")
    step()
    deliver(-1.0)
    with pytest.raises(AssertionError, match="no_refunds"):
        run(RECIPES["test_write_audit_publish"][1])
    assert lake.describe(ORDERS).rows == 300
    deliver(1.0)
    step()
    assert (lake.describe(ORDERS).rows, lake.log(ORDERS)[0].message) == (301, "Orders of 4 March")


def test_undoing_a_bad_job(lake, step):
    good = contents(lake, ORDERS)
    command(lake, "run", "-m", "nightly", "--", "rm", "-r", "{root}/prod/silver/orders/day=2026-03-02")
    header, newest, *_ = step().splitlines()
    assert newest.endswith("nightly")
    step(JOB=newest[: header.index("TRANSACTION") + len("TRANSACTION")].split()[-1])
    assert contents(lake, ORDERS) == good
    before = now(lake)
    put(lake, ORDERS, "day=2026-03-01/part-0.parquet", b"garbage")
    step(BEFORE=before)
    assert contents(lake, ORDERS) == good


def test_a_monthly_archive_in_another_region(lake, step, run, minio, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    minio.client().create_bucket(Bucket="acme-archive-eu")
    march = contents(lake, ORDERS)
    step()
    step(MONTH="2026-03")
    import_files(lake, ORDERS, {"april": b"1"} | dict([march.copy().popitem()]), replace=True)
    run(RECIPES["test_a_monthly_archive_in_another_region"][1], MONTH="2026-04")
    with clonefs.open(tmp_path / "work/eu-archive") as archive:
        archive.set(None, retention="0s")
        archive.gc()
        assert len(stored_objects(archive)) == 4
    lake.purge(ORDERS, history=True)
    step(MONTH="2026-03")
    assert contents(lake, "recovered.silver.orders") == march


def test_adopting_a_lake(lake, step, minio, monkeypatch):
    def write(key, data):
        minio.client().put_object(Bucket="acme-old-lake", Key=f"silver/{key}", Body=data)

    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    minio.client().create_bucket(Bucket="acme-old-lake")
    files, stored = {"parts/a": parquet(id=[1]), "nations/k=1/a": parquet(id=[2])}, stored_objects(lake)
    for key, data in files.items():
        write(key, data)
    step()
    write("parts/b", parquet(id=[3]))
    step()
    assert (stored_objects(lake), column(lake, "trial.silver.parts", "id")) == (stored, [1])
    step()
    for key in [*files, "parts/b"]:
        minio.client().delete_object(Bucket="acme-old-lake", Key=f"silver/{key}")
    assert [column(lake, f"legacy.silver.{name}", "id") for name in ("parts", "nations")] == [[1, 3], [2]]


def test_erasing_a_customer(lake, step):
    lake.clone("prod", "q1", read_only=True)
    others = [customer for customer in column(lake, ORDERS, "customer") if customer != 42]
    step()
    assert column(lake, ORDERS, "customer") == column(lake, "q1.silver.orders", "customer") == others
    assert [version.operation for version in lake.log()] == ["purge", "purge"]


def test_the_commands_of_the_cost_page(lake, run):
    printed = run("".join(blocks_in((DOCS / "cost.md").read_text())))
    assert "COST" in printed and "Would end 0 versions" in printed
    assert lake.describe(ORDERS).retention_seconds == 90 * 86400
