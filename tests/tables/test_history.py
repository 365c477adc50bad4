"""Versions where no mount is there to make them."""

from lakes import contents, put


def test_latest_takes_a_head_that_has_gone_quiet(lake, orders):
    put(lake, orders.name, "late", b"x")
    assert "late" not in contents(lake, f"{orders.name}@latest")
    lake.clock.advance(seconds=6)
    assert "late" in contents(lake, f"{orders.name}@latest")


def test_a_table_that_is_never_quiet_still_gets_versions(lake, orders):
    for second in range(0, 304, 4):
        put(lake, orders.name, f"f{second}", b"x")
        lake.table(f"{orders.name}@latest")
        lake.clock.advance(seconds=4)
    assert [version.kind for version in orders.log()] == ["auto", "commit"]
