import pytest
from instants import now
from lakes import command, contents, import_files, put

from clonefs.errors import AlreadyExists, InvalidInput, NotFound, Refused

TABLE, DAY = "prod.s.t", 86400


def kept(lake, name):
    return [version.version for version in lake.log(name)]


def with_history(lake, name):
    import_files(lake, name, {"f": f"{name} 1".encode()})
    import_files(lake, name, {"f": f"{name} 2".encode()}, replace=True)


def test_the_nearest_retention_holds(any_lake):
    lake, tables = any_lake, ["other.s.t", "prod.other.t", "prod.s.other", TABLE]
    for name in tables:
        with_history(lake, name)
    lake.set(None, retention="1d")
    lake.set("prod", retention="interval 10 days")
    lake.set("prod.s", retention="20d")
    lake.set(TABLE, retention="30d")
    assert [lake.describe(name).retention_seconds / DAY for name in tables] == [1, 10, 20, 30]
    for expired, days in enumerate((0.9, 0.2, 9, 10, 10)):
        lake.clock.advance(days=days)
        lake.gc()
        assert [kept(lake, name) for name in tables] == [[2]] * expired + [[2, 1]] * (4 - expired)
    lake.set(TABLE, retention="")
    assert lake.describe(TABLE).retention_seconds == 20 * DAY
    lake.set(TABLE, {"delta.deletedFileRetentionDuration": "interval 2 days"})
    assert lake.describe(TABLE).retention_seconds == 2 * DAY


def test_a_moved_table_follows_its_new_schemas_retention(lake):
    with_history(lake, TABLE)
    with_history(lake, "vault.s.other")
    lake.set("vault", retention="90d")
    lake.rename(TABLE, "vault.s.t")
    lake.clock.advance(days=80)
    lake.gc()
    assert contents(lake, "vault.s.t@v1") == {"f": b"prod.s.t 1"}


def test_a_tagged_version_outlives_retention_until_the_tag_goes(any_lake):
    lake = any_lake
    with_history(lake, TABLE)
    lake.tag(f"{TABLE}@v1", "q1-close")
    lake.tag(TABLE, "head")
    for data in (b"3", b"4"):
        import_files(lake, TABLE, {"f": data}, replace=True)
    lake.set(TABLE, retention="0s")
    lake.clock.advance(days=400)
    lake.gc()
    assert [(v.version, v.tags) for v in lake.log(TABLE)] == [(4, []), (2, ["head"]), (1, ["q1-close"])]
    assert contents(lake, lake.clone(f"{TABLE}@q1-close", "dev.s.t").name) == {"f": b"prod.s.t 1"}
    lake.tag(TABLE, "head", delete=True)
    assert (lake.gc().bytes_freed, kept(lake, TABLE)) == (10, [4, 1])


def test_a_schema_is_tagged_at_one_instant(lake):
    with_history(lake, TABLE)
    put(lake, TABLE, "f", b"in no version yet")
    instant = now(lake)
    with_history(lake, "prod.s.younger")
    assert lake.tag("prod.s", "then", as_of=instant) == 1
    assert [version.table for version in lake.log("prod.s@then")] == [TABLE] * 3
    lake.clone("prod@then", "dev")
    assert [(t.name, contents(lake, t.name)) for t in lake.ls("dev")] == [
        ("dev.s.t", {"f": b"in no version yet"})
    ]


def test_bad_tags_are_refused(lake):
    with_history(lake, TABLE)
    lake.tag(f"{TABLE}@v1", "taken")
    for tag in ("latest", "delta", "v3", "1st", "a b", ""):
        with pytest.raises(InvalidInput, match="cannot be a tag"):
            lake.tag(TABLE, tag)
    with pytest.raises(AlreadyExists, match="on v1"):
        lake.tag(TABLE, "taken")
    with pytest.raises(NotFound, match="no tag"):
        lake.tag(TABLE, "other", delete=True)


@pytest.mark.parametrize("guarded", [TABLE, "prod.s", "prod"])
def test_protected_refuses_drop_replace_purge_and_shorter_retention(lake, guarded):
    with_history(lake, TABLE)
    with_history(lake, "dev.s.t")
    lake.set("dev", retention="1d")
    lake.set(guarded, protected="TRUE")
    for attempt in (
        lambda: lake.drop(TABLE),
        lambda: lake.drop("prod", recursive=True),
        lambda: lake.clone("dev.s.t", TABLE, replace=True),
        lambda: lake.clone("dev", "prod", replace=True),
        lambda: import_files(lake, TABLE, {"f": b"1"}, replace=True),
        lambda: lake.purge(TABLE, history=True),
        lambda: lake.set(TABLE, retention="1d"),
        lambda: lake.set(None, retention="1d"),
        lambda: lake.set(TABLE, expires="1d"),
        lambda: lake.rename(TABLE, "dev.s.moved"),
    ):
        with pytest.raises(Refused, match=f"clonefs set {guarded} protected=false"):
            attempt()
    lake.set(TABLE, retention="30d")
    put(lake, TABLE, "f", b"writes go on")
    assert kept(lake, TABLE) == [2, 1]
    lake.set(guarded, protected=False)
    lake.drop(TABLE)


def test_a_protected_table_keeps_its_schema_from_expiring(lake):
    with_history(lake, TABLE)
    lake.set("prod.s", expires="1d")
    lake.set(TABLE, protected=True)
    lake.clock.advance(days=2)
    assert len(lake.ls()) == 1
    lake.set(TABLE, protected=False)
    lake.clock.advance(hours=2)
    assert lake.ls() == []


@pytest.mark.parametrize(
    "bad",
    [
        {"retention": "7"},
        {"retention": "1M"},
        {"retention": "-1d"},
        {"retention": "never"},
        {"retension": "7d"},
        {"protected": "maybe"},
        {"expires": "yesterday"},
        {"owner": "no-such-user"},
        {"comment": "x" * 70_000},
        {"": "1"},
    ],
)
def test_a_bad_setting_leaves_the_others_unset(lake, bad):
    with_history(lake, TABLE)
    before = lake.describe(TABLE)
    with pytest.raises(InvalidInput):
        lake.set(TABLE, {"team": "finance"} | bad)
    assert lake.describe(TABLE) == before


def test_the_commands(lake):
    with_history(lake, TABLE)
    command(lake, "set", "retention=14d")
    command(lake, "set", TABLE, "comment=a = b; 'c'", "Team=finance", "owner=nobody")
    command(lake, "tag", f"{TABLE}@v1", "first")
    found = lake.describe(TABLE)
    assert (found.comment, found.properties, found.owner) == ("a = b; 'c'", {"Team": "finance"}, "nobody")
    assert (found.retention_seconds, found.tags) == (14 * DAY, {"first": 1})
    command(lake, "set", TABLE, "retention", status=2)
