"""The benchmarks' JPEGs, and the score of a detector on them."""

import itertools
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from dalidet.admit.labels import read_npy
from dalidet.client import Detections
from dalidet.client.metrics.scoring import score
from dalidet.client.metrics.tables import tabulate
from dalidet.client.runs.records import Record
from dalidet.data.classes import Names
from dalidet.data.shards.shard import Shard
from dalidet.data.store import find_shards

_MAX_BYTES = 1 << 27


class Photos:
    """The first `count` samples of packed shards, as files in two folders: as they are, and as 1920x1080 mosaics."""

    def __init__(self, shards: str, scratch: Path, count: int) -> None:
        self.folders = {"coco": scratch / "coco", "1080p": scratch / "1080p"}
        for folder in self.folders.values():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        self._labels = []
        with Shard(find_shards(shards)[0]) as shard:
            self._categories = shard.categories
            for position in range(min(count, len(shard))):
                sample = shard[position]
                (self.folders["coco"] / f"{position:06d}.jpg").write_bytes(sample.image(_MAX_BYTES))
                self._labels.append((sample.notes(), read_npy(sample.labels(_MAX_BYTES))))
        self.paths = sorted(self.folders["coco"].iterdir())
        with ThreadPoolExecutor() as threads:
            list(threads.map(self._write_mosaic, range(min(count, 64))))

    def mean_kilobytes(self) -> dict[str, int]:
        return {
            name: round(np.mean([path.stat().st_size for path in folder.iterdir()]) / 1000)
            for name, folder in self.folders.items()
        }

    def ap(self, detect: Callable[[bytes], Detections], class_names: Names, concurrency: int) -> float | None:
        with ThreadPoolExecutor(concurrency) as threads:
            found = list(threads.map(lambda path: detect(path.read_bytes()), self.paths))
        records = [
            Record((0, position), "", 0, notes, np.asarray(rows, np.float32), detections)
            for position, ((notes, rows), detections) in enumerate(zip(self._labels, found, strict=True))
        ]
        return score(tabulate(records, class_names, self._categories)).accuracy.ap

    def mosaic(self, index: int, width: int, height: int) -> Image.Image:
        """Photos side by side at their own resolution: an enlarged photo would have no detail, and decode too fast."""
        mosaic = Image.new("RGB", (width, height))
        tiles = itertools.islice(itertools.cycle(self.paths), 3 * index, None)
        for top, left in itertools.product(range(0, height, 360), range(0, width, 480)):
            mosaic.paste(Image.open(next(tiles)).convert("RGB"), (left, top))
        return mosaic

    def _write_mosaic(self, index: int) -> None:
        self.mosaic(index, 1920, 1080).save(self.folders["1080p"] / f"{index:06d}.jpg", quality=90)
