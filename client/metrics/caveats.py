"""Why an AP may be low for a reason other than the model."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from dalidet.builds.card import Card
from dalidet.client.full_answers import is_cut_off
from dalidet.client.metrics.measures import BOXES
from dalidet.client.metrics.operating import MIN_OBJECTS, Operating
from dalidet.client.metrics.scoring import Accuracy, FullAccuracy, Scores, class_blind_ap50, most_of_one_class
from dalidet.client.metrics.tables import Tables
from dalidet.client.runs.finished import Naming
from dalidet.client.runs.records import Record
from dalidet.data.shards.shapes import called
from dalidet.thresholds import CONFIDENT, Thresholds

_NOTABLE = 0.005  # of AP: half a point
_ADVICE = {
    "model": "if the labels are numbered differently, name their numbering with --classes",
    "shards": "classes are matched by name, so compare the data's names with the model's",
    "option": "compare the numbering that was given with the labels, and its names with the model's",
}


def listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def class_warnings(tables: Tables, scores: Scores, naming: Naming) -> list[str]:
    lacking, advice = [entry for entry in scores.per_class if entry.id not in tables.matched], _ADVICE[naming]
    if lacking:
        names = listed([entry.name for entry in lacking])
        objects = sum(entry.objects for entry in lacking)
        problem = f"the model lacks {len(lacking)} of the data's classes ({names})"
        return [f"{problem}, so {objects} objects count as missed; {advice}"]
    ap50 = scores.accuracy.ap50
    if ap50 is None:
        held = "objects" if tables.measure is BOXES else called([tables.measure.task])
        return [f"the labels hold no {held}, so there is no AP"] if tables.images else []
    if ap50 < 0.1 and (blind := class_blind_ap50(tables)) > 3 * ap50 + 0.1:
        return [
            f"the boxes fit the labels (AP50 {100 * blind:.0f} with classes ignored) but the classes do not; {advice}"
        ]
    return []


def shape_warnings(tables: Tables, records: Sequence[Record]) -> list[str]:
    """What could not be scored by the model's own task, or only in part."""
    task = tables.task
    if tables.unscored:
        figures = "so the figures are those of its boxes"
        return [f"the model's {called([task.task])} are not scored, {figures}: {tables.unscored}"]
    warnings = []
    if task.task == "masks" and (bare := [one.name for one in records for _ in range(_boxes_alone(one))]):
        warnings.append(
            f"{len(bare)} of the {len(tables.truth)} labels have a box and no mask, first in {bare[0]}; "
            "each is scored as its rectangle, which lowers the mask AP"
        )
    if tables.limit < BOXES.limit and (most := most_of_one_class(tables.truth[tables.objects])) > tables.limit:
        warnings.append(
            f"COCO's AP of {called([task.task])} scores only the best {tables.limit} detections of a class in an "
            f"image, and one has {most} such objects, so no model can reach 100"
        )
    return warnings


def _boxes_alone(record: Record) -> int:
    return int(record.notes["shapes"]["shapes"].count(None)) if "shapes" in record.notes else 0


def twin_warnings(tables: Tables) -> list[str]:
    def have_objects(numbers: Sequence[int]) -> str:
        named = " and ".join(f"{number} ({tables.categories[number]})" for number in sorted(numbers))
        return f"the data's categories {named} share a name and each holds objects"

    merged = defaultdict(list)
    for twin, kept in tables.matching.merged.items():
        merged[kept].append(twin)
    return [
        f"{have_objects([kept, *twins])}; the model cannot tell them apart, so they are scored as one, under id {kept}"
        for kept, twins in merged.items()
    ] + [
        f"{have_objects(twins)}; the model has them under the same ids, so they are scored apart"
        for twins in tables.matching.apart
    ]


def repeat_warnings(tables: Tables, records: Sequence[Record]) -> list[str]:
    truth = tables.truth[~tables.truth.crowd]
    rows = np.column_stack([truth.boxes_xywh, truth.categories, truth.images])
    rows = rows[np.lexsort(rows.T)]
    images = rows[1:, -1][(rows[1:] == rows[:-1]).all(axis=1)].astype(int)
    if not len(images):
        return []
    first = records[images[0]].key
    return [
        f"{len(images)} of the {len(rows)} label rows repeat another of their image, first in sample {first}; "
        "each is scored as an object of its own, which caps the AP, so remove the repeats"
    ]


def limit_warnings(tables: Tables, usual: Accuracy, full: FullAccuracy | None, max_detections: int) -> list[str]:
    """Where the build's limit on detections, or that of the rules, costs AP."""
    truth, warnings = tables.truth[~tables.truth.crowd], []
    counts = np.bincount(truth.images, minlength=1)
    if beyond := int((counts > max_detections).sum()):
        warnings.append(
            f"the build gives at most {max_detections} detections an image, and {beyond} of the images hold more "
            f"objects, up to {counts.max()}, so the rest count as missed; build with a higher --max-detections"
        )
    if tables.measure.limit > BOXES.limit and not tables.federation:  # the model's own AP counts every detection
        return warnings
    name, tables = "AP" if tables.measure is BOXES else "the boxes' AP", tables.by_boxes()
    if tables.federation:
        crowded, cap = counts.max(), f"LVIS's AP scores only the best {tables.limit} detections of an image"
    else:
        crowded = most_of_one_class(truth)
        cap = f"COCO's AP scores only the best {tables.limit} detections of a class in an image"
    if crowded > tables.limit:
        cap += f", and one has {crowded} such objects"
    if full and full.ap is not None and usual.ap is not None and abs(full.ap - usual.ap) >= _NOTABLE:
        figures = f"{name} is {100 * usual.ap:.2f}, and {100 * full.ap:.2f} at the build's max_detections"
        warnings.append(f"{cap}: {figures} of {max_detections}")
    elif crowded > tables.limit:
        warnings.append(f"{cap}, so no model can reach 100")
    return warnings


def full_warnings(records: Sequence[Record], card: Card, min_score: float) -> list[str]:
    """Below the model's own limit, any full answer can cost AP. At it, only one whose last box would be shown."""
    limit, own = card.max_detections, card.own_max_detections
    if own is None:
        return []
    min_score = min(min_score, CONFIDENT)
    least = Thresholds(0.0 if limit < own else min_score)
    full = sum(is_cut_off(record.detections, card, least) for record in records)
    if not full:
        return []
    answers = f"{full} of the {len(records)} answers are full, with the build's {limit} detections"
    if limit < own:
        return [f"{answers}, where the model itself keeps {own}; that can cost AP, so build without --max-detections"]
    missing = f"the last still scores {min_score:.2g} or more, so objects may be missing"
    return [f"{answers}, and {missing}; build with a higher --max-detections"]


def target_warnings(thresholds: Operating) -> list[str]:
    goal = thresholds.goal
    if goal.share is None:
        return []
    overall = thresholds.overall
    if not overall.target:
        return [f"no threshold reaches {goal}, so no thresholds.json is written"]
    if not overall.safe:
        return [
            f"with only {overall.objects:,} labelled objects, no threshold can guarantee {goal}, so no "
            "thresholds.json is written; label more, or lower the target"
        ]
    unsure = [one.name for one in thresholds.per_class if one.objects >= MIN_OBJECTS and not one.is_safe(goal)]
    if not unsure:
        return []
    return [
        f"thresholds.json meets {goal} overall, but cannot guarantee it in {len(unsure)} of the classes "
        f"({listed(unsure)}); label more of their objects, or lower the target"
    ]
