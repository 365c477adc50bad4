"""A column that pandas wrote with only `None` in it has Arrow's null type."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lakes import import_files, parquet


@pytest.fixture(params=["as imported", "declared"])
def notes(request, lake):
    import_files(lake, "a.b.t", {f"{n}.parquet": parquet(id=[n], note=[None]) for n in (1, 2)})
    if request.param == "declared":
        lake.sql("ALTER TABLE a.b.t ADD COLUMN later INT")


@pytest.mark.parametrize(
    ("statement", "kind", "values"),
    [
        ("UPDATE a.b.t SET note = 'x' WHERE id = 2", pa.string(), [None, "x"]),
        ("UPDATE a.b.t SET note = 5 WHERE id = 2", pa.int64(), [None, 5]),
        (
            "UPDATE a.b.t SET note = 1.5; UPDATE a.b.t SET note = 100.25 WHERE id = 2",
            pa.decimal128(38, 9),
            [Decimal("1.5"), Decimal("100.25")],
        ),
        ("UPDATE a.b.t SET note = NULL", pa.null(), [None, None]),
        ("INSERT INTO a.b.t (note, id) VALUES (true, 3)", pa.bool_(), [None, None, True]),
        ("INSERT INTO a.b.t BY NAME SELECT 7 AS NOTE, 3 AS id", pa.int64(), [None, None, 7]),
        ("INSERT INTO a.b.t (id, note) VALUES (3, DEFAULT)", pa.null(), [None, None, None]),
    ],
)
def test_it_takes_the_type_of_its_first_values_in_every_file(lake, notes, tmp_path, statement, kind, values):
    lake.sql(statement)
    lake.export("a.b.t", tmp_path / "out")
    assert {pq.read_schema(file).field("note").type for file in (tmp_path / "out").iterdir()} == {kind}
    assert pq.read_table(tmp_path / "out").sort_by("id")["note"].to_pylist() == values
    assert lake.sql("FROM a.b.t ORDER BY id")["note"].to_pylist() == values
