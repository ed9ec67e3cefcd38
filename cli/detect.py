"""`dalidet detect`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from dalidet.cli import options
from dalidet.cli.console import out, print_error, print_table, printable
from dalidet.client import Detections, Detector
from dalidet.client.detections import CONFIDENT, as_dicts
from dalidet.client.report.drawing import draw as draw_boxes
from dalidet.client.report.pictures import picture_paths, save_picture
from dalidet.client.rpc.connection import DEFAULT_URL
from dalidet.client.rpc.dispatcher import DEFAULT_TIMEOUT_S
from dalidet.errors import InputError


def detect(
    images: Annotated[list[Path], Argument(metavar="IMAGE...", help="Image files.")],
    url: options.Url = DEFAULT_URL,
    name: options.Name = "",
    min_score: Annotated[float, Option(min=0, max=1, metavar="S", help="Hide lower scores.")] = CONFIDENT,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
    draw: Annotated[Path | None, Option(metavar="DIR", help="Save each image with its boxes.")] = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT_S,
    tls: options.Tls = False,
    ca_file: options.CaFile = None,
    cert_file: options.CertFile = None,
    key_file: options.KeyFile = None,
    header: options.Headers = None,
) -> None:
    """Detect objects in image files."""
    access = options.access(tls, ca_file, cert_file, key_file, header)
    for image in images:
        if not image.is_file():
            raise InputError(
                f"{image} is a folder; name the files in it" if image.is_dir() else f"there is no file {image}"
            )
    results: list[dict[str, Any]] = []
    with Detector(url, name=name, timeout_s=timeout, access=access) as detector:
        pictures = picture_paths(images, draw) if draw else []
        for index, (image, answer) in enumerate(zip(images, detector.detect_many(images), strict=True)):
            if not isinstance(answer, Detections):
                print_error(f"{image}: {answer}")
                results.append({"image": str(image), "error": str(answer)})
                continue
            found = answer.above(min_score)
            results.append({"image": str(image), "detections": as_dicts(found, detector.class_names)})
            if draw and (problem := _save_drawn(image, found, detector.class_names, pictures[index])):
                print_error(f"{image}: {problem}")
                results[-1]["error"] = problem
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        _print(results, min_score)
    if any("error" in result for result in results):
        raise Exit(1)


def _save_drawn(image: Path, found: Detections, names: dict[int, str], path: Path) -> str | None:
    """Returns why it could not, since one picture must not cost the detections of all."""
    try:
        save_picture(draw_boxes(image.read_bytes(), found, names), path)
    except (OSError, ValueError, SyntaxError) as error:
        return f"cannot draw it to {path}: {getattr(error, 'strerror', None) or error}"
    return None


def _print(results: list[dict[str, Any]], min_score: float) -> None:
    rows = [
        (Path(result["image"]).name, one["class_name"], f"{one['score']:.2f}", *(f"{v:.0f}" for v in one["box_xyxy"]))
        for result in results
        for one in result.get("detections", [])
    ]
    if rows:
        print_table(("image", "class", "score", "x1", "y1", "x2", "y2"), rows, text_columns=2)
    for result in results:
        if result.get("detections") == []:
            out.print(printable(f"{result['image']}: nothing scores {min_score:g} or more"))
