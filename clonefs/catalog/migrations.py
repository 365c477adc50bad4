"""The catalog's schema, as numbered steps. A released step never changes."""

import re

from clonefs.catalog.connection import Connection
from clonefs.errors import CatalogUnavailable

_FIRST = """
CREATE TABLE volume (
    format INTEGER NOT NULL, id TEXT NOT NULL, store TEXT NOT NULL, endpoint TEXT,
    identity TEXT NOT NULL, superseded TEXT,
    seq INTEGER NOT NULL, time INTEGER NOT NULL, next_id INTEGER NOT NULL,
    queued_record INTEGER NOT NULL, stored_record INTEGER NOT NULL, checkpoint_record INTEGER NOT NULL,
    last_gc INTEGER);

CREATE TABLE nodes (
    id INTEGER PRIMARY KEY, level INTEGER NOT NULL, sealed INTEGER NOT NULL,
    refs INTEGER NOT NULL DEFAULT 0, released INTEGER NOT NULL DEFAULT 0);
CREATE INDEX nodes_garbage ON nodes (released) WHERE refs = 0;

CREATE TABLE entries (
    node INTEGER NOT NULL, name TEXT NOT NULL, child INTEGER, object INTEGER, body BLOB NOT NULL,
    PRIMARY KEY (node, name)) WITHOUT ROWID;
CREATE INDEX entries_child ON entries (child) WHERE child IS NOT NULL;
CREATE INDEX entries_object ON entries (object) WHERE object IS NOT NULL;

CREATE TABLE objects (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL, state TEXT NOT NULL, size INTEGER NOT NULL, digest BLOB,
    source BLOB, damaged INTEGER NOT NULL DEFAULT 0, journaled INTEGER NOT NULL DEFAULT 0,
    refs INTEGER NOT NULL DEFAULT 0, released INTEGER NOT NULL DEFAULT 0, lease INTEGER, orphaned INTEGER);
CREATE INDEX objects_digest ON objects (digest) WHERE digest IS NOT NULL;
CREATE INDEX objects_garbage ON objects (released) WHERE refs = 0 AND state = 'live';
CREATE INDEX objects_uploading ON objects (lease) WHERE state = 'uploading';
CREATE INDEX objects_orphaned ON objects (orphaned) WHERE state = 'orphaned';
CREATE INDEX objects_doomed ON objects (id) WHERE state = 'doomed';

CREATE TABLE contents (id INTEGER PRIMARY KEY, body BLOB NOT NULL);

CREATE TABLE schemas (id INTEGER PRIMARY KEY, body BLOB NOT NULL);

CREATE TABLE items (
    view INTEGER NOT NULL DEFAULT 0, id INTEGER NOT NULL, parent INTEGER NOT NULL, name TEXT NOT NULL,
    dropped INTEGER, head INTEGER, bytes INTEGER NOT NULL DEFAULT 0,
    unsettled INTEGER, due INTEGER, body BLOB NOT NULL,
    PRIMARY KEY (view, id));
CREATE INDEX items_name ON items (view, parent, name, dropped);
CREATE INDEX items_head ON items (head) WHERE head IS NOT NULL;
CREATE INDEX items_unsettled ON items (unsettled) WHERE unsettled IS NOT NULL;
CREATE INDEX items_due ON items (due) WHERE due IS NOT NULL;

CREATE TABLE versions (
    id INTEGER PRIMARY KEY, item INTEGER NOT NULL, number INTEGER NOT NULL, time INTEGER NOT NULL,
    whole INTEGER NOT NULL, txn INTEGER NOT NULL, root INTEGER, ended INTEGER, expires INTEGER,
    body BLOB NOT NULL);
CREATE UNIQUE INDEX versions_number ON versions (item, number);
CREATE INDEX versions_time ON versions (item, whole, time);
CREATE INDEX versions_txn ON versions (txn);
CREATE INDEX versions_root ON versions (root) WHERE root IS NOT NULL;
CREATE INDEX versions_expires ON versions (expires) WHERE expires IS NOT NULL;

CREATE TABLE leases (
    id INTEGER PRIMARY KEY, expires INTEGER NOT NULL, seen INTEGER NOT NULL, body BLOB NOT NULL);

CREATE TABLE pins (id INTEGER NOT NULL, lease INTEGER NOT NULL, PRIMARY KEY (id, lease)) WITHOUT ROWID;
CREATE INDEX pins_lease ON pins (lease);

CREATE TABLE transactions (
    seq INTEGER PRIMARY KEY, time INTEGER NOT NULL, token INTEGER NOT NULL, source INTEGER NOT NULL,
    touched BLOB NOT NULL);

CREATE TABLE records (number INTEGER PRIMARY KEY, body BLOB NOT NULL)
"""

STEPS = (_FIRST,)
FORMAT = len(STEPS)
TABLES: list[str] = re.findall(r"CREATE TABLE (\w+)", "".join(STEPS))


def format_of(db: Connection, location: str) -> int:
    """The catalog's format, 0 if there is no catalog yet. Refuses one that is newer than this release."""
    found: int = db.rows("SELECT format FROM volume")[0][0] if db.has_catalog() else 0
    require_known(found, location)
    return found


def require_known(found: int, location: str) -> None:
    if found > FORMAT:
        raise CatalogUnavailable(
            f"the catalog {location} has format {found}, from a newer release; this one knows up to"
            f" {FORMAT}. Upgrade clonefs."
        )


def upgrade(db: Connection, location: str) -> None:
    """Apply the steps that are missing, inside the caller's write transaction."""
    for step in STEPS[format_of(db, location) :]:
        for statement in step.split(";"):
            db.run(statement)
    db.keep_no_samples()
    db.run("UPDATE volume SET format = ?", (FORMAT,))
