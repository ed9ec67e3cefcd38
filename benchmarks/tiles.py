"""The AP of `--tile` on 8K mosaics of COCO photos, beside SAHI, no tiles, and the photos sent singly.

    python benchmarks/tiles.py COCO MODEL.onnx

COCO holds instances.json and images/. MODEL is an Ultralytics export. A run adds its rows to results/tiles.json.
SAHI asks for an OpenCV that needs NumPy 2, so install it with: pip install --no-deps sahi 'shapely<2.1' fire
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import machine
import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dalidet.client import Detections, Detector
from dalidet.pipelines import Recipe, build_repository
from dalidet.server import serve

WIDTH, HEIGHT = 7680, 4320
MOSAICS = 2
BOXES_FOR_A_PHOTO = 100  # as COCO allows
ZOOMS = {"own size": (1.0, 1.0), "enlarged": (1.0, 3.0)}  # enlarged, many objects are larger than a tile
LOWEST_SCORE = 0.001

_TILES = {"slice_height": 640, "slice_width": 640}
_LOW = _TILES | {"confidence_threshold": LOWEST_SCORE}
SAHI_SETTINGS = {
    "SAHI, defaults": {},
    "SAHI, 640-pixel slices": _TILES,
    "SAHI, 640-pixel slices, low threshold, NMS by IoU": _LOW,
    "SAHI, 640-pixel slices, low threshold, NMS by IoS": _LOW
    | {"postprocess_type": "NMS", "postprocess_match_metric": "IOS"},
    "SAHI, 640-pixel slices, low threshold, merging by IoS": _LOW | {"force_postprocess_type": True},
}

Rows = NDArray[np.float64]  # (n, 6): x1, y1, x2, y2 in the mosaic, score, class index


@dataclass(frozen=True)
class Photo:
    image_id: int
    path: Path
    zoom: float
    size_wh: tuple[int, int]  # in the mosaic


@dataclass
class Mosaic:
    corners: dict[Photo, tuple[int, int]] = field(default_factory=dict)
    filled: int = 0  # pixels from the top

    def pixels(self) -> NDArray[np.uint8]:
        canvas = Image.new("RGB", (WIDTH, HEIGHT), (114, 114, 114))
        for photo, corner in self.corners.items():
            canvas.paste(Image.open(photo.path).convert("RGB").resize(photo.size_wh), corner)
        return np.asarray(canvas)


def mosaics_of(coco: COCO, folder: Path, zooms: tuple[float, float], seed: int) -> list[Mosaic]:
    """Rows of photos of similar height. The order is random, and so are the gaps where a row has room."""
    random, photos = np.random.default_rng(seed), []
    for image in random.permutation(list(coco.imgs.values())):
        zoom = random.uniform(*zooms)
        size_wh = round(zoom * image["width"]), round(zoom * image["height"])
        photos.append(Photo(image["id"], folder / image["file_name"], zoom, size_wh))
    areas = np.cumsum([np.prod(photo.size_wh) for photo in photos])
    rows = list(photo_rows(photos[: np.searchsorted(areas, 0.85 * MOSAICS * WIDTH * HEIGHT)]))
    mosaics = [Mosaic() for _ in range(MOSAICS)]
    for row in (rows[index] for index in random.permutation(len(rows))):
        mosaic, height = min(mosaics, key=lambda one: one.filled), row[0].size_wh[1]
        if mosaic.filled + height > HEIGHT:
            continue
        gaps = random.dirichlet(np.ones(len(row) + 1)) * (WIDTH - sum(photo.size_wh[0] for photo in row))
        left = 0
        for photo, gap in zip(random.permutation(row), gaps.astype(int).tolist(), strict=False):
            mosaic.corners[photo] = left + gap, mosaic.filled + int(random.integers(height - photo.size_wh[1] + 1))
            left += gap + photo.size_wh[0]
        mosaic.filled += height
    return mosaics


def photo_rows(photos: list[Photo]) -> Iterator[list[Photo]]:
    row: list[Photo] = []
    for photo in sorted(photos, key=lambda photo: -photo.size_wh[1]):
        if sum(one.size_wh[0] for one in [*row, photo]) > WIDTH:
            yield row
            row = []
        row.append(photo)
    yield row


def truth_of(coco: COCO, mosaics: list[Mosaic]) -> COCO:
    """Its categories are numbered as the model numbers them."""
    indices, annotations = {category: index for index, category in enumerate(sorted(coco.cats))}, []
    for number, mosaic in enumerate(mosaics):
        for photo, corner in mosaic.corners.items():
            for one in coco.imgToAnns[photo.image_id]:
                box = (np.multiply(one["bbox"], photo.zoom) + np.array([*corner, 0, 0])).tolist()
                placed = {"image_id": number, "category_id": indices[one["category_id"]], "bbox": box}
                annotations.append(placed | {"id": one["id"], "iscrowd": one["iscrowd"], "area": box[2] * box[3]})
    truth = COCO()
    images, categories = ([{"id": index} for index in range(len(things))] for things in (mosaics, indices))
    truth.dataset = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
    truth.createIndex()
    return truth


def scored(truth: COCO, mosaics: list[Mosaic], answers: list[Rows]) -> dict[str, float]:
    """By pycocotools, with a mosaic allowed as many boxes as its photos would be."""
    table = []
    for number, (mosaic, rows) in enumerate(zip(mosaics, answers, strict=True)):
        best = rows[np.argsort(-rows[:, 4], kind="stable")[: BOXES_FOR_A_PHOTO * len(mosaic.corners)]]
        table.append(
            np.column_stack([np.full(len(best), number), best[:, :2], best[:, 2:4] - best[:, :2], best[:, 4:]])
        )
    with contextlib.redirect_stdout(io.StringIO()):
        scoring = COCOeval(truth, truth.loadRes(np.concatenate(table)), "bbox")
        scoring.params.maxDets, scoring.params.areaRng = [max(map(len, table))], scoring.params.areaRng[:1]
        scoring.evaluate()
        scoring.accumulate()
    precision = np.ma.masked_less(scoring.eval["precision"], 0)
    return {"ap": round(100 * precision.mean(), 2), "ap50": round(100 * precision[0].mean(), 2)}


def rows_of(found: Detections, zoom: float = 1.0, corner: tuple[int, int] = (0, 0)) -> Rows:
    return np.column_stack([found.boxes_xyxy * zoom + np.tile(corner, 2), found.scores, found.class_ids])


def by_dalidet(model: Path, mosaics: list[Mosaic]) -> Iterator[tuple[str, list[Rows]]]:
    def singly(mosaic: Mosaic) -> Rows:
        answers = zip(mosaic.corners.items(), detector.detect_many(one.path for one in mosaic.corners), strict=True)
        return np.concatenate([rows_of(found, photo.zoom, corner) for (photo, corner), found in answers])

    with tempfile.TemporaryDirectory() as scratch:
        repository = build_repository(Recipe(model=str(model), device="cpu"), Path(scratch) / "repository")
        with (
            serve(repository, grpc_port=0, http_port=0, metrics_port=0) as server,
            Detector(server.grpc_url) as detector,
        ):
            yield "no tiles", [rows_of(detector.detect(one.pixels())) for one in mosaics]
            yield "--tile", [rows_of(detector.detect(one.pixels(), tile=True)) for one in mosaics]
            yield "photos sent singly", [singly(one) for one in mosaics]


def by_sahi(model: Path, mosaics: list[Mosaic]) -> Iterator[tuple[str, list[Rows]]]:
    sys.path.insert(1, str(Path(__file__).parents[1]))
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    from tests.support.models import yolo_models  # noqa: F401 (keeps Ultralytics offline)

    wrapped = AutoDetectionModel.from_pretrained("ultralytics", model_path=str(model), device="cpu", task="detect")
    wrapped.model = Remembering(wrapped.model)
    for name, settings in SAHI_SETTINGS.items():
        results = (get_sliced_prediction(one.pixels(), wrapped, verbose=0, **settings) for one in mosaics)
        found = (result.object_prediction_list for result in results)
        yield (
            name,
            [np.array([[*one.bbox.to_xyxy(), one.score.value, one.category.id] for one in row]) for row in found],
        )


class Remembering:
    """An Ultralytics model that runs once on each slice, however many of SAHI's settings ask for it."""

    def __init__(self, model: object) -> None:
        self._model, self._results = model, {}

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def __call__(self, images: list[NDArray[np.uint8]], conf: float, **options: object) -> list[object]:
        [image] = images
        if (key := xxhash.xxh3_128_digest(image.tobytes())) not in self._results:
            [self._results[key]] = self._model(images, conf=LOWEST_SCORE, **options)
        return [self._results[key][self._results[key].boxes.conf > conf]]


def main() -> None:
    contenders = {"dalidet": by_dalidet, "sahi": by_sahi}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("coco", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--photos", choices=ZOOMS, default="own size")
    parser.add_argument("--only", action="append", choices=contenders, help="run this one, not both")
    parser.add_argument("--seed", type=int, default=0, help="of the layout; tune on another than is reported")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()
    coco, path = COCO(options.coco / "instances.json"), options.out / "tiles.json"
    mosaics = mosaics_of(coco, options.coco / "images", ZOOMS[options.photos], options.seed)
    truth = truth_of(coco, mosaics)
    counts = {"photos": sum(len(one.corners) for one in mosaics), "objects": len(truth.anns)}
    for contender in options.only or contenders:
        for name, answers in contenders[contender](options.model, mosaics):
            scores = scored(truth, mosaics, answers)
            print(name, scores, flush=True)
            setting = {"machine": machine.describe()} | ({"sahi": version("sahi")} if contender == "sahi" else {})
            report = (json.loads(path.read_text()) if path.exists() else {}) | setting
            title = f"{options.model.stem}, {options.photos}, seed {options.seed}"
            report[title] = report.get(title, {}) | counts | {name: scores}
            path.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
