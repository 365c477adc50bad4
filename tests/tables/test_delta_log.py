import json

import pytest
from lakes import import_files, parquet

from clonefs.errors import Refused

COMMIT, CHECKPOINT = f"_delta_log/{0:020}.json", f"_delta_log/{0:020}.checkpoint.parquet"


def commit(*actions):
    return {COMMIT: "\n".join(map(json.dumps, actions)).encode()}


def vector(kind, where):
    return {"path": "f", "deletionVector": {"storageType": kind, "pathOrInlineDv": where}}


REACHING_OUT = {
    "another bucket": commit({"add": {"path": "s3://lake/t/f"}}),
    "a removed file": commit({"remove": {"path": "/lake/t/f"}}),
    "up from a directory": commit({"add": {"path": "a/../../t/f"}}),
    "up in escapes": commit({"add": {"path": "%2E%2E/t/f"}}),
    "change data": commit({"cdc": {"path": "file:/lake/t/_change_data/f"}}),
    "a sidecar": commit({"sidecar": {"path": "file:///lake/t/_delta_log/_sidecars/f"}}),
    "a deletion vector": commit({"add": vector("p", "s3://lake/t/v.bin")}),
    "beside half a surrogate pair": commit({"add": {"stats": "\ud83d", "path": "/lake/t/f"}}),
    "after NaN": commit({"commitInfo": {"x": float("nan")}}, {"add": {"path": "/lake/t/f"}}),
    "in a checkpoint": {CHECKPOINT: parquet(add=[None, {"path": "/lake/t/f"}])},
}


@pytest.mark.parametrize("case", REACHING_OUT)
def test_a_delta_table_whose_log_reaches_outside_is_not_cloned(lake, case):
    import_files(lake, "db.s.t", REACHING_OUT[case])
    with pytest.raises(Refused, match="does not hold"):
        lake.clone("db.s.t", "db.s.c")


def test_a_delta_table_that_keeps_to_itself_is_cloned(lake):
    inside = [{"add": {"path": "at=12:00/a/../..f"}}, {"add": vector("u", "/z85")}, [], {"add": None}]
    import_files(lake, "db.s.t", commit(*inside) | {CHECKPOINT: parquet(txn=[{"version": 1}])})
    assert lake.clone("db.s.t", "db.s.c").describe().files == 2
