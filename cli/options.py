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

Name = Annotated[str, Option("--name", metavar="PREFIX", help="The name given to dalidet build, if any.")]
Url = Annotated[str, Option("--url", metavar="HOST:PORT", help="The server's gRPC address.")]
Urls = Annotated[
    list[str] | None,
    Option("--url", metavar="HOST:PORT", help=f"A server's gRPC address ({DEFAULT_URL}); repeat it for several."),
]
Concurrency = Annotated[int | None, Option(min=1, metavar="N", help="Requests in flight.")]
Patience = Annotated[
    float, Option("--patience", min=0, metavar="SECONDS", help="How long to wait for a lost or overloaded server.")
]
Processes = Annotated[
    int | None, Option(min=1, metavar="N", help="Processes that send. Default: up to 6 for a GPU server.")
]
Tile = Annotated[bool, Option("--tile", help="Cut large pictures into tiles at the model's own scale.")]
Dpi = Annotated[
    int | None, Option(metavar="N", help="Render PDFs at this resolution. Default: 150, or more for a large model.")
]
Timeout = Annotated[float, Option("--timeout", metavar="SECONDS", help="The deadline of each request.")]
Out = Annotated[Path, Option("--out", metavar="DIR", help="The folder to write.")]
ShardsArgument = Annotated[list[str], Argument(metavar="SHARDS...", help="Files, folders, brace patterns or URLs.")]
Limit = Annotated[int | None, Option(min=1, metavar="N", help="Use only the first N samples.")]
Classes = Annotated[
    str | None, Option(metavar="NUMBERING", help="What bare class numbers mean: coco80, coco91 or a file of names.")
]
MemberOption = Annotated[str | None, Option(metavar="NAME", help="The image to detect on, where a sample has several.")]
MinAp = Annotated[float | None, Option(metavar="AP", help="Exit 1 below this AP, from 0 to 1.")]
MaxP99 = Annotated[float | None, Option(metavar="MS", help="Exit 1 above this p99 latency.")]
TargetPrecision = Annotated[
    float | None,
    Option(metavar="SHARE", help="Choose the thresholds for this precision, such as 0.9, not the best F1."),
]
TargetRecall = Annotated[float | None, Option(metavar="SHARE", help="Choose them for this recall.")]
MinScore = Annotated[
    float | None,
    Option(min=0, max=1, metavar="S", help=f"Leave out lower scores. Default: the model's thresholds, or {CONFIDENT}."),
]
ThresholdsPath = Annotated[
    Path | None, Option(metavar="FILE", help="A threshold for each class: replay's thresholds.json.")
]
ThresholdsToStore = Annotated[
    Path | None, Option(metavar="FILE", help="Store replay's thresholds.json with the model, as its clients' default.")
]
Strict = Annotated[bool, Option("--strict/--no-strict", help="With --no-strict, a verdict of not settled exits 0.")]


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
    ca_file: Annotated[Path | None, Option(metavar="PEM", help="Connect with TLS, and trust this authority.")] = None,
    cert_file: Annotated[Path | None, Option(metavar="PEM", help="The client's certificate, for mutual TLS.")] = None,
    key_file: Annotated[Path | None, Option(metavar="PEM", help="The key of --cert-file.")] = None,
    header: Annotated[
        list[str] | None,
        Option(metavar="'NAME: VALUE'", help="Sent with every request. @FILE reads one from each line."),
    ] = None,
) -> Access:
    texts = [read_text(Path(one[1:]).expanduser()) if one.startswith("@") else one for one in header or []]
    pairs = [line.partition(":") for text in texts for line in text.split("\n") if line.strip()]
    if not all(colon for _, colon, _ in pairs):
        raise InputError("a header is written NAME: VALUE")  # never quoted, since it may be a secret
    return Access(tls, ca_file, cert_file, key_file, {name.strip(): value.strip() for name, _, value in pairs})
