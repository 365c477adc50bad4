"""`clonefs.toml`: where a volume's catalog and store are. It holds no secret."""

import os
import tomllib
from pathlib import Path

import msgspec
from msgspec import Struct

from clonefs.catalog.connection import Database
from clonefs.catalog.sqlite import SqliteDatabase
from clonefs.errors import InvalidInput, NotFound
from clonefs.store.interface import Store
from clonefs.store.locate import open_store

FILE_NAME = "clonefs.toml"
SQLITE_CATALOG = "catalog.sqlite"
LOCAL_STORE = "store"
STAGING = "staging"
#: The key that says whose a store is.
MARKER = "clonefs-volume.json"


class Config(Struct, frozen=True, omit_defaults=True):
    """Relative paths start at the volume's directory."""

    id: str
    store: str
    catalog: str
    endpoint: str | None = None

    @property
    def is_self_contained(self) -> bool:
        """Whether a copy of the volume's directory is a whole second volume."""
        return (self.store, self.catalog) == (LOCAL_STORE, SQLITE_CATALOG)


def default_directory() -> Path:
    if chosen := os.environ.get("CLONEFS_VOLUME"):
        return Path(chosen).expanduser()
    return user_default_directory()


def user_default_directory() -> Path:
    import platformdirs

    return platformdirs.user_data_path("clonefs") / "default"


def load(directory: Path) -> Config:
    path = directory / FILE_NAME
    try:
        found = msgspec.convert(tomllib.loads(path.read_text("utf-8-sig")), Config)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(
            f"there is no volume at {directory}. Make one with `clonefs init`, or name one with --volume."
        ) from None
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    if found.store == LOCAL_STORE and (directory / LOCAL_STORE).is_symlink():
        # A copy of the directory would share the store, so it must not pass for self-contained.
        return msgspec.structs.replace(found, store=str((directory / LOCAL_STORE).resolve()))
    return found


def save(directory: Path, config: Config) -> None:
    import tomli_w

    open_store(str(directory)).put(FILE_NAME, tomli_w.dumps(msgspec.to_builtins(config)).encode())


def is_postgres(catalog: str) -> bool:
    return catalog.startswith(("postgresql://", "postgres://"))


def database_at(directory: Path, catalog: str) -> Database:
    if is_postgres(catalog):
        from clonefs.catalog.postgres import PostgresDatabase

        return PostgresDatabase(catalog)
    return SqliteDatabase(directory / catalog)


def store_at(directory: Path, store: str, endpoint: str | None, *, new: bool = False) -> Store:
    url = store if "://" in store else str(directory / store)
    return open_store(url, endpoint, anchor=None if new else MARKER)
