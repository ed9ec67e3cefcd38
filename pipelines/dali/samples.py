"""The `prepare_sample` pipeline: the main pipeline's pieces, with one placement for everything in a sample."""

from collections.abc import Mapping

from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode

from dalidet.builds.card import Card
from dalidet.builds.sample_settings import Clip, SampleSettings
from dalidet.pipelines.dali import boxes, pixels
from dalidet.pipelines.dali.augment import augmented_placement
from dalidet.pipelines.dali.geometry import Placement, place

Nodes = Mapping[str, DataNode]


def prepare_sample(card: Card, inputs: Nodes) -> Nodes:
    settings = card.sample
    assert settings
    if settings.augment:
        placement = augmented_placement(inputs["SIZE"], inputs["SEED"], settings.augment, card.preprocessing)
    else:
        placement = place(inputs["SIZE"], card.preprocessing)
    outputs = {"GEOMETRY": placement.geometry(), "REGION": placement.region()}
    outputs |= (
        _clip(card, settings.clip, inputs, placement) if settings.clip else _images(card, settings, inputs, placement)
    )
    if settings.boxes:
        outputs |= _targets(card, settings, inputs, outputs)
    if settings.mask:
        outputs["MASK"] = pixels.place_mask(inputs["MASK_IDS"], placement, card.preprocessing, settings.mask_padding)
    if settings.image_classes:
        outputs["MULTI_HOT"] = _multi_hot(inputs["IMAGE_LIST"], settings.image_classes, axis=0)
    return outputs


def _images(card: Card, settings: SampleSettings, inputs: Nodes, placement: Placement) -> Nodes:
    placed = {
        name.replace("IMAGE", "PIXELS", 1): pixels.onto_canvas(
            pixels.decode(inputs[f"ADMITTED_{name}"], card), placement, card
        )
        for name in settings.image_inputs()
    }
    return {"PIXELS": fn.cat(*placed.values(), axis=0)} if settings.join else placed


def _clip(card: Card, clip: Clip, inputs: Nodes, placement: Placement) -> Nodes:
    """A short clip repeats its last frame. The decoder would take all rows for one file, so each has its own."""
    files, count = inputs["ADMITTED_FRAMES"], inputs["ADMITTED_COUNT"]
    decoded = (pixels.decode(files[math.min(count[0] - 1, index)], card) for index in range(clip.max_frames))
    frames = [pixels.onto_canvas(image, placement, card, clip.layout.replace("F", "")) for image in decoded]
    along = {"axis": clip.layout.index("F"), "axis_name": "F"}
    outputs = {"CLIP": fn.stack(*frames, **along), "FRAME_COUNT": count}
    if step := clip.slow_every:
        # Not a slice of CLIP: on the CPU, DALI returns wrong values for a strided slice of a large tensor.
        outputs["SLOW_CLIP"] = fn.stack(*frames[::step], **along)
        outputs["SLOW_FRAME_COUNT"] = (count + (step - 1)) // step
    return outputs


def _targets(card: Card, settings: SampleSettings, inputs: Nodes, placed: Nodes) -> Nodes:
    """The work is done on the sample's own rows and its one row of padding, and only then padded to M."""
    max_boxes = card.limits.max_boxes
    rows = fn.decoders.numpy(inputs["LABELS_FILE"], dtype=types.FLOAT)
    corners = boxes.onto_canvas(boxes.to_pixel_corners(rows, inputs["SIZE"], card.label_format), placed["GEOMETRY"])
    lists = inputs.get("BOX_LISTS")
    if settings.augment:
        corners, visible = boxes.cut_to_region(corners, placed["REGION"])
        gather = boxes.row_gatherer(visible & (rows[:, 4] >= 0), max_boxes + 1)
        rows = gather(fn.cat(corners, rows[:, 4:], axis=1))
        corners, lists = rows[:, :4], None if lists is None else gather(lists)
    targets, count = boxes.targets_and_count(corners, rows)
    outputs = {"CANVAS_TARGETS": boxes.pad_rows(targets, max_boxes, boxes.PADDING), "TARGET_COUNT": count}
    if settings.box_classes:
        outputs["BOX_MULTI_HOT"] = boxes.pad_rows(_multi_hot(lists, settings.box_classes, axis=1), max_boxes, 0)
    return outputs


def _multi_hot(ids: DataNode, classes: int, *, axis: int) -> DataNode:
    """An id of -1 gives a row of zeros."""
    return fn.reductions.max(fn.one_hot(fn.cast(ids, dtype=types.INT32), num_classes=classes), axes=[axis])
