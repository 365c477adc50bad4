"""A catalog's URL is stored without its password, and must still mean to libpq what it meant."""

import pytest
from psycopg.conninfo import conninfo_to_dict

from clonefs.catalog.postgres import without_password


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:secret@db.example/lake",
        "postgresql://ann:secret#1@db.example/lake",
        "postgresql://ann:secret?1@db.example/lake",
        "postgresql://ann:secret[1@db.example/lake",
        "postgresql://ann:secret%40@[::1]:5433,other:5434/lake",
        "postgresql://ann@db.example/lake?password=secret#1&sslmode=require",
        "postgresql://db.example/lake?sslpassword=secret&%70assword=secret",
        "postgresql://db.example/lake?options=-c%20work_mem%3D8MB&application_name=a+b",
        "postgresql://db.example/lake#2",
        "postgres:///lake?host=/run/postgresql&user=ann@example",
    ],
)
def test_only_the_password_is_left_out(url):
    wanted = {key: value for key, value in conninfo_to_dict(url).items() if "password" not in key}
    assert "secret" not in without_password(url)
    assert conninfo_to_dict(without_password(url)) == wanted
