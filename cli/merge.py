"""`dalidet merge`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from dalidet import client
from dalidet.cli import options
from dalidet.cli.replay import conclude


def merge(
    parts: Annotated[list[Path], Argument(metavar="DIR...", help="The --out folder of each part.")],
    out: options.Out,
    min_ap: options.MinAp = None,
    max_p99_ms: options.MaxP99 = None,
) -> None:
    """Score the parts of a replay together."""
    conclude(client.merge(parts, out, min_ap=min_ap, max_p99_ms=max_p99_ms), out)
