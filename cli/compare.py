"""`dalidet compare`."""

from pathlib import Path
from typing import Annotated

from pydantic import TypeAdapter
from typer import Argument, Exit, Option

from dalidet.cli import options
from dalidet.cli.console import print_lines, print_table
from dalidet.client.comparison import procedure
from dalidet.client.comparison.result import Result
from dalidet.client.comparison.wording import TABLE_HEADERS, headline, sentences, table_rows


def compare(
    base: Annotated[Path, Argument(metavar="BASE", help="The --out folder of a replay, a merge or a prediction.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The same, of the new model on the same data.")],
    out: options.Out,
    max_drop: Annotated[
        float | None,
        Option(
            metavar="AP",
            help=f"Exit 1 on a confirmed loss beyond this. Default: {procedure.DEFAULT_MAX_DROP}, which is 1 point.",
        ),
    ] = None,
    gated: Annotated[
        list[str] | None,
        Option("--class", metavar="NAME", help="Hold this class to --max-drop too; repeat it for several."),
    ] = None,
    strict: options.Strict = False,
    classes: options.Classes = None,
    shards: Annotated[
        list[str] | None, Option("--shards", metavar="SHARDS", help="Where the shards are now, for the pictures.")
    ] = None,
) -> None:
    """Say whether a new model is better than the base, from two runs on the same data."""
    document = procedure.compare(
        base, new, out, max_drop=max_drop, gated=gated or (), strict=strict, classes=classes, shards=shards or ()
    )
    result = TypeAdapter(Result).validate_python(document)
    print_table(TABLE_HEADERS, table_rows(result))
    print_lines("", headline(result), *sentences(result), f"The report is {out / 'report.html'}")
    if not result.passed:
        raise Exit(1)
