import io
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest

from clonefs.parquet.footer import summarize
from clonefs.parquet.layout import Layout, load_layout

TABLE = pa.table(
    {
        "id": range(300),
        "name": [f"{i:0200}" for i in range(300)],
        "point": [{"x": 1.5, "tags": ["a", "b"]}] * 300,
    }
)


def parquet(table=TABLE, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def summary_of(data):
    return summarize(len(data), data)


def with_footer(footer):
    return b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1"


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "write_page_index": True}])
def test_the_layout_is_where_pyarrow_finds_the_chunks(options):
    data = parquet(row_group_size=16, **options)
    metadata = pq.read_metadata(io.BytesIO(data))
    chunks = [metadata.row_group(group).column(i) for group in range(19) for i in range(4)]
    starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
    layout = load_layout(summary_of(data).layout)
    assert layout.starts == starts
    assert layout.ends == [at + chunk.total_compressed_size for at, chunk in zip(starts, chunks, strict=True)]
    assert layout.footer_start == len(data) - 8 - metadata.serialized_size


def test_a_column_has_the_same_id_wherever_it_stands():
    every = load_layout(summary_of(parquet()).layout).columns
    some = load_layout(summary_of(parquet(TABLE.select(["point", "id"]))).layout).columns
    assert len(set(every)) == 4
    assert some == [every[2], every[3], every[0]]


def test_a_stored_layout_stays_readable_and_an_unknown_one_is_none():
    stored = bytes.fromhex("01789c9b9232899d73120bd3242e1100154e02e3")
    assert load_layout(stored) == Layout(100, [7, 9], [4, 16], [14, 36])
    assert load_layout(b"\x02" + stored[1:]) is None
    assert load_layout(stored[:-3]) is None


def test_rows_come_from_the_row_groups():
    data = parquet(row_group_size=100)
    total = b"\x16\xd8\x04\x19"  # the field `num_rows` = 300, then the list of row groups
    assert data.count(total) == 1
    lying = data.replace(total, b"\x16\xda\x04\x19")
    assert pq.read_metadata(io.BytesIO(lying)).num_rows == 301
    assert summary_of(lying).rows == 300


def test_a_summary_of_other_files_has_no_rows_of_its_own():
    metadata = pq.read_metadata(io.BytesIO(parquet()))
    metadata.set_file_path("part-0.parquet")
    metadata.write_metadata_file(summary := io.BytesIO())
    assert pq.read_metadata(summary).num_rows == 300
    assert summary_of(summary.getvalue()) is None
    assert summary_of(parquet(TABLE.slice(0, 0))).rows == 0


class PlainKeys(encryption.KmsClient):
    def wrap_key(self, key_bytes, master_key_identifier):
        return key_bytes.hex()


@pytest.mark.parametrize("plaintext_footer", [True, False])
def test_encrypted_columns_are_counted_only_under_a_plain_footer(plaintext_footer):
    settings = encryption.EncryptionConfiguration(
        "footer", column_keys={"column": ["name"]}, plaintext_footer=plaintext_footer, double_wrapping=False
    )
    factory = encryption.CryptoFactory(lambda _: PlainKeys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    summary = summary_of(parquet(encryption_properties=properties))
    assert (summary and summary.rows) == (300 if plaintext_footer else None)


def test_no_corruption_of_a_footer_raises():
    data = parquet(row_group_size=150, store_schema=False)
    footer_start = load_layout(summary_of(data).layout).footer_start
    rng, readable = random.Random(0), set()
    for _ in range(3000):
        corrupt = bytearray(data)
        for _ in range(rng.choice([1, 1, 3])):
            corrupt[rng.randrange(footer_start, len(data) - 4)] = rng.randrange(256)
        readable.add(summary_of(bytes(corrupt)) is not None)
    assert readable == {True, False}


@pytest.mark.parametrize(
    "footer",
    [
        b"\x1c" * 100_000,
        b"\x19\xf7\xff\xff\xff\xff\xff\xff\xff\x7f",
        b"\x15" + b"\xff" * 100_000,
        b"\x15\x02\x19\xfc\xa0\x8d\x06"
        + b"\x35\x00\x18\x01g\x15\x02\x00" * 100_000
        + b"\x16\x00\x19\x0c\x00",
    ],
    ids=["nested structs", "endless list", "endless integer", "nested schema"],
)
def test_a_hostile_footer_is_unparsable(footer):
    assert summary_of(with_footer(footer)) is None
