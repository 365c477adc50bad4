"""`import`: local or S3 files become a table or a schema, all at once."""

import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from threading import Lock

from msgspec import Struct
from msgspec.structs import replace

from clonefs.catalog import btree, items, objects, tree
from clonefs.catalog.entry import Attributes, Entry, Parts
from clonefs.catalog.items import TABLE_DEPTH
from clonefs.catalog.transaction import Snapshot, Transaction
from clonefs.catalog.values import Foreign, ItemId, NodeId, StoredObject
from clonefs.errors import AlreadyExists, Conflict, InvalidInput, NotFound
from clonefs.files.content import Inspection, inspect_remote, schemas_of
from clonefs.files.upload import Uploads
from clonefs.files.workspace import Workspace
from clonefs.store.locate import open_store
from clonefs.tables import config, gate, history, names, namespace, permissions, reading
from clonefs.tables.draft import Drafts
from clonefs.tables.engine import Engine, Progress
from clonefs.tables.gate import Gate
from clonefs.tables.names import Name
from clonefs.tables.reports import Transfer
from clonefs.tables.transfer import sources
from clonefs.tables.transfer.sources import Source, SourceFile

_BATCH_FILES, _BATCH_BYTES = 500, 128 << 20
_BATCHES_AT_ONCE, _REQUESTS_AT_ONCE = 4, 32
_OF_ONE_TABLE = ("_delta_log", ".hoodie")


class _Plan(Struct):
    """One table of the import."""

    parts: Parts
    mode: int
    files: list[SourceFile]
    #: What it replaces.
    old_root: NodeId | None = None
    attributes: Attributes = Attributes()
    draft: ItemId = ItemId(0)


def run(
    engine: Engine,
    url: str,
    parts: Parts,
    *,
    endpoint: str | None,
    in_place: bool,
    replacing: bool,
    progress: Progress,
) -> Transfer:
    if len(parts) < TABLE_DEPTH - 1:
        raise InvalidInput(f"{'.'.join(parts)!r} is neither database.schema.table nor database.schema.")
    if in_place and not url.startswith("s3://"):
        raise InvalidInput(
            f"--in-place refers to objects on S3, and {url} is local. Import it without --in-place."
        )
    if f"{url}/".startswith(f"{engine.store.url}/") or f"{engine.store.url}/".startswith(
        f"{url.rstrip('/')}/"
    ):
        raise InvalidInput(
            f"{url} overlaps this volume's own store, {engine.store.url}. Use `clonefs clone`."
        )
    if len(parts) == TABLE_DEPTH:
        engine.read(lambda snap: _check_target(snap, parts, replacing))
    source = sources.list_source(url, endpoint, _own_files(engine))
    plans, skipped = _plan(source, parts)
    if not any(not file.is_directory for plan in plans for file in plan.files):
        raise NotFound(f"{url} holds no files to import.")
    with ExitStack() as stack:
        for plan in plans:
            plan.attributes, exists = engine.read(partial(_prepare, engine, plan, replacing))
            if exists:
                plan.old_root = stack.enter_context(reading.open_table(engine, Name(plan.parts))).state.root
        drafts = stack.enter_context(Drafts(engine))
        for plan, draft in zip(plans, drafts.start(*(plan.old_root for plan in plans)), strict=True):
            plan.draft = draft
        total = sum(file.size for plan in plans for file in plan.files)
        filler = _Filler(engine, source, drafts, in_place, lambda done: progress(done, total))
        filler.fill(plans)
        message = f"{'in place ' if in_place else ''}from {url}"
        gate.land(engine, lambda txn: None, partial(_land, plans, drafts, replacing, message))
    count = sum(not file.is_directory for plan in plans for file in plan.files)
    return Transfer([".".join(plan.parts) for plan in plans], count, total, filler.moved, skipped)


def _own_files(engine: Engine) -> list[Path]:
    """To open and close SQLite's files would drop this process's locks on them, and so lose commits."""
    own = [engine.directory, *([Path(engine.store.url)] if engine.has_local_store else [])]
    if not config.is_postgres(engine.config.catalog):
        catalog = (engine.directory / engine.config.catalog).resolve()
        own += (Path(f"{catalog}{suffix}") for suffix in ("", "-wal", "-shm"))
    return own


def _plan(source: Source, parts: Parts) -> tuple[list[_Plan], list[str]]:
    if len(parts) == TABLE_DEPTH:
        return [_Plan(parts, source.mode, source.files)], []
    plans: dict[str, _Plan] = {}
    skipped: dict[str, None] = {}
    directories = {file.path[0] for file in source.files if file.is_directory or len(file.path) > 1}
    if part := next((top for top in directories if top.find("=") > 0 or top in _OF_ONE_TABLE), None):
        raise InvalidInput(
            f"{part!r} shows that the source is one table, and {'.'.join(parts)} names a schema. Give a"
            f" table's name, as {'.'.join(parts)}.NAME."
        )
    for file in source.files:
        top, (stem, extension) = file.path[0], os.path.splitext(file.path[0])
        if top in directories and top[0] not in "._":
            plan = plans.setdefault(top, _Plan(names.checked((*parts, top)), 0o777, []))
            if len(file.path) > 1:
                plan.files.append(replace(file, path=file.path[1:]))
            else:
                plan.mode = file.mode
        elif (
            extension.lower() == ".parquet"
            and top[0] not in "._"
            and not (stem in directories or stem in plans)
        ):
            plans[stem] = _Plan(names.checked((*parts, stem)), 0o777, [file])
        else:
            skipped[top] = None
    return list(plans.values()), list(skipped)


def _check_target(snap: Snapshot, parts: Parts, replacing: bool) -> items.Item | None:
    if existing := namespace.search(snap, parts):
        if not replacing:
            raise AlreadyExists(f"{'.'.join(parts)} already exists. Choose another name, or add --replace.")
        namespace.require_unprotected(snap, existing, "replace")
        namespace.require_writable(snap, existing)
    return existing


def _prepare(engine: Engine, plan: _Plan, replacing: bool, snap: Snapshot) -> tuple[Attributes, bool]:
    """The attributes of the table's directory, from which its files inherit, and whether it exists."""
    if existing := _check_target(snap, plan.parts, replacing):
        return existing.attributes, True
    parent = next(filter(None, (namespace.search(snap, plan.parts[:depth]) for depth in (2, 1, 0))))
    actor = engine.actor()
    mode = stat.S_IFDIR | plan.mode & 0o777 | 0o700
    return permissions.for_new(parent.attributes, mode, actor.uid, actor.gid, actor.umask, snap.now), False


def _land(
    plans: list[_Plan], drafts: Drafts, replacing: bool, message: str, txn: Transaction, checks: Gate
) -> None:
    for plan in plans:
        root = drafts.root(txn, plan.draft)
        if existing := _check_target(txn, plan.parts, replacing):
            checks.admit(".".join(plan.parts), existing.metadata, plan.old_root, root)
            history.replace_head(txn, existing, root, existing.metadata, "import", message)
        else:
            parent = namespace.make_parents(txn, plan.parts)
            table = namespace.new_item(txn, parent, plan.parts[-1], plan.attributes)
            history.begin(txn, replace(table, head=root, totals=btree.totals(txn, root)), "import", message)


class _Filler:
    """Makes each draft hold exactly its source's files."""

    def __init__(
        self, engine: Engine, source: Source, drafts: Drafts, in_place: bool, progress: Callable[[int], None]
    ) -> None:
        self._engine, self._source, self._drafts = engine, source, drafts
        self._in_place = in_place
        self._versioned = bool(in_place and source.store and source.store.keeps_deleted())
        self._progress = progress
        self._lock = Lock()
        self._done = self.moved = 0

    def fill(self, plans: Sequence[_Plan]) -> None:
        requests, batches = ThreadPoolExecutor(_REQUESTS_AT_ONCE), ThreadPoolExecutor(_BATCHES_AT_ONCE)
        try:
            list(batches.map(self._lay_out, plans))
            work = [(plan, batch) for plan in plans for batch in _batches(plan.files)]
            list(batches.map(lambda job: self._take(job[0], job[1], requests), work))
        finally:
            batches.shutdown(wait=False, cancel_futures=True)
            requests.shutdown(wait=False, cancel_futures=True)
            # No thread may go on storing files for an import that has failed, but Ctrl-C waits for none.
            batches.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt))

    def _lay_out(self, plan: _Plan) -> None:
        """Remove what the source no longer has, and make its directories."""
        wanted = {file.path[:depth]: True for file in plan.files for depth in range(1, len(file.path))}
        wanted |= {file.path: file.is_directory for file in plan.files}
        with self._engine.catalog.snapshot() as snap:
            kept = {
                path: wanted.get(path) == entry.is_directory for path, entry in tree.walk(snap, plan.old_root)
            }
        gone = [path for path, stays in kept.items() if not stays and kept.get(path[:-1], True)]
        new = [file for file in plan.files if file.is_directory and not kept.get(file.path)]
        for start in range(0, len(gone), _BATCH_FILES):
            self._drafts.write(partial(self._edit, plan, dict.fromkeys(gone[start : start + _BATCH_FILES])))
        for start in range(0, len(new), _BATCH_FILES):
            self._drafts.write(partial(self._add_directories, plan, new[start : start + _BATCH_FILES]))

    def _edit(self, plan: _Plan, changes: dict[Parts, Entry | None], txn: Transaction) -> None:
        self._drafts.edit(txn, plan.draft, changes, namespace.new_directory(txn, plan.attributes))

    def _add_directories(self, plan: _Plan, directories: list[SourceFile], txn: Transaction) -> None:
        self._edit(plan, {file.path: Entry("", _attributes(txn, plan, file)) for file in directories}, txn)

    def _take(self, plan: _Plan, batch: list[SourceFile], pool: Executor) -> None:
        old = self._engine.read(lambda snap: _old_files(snap, plan, batch))
        current = list(pool.map(self._with_version_id, batch)) if self._versioned else batch
        files = [file for file in current if not self._is_unchanged(file, old.get(file.path))]
        if files and self._in_place:
            self._refer(plan, files, old, pool)
        elif files and self._source.store:
            with Workspace(self._engine.staging) as scratch:
                self._copy(
                    plan,
                    files,
                    list(pool.map(partial(self._download, scratch), files, range(len(files)))),
                    old,
                    pool,
                )
        elif files:
            self._copy(plan, files, [Path(file.key) for file in files], old, pool)
        with self._lock:
            self._done += sum(file.size for file in batch)
            self._progress(self._done)

    def _with_version_id(self, file: SourceFile) -> SourceFile:
        """A listing gives none."""
        assert self._source.store is not None
        found = self._source.store.stat(file.key)
        return replace(file, size=found.size, revision=found.revision)

    def _is_unchanged(self, file: SourceFile, old: reading.TableFile | None) -> bool:
        if old and old.stored is None and not file.size:
            return True
        if old is None or old.stored is None or file.revision is None or self._source.store is None:
            return False
        if foreign := old.stored.foreign:
            there = Foreign(self._source.store.url, self._source.endpoint, file.revision)
            return self._in_place and (foreign, old.stored.key) == (there, file.key)
        return sources.is_copy_of(old.entry.attributes, old.stored, file.revision)

    def _download(self, scratch: Path, file: SourceFile, number: int) -> Path:
        assert self._source.store is not None
        open_store(str(scratch)).copy(self._source.store, file.key, str(number), file.size, file.revision)
        return scratch / str(number)

    def _copy(
        self,
        plan: _Plan,
        files: list[SourceFile],
        paths: list[Path],
        old: dict[Parts, reading.TableFile],
        pool: Executor,
    ) -> None:
        def commit(uploads: Uploads) -> None:
            for file in files:
                # Hashed at one moment and put at another, a changing file would be stored as damaged.
                if file.ctime and _has_changed(file):
                    raise Conflict(
                        f"{file.key} changed during the import, so nothing was imported. Try again."
                    )
            self._drafts.write(lambda txn: self._name(txn, plan, files, uploads.adopt(txn), old))
            with self._lock:
                self.moved += sum(stored.content.size for stored in uploads.new)

        try:
            self._engine.uploader.store(paths, commit, pool)
        except OSError as error:
            raise InvalidInput(
                f"cannot import {error.filename}: {error.strerror}. Nothing was imported."
            ) from error

    def _refer(
        self, plan: _Plan, files: list[SourceFile], old: dict[Parts, reading.TableFile], pool: Executor
    ) -> None:
        footers = list(pool.map(self._read_footer, [file for file in files if file.size]))

        def commit(txn: Transaction) -> None:
            objects.add_schemas(txn, schemas_of(seen for _, seen, _ in footers))
            added = iter(
                objects.add_foreign(txn, [(key, seen.content, foreign) for key, seen, foreign in footers])
            )
            self._name(txn, plan, files, [next(added) if file.size else None for file in files], old)

        self._drafts.write(commit)

    def _read_footer(self, file: SourceFile) -> tuple[str, Inspection, Foreign]:
        store, revision = self._source.store, file.revision
        assert store is not None and revision is not None
        inspection = inspect_remote(file.size, lambda start, end: store.get(file.key, start, end, revision))
        return file.key, inspection, Foreign(store.url, self._source.endpoint, revision)

    def _name(
        self,
        txn: Transaction,
        plan: _Plan,
        files: list[SourceFile],
        found: Sequence[StoredObject | None],
        old: dict[Parts, reading.TableFile],
    ) -> None:
        changes: dict[Parts, Entry | None] = {}
        for file, stored in zip(files, found, strict=True):
            attributes = _attributes(txn, plan, file)
            if before := old.get(file.path):
                attributes = before.entry.attributes
                if before.entry.object != (stored and stored.id):
                    # Other bytes must not show a time that this path has shown: readers cache by it.
                    mtime = (
                        file.mtime if file.mtime > attributes.mtime else max(txn.now, attributes.mtime + 1000)
                    )
                    attributes = replace(attributes, mtime=mtime, ctime=txn.now)
            if stored and file.revision and not stored.foreign:
                attributes = sources.marked_as_copy(attributes, stored, file.revision)
            changes[file.path] = objects.entry_for(file.path[-1], attributes, stored)
        self._edit(plan, changes, txn)


def _has_changed(file: SourceFile) -> bool:
    now = os.stat(file.key)
    return (now.st_ctime_ns, now.st_size) != (file.ctime, file.size)


def _batches(files: list[SourceFile]) -> Iterator[list[SourceFile]]:
    batch: list[SourceFile] = []
    size = 0
    for file in files:
        if not file.is_directory:
            batch.append(file)
            size += file.size
        if len(batch) >= _BATCH_FILES or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _old_files(snap: Snapshot, plan: _Plan, batch: list[SourceFile]) -> dict[Parts, reading.TableFile]:
    entries = ((file.path, tree.lookup(snap, plan.old_root, file.path)) for file in batch)
    present = ((path, entry) for path, entry in entries if entry and entry.is_file)
    return {file.path: file for file in reading.with_objects(snap, present)}


def _attributes(txn: Transaction, plan: _Plan, file: SourceFile) -> Attributes:
    # The owner may always write: a read-only source would otherwise make a table that no job can change.
    mode = stat.S_IFMT(file.mode) | file.mode & 0o777 | (0o700 if file.is_directory else 0o600)
    new = permissions.for_new(plan.attributes, mode, txn.actor.uid, txn.actor.gid, txn.actor.umask, txn.now)
    return replace(new, mtime=file.mtime)
