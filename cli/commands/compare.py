"""`dalidet compare`."""

import itertools
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter
from typer import Argument, Context, Exit, Option
from typer.core import TyperCommand

from dalidet.cli import options
from dalidet.cli.console import print_lines, print_statement, print_table, progress_log
from dalidet.client.comparison import procedure
from dalidet.client.comparison.result import Result
from dalidet.client.comparison.wording import TABLE_HEADERS, TRADE_HEADERS, statement_of, table_rows, trade_rows


class CompareCommand(TyperCommand):
    """A command line that cannot be parsed leaves no earlier verdict in `--out` either."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [word for one in args for word in (one.split("=", 1) if one.startswith("--out=") else [one])]
        try:
            return super().parse_args(ctx, args)
        except Exception:
            folders = [value for flag, value in itertools.pairwise(words) if flag == "--out"]
            if folders and "--help" not in words:
                procedure.discard_results(Path(folders[-1]))
            raise


def compare(
    context: Context,
    base: Annotated[
        Path,
        Argument(
            metavar="BASE",
            help="The results of the model that you have now: the --out folder of replay, merge or predict.",
        ),
    ],
    new: Annotated[Path, Argument(metavar="NEW", help="The results of the new model, on the same data.")],
    out: options.Out,
    max_drop: Annotated[
        float | None,
        Option(
            metavar="AP",
            help=f"The loss of AP that is allowed, from 0 to 1. Default: {procedure.DEFAULT_MAX_DROP}, which is 1 "
            "point.",
        ),
    ] = None,
    gated: Annotated[
        list[str] | None,
        Option(
            "--class",
            metavar="NAME",
            help="Pass only if a larger loss is ruled out in this class too. Repeat it for several.",
        ),
    ] = None,
    strict: options.Strict = True,
    classes: options.Classes = None,
    shards: Annotated[
        list[str] | None,
        Option(
            "--shards",
            metavar="SHARDS",
            help="Where the shards are, if they have moved. Only the report's pictures need them.",
        ),
    ] = None,
) -> None:
    """Say whether a new model is better than the one you have.

    It reads two runs on the same data, and needs no server.
    """
    source = context.get_parameter_source("strict")
    needs_verdict = strict and source is not None and source.name == "COMMANDLINE"
    with progress_log("Comparing"):
        document = procedure.compare(
            base,
            new,
            out,
            max_drop=max_drop,
            gated=gated or (),
            strict=needs_verdict,
            classes=classes,
            shards=shards or (),
        )
    result = TypeAdapter(Result).validate_python(document)
    statement = statement_of(result)
    print_statement(statement)
    for headers, rows in ((TABLE_HEADERS, table_rows(result)), (TRADE_HEADERS, trade_rows(result))):
        if rows:
            print_table(headers, rows)
            print_lines()
    print_lines(*statement.details, f"The report is {out / 'report.html'}")
    if result.outcome == "failed" or (strict and result.outcome == "not settled"):
        raise Exit(1)
