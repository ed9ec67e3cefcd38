"""The compiled engine's pipeline from a piece of video to the detector's input, some frames at each run."""

from collections.abc import Sequence

from nvidia.dali import fn, types
from nvidia.dali.data_node import DataNode

from dalidet.builds.card import Card
from dalidet.data.video.packets import FRAMES_PER_RUN
from dalidet.pipelines.dali import pixels
from dalidet.pipelines.dali.geometry import Placement, constant
from dalidet.pipelines.dali.graphs import DaliGraph
from dalidet.pipelines.ensembles.tensors import Tensor, named


def video_graph(card: Card) -> DaliGraph:
    """VIDEO is fed once, and the other inputs at each run. `AdmittedPiece` in server/link.py describes them."""
    own = card.model_copy(update={"pixel_precision": None})
    [size, image] = named(own, "SIZE", "PIXELS")

    def define(
        _: Card, upright_hw: DataNode, resized_hw: DataNode, warp: DataNode, colours: DataNode
    ) -> Sequence[DataNode]:
        on_gpu = {"device": "mixed", "affine": False} if card.device == "gpu" else {}
        stored = fn.experimental.inputs.video(
            name="VIDEO", sequence_length=FRAMES_PER_RUN, last_sequence_policy="pad", **on_gpu
        )
        colours = colours[::-1] if card.preprocessing.channels == "bgr" else colours
        upright = fn.warp_affine(stored, matrix=warp, size=upright_hw, interp_type=types.INTERP_NN)
        true = fn.coord_transform(upright, MT=colours, dtype=types.UINT8)
        size_hw = fn.cast(resized_hw, dtype=types.FLOAT)
        placement = Placement(size_hw, size_hw, constant([0, 0]))  # without a crop, only the new size is read
        return pixels.onto_canvas(true, placement, own, "FHWC"), fn.reductions.max(stored, axes=[1, 2, 3])

    inputs = [Tensor("UPRIGHT_SIZE", "FP32", (2,)), size, Tensor("WARP", "FP32", (2, 3))]
    frames = Tensor("PIXELS", image.dtype, (FRAMES_PER_RUN, *image.dims[1:], 3))
    outputs = [frames, Tensor("BRIGHTEST", "UINT8", (FRAMES_PER_RUN,))]
    return DaliGraph(define, [*inputs, Tensor("COLOURS", "FP32", (3, 4))], outputs, handles_pixels=True)
