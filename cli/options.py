"""Options that several commands take."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dalidet.client import Access as Access
from dalidet.client.rpc.connection import DEFAULT_URL
from dalidet.errors import InputError
from dalidet.files import read_text
from dalidet.thresholds import CONFIDENT

Name = Annotated[
    str,
    Option(
        "--name",
        metavar="PREFIX",
        help="Which model of the server to use: the --name that it was built with, if it has one.",
    ),
]
Url = Annotated[str, Option("--url", metavar="HOST:PORT", help="The server's gRPC address.")]
Urls = Annotated[
    list[str] | None,
    Option("--url", metavar="HOST:PORT", help=f"A server's gRPC address ({DEFAULT_URL}); repeat it for several."),
]
Concurrency = Annotated[
    int | None,
    Option(
        min=1,
        metavar="N",
        help="How many images to have under way at once. Default: enough to fill the server's batches.",
    ),
]
Patience = Annotated[
    float, Option("--patience", min=0, metavar="SECONDS", help="How long to wait for a lost or overloaded server.")
]
Processes = Annotated[
    int | None,
    Option(min=1, metavar="N", help="How many client processes send the requests. Default: up to 6 for a GPU server."),
]
Tile = Annotated[bool, Option("--tile", help="Also look at large pictures in full-size tiles, to find small objects.")]
Dpi = Annotated[
    int | None, Option(metavar="N", help="Render PDFs at this resolution. Default: 150, or more for a large model.")
]
Timeout = Annotated[float, Option("--timeout", metavar="SECONDS", help="How long to wait for each answer.")]
Out = Annotated[Path, Option("--out", metavar="DIR", help="The folder to write the results to.")]
ModelRepository = Annotated[Path, Option(metavar="DIR", help="The folder that dalidet build wrote.")]
ShardsArgument = Annotated[
    list[str],
    Argument(
        metavar="SHARDS...",
        help="Tar files of labelled images, as dalidet pack writes them: files, folders, patterns or URLs.",
    ),
]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Use only the first N samples.")]
Classes = Annotated[
    str | None,
    Option(
        metavar="NUMBERING",
        help="For labels that have class numbers but no names: coco80, coco91, or a file with a name on each line.",
    ),
]
MemberOption = Annotated[
    str | None, Option(metavar="NAME", help="Where a sample holds several images, the one to detect on.")
]
MinAp = Annotated[
    float | None, Option(metavar="AP", help="Fail if the AP is lower. It is from 0 to 1, so 45 points are 0.45.")
]
MaxP99 = Annotated[
    float | None, Option(metavar="MS", help="Fail unless 99% of the requests are answered within this time.")
]
TargetPrecision = Annotated[
    float | None,
    Option(
        metavar="SHARE",
        help="Choose thresholds at which this share of the boxes is right, such as 0.9. Default: the best "
        "balance with recall.",
    ),
]
TargetRecall = Annotated[
    float | None, Option(metavar="SHARE", help="Choose thresholds at which this share of the objects is found.")
]
MinScore = Annotated[
    float | None,
    Option(
        min=0,
        max=1,
        metavar="S",
        help=f"Leave out detections that score less. Default: the thresholds stored with the model, or {CONFIDENT}.",
    ),
]
ThresholdsPath = Annotated[
    Path | None, Option(metavar="FILE", help="Use a threshold for each class, from the thresholds.json of a replay.")
]
ThresholdsToStore = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Store a replay's thresholds.json with the model, so that its clients use those by default.",
    ),
]
Strict = Annotated[
    bool,
    Option(
        "--strict/--no-strict", help="With --no-strict, the exit status is 0 also when the outcome is 'not settled'."
    ),
]


def with_access(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of `_access`, in place of its parameter `access`."""
    own = [one for one in inspect.signature(command).parameters.values() if one.name != "access"]
    shared = inspect.signature(_access).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        access = _access(**{name: given.pop(name) for name in shared})
        command(**given, access=access)

    run.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return run


def _access(
    tls: Annotated[bool, Option("--tls", help="Connect with TLS.")] = False,
    ca_file: Annotated[
        Path | None, Option(metavar="PEM", help="Connect with TLS, and trust this certificate authority.")
    ] = None,
    cert_file: Annotated[Path | None, Option(metavar="PEM", help="The client's certificate, for mutual TLS.")] = None,
    key_file: Annotated[Path | None, Option(metavar="PEM", help="The key of --cert-file.")] = None,
    header: Annotated[
        list[str] | None,
        Option(
            metavar="'NAME: VALUE'",
            help="A header to send with every request. @FILE reads one header from each line of FILE.",
        ),
    ] = None,
) -> Access:
    texts = [read_text(Path(one[1:]).expanduser()) if one.startswith("@") else one for one in header or []]
    pairs = [line.partition(":") for text in texts for line in text.split("\n") if line.strip()]
    if not all(colon for _, colon, _ in pairs):
        raise InputError("a header is written NAME: VALUE")  # never quoted, since it may be a secret
    return Access(tls, ca_file, cert_file, key_file, {name.strip(): value.strip() for name, _, value in pairs})
