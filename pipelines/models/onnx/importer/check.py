"""Compares an imported graph with ONNX Runtime: every candidate before any is chosen, and then the chosen ones."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dalidet.builds.card import Precision
from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.heads import Array, Candidates
from dalidet.pipelines.models.onnx.importer.analysis import Graph
from dalidet.pipelines.models.onnx.importer.imported import Imported
from dalidet.pipelines.models.onnx.session import open_session

_CHOICES = ("TopK", "ArgMax")
_BEST = 300  # of each photo's candidates, which are also compared as detections


class _Tolerance(NamedTuple):
    spread: float  # of a whole tensor: the root mean square of its errors, as a share of that of its values
    score: float
    edge: float  # as a share of the canvas's long side
    share: float  # of the best candidates that must agree, since near ties may fall either way in a top-k


_TOLERANCES = {"fp32": _Tolerance(5e-4, 1e-3, 5e-4, 0.9), "fp16": _Tolerance(0.03, 0.03, 0.01, 0.75)}


class Check:
    """`graph` is that of `model`, whose first outputs are boxes, scores and classes. `photos` are (n, 3, H, W)."""

    def __init__(self, model: onnx.ModelProto, graph: Graph, photos: Array, batch: int) -> None:
        self._graph = dataclasses.replace(graph, outputs=[*graph.outputs[:3], *_before_choices(graph)])
        self._photos = photos
        self._is_half = any(weight.data_type == weight.FLOAT16 for weight in model.graph.initializer)
        opened = onnx.ModelProto()
        opened.CopyFrom(model)
        inner = [name for name in self._graph.outputs if name not in graph.outputs]
        opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        session = open_session(opened)
        runs = [session.run(self._graph.outputs, {graph.input: np.stack([photo] * batch)}) for photo in photos]
        self._expected = [[values.reshape(batch, -1)[0] for values in run] for run in runs]

    def require_agreement(self, precision: Precision) -> None:
        """Raises `NoProgram` unless the photos, in one batch, give what ONNX Runtime gives for each alone."""
        try:
            with torch.no_grad(), _SumsInFp32():
                outputs = Imported(self._graph, precision)(torch.from_numpy(self._photos))
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise NoProgram(f"it does not run in PyTorch ({str(error).splitlines()[0]})") from None
        tolerance = _TOLERANCES["fp16" if self._is_half else precision]
        for index, expected in enumerate(self._expected):
            found = [values.reshape(len(self._photos), -1)[index].float().numpy() for values in outputs]
            share = _share_matched(_candidates(found), _candidates(expected), tolerance, max(self._photos.shape[2:]))
            if share < tolerance.share:
                raise NoProgram(f"in {precision}, PyTorch gives only {share:.0%} of ONNX Runtime's best boxes")
            spread = max(map(_spread, found[3:], expected[3:]))
            if spread > tolerance.spread:
                raise NoProgram(f"in {precision}, PyTorch's candidates differ from ONNX Runtime's by {spread:.2%}")


class _SumsInFp32(TorchFunctionMode):
    """fp16 layers add up in fp32 and round once, as on a GPU. Most CPUs would take minutes over them otherwise."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("conv2d", "conv_transpose2d", "linear", "matmul"):
            widened = (one.float() if isinstance(one, Tensor) else one for one in args)
            return function(*widened, **kwargs or {}).to(args[0].dtype)
        return function(*args, **kwargs or {})


def _before_choices(graph: Graph) -> list[str]:
    """The last tensors that hold every candidate in its own place: no top-k or choice of class has touched them."""
    chosen: set[str] = set()
    read = set(graph.outputs[:3])
    for node in graph.nodes:
        if node.operator in _CHOICES or chosen.intersection(node.inputs):
            chosen.update(node.outputs)
            read.update(node.inputs)
    return sorted(read.intersection(graph.shapes) - chosen)


def _spread(found: Array, expected: Array) -> float:
    """A share of the values themselves, so that it shows a fault however low the candidates score."""
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(found)):
        return np.inf
    values = expected[finite].astype(np.float64)
    return float(np.linalg.norm(found[finite] - values) / max(float(np.linalg.norm(values)), 1e-12))


def _candidates(outputs: list[Array]) -> Candidates[Array]:
    return Candidates(outputs[0].reshape(-1, 4), outputs[1], outputs[2])


def _share_matched(found: Candidates[Array], expected: Candidates[Array], tolerance: _Tolerance, side: int) -> float:
    """Of the best `expected` candidates, those with a twin. Classes do not count where every class scores near 0."""
    if np.isnan(found.scores).any() and not np.isnan(expected.scores).any():
        return 0.0
    ranking = np.nan_to_num(expected.scores, nan=np.inf)
    best = np.argsort(-ranking, kind="stable")[:_BEST]
    # Those that tie with the last may have lost their place to any other.
    best = best[~np.isclose(ranking[best], ranking.min(), rtol=tolerance.spread, atol=0)]
    boxes, scores, classes = (rows[best, None] for rows in expected[:3])
    twins = np.isclose(found.scores, scores, rtol=0, atol=tolerance.score, equal_nan=True)
    twins &= (found.classes == classes) | ~(scores > tolerance.score)
    for edge in range(4):
        twins &= np.isclose(found.boxes[:, edge], boxes[..., edge], rtol=0, atol=tolerance.edge * side, equal_nan=True)
    return float(twins.any(axis=1).mean()) if len(best) else 1.0
