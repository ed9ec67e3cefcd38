"""Ultralytics' files of each task. Their rows are split, so that the rest of the build sees a detector of boxes."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx

from dalidet.builds.card import Card, Skeleton, TaskName
from dalidet.errors import InputError
from dalidet.pipelines.models.onnx.metadata import Metadata
from dalidet.pipelines.models.onnx.session import opset_of
from dalidet.pipelines.models.onnx.tasks import EXTRAS, PROTOTYPES, Chosen, Functions, Outputs
from dalidet.pipelines.models.onnx.tasks.keypoints import keypoint_outputs
from dalidet.pipelines.models.onnx.tasks.masks import mask_outputs
from dalidet.pipelines.models.onnx.tasks.oriented import oriented_outputs, upright_around
from dalidet.pipelines.models.onnx.tasks.symbols import Symbol, SymbolFunctions
from dalidet.pipelines.models.onnx.writer import FLOAT, Writer
from dalidet.tasks.keypoints import COCO_SKELETON

_BOX, _CHOSEN_ROW = 4, 6  # values: the second of a box, a score and a class


@dataclass(frozen=True)
class FileTask:
    name: TaskName = "boxes"
    outputs: tuple[str, ...] = ()  # that `split_rows` has added
    extras: int = 0  # the columns of EXTRAS
    finish: Callable[[Functions, Chosen, Card], Outputs] = lambda *_: {}
    skeleton: Skeleton | None = None


def split_rows(model: onnx.ModelProto, metadata: Metadata, classes: int) -> None:
    """In place. The first output keeps its upright boxes, scores and classes; EXTRAS and PROTOTYPES get the rest."""
    if metadata.task == "boxes":
        return
    outputs, expected = [one.name for one in model.graph.output], 1 + (metadata.task == "masks")
    if len(outputs) != expected:
        raise InputError(f"it has {len(outputs)} outputs, where Ultralytics' export of {metadata.task} has {expected}")
    name, is_chosen = outputs[0], metadata.head == "yolo_end_to_end"
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{name}/whole" if one == name else one for one in names]
    op = Writer(opset_of(model), "task/")
    functions, rows = SymbolFunctions(op), Symbol(op, op("Cast", f"{name}/whole", to=FLOAT))
    rows, width = (rows, _CHOSEN_ROW) if is_chosen else (rows.permute(0, 2, 1), _BOX + classes)
    boxes, extras = rows[..., :width], rows[..., width:]
    if metadata.task == "oriented":
        extras = functions.cat([rows[..., :_BOX], extras], -1)
        upright = upright_around(functions, functions.cat([rows[..., :_BOX], rows[..., -1:]], -1), as_corners=is_chosen)
        boxes = functions.cat([upright, rows[..., _BOX:width]], -1)
    new = [op("Identity", (boxes if is_chosen else boxes.permute(0, 2, 1)).name, name=name)]
    new += [
        op("Identity", extras.name, name=EXTRAS),
        *(op("Cast", one, to=FLOAT, name=PROTOTYPES) for one in outputs[1:]),
    ]
    model.graph.node.extend(op.nodes)
    known = [one for one in model.graph.value_info if one.name != name]
    del model.graph.output[:], model.graph.value_info[:]
    model.graph.value_info.extend(known)
    model.graph.output.extend(onnx.helper.make_tensor_value_info(one, FLOAT, None) for one in new)


def task_of(metadata: Metadata, shapes: Mapping[str, tuple[int, ...]], class_names: Mapping[int, str]) -> FileTask:
    """`shapes` are those of a split file's outputs. Raises `InputError` if they do not fit its task."""
    match metadata.task:
        case "boxes":
            return FileTask()
        case "masks":
            if len(shapes[PROTOTYPES]) != 4:
                raise InputError(f"its second output has shape {list(shapes[PROTOTYPES])}, so it holds no prototypes")
            _, extras, height, width = shapes[PROTOTYPES]
            finish = functools.partial(mask_outputs, lattice_hw=(height, width))
            task = FileTask("masks", (EXTRAS, PROTOTYPES), extras, finish)
        case "keypoints":
            points, values = _points_and_values(metadata)
            finish = functools.partial(keypoint_outputs, values_per_point=values)
            task = FileTask("keypoints", (EXTRAS,), points * values, finish, _skeleton(metadata, points, class_names))
        case "oriented":
            task = FileTask("oriented", (EXTRAS,), _BOX + 1, oriented_outputs)
    if difference := shapes[EXTRAS][-1] - task.extras:
        raise InputError(
            f"its rows have {abs(difference)} {'more' if difference > 0 else 'fewer'} values than a model of "
            f"{task.name} with {len(class_names)} classes has; check the class names"
        )
    return task


def _points_and_values(metadata: Metadata) -> tuple[int, int]:
    match metadata.literal("kpt_shape"):
        case [int(points), 2 | 3 as values] if points > 0:
            return points, values
    raise InputError("its metadata has no kpt_shape of [points, 2 or 3]; export it again with a newer Ultralytics")


def _skeleton(metadata: Metadata, points: int, class_names: Mapping[int, str]) -> Skeleton:
    """Ultralytics names the points of each class, with numbers where the dataset gave no names."""
    by_class = metadata.literal("kpt_names")
    lists = by_class.values() if isinstance(by_class, dict) else ()
    named = {tuple(map(str, one)) for one in lists if isinstance(one, list) and len(one) == points}
    names = named.pop() if len(named) == 1 else ()
    names = () if "".join(names).isdecimal() else names
    is_coco = names == COCO_SKELETON.names if names else [*class_names.values()] == ["person"]
    return COCO_SKELETON if is_coco and points == COCO_SKELETON.points else Skeleton(points=points, names=names)
