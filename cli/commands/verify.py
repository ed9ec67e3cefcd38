"""`dalidet verify`."""

from typing import Annotated

from typer import Argument, Exit, Option

from dalidet import client
from dalidet.cli import options
from dalidet.cli.console import print_failures, print_lines, print_statement, progress_bar
from dalidet.client.metrics.verdicts.verdict import Verdict
from dalidet.client.report.wording import sentence
from dalidet.client.rpc.connection import DEFAULT_URL
from dalidet.client.rpc.dispatcher import DEFAULT_TIMEOUT_S
from dalidet.client.verification.wording import statement_of


@options.with_access
def verify(
    shards: Annotated[
        list[str],
        Argument(
            metavar="SHARDS...",
            help="Shards from dalidet pack (files, folders, patterns or URLs), or a folder of images.",
        ),
    ],
    out: options.Out,
    url: options.Url = DEFAULT_URL,
    name: options.Name = "",
    reference: Annotated[
        str | None,
        Option(
            metavar="ID_OR_PATH",
            help="The original model to compare with. Default: the one that the server was built from.",
        ),
    ] = None,
    limit: options.Limit = None,
    ap_floor: Annotated[
        float,
        Option(
            min=0,
            max=1,
            metavar="SHARE",
            help="If the answers differ, the share of the reference's AP that the served model must keep.",
        ),
    ] = 0.99,
    strict: options.Strict = True,
    classes: options.Classes = None,
    member: options.MemberOption = None,
    timeout_s: options.Timeout = DEFAULT_TIMEOUT_S,
    access: options.Access | None = None,
) -> None:
    """Check that the server gives the original model's answers.

    If it does not, this names the cause and, where a setting is at fault, the line of the recipe that mends it.
    """
    arguments = locals().copy()
    with progress_bar("Verifying each image twice") as show:
        document = client.verify(**arguments, on_progress=show)
    verdict = Verdict.from_json(document)
    statement = statement_of(verdict)
    outcome = verdict.outcome.upper() + (f" at {verdict.stage}" if verdict.stage else "")
    print_statement(statement, first_line=f"{outcome}\n{sentence(statement.finding)}")
    print_lines(
        "What was compared:", *(f"- {line}" for line in statement.details), "", f"The report is {out / 'report.html'}"
    )
    print_failures(verdict.failures, verdict.failed, out / "verify.json")
    raise Exit(verdict.exit_status)
