"""Ordinary calls and tools, beside what a local disk does."""

import errno
import mmap
import os
import random
import shutil
import stat
import subprocess
from functools import partial

import pytest
from lakes import contents, fails_with, files_under, import_files, shell, write_files


@pytest.mark.parametrize("store", ["directory", "minio"])
def test_random_writes_truncates_reads_and_maps_agree_with_a_local_file(
    make_volume, mount_volume, tmp_path, store
):
    lake = make_volume(store=store)
    mounted = mount_volume(lake)
    (mounted.path / "db/s/t").mkdir(parents=True)
    paths = [tmp_path / "local", mounted.path / "db/s/t/f"]
    rng = random.Random(7)
    fds = [os.open(path, os.O_RDWR | os.O_CREAT) for path in paths]
    for step in range(1200):
        offset, size = rng.randrange(400_000), rng.choice([1, 77, 4095, 4097, 70_001])
        data, length = rng.randbytes(size), os.fstat(fds[0]).st_size
        action = rng.choices(
            ["write", "cut", "read", "map", "sync", "reopen", "copy"], [30, 8, 30, 12, 2, 4, 3]
        )[0]
        results = []
        for index, fd in enumerate(fds):
            if action == "write":
                os.pwrite(fd, data, offset)
            elif action == "cut":
                os.ftruncate(fd, offset)
            elif action == "read":
                results.append(os.pread(fd, size, offset))
            elif action == "map" and offset < length:
                with mmap.mmap(fd, 0) as mapped:
                    results.append(mapped[offset : offset + size])
                    mapped[offset : offset + size] = data[: length - offset]
            elif action == "sync":
                os.fsync(fd)
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            elif action == "reopen":
                os.close(fd)
                fds[index] = os.open(paths[index], os.O_RDWR)
                os.posix_fadvise(fds[index], 0, 0, os.POSIX_FADV_DONTNEED)
            elif action == "copy" and length > 2 * size:
                results.append(os.copy_file_range(fd, fd, size, 0, length - size))
        assert results[:1] == results[1:], (step, action)
        assert os.fstat(fds[0]).st_size == os.fstat(fds[1]).st_size
    for fd in fds:
        os.close(fd)
    mounted.umount()
    assert contents(lake, "db.s.t") == {"f": paths[0].read_bytes()}


def test_random_name_changes_agree_with_a_local_directory(lake, table, tmp_path, mount_volume):
    (local := tmp_path / "local").mkdir()
    rng = random.Random(11)
    pool = [f"{a}{b}{c}" for a in "ab" for b in ("", "/a", "/b") for c in ("", "/c")]
    calls = {
        "write": lambda top, one, _, data: (top / one).write_bytes(data),
        "mkdir": lambda top, one, *_: (top / one).mkdir(),
        "rmdir": lambda top, one, *_: (top / one).rmdir(),
        "unlink": lambda top, one, *_: (top / one).unlink(),
        "rename": lambda top, one, other, _: os.rename(top / one, top / other),
        "copy": lambda top, one, other, _: bool(shutil.copyfile(top / one, top / other)),
        "chmod": lambda top, one, _, data: (top / one).chmod(0o700 | len(data)),
        "list": lambda top, one, *_: sorted(os.listdir(top / one)),
    }

    def outcome(call, *args):
        try:
            return call(*args)
        except OSError as error:
            return error.errno

    def state(top):
        return {
            p.relative_to(top): (p.stat().st_mode, p.is_file() and p.read_bytes()) for p in top.rglob("*")
        }

    for step in range(900):
        name, args = rng.choice(list(calls)), (*rng.choices(pool, k=2), rng.randbytes(rng.randrange(3)))
        assert outcome(calls[name], table, *args) == outcome(calls[name], local, *args), (step, name, args)
    lake.commit("db.s.t")
    assert state(table) == state(mount_volume(lake).path / "db/s/t") == state(local)


@pytest.fixture
def tree(tmp_path):
    top = write_files(tmp_path / "tree", {"a/b/one": b"1" * 70_000, "a/zwei é": b"2", "empty": b""})
    (top / "hollow").mkdir(0o750)
    (top / "link").symlink_to("a/b/one")
    os.mkfifo(top / "pipe")
    (top / "a/b/one").chmod(0o640)
    os.setxattr(top / "a/b/one", "user.origin", b"\0crm")
    shell("setfacl -m u:1234:r-- empty; find . -exec touch -h -d '2020-02-02 02:02:02' {} +", cwd=top)
    return top


def metadata(top):
    listing = r"find . -mindepth 1 \( -type d -printf '%p %M %T@\n' \) -o -printf '%p %M %s %T@ %l\n'"
    return shell(f"{listing} | sort; getfattr -d -m - a/b/one empty | sort", cwd=top)


@pytest.mark.parametrize(
    "copy",
    [
        "cp -a $FROM/. $TO",
        "rsync -aAX $FROM/ $TO",
        "tar -C $FROM --xattrs --acls -c . | tar -C $TO --xattrs --acls -x",
        "cp -a $FROM moved && mv moved/* $TO",
    ],
)
def test_tools_copy_a_tree_with_all_its_attributes(lake, table, tree, tmp_path, mount_volume, copy):
    shell(copy, cwd=tmp_path, FROM=tree, TO=table)
    lake.commit("db.s.t")
    for top in (table, mount_volume(lake).path / "db/s/t"):
        assert metadata(top) == metadata(tree)
        assert files_under(top) == files_under(tree)


def test_sed_du_and_df_behave(table):
    (table / "f").write_text("one\n" * 25_000)
    shell("sed -i s/one/three/ f", cwd=table)
    assert files_under(table) == {"f": b"three\n" * 25_000}
    assert shell("du -sb . | cut -f1", cwd=table) == "150000\n"
    assert shell("df -B4096 --output=used . | tail -1", cwd=table).strip() == "37"


def test_a_listing_during_changes_neither_skips_nor_repeats(lake, table, mount_volume):
    staying = [f"f{n:04}" for n in range(0, 2400, 2)]
    going = [f"f{n:04}" for n in range(1, 200, 2)]
    import_files(lake, "db.s.t", dict.fromkeys(staying + going, b""), replace=True)
    seen = []
    with os.scandir(table) as entries:
        for count, entry in enumerate(entries):
            seen.append(entry.name)
            if count % 25 == 0:
                (table / going.pop(0)).unlink()
                (table / f"e{count}").write_bytes(b"x")
            if count == 600:
                import_files(lake, "db.s.t", dict.fromkeys([*staying, *going, "a", "z"], b""), replace=True)
    assert len(seen) == len(set(seen))
    assert set(staying) <= set(seen)


def test_a_removed_file_stays_readable_and_writable_while_open(lake, table):
    with open(table / "f", "w+b", buffering=0) as file:
        file.write(b"kept")
        (table / "f").unlink()
        file.write(b" here")
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(file.fileno(), 99, 0) == b"kept here"
    assert lake.files("db.s.t") == []


def test_a_file_that_is_being_written_is_listed_and_follows_renames(lake, table):
    (table / "d").mkdir()
    with open(table / "d/f", "wb") as file:
        assert os.listdir(table / "d") == ["f"]
        with fails_with(errno.ENOTEMPTY):
            (table / "d").rmdir()
        file.write(b"early")
        (table / "d").rename(table / "e")
        table.rename(table.with_name("u"))
        lake.rename("db.s", "db.z")
        file.write(b" late")
    assert contents(lake, "db.z.u") == {"e/f": b"early late"}


def test_files_go_inside_tables_and_the_log_says_so(lake, mnt, table):
    for directory in (mnt, mnt / "db", mnt / "db/s"):
        with fails_with(errno.EPERM):
            (directory / "f.parquet").write_bytes(b"x")
    assert "database/schema/table" in (lake.directory / "mount.log").read_text()


def test_bad_names_get_their_errno(mnt, table):
    for path, code in [
        (mnt / "a.b", errno.EINVAL),
        (mnt / "db/s/t@x", errno.EINVAL),
        (table / ("n" * 256), errno.ENAMETOOLONG),
        (table / os.fsdecode(b"\xff"), errno.EINVAL),
    ]:
        with fails_with(code):
            path.mkdir()
    (table / "k=a@x.com").mkdir()
    (mnt / "db/s/orders.parquet").mkdir()
    table.joinpath(*"d" * 128).mkdir(parents=True)
    with fails_with(errno.ENAMETOOLONG):
        table.joinpath(*"d" * 129).mkdir()
    with fails_with(errno.ENAMETOOLONG):
        (table / "d").rename(table / "k=a@x.com/d")
    (table / "f").touch()
    with fails_with(errno.EFBIG):
        os.truncate(table / "f", 3 * 10**12 + 1)


def test_renames_between_tables_are_atomic_and_never_change_a_level(lake, mnt, table):
    (mnt / "db/s/u").mkdir()
    write_files(table, {"d/f": b"x"})
    (table / "d").rename(mnt / "db/s/u/d")
    assert (contents(lake, "db.s.t"), contents(lake, "db.s.u")) == ({}, {"d/f": b"x"})
    for old, new in [("db/s/u/d", "db/s/d"), ("db/s/u", "db/s/t/u"), ("db/s", "s")]:
        with fails_with(errno.EXDEV):
            (mnt / old).rename(mnt / new)


def test_extended_attributes_come_and_go(table):
    (file := table / "f").write_bytes(b"x")
    os.setxattr(file, "user.a", b"1")
    with fails_with(errno.EEXIST):
        os.setxattr(file, "user.a", b"2", os.XATTR_CREATE)
    with fails_with(errno.EOPNOTSUPP):
        os.setxattr(file, "clonefs.copied-from", b"2")
    assert (os.listxattr(file), os.getxattr(file, "user.a")) == (["user.a"], b"1")
    os.removexattr(file, "user.a")
    with fails_with(errno.ENODATA):
        os.getxattr(file, "user.a")


def test_a_read_only_mount_and_a_snapshot_refuse_changes(lake, orders, mnt, mount_volume):
    lake.clone(orders.name, "prod.silver.frozen", read_only=True)
    read_only = mount_volume(lake, "--read-only").path
    for top in (read_only / "prod/silver/orders", mnt / "prod/silver/frozen", mnt / "prod/silver/orders@v1"):
        old = top / "day=2026-03-01/part-0.parquet"
        assert stat.S_ISREG(old.stat().st_mode)
        for change in (
            (top / "new").touch,
            (top / "new").mkdir,
            old.unlink,
            old.touch,
            partial(old.open, "ab"),
        ):
            with fails_with(errno.EROFS):
                change()


def test_locks_work_between_processes_of_one_mount(table):
    (table / "f").touch()
    assert subprocess.run("flock f flock -n -E 7 f true", shell=True, cwd=table).returncode == 7
