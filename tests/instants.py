"""A volume's own time, which a test may have moved on."""

from clonefs.tables.times import to_datetime


def now(lake):
    return to_datetime(lake.engine.now())
