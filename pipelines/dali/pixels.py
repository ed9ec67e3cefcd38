"""DALI pieces that turn an image file into the detector's input."""

import warnings

from nvidia.dali import fn, math, types
from nvidia.dali.data_node import DataNode

from dalidet.builds.card import DTYPES, Card, Preprocessing
from dalidet.pipelines.dali.geometry import Placement, constant, select

_INTERPOLATIONS = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}


def decode(encoded: DataNode, card: Card) -> DataNode:
    """File bytes to an upright HWC image."""
    # Left to its default, DALI splits a batch between two decoders that round differently, and an answer would
    # depend on its place in the batch.
    on_gpu = {"device": "mixed", "hw_decoder_load": 1.0, "affine": False, "jpeg_fancy_upsampling": True}
    # Under this deprecated name alone, DALI 2.1 (in NVIDIA's image) and 2.4 both apply the EXIF orientation.
    with warnings.catch_warnings(record=True):
        return fn.experimental.decoders.image(
            encoded,
            output_type=types.BGR if card.preprocessing.channels == "bgr" else types.RGB,
            adjust_orientation=True,
            **(on_gpu if card.device == "gpu" else {}),
        )


def onto_canvas(image: DataNode, placement: Placement, card: Card, layout: str = "CHW") -> DataNode:
    """An HWC image: resized, normalised and padded to the canvas."""
    settings = card.preprocessing
    interpolation = _INTERPOLATIONS[settings.interpolation]
    if card.device == "cpu" and not placement.window_yx and "F" not in layout:
        # On a CPU, DALI's filters take 5 ms even over an image that keeps its size. This gives the same pixels.
        change = fn.reductions.max(math.abs(image.shape(dtype=types.FLOAT)[:2] - placement.resized_hw))
        interpolation = fn.cast(select(change == 0, int(types.INTERP_NN), int(interpolation)), dtype=types.INTERP_TYPE)
    resize = _resize_in_two_passes if settings.hides_padding and not placement.window_yx else _resize
    return fn.crop_mirror_normalize(
        resize(image, placement, interpolation, antialias=settings.antialias),
        mean=[255 * value for value in settings.mean],
        std=[255 * value for value in settings.std],
        dtype=types.to_dali_type(DTYPES[card.pixel_type]),
        output_layout=layout,
        **_padding(placement, settings),
    )


def place_mask(ids: DataNode, placement: Placement, settings: Preprocessing, padding: int) -> DataNode:
    """(H, W, 1) ids to (H, W) on the canvas. Each pixel takes the id under its centre."""
    resized = _resize(fn.reinterpret(ids, layout="HWC"), placement, types.INTERP_NN, antialias=False)
    return fn.slice(
        fn.cast(resized[:, :, 0], dtype=types.INT32),
        start=fn.cast(-placement.offset_xy[::-1], dtype=types.INT32),
        shape=settings.canvas_hw,
        axes=[0, 1],
        out_of_bounds_policy="pad",
        fill_values=padding,
    )


def _resize(image: DataNode, placement: Placement, interpolation: int | DataNode, *, antialias: bool) -> DataNode:
    window = {}
    if placement.window_yx:  # relative, so that cameras of different resolutions are cropped alike
        start, end = (corner / placement.original_hw for corner in placement.window_yx)
        window = {"roi_start": start, "roi_end": end, "roi_relative": True}
    return fn.resize(image, size=placement.resized_hw, interp_type=interpolation, antialias=antialias, **window)


def _resize_in_two_passes(
    image: DataNode, placement: Placement, interpolation: int | DataNode, *, antialias: bool
) -> DataNode:
    """Rounds after the width and again after the height, as Pillow and torchvision do.

    With one rounding, a seventh of the values are a level away from theirs, which is enough to move DETR's boxes.
    """
    options = {"mode": "stretch", "interp_type": interpolation, "antialias": antialias}  # the other side stays
    return fn.resize(
        fn.resize(image, resize_x=placement.resized_hw[1], **options), resize_y=placement.resized_hw[0], **options
    )


def _padding(placement: Placement, settings: Preprocessing) -> dict[str, object]:
    if placement.window_yx:
        share_yx = placement.offset_xy[::-1] / math.max(constant(settings.canvas_hw) - placement.resized_hw, 1.0)
        position = {"crop_pos_x": share_yx[1], "crop_pos_y": share_yx[0], "rounding": "round"}
    elif settings.resize == "letterbox":
        share = 0.5 if settings.centred else 0.0  # an odd line of padding goes below and to the right
        position = {"crop_pos_x": share, "crop_pos_y": share, "rounding": "truncate"}
    else:
        return {}
    fill = {"out_of_bounds_policy": "pad", "fill_values": _normalised_padding(settings)}
    return {"crop": settings.canvas_hw, **position, **fill}


def _normalised_padding(settings: Preprocessing) -> list[float]:
    if settings.pad_level is None:
        return [0.0] * 3
    return [(settings.pad_level / 255 - mean) / std for mean, std in zip(settings.mean, settings.std, strict=True)]
