"""Whatever is typed, only a `ClonefsError` comes out. `CLONEFS_FUZZ_ROUNDS` makes the search longer."""

import os
import random
import re
from contextlib import suppress

from clonefs.errors import ClonefsError
from clonefs.sql import session, tokens

ROUNDS = int(os.environ.get("CLONEFS_FUZZ_ROUNDS", "1"))
SEEDS = [
    "CREATE OR REPLACE TABLE a.b.c DEEP CLONE a.b.t VERSION AS OF 1 TBLPROPERTIES ('k' = 'v', n = -1.5)",
    "CREATE TABLE IF NOT EXISTS `a.b.d` CLONE [a].[b].[t] FOR SYSTEM_TIME AS OF"
    " TIMESTAMP_SUB(NOW(), INTERVAL 0 HOUR)",
    "CREATE SNAPSHOT TABLE a.b.s CLONE a.b.t OPTIONS (expiration_timestamp = TIMESTAMP"
    " '2130-01-01', labels = [('a', 'b')])",
    "CREATE SCHEMA a.z CLONE a.b AT (OFFSET => -0) COMMENT = 'x'",
    "CREATE TABLE b.u AS CLONE OF b.t AT '2026-03-25T10:00:00.000'",
    "CREATE OR REPLACE TABLE n (a INT NOT NULL COMMENT 'x', b STRUCT<x: ARRAY<INT>>,"
    " CHECK (a > 0), UNIQUE (a))",
    "CREATE OR REPLACE TABLE m USING DELTA PARTITIONED BY (k) AS SELECT id, k, 1.5::DECIMAL(9, 2) FROM a.b.t",
    "WITH w AS (SELECT 1 AS id) SELECT b.t.id, [1, 2][1] FROM a.b.t@v1 JOIN w USING (id) ORDER BY 1 LIMIT 5",
    "SELECT * FROM a.INFORMATION_SCHEMA.TABLES x, a.b.t TIMESTAMP AS OF current_timestamp() - INTERVAL 0 DAY",
    "INSERT INTO a.b.t (id, k) VALUES (1, 'x'), (NULL, DEFAULT)",
    "UPDATE a.b.t AS x SET k = 'y', id = o.id + 1 FROM a.b.t o WHERE x.id = o.id",
    "DELETE FROM a.b.t WHERE id IN (SELECT max(id) FROM a.b.t AT (VERSION => 1))",
    "ALTER TABLE IF EXISTS a.b.t ADD COLUMN IF NOT EXISTS c MAP(TEXT, INT[3]), ADD"
    " PRIMARY KEY (id) NOT ENFORCED",
    "ALTER TABLE a.b.t ALTER COLUMN id SET NOT NULL, DROP CONSTRAINT IF EXISTS x",
    "ALTER TABLE a.b.c SWAP WITH d; ALTER SCHEMA a.z RENAME TO y; ALTER TABLE n UNSET TBLPROPERTIES (k)",
    "COMMENT ON COLUMN a.b.t.id IS $$x$$; USE SCHEMA a.b",
    "DROP TABLE IF EXISTS a.b.c CASCADE; UNDROP TABLE a.b.c AS e; RESTORE a.b.t TO VERSION AS OF 1",
    "DESCRIBE HISTORY a.b.t LIMIT 2; DESC DETAIL a.b.t; SHOW TABLES IN a LIKE 't%'; VACUUM a.b.t DRY RUN",
    "GRANT SELECT, MODIFY ON TABLE a.b.t TO GROUP 7, PUBLIC; DENY ALL ON SCHEMA a.b TO 8; SHOW GRANTS ON n",
]
ODD = [
    *"'\"`[](){};,.@-+*/\\$:<>=?#%\0\n\ud800é²٣",
    '""',
    "``",
    "''",
    "/*",
    "--",
    "9" * 30,
    "1e999",
    "`.`",
    "E'\\",
]


def mutants(seed, count):
    rng = random.Random(seed)
    split = [re.findall(r"'[^']*'|\w+|\s+|.", text) for text in SEEDS]
    words = [word for parts in split for word in parts]
    for _ in range(count):
        parts = list(rng.choice(split))
        for _ in range(rng.choice([0, 1, 1, 1, 2, 4])):
            at = rng.randrange(len(parts) + 1)
            new = rng.choice([[], [rng.choice(words)], [rng.choice(ODD)], parts[at : at + 3] * 2])
            parts[at : at + rng.choice([0, 1, 1, 2, 99])] = new
        yield "".join(parts)


def test_any_text_parses_or_gets_one_line():
    outcomes = set()
    for script in mutants(0, 1500 * ROUNDS):
        try:
            for statement in tokens.statements(script):
                session.parse(script, statement)
            outcomes.add("parsed")
        except ClonefsError as error:
            assert "\n" not in str(error), script
            outcomes.add("refused")
    assert outcomes == {"parsed", "refused"}


def test_any_statement_runs_or_gets_an_error_of_ours(lake, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    lake.sql("CREATE TABLE a.b.t PARTITIONED BY (k) AS SELECT 1 AS id, 'x' AS k")
    ran = 0
    for script in mutants(1, 120 * ROUNDS):
        with suppress(ClonefsError):
            lake.sql(script)
            ran += 1
    assert ran > 10
