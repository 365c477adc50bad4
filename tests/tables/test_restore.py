import pytest
from instants import now
from lakes import command, command_json, contents, import_files, put, remove

from clonefs.errors import Conflict, InvalidInput, NotFound

TABLE = "prod.s.t"


def everything(lake):
    return {table.name: contents(lake, table.name) for table in lake.ls()}


def last_transaction(lake):
    return max(version.transaction for version in lake.log())


def test_restore_makes_a_new_version_and_loses_nothing(any_lake):
    lake = any_lake
    import_files(lake, TABLE, old := {"a": b"1", "b": b"2", "d/same": b"3"})
    lake.set(TABLE, comment="later")
    put(lake, TABLE, "a", b"changed")
    put(lake, TABLE, "new", b"4")
    remove(lake, TABLE, "b")
    head, log = contents(lake, TABLE), lake.log(TABLE)
    plan = lake.restore(f"{TABLE}@v1", dry_run=True)
    assert (plan.transaction, contents(lake, TABLE), lake.log(TABLE)) == (None, head, log)
    [done] = lake.restore(f"{TABLE}@v1").tables
    assert [done] == plan.tables
    assert (done.source, done.files_added, done.files_removed, done.files_changed) == (1, 1, 1, 1)
    assert (contents(lake, TABLE), lake.describe(TABLE).comment) == (old, None)
    assert contents(lake, f"{TABLE}@v3") == head
    assert [version.operation for version in lake.log(TABLE)] == ["restore", "write", "set", "import"]


def test_tables_are_restored_together_or_not_at_all(lake):
    for name in "ab":
        import_files(lake, f"prod.s.{name}", {"f": b"old"})
        import_files(lake, f"prod.s.{name}", {"f": b"new"}, replace=True)
    before = everything(lake)
    for names, error in [
        (["prod.s.a@v1", "prod.s.b@v9"], NotFound),
        (["prod.s.a@v1", "prod.s.b"], InvalidInput),
        (["prod.s.a@v1", "prod.s.a@v2"], InvalidInput),
        ([], InvalidInput),
    ]:
        with pytest.raises(error):
            lake.restore(*names)
    assert everything(lake) == before
    report = lake.restore("prod.s.a@v1", "prod.s.b@v1")
    assert [version.transaction for version in lake.log(limit=2)] == [report.transaction] * 2


def test_a_schema_as_of_an_instant_gets_back_its_dropped_and_remade_tables(lake):
    for name in ("changed", "dropped", "remade"):
        import_files(lake, f"prod.s.{name}", {"f": name.encode()})
    lake.clone("prod.s.changed", "prod.s.snapshot", read_only=True)
    then, instant = everything(lake), now(lake)
    put(lake, "prod.s.changed", "f", b"bad")
    lake.drop("prod.s.dropped")
    lake.drop("prod.s.remade")
    import_files(lake, "prod.s.remade", {"g": b"bad"})
    import_files(lake, "prod.s.younger", {"f": b"1"})
    bad = everything(lake)
    report = lake.restore("prod", as_of=instant)
    assert everything(lake) == then | {"prod.s.younger": {"f": b"1"}}
    lake.restore(before=report.transaction)
    assert everything(lake) == bad


BAD_JOB = """
cd $CLONEFS_ROOT/prod/s
for n in 0 1 2 3 4 5 6 7 8 9 10 11; do echo bad > t$n/f; echo extra > t$n/g; done
rm -r doomed; mv named renamed; mkdir -p ../new/made; echo made > ../new/made/f
"""


def test_before_undoes_one_run_across_12_tables_in_one_step_and_can_itself_be_undone(any_lake):
    lake = any_lake
    for name in [*(f"t{number}" for number in range(12)), "doomed", "named", "bystander"]:
        import_files(lake, f"prod.s.{name}", {"f": name.encode()})
    good = everything(lake)
    command(lake, "run", "--", "sh", "-ec", BAD_JOB)
    job, bad = last_transaction(lake), everything(lake)
    assert bad["prod.s.t11"] == {"f": b"bad\n", "g": b"extra\n"}
    put(lake, "prod.s.bystander", "f", b"later")
    later = {"prod.s.bystander": {"f": b"later"}}

    undone = command_json(lake, "restore", "--before", job)
    assert everything(lake) == good | later
    assert sorted(table["action"] for table in undone["tables"]) == [
        "drop",
        "rename",
        *["restore"] * 12,
        "undrop",
    ]
    assert {lake.log(f"prod.s.t{number}")[0].transaction for number in range(12)} == {undone["transaction"]}
    redone = lake.restore(before=undone["transaction"])
    assert everything(lake) == bad | later
    lake.restore(before=redone.transaction)
    assert everything(lake) == good | later


def test_before_undoes_a_publish_or_a_part_of_it(lake):
    for name in "ab":
        import_files(lake, f"prod.s.{name}", {"f": b"old"})
    lake.clone("prod.s", "wap.s")
    for name in "ab":
        put(lake, f"wap.s.{name}", "f", b"new")
    published = lake.publish("wap.s").transaction
    lake.restore("prod.s.b", before=published)
    assert [contents(lake, f"prod.s.{name}")["f"] for name in "ab"] == [b"new", b"old"]
    lake.restore(before=published)
    assert [contents(lake, f"prod.s.{name}")["f"] for name in "ab"] == [b"old", b"old"]


def test_before_refuses_what_it_cannot_wholly_undo(lake):
    for name in "ab":
        import_files(lake, f"prod.s.{name}", {"f": b"old"})
    lake.clone("prod.s", "wap.s")
    put(lake, "wap.s.a", "f", b"new")
    lake.drop("wap.s.b")
    published = lake.publish("wap.s").transaction
    import_files(lake, "prod.s.b", {"f": b"another"})
    before = everything(lake)
    with pytest.raises(Conflict, match=r"prod\.s\.b is taken again"):
        lake.restore(before=published)
    with pytest.raises(InvalidInput):
        lake.restore(before=10**30)
    with pytest.raises(NotFound, match="transaction 99999"):
        lake.restore(before=99999)
    lake.clock.advance(days=8)
    with pytest.raises(NotFound, match="no longer kept"):
        lake.restore("prod.s.a", before=published)
    assert everything(lake) == before


def test_the_command_says_what_it_did_and_how_to_undo_it(lake):
    import_files(lake, TABLE, {"a": b"1"})
    lake.tag(TABLE, "good")
    put(lake, TABLE, "a", b"2")
    assert "Nothing was changed" in command(lake, "restore", f"{TABLE}@good", "--dry-run").stdout
    _, row, hint = command(lake, "restore", f"{TABLE}@good").stdout.splitlines()
    assert row.split() == [TABLE, "restore", "v1", "0", "0", "1"]
    command(lake, *hint.split("`")[1].split()[1:])
    assert contents(lake, TABLE) == {"a": b"2"}


def test_the_making_of_a_table_that_has_since_been_undropped_is_not_undone(lake):
    import_files(lake, TABLE, {"f": b"1"})
    made = last_transaction(lake)
    lake.drop(TABLE)
    lake.undrop(TABLE)
    with pytest.raises(Conflict, match=f"no version from before transaction {made}"):
        lake.restore(before=made)
