"""`sql` and `check`."""

import codecs
import sys
from typing import TYPE_CHECKING, BinaryIO

import click

from clonefs.cli.options import as_of_option, command, fixed_name, json_option, open_volume
from clonefs.cli.output import counted, note, number, print_json, print_table, printable
from clonefs.errors import ClonefsError, ConstraintViolated, InvalidInput
from clonefs.sql import tokens

if TYPE_CHECKING:
    from clonefs.sql.session import Session


@command(
    "sql",
    "'CREATE TABLE dev.me.orders CLONE prod.silver.orders VERSION AS OF 5'",
    "--database dev \"UPDATE me.orders SET status = 'late' WHERE due < current_date\"",
    "-f nightly.sql",
    # A script may start with a `-- comment`.
    context_settings={"ignore_unknown_options": True},
)
@click.argument("statements", required=False)
@click.option("-f", "--file", type=click.File("rb"), help="Read the statements from a file.")
@click.option("--database", metavar="DB", help="Where two-part names lie. Default: main.")
@json_option
def sql(statements: str | None, file: BinaryIO | None, database: str | None, as_json: bool) -> None:
    """Run SQL from the argument, a file, standard input or a prompt.

    The statements are SELECT, INSERT, UPDATE, DELETE, TRUNCATE, CREATE (with CLONE), ALTER, COMMENT ON,
    DROP, UNDROP, RESTORE, VACUUM, DESCRIBE, SHOW, GRANT, REVOKE, DENY and USE. Each is atomic, and a script
    stops at the first that fails. With --json, only the rows of the last are printed.
    """
    from clonefs.sql.session import Session

    if statements is not None and file is not None:
        raise click.UsageError("Give either STATEMENTS or --file.")
    if statements and statements.startswith("-") and statements != "-" and "\n" not in statements:
        raise click.NoSuchOption(statements.split()[0])
    session = Session(open_volume(), database)
    if statements not in (None, "-"):
        _run(session, statements or "", as_json)
    elif file is None and sys.stdin.isatty():
        _prompt(session, as_json)
    else:
        _run(session, _decoded(file or sys.stdin.buffer), as_json)


def _run(session: "Session", script: str, as_json: bool) -> None:
    from clonefs.cli.rows import as_objects, print_rows
    from clonefs.sql.context import is_status

    if as_json:
        print_json(as_objects(session.run(script)))
        return
    for result in session.results(script):
        if is_status(result):
            click.echo(printable(result[0][0].as_py()))
        else:
            print_rows(result)


def _decoded(file: BinaryIO) -> str:
    """UTF-8, or UTF-16 as Windows tools save it. A line ends in LF, also inside a string."""
    data = file.read(tokens.MAX_SCRIPT_BYTES + 1)
    tokens.require_size(len(data))
    try:
        text = data.decode(
            "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"line {line} of the script is not UTF-8. Save it as that.") from None
    return text.replace("\r\n", "\n")


def _prompt(session: "Session", as_json: bool) -> None:
    import readline  # noqa: F401  (gives `input` its history and editing keys)

    note("end each statement with a semicolon, and leave with Ctrl-D.")
    typed = ""
    while True:
        try:
            typed += input("     ... " if typed else "clonefs> ") + "\n"
            if typed.strip().rstrip(";").lower() in ("exit", "quit"):
                return
            if tokens.is_complete(typed):
                script, typed = typed, ""
                _run(session, script, as_json)
        except ClonefsError as error:
            note(str(error))
        except KeyboardInterrupt:
            typed = ""
            click.echo()
        except EOFError:
            click.echo()
            return


@command("check", "prod.silver.orders", "prod.silver.orders@v3 --json")
@click.argument("table")
@as_of_option
@json_option
def check(table: str, as_of: str | None, as_json: bool) -> None:
    """Verify a table's constraints, keys included, against its rows."""
    from clonefs.tables.rows.constraints import shown

    volume = open_volume(table)
    verdict = volume.check(fixed_name(volume, table, as_of))
    if as_json:
        print_json(verdict)
    elif not verdict.constraints:
        click.echo(f"{verdict.table} has no constraints.")
    else:
        print_table(
            ["CONSTRAINT", "DEFINITION", "VIOLATIONS", "EXAMPLE"],
            (
                (f.name, f.definition, number(f.violations), shown(f.example or {}))
                for f in verdict.constraints
            ),
            numeric=["VIOLATIONS"],
        )
    if broken := [finding.name for finding in verdict.constraints if finding.violations]:
        raise ConstraintViolated(
            f"rows of {verdict.table} break {counted(len(broken), 'constraint')}: {', '.join(broken)}."
            " Mend them with UPDATE or DELETE."
        )
