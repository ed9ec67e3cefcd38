"""Rotated NMS in its three forms, against Ultralytics'. Where there is no GPU, Triton interprets the kernel."""

import functools
from unittest import mock

import onnx
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dalidet.nms import rotated, rotated_kernel
from dalidet.pipelines.models.onnx.session import open_session
from dalidet.pipelines.models.onnx.tasks.oriented import write_rotated_nms
from dalidet.pipelines.models.onnx.writer import FLOAT, Writer
from tests.server.engines.test_kernels import DEVICE, launch  # noqa: F401


def by_kernel(*arguments):
    with mock.patch.object(rotated, "gpu_kernels_take", lambda _: True):
        return rotated.rotated_nms(*arguments)


def by_onnx(boxes, scores, classes, iou, min_score, limit):
    op, feed = (
        Writer(17),
        {"boxes": boxes.cpu().numpy(), "scores": scores.cpu().numpy(), "classes": classes.cpu().numpy()},
    )
    result = write_rotated_nms(op, *feed, iou=iou, min_score=min_score, limit=limit)
    inputs = [onnx.helper.make_tensor_value_info(name, FLOAT, array.shape) for name, array in feed.items()]
    graph = onnx.helper.make_graph(op.nodes, "nms", inputs, [onnx.ValueInfoProto(name=result)])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    left = torch.nn.functional.pad(torch.tensor(open_session(model).run(None, feed)[0]), (0, limit))
    best, chosen = left.topk(limit)
    return chosen.where(best > 0, -1)


def heaps(count, objects):
    random = torch.Generator().manual_seed(count)
    low, extent = torch.tensor([0, 0, 20, 6, -1]), torch.tensor([1000, 1000, 40, 10, 3])
    boxes = (low + extent * torch.rand(2, objects, 5, generator=random))[:, torch.arange(count) % objects]
    boxes += torch.randn(2, count, 5, generator=random) * torch.tensor([2, 2, 1, 0.5, 0.1])
    scores = torch.stack([(1 + torch.randperm(count, generator=random)) / count / (1 + image) for image in range(2)])
    return boxes, scores, torch.randint(2, (2, count), generator=random).float()


def expected(boxes, scores, classes, iou, min_score, limit):
    from tests.support.models.yolo_models import ultralytics

    rows = torch.cat([boxes[..., :4], scores[..., None] * torch.eye(2)[classes.long()], boxes[..., 4:]], 2).mT
    options = {"max_det": limit, "nc": 2, "rotated": True, "return_idxs": True, "max_time_img": 100}
    _, kept = ultralytics.utils.nms.non_max_suppression(rows, min_score, iou, **options)
    return [one.flatten().long().tolist() + [-1] * (limit - one.numel()) for one in kept]


@pytest.mark.parametrize("form", ["calls", "kernel", "onnx"])
@pytest.mark.parametrize(
    ("count", "objects", "iou", "min_score", "limit"),
    [(1, 1, 0.7, 0.6, 5), (128, 30, 0.7, 0.001, 20), (700, 9, 0.45, 0.1, 100), (700, 350, 0.7, 0.001, 600)],
)
def test_it_keeps_what_ultralytics_keeps(launch, form, count, objects, iou, min_score, limit):  # noqa: F811
    run = {"calls": rotated.rotated_nms, "kernel": functools.partial(launch, by_kernel), "onnx": by_onnx}[form]
    inputs = heaps(count, objects)
    found = run(*(tensor.to(DEVICE) for tensor in inputs), iou, min_score, limit)
    assert found.tolist() == expected(*inputs, iou, min_score, limit)


def test_the_kernel_compiles_for_an_h100(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = {"fields": "*fp32", "kept": "*i32", "total": "i32", "distance": "fp32", "min_score": "fp32"}
    source = ASTSource(rotated_kernel._uncovered, types | {"BLOCK": "constexpr"}, {"BLOCK": 64})
    assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8}).asm["cubin"]
