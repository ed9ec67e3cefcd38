"""How each engine's detector is written. A module here that defines `BUILDER`, with its row in `ENGINES`, adds one."""

import hashlib
import json
import logging
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc.model_config_pb2 import ModelConfig

from dalidet import programs
from dalidet.builds.card import Card
from dalidet.builds.engines import ENGINES
from dalidet.files import cache_folder, cached
from dalidet.pipelines.models import ModelSource
from dalidet.plugins import definitions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Builder:
    """`save` writes the export, which is cached, and `place` puts it into a repository."""

    save: Callable[[ModelSource, Card, Path], None]
    configure: Callable[[ModelConfig, Card], None] = lambda *_: None  # adds to the config that all engines share
    place: Callable[[Path, Card, Path], object] = lambda export, _, path: shutil.copyfile(export, path)


def builder_of(card: Card) -> Builder:
    builders: dict[str, Builder] = definitions(__name__, "BUILDER")
    return builders[card.engine]


def export_detector(source: ModelSource, card: Card) -> Path:
    """The file that holds the detector. It is exported once for each set of weights and options, into the cache."""
    name = ENGINES[card.engine].model_file
    path = cache_folder() / "exports" / _cache_key(source, card, name) / name
    if not path.exists():
        log.info("Exporting %s; later builds reuse the result", source.name)
        with cached(path.parent) as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the exporters' notes to library authors
            builder_of(card).save(source, card, scratch / name)
    return path


def trial_photos(card: Card) -> NDArray[np.float32]:
    """(2, 3, H, W) pixels of the smallest shape that the detector will get, on which its export is tried."""
    from dalidet.pipelines.models.onnx.photos import photo_pixels

    return photo_pixels(card.preprocessing, card.shapes_hw[0] if card.shapes_hw else card.preprocessing.largest_hw())


def _cache_key(source: ModelSource, card: Card, name: str) -> str:
    # All but the trees that an export does not use, so that no file can leave the key by moving.
    root = Path(__file__).parents[1]
    unused = {path for tree in ("dali", "ensembles") for path in (root / tree).rglob("*.py")}
    code = sorted(set(root.rglob("*.py")) - unused)
    code += sorted(Path(programs.__file__).parent.glob("*.py"))  # with which an export is tried
    facts = [
        name,
        card.model_dump(include={"weights_sha256", "precision", "max_detections", "onnx", "libraries", "shapes_hw"}),
        card.preprocessing.model_dump(include={"resize", "canvas_hw", "hides_padding", "boxes_relative_to"}),
        card.crops_padding,
        (version("torch"), card.device) if ENGINES[card.engine].runs_program else None,
        source.definition,
        [hashlib.sha256(path.read_bytes()).hexdigest() for path in code],
        version("onnxscript"),
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]
