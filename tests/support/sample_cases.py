"""Recipes with a `[sample]` table, members for them, and what NumPy and Pillow make of those."""

import io

import numpy as np
from PIL import Image

from dalidet.machine import gpu_count
from tests.support import references
from tests.support.models.onnx_models import CANVAS_HW
from tests.support.samples import boxes, encode, npy, picture

CAMERAS = ["RGB", "SWIR", "LWIR"]
LISTS = {"image_classes": 300, "box_classes": 400}
SAMPLES = {
    "cameras": {"cameras": CAMERAS, "mask": True, **LISTS},
    "clip": {"clip": {"max_frames": 5, "slow_every": 2}},
    "joined": {"cameras": CAMERAS, "join": True, "mask": True, **LISTS, "augment": {"crop": 0.4, "flip": 0.5}},
    "augmented_clip": {
        "clip": {"max_frames": 3, "layout": "CFHW", "slow_every": 2},
        "mask": True,
        "mask_padding": -1,
        "augment": {"crop": 0.7, "flip": 0.5, "zoom_out": 3},
    },
}


def members_for(name, count, size_hw=(83, 101), seed=0):
    """A sample with `count` boxes, normalised, and every member that the recipe `name` reads."""
    random, settings = np.random.default_rng(seed), SAMPLES[name]
    height, width = size_hw
    members = {"label.npy": npy(boxes(count, height, width, seed) / [width, height, width, height, 1])}
    if "clip" in settings:
        kinds = ["JPEG", "WEBP", "PNG"]
        for index in reversed(range(1 + seed % settings["clip"]["max_frames"])):
            kind = kinds[index % 3]
            members[f"{8 + index}.{kind.lower()}"] = encode(picture(height, width, seed + index), kind, subsampling=0)
    else:
        sizes = [size_hw, size_hw, (height // 2, width // 2)]  # a thermal camera has fewer pixels
        for index, (camera, size) in enumerate(zip(CAMERAS, sizes, strict=True)):
            members[f"{camera}.webp"] = encode(picture(*size, seed + index), "WEBP", lossless=True)
    if settings.get("mask"):
        ids = random.integers(0, 250, (6, 7)).repeat(height, 0)[::6].repeat(width, 1)[:, ::7]
        mask = Image.fromarray((ids * 200).astype(np.uint16)) if seed % 2 else Image.fromarray(ids.astype(np.uint8))
        if not seed % 2:
            mask.putpalette(random.bytes(768))
        members["mask.png"] = encode(mask)
    if "image_classes" in settings:
        members["classes.npy"] = npy([299, 3, 256, 3][: seed % 5], np.int64)
        members["box_classes.npy"] = npy(random.integers(-1, 400, (count, seed % 3)), np.int16)
    return members


def assert_sample(outputs, name, members):
    """The placement is read from the answer, checked against the recipe, and then applied to every member."""
    settings = SAMPLES[name]
    pictures = [key for key in members if not key.endswith(("npy", "mask.png"))]
    images = [references.upright(members[key]) for key in pictures[:: -1 if "clip" in settings else 1]]
    window, region, flipped = placement_of(outputs, images[0], settings.get("augment"))
    x1, y1, x2, y2 = region

    def placed(image):
        box = np.multiply(window, np.tile(np.divide(image.size, images[0].size), 2))
        canvas = np.full((*CANVAS_HW, 3), 114.0)
        canvas[y1:y2, x1:x2] = references.resize(image, (x2 - x1, y2 - y1), tuple(box))[:, :: -1 if flipped else 1]
        return canvas.transpose(2, 0, 1) / 255

    slack = 2 if gpu_count() and "8.jpeg" in members else 1  # the GPU's JPEG decoder rounds unlike Pillow's
    for key, expected in expected_pixels(settings, [placed(image) for image in images]).items():
        assert outputs[key].shape == np.shape(expected), key
        apart = 255 * np.abs(outputs[key] - expected)
        assert (apart.mean() < 0.5 * slack, apart.max() < 4 * slack) == (True, True), (key, apart.mean(), apart.max())
    if settings.get("mask"):
        assert_mask(outputs["MASK"], members["mask.png"], window, region, flipped, settings.get("mask_padding", 255))
    assert_labels(outputs, members, images[0], window, region, flipped)


def placement_of(outputs, image, augment):
    height, width, *scale_xy, offset_x, offset_y = outputs["GEOMETRY"].tolist()
    region = outputs["REGION"].astype(int)
    exact = np.sort((region.reshape(2, 2) - [offset_x, offset_y]) / scale_xy, axis=0).ravel()
    window, size_wh = exact.round().astype(int), region[2:] - region[:2]
    np.testing.assert_allclose(exact, window, atol=1e-3)
    assert (width, height) == image.size
    assert (window[:2] >= 0).all() and (window[2:] <= image.size).all()
    assert ((window[2:] - window[:2]) / image.size >= (augment or {}).get("crop", 1)).all()
    fitted = references.letterbox_size(image.crop(tuple(window)), CANVAS_HW)
    if (augment or {}).get("zoom_out"):
        assert (np.divide(fitted, augment["zoom_out"]) <= size_wh).all() and (size_wh <= fitted).all()
    else:
        assert (tuple(size_wh), *region[:2]) == (fitted, *(CANVAS_HW[::-1] - size_wh) // 2)
    assert augment or scale_xy[0] > 0
    return window, region, scale_xy[0] < 0


def expected_pixels(settings, placed):
    if clip := settings.get("clip"):
        frames = np.stack(placed + placed[-1:] * (clip["max_frames"] - len(placed)))
        axes = (1, 0, 2, 3) if clip.get("layout") == "CFHW" else (0, 2, 3, 1)
        counts = {"FRAME_COUNT": [len(placed)], "SLOW_FRAME_COUNT": [len(placed[::2])]}
        return {"CLIP": frames.transpose(axes), "SLOW_CLIP": frames[::2].transpose(axes), **counts}
    if settings.get("join"):
        return {"PIXELS": np.concatenate(placed)}
    return {f"PIXELS_{camera}": pixels for camera, pixels in zip(CAMERAS, placed, strict=True)}


def assert_mask(found, file, window, region, flipped, padding):
    """Each pixel has the id under its centre; a centre that lies on an edge may take either side."""
    ids, right = np.asarray(Image.open(io.BytesIO(file))), np.zeros(CANVAS_HW, bool)
    x1, y1, x2, y2 = region
    xs, ys = (
        start + (np.arange(size) + 0.5) * (end - start) / size
        for start, end, size in zip(window[:2], window[2:], region[2:] - region[:2], strict=True)
    )
    for nudge_x, nudge_y in [(-1e-3, -1e-3), (-1e-3, 1e-3), (1e-3, -1e-3), (1e-3, 1e-3)]:
        expected = np.full(CANVAS_HW, padding)
        expected[y1:y2, x1:x2] = ids[np.ix_((ys + nudge_y).astype(int), (xs + nudge_x).astype(int))][
            :, :: 1 - 2 * flipped
        ]
        right |= found == expected
    assert right.all()


def assert_labels(outputs, members, image, window, region, flipped):
    rows = np.load(io.BytesIO(members["label.npy"]))
    inside = ((rows[:, :4] * (image.size * 2) - np.tile(window[:2], 2)) / np.tile(window[2:] - window[:2], 2)).clip(
        0, 1
    )
    if flipped:
        inside[:, [0, 2]] = 1 - inside[:, [2, 0]]
    kept = (inside[:, 2:] > inside[:, :2]).all(axis=1)
    corners = inside * np.tile(region[2:] - region[:2], 2) + np.tile(region[:2], 2)
    expected = np.full((300, 5), -1.0)
    expected[: kept.sum()] = np.column_stack([corners, rows[:, 4]])[kept]
    assert outputs["TARGET_COUNT"].tolist() == [kept.sum()]
    np.testing.assert_allclose(outputs["CANVAS_TARGETS"], expected, atol=2e-3)
    if "classes.npy" in members:
        ids, lists = (np.load(io.BytesIO(members[key])) for key in ("classes.npy", "box_classes.npy"))
        np.testing.assert_array_equal(outputs["MULTI_HOT"], np.isin(np.arange(300), ids))
        hot = np.zeros((300, 400))
        hot[: kept.sum()] = (lists[kept, :, None] == np.arange(400)).any(axis=1)
        np.testing.assert_array_equal(outputs["BOX_MULTI_HOT"], hot)
