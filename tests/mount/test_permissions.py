"""Two unprivileged users on one mount: nothing gives Bob what he is denied (rule 9)."""

import os
import subprocess

import pytest
from lakes import eventually, import_files, shell

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="it acts as other users")
ALICE, BOB = 41001, 41002
SECRET = "the secret"


def attempt(user, script, cwd):
    done = subprocess.run(
        ["sh", "-ec", script], user=user, group=user, extra_groups=[], cwd=cwd, capture_output=True
    )
    return done.stdout.decode() if done.returncode == 0 else None


@pytest.fixture
def lake(request, public_directory, make_volume):
    # In a directory that was open to all, as a careless operator might make it.
    (public_directory / "lake").mkdir(0o777)
    lake = make_volume(public_directory / "lake", store=getattr(request, "param", "directory"))
    import_files(lake, "prod.hr.pay", {"d/f": SECRET.encode()})
    return lake


@pytest.fixture
def mnt(lake, public_directory, mount_volume):
    mnt = mount_volume(lake, "--allow-other", path=public_directory / "mnt").path
    (mnt / "open/all").mkdir(parents=True)
    (mnt / "open/all").chmod(0o777)
    return mnt


@pytest.mark.parametrize(
    "deny",
    [
        f"setfacl -m u:{BOB}:--- prod/hr/pay",
        f"chmod 705 prod/hr/pay; setfacl -m u:{BOB}:--- prod/hr/pay",
        f"chown {ALICE} prod/hr/pay; chmod 700 prod/hr/pay",
        f"setfacl -m u:{BOB}:--- prod/hr",
        f"chgrp {ALICE} prod; chmod 750 prod",
        f"setfacl -m u:{BOB}:--- prod/hr/pay/d/f; $CLONEFS commit prod/hr/pay; $CLONEFS set prod/hr/pay"
        " retention=0s",
    ],
)
def test_a_denied_user_finds_no_way_in(lake, mnt, deny):
    ways = ["prod/hr/pay", "prod/hr/pay@latest"]
    assert all(attempt(BOB, f"cat {way}/d/f", mnt) == SECRET for way in [*ways, "prod/hr/pay@v1"])
    shell(deny, cwd=mnt)
    lake.clone("prod.hr.pay", "open.all.copy", owner=ALICE)
    lake.clone("prod.hr", "open.hr", owner=ALICE)
    import_files(lake, "open.all.replaced", {"d/f": b"harmless"})
    lake.clone("prod.hr.pay", "open.all.replaced", replace=True, owner=ALICE)
    shell("$CLONEFS cp -r prod/hr/pay open/all/shared", cwd=mnt)
    for way in [*ways, "open/all/copy", "open/all/copy@v1", "open/hr/pay", "open/all/replaced"]:
        assert attempt(ALICE, f"cat {way}/d/f", mnt) == SECRET, way
        assert attempt(BOB, f"cat {way}/d/f", mnt) is None, way
    for way in ("prod/hr/pay@v1", "open/all/shared", "prod/hr/pay@delta"):
        assert SECRET not in attempt(BOB, f"grep -rs . {way} || true", mnt), way
    for copy in ("cp", "ln"):
        assert (
            attempt(
                BOB, f"mkdir -p open/all/bob; {copy} prod/hr/pay/d/f open/all/bob; cat open/all/bob/f", mnt
            )
            is None
        )


@pytest.mark.parametrize("lake", ["directory", "minio"], indirect=True)
def test_the_cache_the_staging_area_and_the_store_are_private(lake, mnt):
    assert (mnt / "prod/hr/pay/d/f").read_text() == SECRET
    # Even where the volume's own directory is opened up afterwards.
    lake.directory.chmod(0o755)
    with open(mnt / "prod/hr/pay/staged", "w") as file:
        print(SECRET, file=file, flush=True)
        os.fsync(file.fileno())
        search = f"grep -rls '{SECRET}' . || true"
        assert len(shell(search, cwd=lake.directory).split()) >= 2
        assert attempt(BOB, search, lake.directory) == ""
        assert attempt(BOB, "grep -rls pay . || true", lake.directory) == ""


def test_whoever_clones_owns_the_clone_and_all_that_it_starts_with(lake, mnt):
    lake.clone("prod.hr.pay", "open.all.mine", owner=ALICE)
    assert {path.stat().st_uid for path in (mnt / "open/all/mine").rglob("*")} == {ALICE}
    assert (
        attempt(
            ALICE,
            "echo more >> open/all/mine/d/f; chmod 600 open/all/mine/d/f; stat -c %u open/all/mine/d/f",
            mnt,
        )
        == f"{ALICE}\n"
    )
    assert attempt(BOB, "touch open/all/mine/new", mnt) is None
    assert attempt(ALICE, "echo more >> prod/hr/pay/d/f", mnt) is None


def test_new_files_belong_to_their_writer_and_take_the_default_acl(lake, mnt):
    script = f"mkdir t; setfacl -d -m u:{BOB}:--- t; umask 077; echo x > t/f; stat -c '%u %a' t/f"
    assert attempt(ALICE, script, mnt / "open/all") == f"{ALICE} 644\n"
    assert attempt(BOB, "cat t/f", mnt / "open/all") is None
    assert attempt(BOB + 1, "cat t/f", mnt / "open/all") == "x\n"


def test_without_allow_other_nobody_else_gets_in(lake, public_directory, mount_volume):
    mount_volume(lake, path=public_directory / "own")
    assert attempt(ALICE, "cat own/prod/hr/pay/d/f", public_directory) is None


@pytest.mark.parametrize("grantee", [BOB, f"GROUP {BOB}", "PUBLIC"])
def test_a_grant_to_modify_opens_the_partitions_until_it_is_revoked(lake, mnt, grantee):
    pay, write = mnt / "prod/hr/pay", "echo > d/new; rm d/new; echo > later/new; rm later/new"
    (pay / "private").mkdir(0o700)
    assert attempt(BOB, "echo > d/new", pay) is None
    lake.sql(f"GRANT MODIFY ON prod.hr.pay TO {grantee}")
    shell("mkdir later; chmod u+s d; setfacl -m u:7:r-x later", cwd=pay)
    assert attempt(BOB, write, pay) == ""
    assert attempt(BOB, "ls private", pay) is None
    granted = lake.commit("prod.hr.pay").version
    lake.sql(f"REVOKE MODIFY ON prod.hr.pay FROM {grantee}")
    lake.restore(f"prod.hr.pay@v{granted}")
    assert [attempt(BOB, f"echo > {name}/new", pay) for name in ("d", "later")] == [None, None]
    assert (pay / "d").stat().st_mode & 0o777 == 0o755
    lake.sql(f"GRANT MODIFY ON prod.hr.pay TO {grantee}")
    assert attempt(BOB, write, pay) == ""
    shell("setfacl -b . && chmod 755 .", cwd=pay)
    eventually(lambda: attempt(BOB, "mktemp -p d", pay) is None)
