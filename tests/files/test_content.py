import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from blake3 import blake3
from msgspec.structs import replace

from clonefs.catalog.values import Format
from clonefs.files.content import inspect_file, inspect_remote, looks_unfinished
from clonefs.parquet.schema import load_schema


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


@pytest.fixture
def inspect(tmp_path):
    def inspect(data):
        (tmp_path / "file").write_bytes(data)
        return inspect_file(tmp_path / "file")

    return inspect


def test_a_parquet_file_gives_its_digest_rows_and_schema(inspect):
    table = pa.table({"id": range(100_000), "tags": [["a"]] * 100_000})
    data = parquet(table, row_group_size=30_000)
    found = inspect(data)
    content = found.content
    assert (content.size, content.format, content.rows) == (len(data), Format.PARQUET, 100_000)
    assert content.digest == blake3(data).digest()
    assert load_schema(found.schema) == table.schema
    assert 0 < content.schema < 1 << 63
    assert 0 < len(content.layout) < 100


def test_stored_checksums_never_change(inspect):
    assert inspect(b"a" * 16384 + b"b").content.checksums.hex() == "d44c4512575a0b1c"


def test_the_schema_id_ignores_file_metadata_but_not_types(inspect):
    table = pa.table({"id": [1]})
    tagged = table.replace_schema_metadata({"rows": "0-1"})
    narrower = table.cast(pa.schema([("id", pa.int32())]))
    plain, same, other = (inspect(parquet(each)).content.schema for each in (table, tagged, narrower))
    assert plain == same != other


@pytest.mark.parametrize(
    ("data", "expected", "unfinished"),
    [
        (b"", Format.OTHER, True),
        (b"PA", Format.OTHER, True),
        (b"a,b\n1,2\n", Format.OTHER, False),
        (b"PAR1", Format.FOOTERLESS, True),
        (b"PAR1" + bytes(300_000), Format.FOOTERLESS, True),
        (b"PAR1....\xff\0\0\0PAR1", Format.FOOTERLESS, True),
        (b"PAR1....\x04\0\0\0PAR1", Format.PARQUET, False),
        (b"PARE....\x04\0\0\0PARE", Format.PARQUET, False),
    ],
    ids=range(8),
)
def test_files_without_a_readable_footer_have_no_rows(inspect, tmp_path, data, expected, unfinished):
    for found in (inspect(data), inspect_remote(len(data), lambda start, end: data[start:end])):
        assert (found.content.format, found.content.rows, found.schema) == (expected, None, None)
    with (tmp_path / "file").open("rb") as file:
        assert looks_unfinished(file.fileno(), len(data)) == unfinished


@pytest.mark.parametrize(("columns", "expected_requests"), [(5, 1), (500, 2)])
def test_a_remote_file_is_known_by_its_footer_alone(inspect, columns, expected_requests):
    table = pa.table({f"c{i}": range(50_000 // columns) for i in range(columns)})
    data, requests = parquet(table, row_group_size=10_000 // columns), []
    remote = inspect_remote(
        len(data), lambda start, end: requests.append(start) or memoryview(data)[start:end]
    )
    local = inspect(data)
    assert remote == replace(local, content=replace(local.content, digest=b"", checksums=b""))
    assert len(requests) == expected_requests
