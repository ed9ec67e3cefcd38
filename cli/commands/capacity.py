"""`dalidet capacity`."""

from typing import Annotated

from pydantic import TypeAdapter
from typer import Argument, Exit, Option

from dalidet import client
from dalidet.cli import options
from dalidet.cli.console import print_failures, print_lines, print_table
from dalidet.client.rpc.connection import DEFAULT_URL
from dalidet.client.sizing.procedure import DEFAULT_HEADROOM, PAGE, SUMMARY
from dalidet.client.sizing.result import TABLE_HEADERS, Capacity, headline, sentences, table_rows, warnings


@options.with_access
def capacity(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCES...", help="Images like those that your callers send: files, folders, globs or shards."
        ),
    ],
    p99_ms: Annotated[float, Option(metavar="MS", help="The time within which 99% of the requests must be answered.")],
    out: options.Out,
    rate: Annotated[
        float | None, Option(metavar="N", help="Also say how many servers it takes for N images a second.")
    ] = None,
    headroom: Annotated[
        float, Option(metavar="SHARE", help="The share of each server's rate to leave unused.")
    ] = DEFAULT_HEADROOM,
    url: options.Url = DEFAULT_URL,
    name: options.Name = "",
    max_seconds: Annotated[
        float | None,
        Option(metavar="SECONDS", help="How long to measure in all. Default: 300, or up to 1800 for a slow server."),
    ] = None,
    processes: options.Processes = None,
    access: options.Access | None = None,
) -> None:
    """Measure what one server can take, and how many you need."""
    result = TypeAdapter(Capacity).validate_python(client.capacity(**locals()))
    print_lines(f"{headline(result)}.", *sentences(result), *warnings(result), "")
    print_table(TABLE_HEADERS, table_rows(result), text_columns=0)
    print_lines("", f"The report is {out / PAGE}")
    failures = (f"{failure.source}: {failure.error}" for failure in result.failures)
    print_failures(failures, len(result.failures), out / SUMMARY)
    if result.failures or not result.images_per_s:
        raise Exit(1)
