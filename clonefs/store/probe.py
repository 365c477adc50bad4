"""Whether a store can keep two catalogs from writing the same journal."""

import os
from contextlib import suppress

from clonefs.errors import KeyTaken, Refused
from clonefs.store.interface import Store


def require_conditional_writes(store: Store) -> None:
    """Raise `Refused` unless `create` refuses a key that is taken. Leaves nothing in the store."""
    key = f"probe-{os.urandom(16).hex()}"
    # Nobody else knows this key, so it can be taken only by our own request whose reply was lost.
    with suppress(KeyTaken):
        store.create(key, b"first")
    try:
        with suppress(KeyTaken):
            store.create(key, b"second")
        kept = bytes(store.get(key))
    finally:
        remaining = store.delete([key])
    if kept != b"first":
        raise Refused(
            f"{store.url} ignores conditional writes (If-None-Match), which guard the journal. "
            "Upgrade the server or use another store."
        )
    if remaining:
        raise Refused(
            f"Cannot delete {store.url}/{key}: {remaining[key]}. "
            "Allow deletes there, or `gc` could free nothing."
        )
