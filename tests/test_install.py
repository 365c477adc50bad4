"""A plain install, in a new environment outside the checkout, mounts, clones and collects."""

import os
import sys
from pathlib import Path

import pytest
from lakes import shell

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.timeout(400)
def test_a_wheel_built_from_the_source_archive_works(tmp_path, orders_directory):
    uv = Path(sys.executable).with_name("uv")
    copy = "git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t $TO"
    (source := tmp_path / "source").mkdir()
    shell(copy, cwd=CHECKOUT, TO=source)
    shell("$UV build -q --python $PYTHON -o ../dist", cwd=source, UV=uv, PYTHON=sys.executable)
    script = """
        $UV venv -q --python $PYTHON env
        $UV pip install -q --python env/bin/python -c source/requirements.lock dist/*.whl
        rm -r source
        PATH=$PWD/env/bin:$PATH
        env/bin/python -c 'import importlib.util as u; assert not u.find_spec("mount")'
        clonefs init --retention 0s && clonefs import orders prod.s.t
        clonefs mount m && trap 'clonefs umount m' EXIT
        cp -r m/prod/s/t m/prod/s/c && clonefs drop prod.s.t && clonefs gc
        diff -r orders m/prod/s/c
        clonefs sql 'SELECT count(*) AS n FROM prod.s.c'
        rm -r m/prod/s/c && clonefs gc
    """
    said = shell(script, cwd=tmp_path, UV=uv, PYTHON=os.environ.get("PYTHON", sys.executable))
    assert "deleted 0 objects" in said and "300" in said and "deleted 3 objects" in said
