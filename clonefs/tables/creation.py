"""`init`: make a volume, or join one that a PostgreSQL catalog already holds."""

import os
import re
import stat
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath

from msgspec import DecodeError, Struct, json

from clonefs.catalog import items
from clonefs.catalog.catalog import Catalog
from clonefs.catalog.entry import Attributes
from clonefs.catalog.items import ROOT, Item
from clonefs.catalog.transaction import Clock, Transaction
from clonefs.catalog.values import ItemId
from clonefs.errors import AlreadyExists, Damaged, InvalidInput, KeyMissing, KeyTaken, Refused, StoreError
from clonefs.files.workspace import KEPT
from clonefs.store.interface import Store
from clonefs.store.locate import open_store
from clonefs.store.probe import require_conditional_writes
from clonefs.tables import config, mounts, namespace
from clonefs.tables.config import LOCAL_STORE, MARKER, SQLITE_CATALOG, Config
from clonefs.tables.retention import of as retention_of
from clonefs.tables.transfer import sources


class Marker(Struct, frozen=True):
    volume: str


def read_marker(store: Store) -> Marker | None:
    try:
        return json.decode(store.get(MARKER), type=Marker)
    except KeyMissing:
        return None
    except DecodeError as error:
        raise Damaged(f"{store.url}/{MARKER} is damaged: {error}.") from error


def require_outside_volumes(url: str, endpoint: str | None) -> None:
    scheme, separator, path = url.rpartition("://")
    for parent in PurePosixPath(path).parents:
        # The credentials may rightly reach only their own prefix.
        with suppress(StoreError):
            if str(parent) != "." and read_marker(
                outer := open_store(f"{scheme}{separator}{parent}", endpoint)
            ):
                raise Refused(
                    f"{url} lies inside the store of another volume, {outer.url}. Choose a place beside it."
                )


def checked_store_url(url: str | None, endpoint: str | None) -> str | None:
    where = sources.normal_url(url).rstrip("/") if url else None
    _require_utf8(where or "")
    if endpoint and where and not where.startswith("s3://"):
        raise InvalidInput(f"--endpoint is for a store on S3, and {where} is a directory.")
    if where and re.match(r"s3://[^/]+--x-s3(/|$)", where):
        raise InvalidInput(
            f"{where} is in a directory bucket (S3 Express One Zone), which cannot list the journal in order."
            " Use a general purpose bucket."
        )
    if endpoint and "@" in endpoint:
        raise InvalidInput("an endpoint may not hold credentials. Give them as for the AWS command line.")
    return where


def _require_utf8(place: str) -> None:
    try:
        place.encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{place!r} is not UTF-8, so a catalog cannot record it. Rename it.") from None


def check_catalog_url(url: str) -> None:
    if not config.is_postgres(url):
        raise InvalidInput("a catalog is given as postgresql://user@host/database. Leave it out for SQLite.")


def catalog_setting(url: str | None) -> str:
    """What `clonefs.toml` may say of a catalog."""
    if url is None:
        return SQLITE_CATALOG
    check_catalog_url(url)
    from clonefs.catalog.postgres import remember_password

    return remember_password(url)


@contextmanager
def new_directory(directory: Path, catalog: str) -> Iterator[None]:
    """A private directory for a volume, left as it was found if making the volume fails."""
    if (directory / config.FILE_NAME).exists():
        raise AlreadyExists(
            f"there is already a volume at {directory}. Name another directory with --volume."
        )
    _require_utf8(str(directory))
    if mounts.locate(directory):
        raise Refused(f"{directory} lies inside a clonefs mount. Put the volume on a local disk.")
    if (directory / SQLITE_CATALOG).exists():
        raise AlreadyExists(
            f"{directory} holds a catalog but no {config.FILE_NAME}. Put that file back, or use another"
            " directory."
        )
    existed = directory.exists()
    if not existed or not any(directory.iterdir()):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(PermissionError):
            directory.chmod(0o700)
    if is_sqlite := catalog == SQLITE_CATALOG:
        try:
            # Of two at once, the one that fails must not clear away the other's catalog.
            (directory / catalog).touch(mode=0o600, exist_ok=False)
        except FileExistsError:
            raise AlreadyExists(f"another command is making a volume at {directory}. Wait for it.") from None
    try:
        yield
    except BaseException:
        for leftover in directory.glob(f"{catalog}*") if is_sqlite else ():
            leftover.unlink()
        for folder in (directory / config.STAGING / KEPT, directory / config.STAGING):
            with suppress(OSError):
                folder.rmdir()
        if not existed:
            with suppress(OSError):
                directory.rmdir()
        raise


def init(
    directory: Path,
    store_url: str | None,
    endpoint: str | None,
    catalog_url: str | None,
    retention: int | None,
) -> None:
    where = checked_store_url(store_url, endpoint)
    setting = catalog_setting(catalog_url)
    database = config.database_at(directory, setting)
    with new_directory(directory, setting), closing(Catalog(database, Clock())) as catalog:
        database.create()
        if catalog.exists():
            config.save(directory, _joined(catalog, setting, where, endpoint, retention))
            return
        if endpoint and not where:
            raise InvalidInput("--endpoint needs --store s3://bucket/prefix.")
        if where is None or where == str(directory / LOCAL_STORE):
            where = LOCAL_STORE
        made = Config(str(uuid.uuid4()), where, setting, endpoint)
        store = config.store_at(directory, where, endpoint, new=True)
        _claim(store, made)
        try:
            catalog.create(made.id, store.url, endpoint, lambda txn: _add_root(txn, retention))
        except BaseException:
            store.delete([MARKER])
            raise
        config.save(directory, made)


def _claim(store: Store, made: Config) -> None:
    if read_marker(store):
        raise Refused(
            f"{store.url} is the store of another volume. Join it with --catalog, or rebuild it with `clonefs"
            " recover`."
        )
    if stranger := next((listed.key for listed in store.list() if listed.key), None):
        raise Refused(
            f"{store.url} already holds {stranger!r}, and a store must start empty. Choose a new prefix, and"
            " bring existing files in with `clonefs import`."
        )
    require_outside_volumes(store.url, made.endpoint)
    require_conditional_writes(store)
    write_marker(store, made.id)


def write_marker(store: Store, volume: str) -> None:
    marker = Marker(volume)
    try:
        store.create(MARKER, json.encode(marker))
    except KeyTaken:
        if read_marker(store) != marker:
            raise Refused(f"another `clonefs init` has just taken {store.url}.") from None


def _add_root(txn: Transaction, retention: int | None) -> None:
    root = ItemId(txn.new_id())
    assert root == ROOT
    attributes = Attributes(stat.S_IFDIR | 0o755, os.geteuid(), os.getegid(), txn.now, txn.now, txn.now)
    items.save(txn, None, Item(root, ItemId(0), "", 0, attributes, txn.now, retention=retention))


def _joined(
    catalog: Catalog, setting: str, where: str | None, endpoint: str | None, retention: int | None
) -> Config:
    catalog.upgrade()
    volume = catalog.read(lambda snap: snap.volume)
    catalog.require_writable(volume)
    joined = Config(volume.id, where or volume.store, setting, endpoint or volume.endpoint)
    if read_marker(open_store(joined.store, joined.endpoint)) != Marker(volume.id):
        raise Refused(
            f"the catalog {catalog.database.location} already holds a volume, whose store is {volume.store},"
            f" and that store is not at {joined.store}. Name it with --store, or use another database."
        )
    if retention is not None and retention != catalog.read(
        lambda snap: retention_of(snap, namespace.by_id(snap, ROOT))
    ):
        raise InvalidInput(
            "--retention cannot change a volume that is being joined. Use `clonefs set` afterwards."
        )
    return joined
