"""From what a user typed, a dotted name or a path, to a name in this volume."""

import os
from datetime import datetime

from clonefs.catalog.entry import Parts
from clonefs.catalog.items import TABLE_DEPTH
from clonefs.errors import InvalidInput
from clonefs.tables import config, mounts, names, times
from clonefs.tables.engine import Engine
from clonefs.tables.names import Instant, Name

Named = str | os.PathLike[str] | Name
AsOf = str | datetime | None
SCHEME = "clonefs://"


def is_path(name: Named) -> bool:
    if isinstance(name, str):
        return "/" in name.partition("@")[0] or name in (".", "..")
    return not isinstance(name, Name)


def resolve(engine: Engine, name: Named | None, as_of: AsOf = None) -> Name:
    """`None` is the volume itself."""
    now = engine.now()
    if name is None or isinstance(name, Name):
        found = name or Name(())
    elif not is_path(name):
        found = names.parse(os.fspath(name), now)
    elif len(parts := parts_of(engine, name)) > TABLE_DEPTH:
        raise InvalidInput(f"{name} lies inside a table. Name the table, {'.'.join(parts[:TABLE_DEPTH])}.")
    else:
        found = names.of_path(parts, now)
    if as_of is None:
        return found
    if found.when is not None:
        raise InvalidInput(f"{found} already names a version. Leave out either the @… or --as-of.")
    return Name(found.parts, Instant(times.parse_instant(as_of, now)))


def present(name: Name) -> Parts:
    """For a command that acts on a table as it is now."""
    if name.when is not None:
        raise InvalidInput(f"{name} is a version, which cannot change. Leave out the @… to name the present.")
    return name.parts


def parts_of(engine: Engine, path: str | os.PathLike[str], *, follow: bool = True) -> Parts:
    """Where a path lies in the volume. Only a mount follows links."""
    if isinstance(path, str) and path.startswith(SCHEME):
        parts = tuple(part for part in path.removeprefix(SCHEME).split("/") if part not in ("", "."))
        for part in parts:
            names.check_file_name(part)
        return parts
    if (located := mounts.locate(path, follow=follow)) is None:
        raise InvalidInput(
            f"{path} is not in a clonefs mount. Without one, write a path as {SCHEME}database/schema/table."
            " Other files come in with `clonefs import`, and go out with `clonefs export`."
        )
    mount, parts = located
    if mount.volume != engine.directory and config.load(mount.volume).id != engine.config.id:
        raise InvalidInput(
            f"{path} is in the volume {mount.volume}, not in {engine.directory}."
            " Between volumes, use `clonefs clone --to-volume`."
        )
    return parts
