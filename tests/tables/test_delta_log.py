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


@pytest.mark.parametrize("since", ["replaced", "moved away"])
def test_a_clone_of_the_past_is_judged_by_the_logs_of_that_time(lake, since):
    import_files(lake, "db.s.plain", {"a": parquet(id=[1])})
    import_files(lake, "db.s.t", REACHING_OUT["another bucket"])
    then = lake.log("db.s.t")[0].time
    if since == "replaced":
        import_files(lake, "db.s.t", {"a": parquet(id=[1])}, replace=True)
        with pytest.raises(Refused, match="does not hold"):
            lake.clone("db.s.t@v1", "db.s.c")
    else:
        lake.rename("db.s.t", "db.elsewhere.t")
    with pytest.raises(Refused, match="does not hold"):
        lake.clone("db.s", "db.then", as_of=then)
    lake.clone("db.s", "db.now")


def test_a_later_log_does_not_keep_an_earlier_version_from_being_cloned(lake):
    import_files(lake, "db.s.t", {"a": parquet(id=[1])})
    then = lake.log("db.s.t")[0].time
    import_files(lake, "db.s.t", REACHING_OUT["another bucket"], replace=True)
    lake.clone("db.s", "db.then", as_of=then)
    assert lake.describe("db.then.t").rows == 1


def test_a_delta_table_that_keeps_to_itself_is_cloned(lake):
    inside = [{"add": {"path": "at=12:00/a/../..f"}}, {"add": vector("u", "/z85")}, [], {"add": None}]
    import_files(lake, "db.s.t", commit(*inside) | {CHECKPOINT: parquet(txn=[{"version": 1}])})
    assert lake.clone("db.s.t", "db.s.c").describe().files == 2
