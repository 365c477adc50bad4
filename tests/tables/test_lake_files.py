"""The kinds of file that people keep in lakes, through `import`, `describe` and `files`."""

import base64
import io

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest
from lakes import contents, import_files, parquet

from clonefs.errors import Refused

TABLE = "prod.s.t"
THREE = parquet(id=[1, 2, 3])


@pytest.fixture(params=["copied", "in place"])
def imported(request, lake):
    """Imports files, sees that they come back unchanged, and gives the description and each file's rows."""

    def run(files):
        if request.param == "copied":
            import_files(lake, TABLE, files)
        else:
            minio = request.getfixturevalue("minio")
            bucket = minio.new_bucket()
            for path, data in files.items():
                minio.client().put_object(Bucket=bucket.removeprefix("s3://"), Key=path, Body=data)
            lake.import_(bucket, TABLE, in_place=True, endpoint=minio.endpoint)
        assert contents(lake, TABLE) == files
        return lake.describe(TABLE), {file.path: file.rows for file in lake.files(TABLE)}

    return run


def read(lake):
    return lake.table(TABLE).to_pyarrow_dataset().to_table().sort_by("id").to_pylist()


def test_parquet_is_known_by_its_bytes(imported):
    table, rows = imported(
        {"000000_0": THREE, "a.parq": THREE, "b.snappy.parquet": THREE, "c.parquet": b"id\n1"}
    )
    assert (table.rows, list(rows.values())) == (9, [3, 3, 3, None])


def test_summaries_markers_and_scratch_files_are_kept_and_never_counted(imported):
    summary = io.BytesIO()
    pq.read_metadata(io.BytesIO(THREE)).write_metadata_file(summary)
    hidden = {"_metadata": summary.getvalue(), "_common_metadata": summary.getvalue(), "_SUCCESS": b""}
    hidden |= {".a.crc": b"crc", "_temporary/0/k=1/b": parquet(other=[1]), ".staging/c": THREE}
    table, rows = imported({"a": THREE, "_k=1/b": THREE} | hidden)
    assert (table.rows, table.files, [column.name for column in table.columns]) == (6, 8, ["id", "_k"])
    assert rows == {"a": 3, "_k=1/b": 3} | dict.fromkeys(hidden)


def encrypted():
    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    how = encryption.EncryptionConfiguration(footer_key="k", column_keys={"k": ["id"]})
    keys = encryption.CryptoFactory(lambda config: Keys())
    properties = keys.file_encryption_properties(encryption.KmsConnectionConfig(), how)
    pq.write_table(pa.table({"id": [1]}), sink := io.BytesIO(), encryption_properties=properties)
    return sink.getvalue()


def unparsable():
    return THREE[:-60] + b"\xff" * 52 + THREE[-8:]


def orc():
    pyarrow.orc.write_table(pa.table({"id": [1]}), sink := io.BytesIO())
    return sink.getvalue()


@pytest.mark.parametrize("make", [encrypted, unparsable, orc, lambda: b"id\r\n1\r\n", lambda: b'{"id": 1}'])
def test_other_files_are_stored_unchanged_and_their_rows_are_unknown(imported, make):
    table, rows = imported({"part-0": make()})
    assert (table.rows, table.columns, rows) == (None, [], {"part-0": None})


def test_one_unreadable_footer_makes_the_total_unknown(imported):
    table, rows = imported({"a": THREE, "b": encrypted()})
    assert (table.rows, rows) == (None, {"a": 3, "b": None})


def test_row_groups_are_believed_over_the_footers_total(imported):
    # In Thrift's compact form: the field `num_rows` with 3, then the list of row groups.
    total = b"\x16\x06\x19\x1c"
    assert THREE.count(total) == 1
    lying = THREE.replace(total, b"\x16\x00\x19\x1c")
    assert pq.read_metadata(io.BytesIO(lying)).num_rows == 0
    assert imported({"a": lying})[0].rows == 3


@pytest.mark.parametrize(
    ("kind", "log"),
    [
        ("Delta", "_delta_log/00000000000000000000.json"),
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
def test_the_files_of_other_table_formats_are_not_taken_for_rows(lake, imported, kind, log):
    table, _ = imported({"data/a.parquet": THREE, log: b"{}"})
    assert (table.format, table.rows, lake.ls()[0].rows, lake.log(TABLE)[0].rows) == (kind, None, None, None)
    with pytest.raises(Refused, match=kind):
        read(lake)
    with pytest.raises(Refused, match=kind):
        lake.purge(TABLE, where="id = 1")


def test_partition_values_are_decoded_once_and_stay_strings(lake, imported):
    names = ["__HIVE_DEFAULT_PARTITION__", "a%2Fb", "a%252Fb", "007"]
    table, _ = imported({f"k={name}/a": parquet(id=[number]) for number, name in enumerate(names)})
    assert (table.partition_columns, table.columns[-1].type) == (["k"], "string")
    assert [row["k"] for row in read(lake)] == [None, "a/b", "a%2Fb", "007"]


def test_a_partition_column_that_is_also_in_the_file_is_one_column(lake, imported):
    table, _ = imported({"k=7/a": parquet(id=[1], k=[7])})
    assert [(column.name, column.type) for column in table.columns] == [("id", "int64"), ("k", "int64")]
    assert read(lake) == [{"id": 1, "k": 7}]


def test_files_with_different_columns_give_the_union_by_name(lake, imported):
    table, _ = imported({"a": parquet(id=[1], old=["x"]), "b": parquet(new=[0.5], id=[2])})
    assert [column.name for column in table.columns] == ["id", "old", "new"]
    assert read(lake) == [{"id": 1, "old": "x", "new": None}, {"id": 2, "old": None, "new": 0.5}]
