"""`dalidet detect`."""

import json
import logging
import shlex
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from dalidet.admit import Refusal
from dalidet.builds.card import Card
from dalidet.cli import options
from dalidet.cli.console import err, out, print_error, print_table, printable
from dalidet.client import Detections, Detector
from dalidet.client.full_answers import advice_when_full
from dalidet.client.report.drawing import save_drawn
from dalidet.client.report.pictures import publishing_pictures
from dalidet.client.rpc.connection import DEFAULT_URL
from dalidet.client.rpc.dispatcher import DEFAULT_TIMEOUT_S
from dalidet.client.tiles import advice_to_tile
from dalidet.data.media import Kind, identify
from dalidet.data.picture_size import upright_size
from dalidet.errors import InputError
from dalidet.thresholds import Thresholds, thresholds_for

log = logging.getLogger(__name__)


@options.with_access
def detect(
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="Image files.")],
    url: options.Url = DEFAULT_URL,
    name: options.Name = "",
    min_score: options.MinScore = None,
    thresholds: options.ThresholdsPath = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
    draw: Annotated[Path | None, Option(metavar="DIR", help="Save each image with its boxes.")] = None,
    tile: options.Tile = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    access: options.Access | None = None,
) -> None:
    """Detect objects in image files."""
    for image in images:
        _check(image)
    results: list[dict[str, Any]] = []
    has_warned = False
    with Detector(url, name=name, timeout_s=timeout, access=access) as detector, ExitStack() as stack:
        least = thresholds_for(detector.card, min_score, thresholds)
        pictures = stack.enter_context(publishing_pictures(images, draw)) if draw else []
        for index, (image, answer) in enumerate(zip(images, detector.detect_many(images, tile=tile), strict=True)):
            if not isinstance(answer, Detections):
                print_error(f"{image}: {answer}")
                results.append({"image": str(image), "error": str(answer)})
                continue
            if min_score is None and thresholds is None:
                least = detector.thresholds  # which a rollout may have changed
            warning = None if has_warned else advice_when_full(answer, detector.card, least)
            if warning:
                has_warned = True
                log.warning("%s: %s", image, warning)
            found = answer.above(least)
            results.append({"image": str(image), "detections": found.to_dicts()})
            if draw and (problem := _try_to_draw(image, found, pictures[index])):
                print_error(f"{image}: {problem}")
                results[-1]["error"] = problem
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        _print(results, least)
    answered = [image for image, result in zip(images, results, strict=True) if "detections" in result]
    if not tile and (advice := _advice(answered, detector.card)):
        err.print(printable(advice))
    if any("error" in result for result in results):
        raise Exit(1)


def _check(image: Path) -> None:
    if image.is_dir() or (image.is_file() and _is_video(image)):
        kind, command = "folder" if image.is_dir() else "video", f"dalidet predict {shlex.quote(str(image))} --out DIR"
        raise InputError(f"{image} is a {kind}, and detect takes image files; run: {command}")
    if not image.is_file():
        raise InputError(f"there is no file {image}")


def _is_video(file: Path) -> bool:
    with suppress(OSError):  # sending it says why
        return identify(str(file), is_named=True) == Kind.VIDEO
    return False


def _advice(images: list[Path], card: Card) -> str | None:
    """For the first image that is shrunk very far."""
    for image in images:
        with suppress(OSError, Refusal):
            if advice := advice_to_tile(upright_size(image.read_bytes()), card):
                return f"{image}: {advice}"
    return None


def _try_to_draw(image: Path, found: Detections, path: Path) -> str | None:
    """Returns why it could not, since one picture must not cost the detections of all."""
    try:
        save_drawn(image.read_bytes(), found, path)
    except (OSError, ValueError, SyntaxError) as error:
        return f"cannot draw it as {path.name}: {getattr(error, 'strerror', None) or error}"
    return None


def _print(results: list[dict[str, Any]], least: Thresholds) -> None:
    rows = [
        (Path(result["image"]).name, one["class_name"], f"{one['score']:.2f}", *(f"{v:.0f}" for v in one["box_xyxy"]))
        for result in results
        for one in result.get("detections", [])
    ]
    if rows:
        print_table(("image", "class", "score", "x1", "y1", "x2", "y2"), rows, text_columns=2)
    for result in results:
        if result.get("detections") == []:
            out.print(printable(f"{result['image']}: nothing scores {least} or more"))
