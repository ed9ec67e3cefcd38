"""Runs each sample through the reference, and collects where the server departs from it."""

import dataclasses
import io
from collections import Counter
from statistics import fmean

import numpy as np
from PIL import Image

from dalidet.builds.card import Card
from dalidet.client.detector import Detector
from dalidet.client.metrics.verdicts.twins import Pair
from dalidet.client.metrics.verdicts.verdict import PixelDifference, StageFault
from dalidet.client.replaying.plan import NO_LABELS
from dalidet.client.report.pairs import ShownAnswer
from dalidet.client.runs.records import Fault, Job, Place, Record
from dalidet.client.verification.detection_stages import check_detections, clipped
from dalidet.client.verification.differences import Differences
from dalidet.client.verification.pixel_stages import Finding, PixelCheck, framed_by_server, probe_image
from dalidet.client.verification.references.reference import Framed, Reference, decode
from dalidet.client.verification.shape_stages import check_shapes
from dalidet.data.classes import Names, category_by_class
from dalidet.detections import Detections
from dalidet.errors import InputError
from dalidet.tasks import TASKS

_PIXEL_STAGES = ("decoding", "resize", "normalisation")
STAGES = (*_PIXEL_STAGES, "batching", "network", "box_mapping", "classes", *TASKS)

_PROBE = "a generated test picture"
_TRACED = 8  # samples whose served pixels also go through the reference, which doubles their cost


class Comparison:
    def __init__(self, detector: Detector, card: Card, reference: Reference) -> None:
        self.reference_records: list[Record] = []
        self.pairs: dict[Place, Pair] = {}  # of the samples that both sides answered
        self.other_sizes = False  # the recipe's canvas is not the reference's
        self.warnings: list[str] = []
        self.differences = Differences()
        self._detector, self._card, self._reference = detector, card, reference
        self._check_pixels = PixelCheck(reference)
        self._classes = dict.fromkeys(card.class_names, -1) | category_by_class(card.class_names, reference.class_names)
        self._findings: list[tuple[str, Finding]] = []
        self._traced: list[Pair] = []
        self._changing: StageFault | None = None

    def probe(self) -> None:
        image, file = probe_image(self._card.preprocessing.largest_hw()), io.BytesIO()
        image.save(file, "BMP")
        try:
            self._compare_pixels(_PROBE, file.getvalue(), image, self._reference.prepare(image))
        except InputError as error:
            self.warnings.append(f"the server refused a large test picture, so only your images were checked: {error}")
        self._check_pixels.differences.clear()  # the figures are those of the user's images

    def add(self, job: Job, record: Record) -> tuple[int, int] | None:
        """Returns the image's height and width, if it could be read."""
        expected = record.detections
        if prepared := self._prepare(job, record):
            image, own = prepared
            expected = self._reference.detect(own)
            if record.error is None:
                self._compare(job, record, image, own, expected)
            elif record.error.fault is Fault.NOT_FINITE:
                self._compare_pixels(job.key, job.files["IMAGE"], image, own)
                self._findings.append((job.key, Finding("network", record.error.message)))
        self.reference_records.append(dataclasses.replace(record, detections=expected))
        return prepared[1].original_hw if prepared else None

    def note_changing_answers(self, fault: StageFault) -> None:
        """The detections were compared as they came under load, so they then say nothing about the later stages."""
        self._changing = fault

    def pixel_difference(self) -> PixelDifference | None:
        if not (each := self._check_pixels.differences):
            return None
        return PixelDifference(fmean(one.mean for one in each), max(one.largest for one in each))

    def findings(self) -> list[StageFault]:
        """One for each stage at fault, in the order of the stages: what spoils the pixels also spoils what follows."""
        found = list(self._findings)
        if doubt := self._reference.misreading:  # which both sides share, so that they agree
            found.append(
                ("two test photos", Finding("box_mapping", "the boxes make no sense as the recipe reads them", doubt))
            )
        if late := check_detections(self._traced, self._card.precision):
            found.append((f"the first {len(self._traced)} samples", late))
        # On another canvas, only the traced samples give the two sides the same pixels.
        alike = self._traced if self.other_sizes else list(self.pairs.values())
        if all(one.stage == "box_mapping" for _, one in found) and (apart := check_shapes(alike, self._card)):
            found.append((f"{len(alike)} samples", apart))
        counts = Counter(finding.stage for _, finding in found)
        first = {
            one.stage: StageFault(one.stage, one.message, key, counts[one.stage], one.evidence)
            for key, one in reversed(found)
        }
        faults = [first[stage] for stage in STAGES if stage in first]
        return [*(one for one in faults if one.stage in _PIXEL_STAGES), self._changing] if self._changing else faults

    def _prepare(self, job: Job, record: Record) -> tuple[Image.Image, Framed] | None:
        """The picture and the reference's input. None for a file that the server refused, which may be huge."""
        if job.problem or (record.error and record.error.fault is Fault.SAMPLE):
            return None
        try:
            image = decode(job.files["IMAGE"])
            return image, self._reference.prepare(image)
        except Exception as error:  # Pillow and PyTorch raise many types, on bad bytes and on slivers
            self.warnings.append(f"the reference cannot read {job.key}, so it is not compared: {error}")
            return None

    def _compare(self, job: Job, record: Record, image: Image.Image, own: Framed, expected: Detections) -> None:
        classes = np.array([self._classes.get(number, number) for number in record.detections.class_ids.tolist()])
        served = dataclasses.replace(record.detections, class_ids=classes.astype(np.int32))
        first = _answer("Served", clipped(served, own.original_hw), record.detections, self._card.class_names)
        second = _answer("Reference", clipped(expected, own.original_hw), expected, self._reference.class_names)
        self.pairs[record.place] = Pair(first.found, second.found, own.original_hw)
        self.differences.note_boxes(record, first, second)
        framed = self._compare_pixels(job.key, job.files["IMAGE"], image, own)
        if framed and len(self._traced) < _TRACED and self._reference.takes(framed):
            self._traced.append(Pair(served, self._reference.detect(framed), own.original_hw))

    def _compare_pixels(self, key: str, file: bytes, image: Image.Image, own: Framed) -> Framed | None:
        """The server's input to its detector, if nothing is wrong with it."""
        framed = framed_by_server(self._detector.preprocess(file, NO_LABELS))
        seen = self._as_seen(framed)
        self.other_sizes |= (seen.content_hw, seen.pixels.shape) != (own.content_hw, own.pixels.shape)
        if finding := self._check_pixels(image, framed, own):
            if all(name == _PROBE for name, earlier in self._findings if earlier.stage == finding.stage):
                self.differences.note_pixels(finding.stage, key, *self._check_pixels.side_by_side(image, framed, own))
            self._findings.append((key, finding))
        return None if finding else seen

    def _as_seen(self, framed: Framed) -> Framed:
        """Without the padding that the network does not see."""
        if self._card.preprocessing.hides_padding:
            height, width = framed.content_hw
        elif self._card.shapes_hw:
            height, width = self._card.shape_for(framed.original_hw)
        else:
            return framed
        (top, left), (x, y) = self._card.corner_of((height, width)), framed.offset_xy
        pixels = framed.pixels[:, top : top + height, left : left + width]
        return dataclasses.replace(framed, pixels=pixels, offset_xy=(x - left, y - top))


def _answer(title: str, found: Detections, as_given: Detections, names: Names) -> ShownAnswer:
    return ShownAnswer(title, found, [names.get(number, str(number)) for number in as_given.class_ids.tolist()])
