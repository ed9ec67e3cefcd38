"""`dalidet pack`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dalidet.cli import options
from dalidet.cli.console import print_lines, print_table, progress_bar
from dalidet.data.datasets.pack import pack_with_account
from dalidet.data.shards.shapes import called


def pack(
    source: Annotated[
        Path, Argument(metavar="SOURCE", help="The folder of a labelled data set, or its annotation file.")
    ],
    out: options.Out,
    images: Annotated[
        Path | None, Option(metavar="DIR", help="The folder of the images, if they are not found without it.")
    ] = None,
    split: Annotated[
        str | None, Option(metavar="NAME", help="The split to pack, such as train. Default: the validation split.")
    ] = None,
    box_format: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help="How the boxes are written, if the data set does not say: xyxy, xywh or cxcywh. Add _normalised "
            "if they are fractions of the image.",
        ),
    ] = None,
    shard_size: Annotated[int, Option(min=1, metavar="N", help="How many images go in each shard.")] = 1000,
    sigmas: Annotated[
        str,
        Option(
            metavar="A,B,...",
            show_default=False,
            help="For keypoints: how far each may be from its label when it is scored, as COCO's sigmas.",
        ),
    ] = "",
) -> None:
    """Turn a labelled data set into shards, for replay and verify.

    A shard is a tar file in the WebDataset layout. The exit status is 1 if an image or a box was left out.
    """
    with progress_bar("Packing") as show:
        each = sigmas.strip("[]").replace(",", " ").split()
        account = pack_with_account(source, out, images, split, box_format, shard_size, show, each)
    print_table(["", "Images", "Boxes"], ([*map(str, row)] for row in account.rows()))
    shards = f"{len(account.shards)} shard{'s' if len(account.shards) > 1 else ''}"
    kept = f", with their {called(account.tasks)}" if account.tasks else ""
    print_lines(f"Packed {account.images} images into {shards} in {out}{kept}")
    raise Exit(int(account.lost_anything))
