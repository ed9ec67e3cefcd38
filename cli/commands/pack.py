"""`dalidet pack`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dalidet.cli import options
from dalidet.cli.console import print_lines, print_table, progress_bar
from dalidet.data.datasets.pack import pack_with_account
from dalidet.data.shards.shapes import called


def pack(
    source: Annotated[Path, Argument(metavar="SOURCE", help="An export's folder, or its annotation file.")],
    out: options.Out,
    images: Annotated[Path | None, Option(metavar="DIR", help="The images, if they are not found.")] = None,
    split: Annotated[str | None, Option(metavar="NAME", help="By default the one for validation.")] = None,
    box_format: Annotated[
        str | None,
        Option(metavar="FORMAT", help="Where a set does not say: xyxy, xywh or cxcywh, and _normalised for fractions."),
    ] = None,
    shard_size: Annotated[int, Option(min=1, metavar="N", help="Samples in one shard.")] = 1000,
    sigmas: Annotated[
        str, Option(metavar="A,B,...", show_default=False, help="How far each keypoint may stray, as COCO's sigmas.")
    ] = "",
) -> None:
    """Turn an annotated data set into WebDataset shards. Exits 1 if something was left out."""
    with progress_bar("Packing") as show:
        each = sigmas.strip("[]").replace(",", " ").split()
        account = pack_with_account(source, out, images, split, box_format, shard_size, show, each)
    print_table(["", "Images", "Boxes"], ([*map(str, row)] for row in account.rows()))
    shards = f"{len(account.shards)} shard{'s' if len(account.shards) > 1 else ''}"
    kept = f", with their {called(account.tasks)}" if account.tasks else ""
    print_lines(f"Packed {account.images} images into {shards} in {out}{kept}")
    raise Exit(int(account.lost_anything))
