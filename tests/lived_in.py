"""A volume with some of everything, and all that a user can see of one."""

import hashlib

import msgspec
from lakes import contents, import_files, parquet, put, remove

ORDERS = "prod.silver.orders"


def live_in(lake):
    days = {f"day={day}/part.parquet": parquet(id=[day, day + 10]) for day in (1, 2, 3)}
    import_files(lake, ORDERS, days | {"_SUCCESS": b"", "notes/é ü.txt": b"text"})
    lake.tag(ORDERS, "first")
    lake.set("prod", retention="30d", comment="what the company runs on")
    lake.set(ORDERS, comment="one row an order", team="sales")
    put(lake, ORDERS, "day=1/part.parquet", parquet(id=[100], amount=[1.5]))
    lake.clone(ORDERS, "dev.me.orders")
    lake.clone(f"{ORDERS}@first", "dev.me.snapshot", read_only=True)
    # Enough for a tree of two levels.
    import_files(
        lake, "prod.silver.dropped", {f"file-{number}": b"%d" % (number % 3) for number in range(70)}
    )
    lake.engine.journal.checkpoint()
    remove(lake, "dev.me.orders", "day=2/part.parquet")
    put(lake, "dev.me.orders", "day=4/part.parquet", parquet(id=[4]))
    lake.commit("dev.me.orders", "an experiment")
    import_files(lake, "dev.me.orders", {"only.parquet": parquet(id=[5])}, replace=True)
    lake.rename("dev.me.orders", "dev.me.renamed")
    lake.clone("prod.silver", "staging.silver")
    lake.set("staging.silver.orders", protected=True)
    lake.tag("prod.silver", "month")
    lake.drop("prod.silver.dropped")


def portrait(lake):
    """Plain values, which JSON keeps as they are."""

    def state(name):
        files = {path: hashlib.sha256(data).hexdigest() for path, data in contents(lake, name).items()}
        return {"description": lake.describe(name), "files": files}

    tables = {
        listed.name: {
            "head": state(listed.name),
            "log": lake.log(listed.name),
            "versions": [state(f"{listed.name}@v{entry.version}") for entry in lake.log(listed.name)],
        }
        for listed in lake.ls()
    }
    return msgspec.json.decode(msgspec.json.encode({"tables": tables, "dropped": lake.ls(dropped=True)}))
