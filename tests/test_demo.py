"""The README's first command."""

import re
import subprocess
from pathlib import Path

import pytest
from lakes import files_under

DEMO = Path(__file__).parents[1] / "scripts/demo"


@pytest.mark.parametrize("own_table", [False, True])
def test_the_demo_clones_for_free_and_keeps_the_clone(orders_directory, own_table):
    before = files_under(orders_directory)
    arguments = [orders_directory] if own_table else ["--s3", "--scale", "0.01"]
    said = subprocess.run([DEMO, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout
    sizes = [int(size.replace(",", "")) for size in re.findall(r"([\d,]+) bytes of data", said)]
    imported, cloned, changed, queried, collected, last = sizes
    assert last == collected < imported == cloned < changed == queried
    base, clone, earlier, survivor = re.findall(r"([\d,]+ rows, checksum \d+)", said)
    assert base == earlier != clone == survivor
    assert files_under(orders_directory) == before
