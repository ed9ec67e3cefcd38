"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Name = Annotated[str, Option("--name", metavar="PREFIX", help="The name given to dalidet build, if any.")]
Url = Annotated[str, Option("--url", metavar="HOST:PORT", help="The server's gRPC address.")]
Timeout = Annotated[float, Option("--timeout", metavar="SECONDS", help="The deadline of each request.")]
Out = Annotated[Path, Option("--out", metavar="DIR", help="The folder to write.")]
Shards = Annotated[list[str], Argument(metavar="SHARDS...", help="Files, folders, brace patterns or HTTP URLs.")]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Use only the first N samples.")]
Classes = Annotated[
    str | None, Option(metavar="NUMBERING", help="What bare class numbers mean: coco80, coco91 or a file of names.")
]
Member = Annotated[str | None, Option(metavar="NAME", help="The image to detect on, where a sample has several.")]
MinAp = Annotated[float | None, Option(metavar="AP", help="Exit 1 below this AP, from 0 to 1.")]
MaxP99 = Annotated[float | None, Option(metavar="MS", help="Exit 1 above this p99 latency.")]
