"""Compares an imported graph with ONNX Runtime: every candidate before any is chosen, and then the chosen ones."""

import dataclasses
from typing import NamedTuple

import numpy as np
import onnx
import torch

from dalidet.builds.card import Precision
from dalidet.pipelines.models import NoProgram
from dalidet.pipelines.models.onnx.heads import Array, Candidates
from dalidet.pipelines.models.onnx.importer.analysis import SELECTIONS, Graph
from dalidet.pipelines.models.onnx.importer.imported import Imported
from dalidet.pipelines.models.onnx.importer.sizes import Sizes
from dalidet.pipelines.models.onnx.session import open_session
from dalidet.programs.trial import SumsInFp32

_CHOICES = ("TopK", "ArgMax", "ArgMin", *SELECTIONS)
_ROUNDINGS = ("QuantizeLinear", "DynamicQuantizeLinear")
_BEST = 300  # of each photo's candidates, which are also compared as detections


class _Tolerance(NamedTuple):
    spread: float  # of a whole tensor: the root mean square of its errors, as a share of that of its values
    score: float
    edge: float  # as a share of the canvas's long side
    share: float  # of the best candidates that must agree, since near ties may fall either way in a top-k


_TOLERANCES = {"fp32": _Tolerance(5e-4, 1e-3, 5e-4, 0.9), "fp16": _Tolerance(0.03, 0.03, 0.01, 0.75)}


class Check:
    """`graph` is that of `model`, whose first outputs are boxes, scores and classes. `photos` are (n, 3, H, W).

    In a quantised file, one value that rounds the other way changes thousands after it. So what goes into each rounding
    is compared, and PyTorch then carries on from what ONNX Runtime made of it.
    """

    def __init__(self, model: onnx.ModelProto, graph: Graph, photos: Array, batch: int) -> None:
        chosen = _chosen(graph)
        roundings = [node for node in graph.nodes if node.operator in _ROUNDINGS and node.outputs[0] not in chosen]
        rounded = [name for node in roundings for name in node.outputs]
        compared = sorted(_before(chosen, graph) | {node.inputs[0] for node in roundings} - {graph.input})
        self._graph = dataclasses.replace(graph, outputs=[*graph.outputs[:3], *compared])
        self._photos = photos
        self._is_half = any(weight.data_type == weight.FLOAT16 for weight in model.graph.initializer)
        opened = onnx.ModelProto()
        opened.CopyFrom(model)
        names = [*self._graph.outputs, *rounded]
        inner = sorted(set(names) - set(graph.outputs))
        opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        session = open_session(opened)
        runs = [session.run(names, {graph.input: np.stack([photo] * batch)}) for photo in photos]
        runs = [dict(zip(names, (values.reshape(batch, -1)[0] for values in run), strict=True)) for run in runs]
        self._expected = [[run[name] for name in self._graph.outputs] for run in runs]
        self._rounded = {name: torch.from_numpy(np.concatenate([run[name] for run in runs])) for name in rounded}

    def require_agreement(self, precision: Precision, sizes: Sizes | None = None) -> None:
        """Raises `NoProgram` unless the photos, in one batch, give what ONNX Runtime gives for each alone."""
        with torch.no_grad(), SumsInFp32():
            outputs = Imported(self._graph, precision, sizes)(torch.from_numpy(self._photos), self._rounded)
        tolerance = _TOLERANCES["fp16" if self._is_half else precision]
        for index, expected in enumerate(self._expected):
            found = [values.reshape(len(self._photos), -1)[index].float().numpy() for values in outputs]
            ours, theirs, side = _candidates(found), _candidates(expected), max(self._photos.shape[2:])
            share = _share_matched(ours, theirs, tolerance, side)
            if self._graph.padded_axes:  # nor may padding pass for a box
                share = min(share, _share_matched(theirs, ours, tolerance, side))
            if share < tolerance.share:
                raise NoProgram(f"in {precision}, PyTorch gives only {share:.0%} of ONNX Runtime's best boxes")
            spread = max(map(_spread, found[3:], expected[3:]))
            if spread > tolerance.spread:
                raise NoProgram(f"in {precision}, PyTorch's candidates differ from ONNX Runtime's by {spread:.2%}")


def _chosen(graph: Graph) -> set[str]:
    """The tensors that a top-k, an NMS or a choice of class has touched."""
    chosen: set[str] = set()
    for node in graph.nodes:
        if node.operator in _CHOICES or chosen.intersection(node.inputs):
            chosen.update(node.outputs)
    return chosen


def _before(chosen: set[str], graph: Graph) -> set[str]:
    """The last tensors that hold every candidate in its own place."""
    read = {name for node in graph.nodes if chosen.intersection(node.outputs) for name in node.inputs}
    return read.union(graph.outputs).intersection(graph.shapes) - chosen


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
    best = best[~np.isclose(ranking[best], ranking.min(initial=np.inf), rtol=tolerance.spread, atol=0)]
    boxes, scores, classes = (rows[best, None] for rows in expected[:3])
    twins = np.isclose(found.scores, scores, rtol=0, atol=tolerance.score, equal_nan=True)
    twins &= (found.classes == classes) | ~(scores > tolerance.score)
    for edge in range(4):
        twins &= np.isclose(found.boxes[:, edge], boxes[..., edge], rtol=0, atol=tolerance.edge * side, equal_nan=True)
    return float(twins.any(axis=1).mean()) if len(best) else 1.0
