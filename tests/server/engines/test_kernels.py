"""Our GPU kernels against torchvision and PyTorch. Where there is no GPU, Triton interprets them."""

import functools
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

from dalidet.machine import gpu_count
from dalidet.nms import kernel, nms
from dalidet.programs import gpu_kernels

DEVICE = "cuda" if gpu_count() else "cpu"


def by_kernel(boxes, scores, classes, *options):
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    ranks = kernel.keep(boxes.gather(1, order[..., None].expand(-1, -1, 4)), scores, classes.gather(1, order), *options)
    return torch.where(ranks < 0, -1, order.gather(1, ranks.clamp(min=0)))


@pytest.fixture(scope="module")
def launch():
    if gpu_count():
        yield lambda function, *arguments: function(*arguments)
        return
    # Triton reads the variable when it is imported.
    with pytest.MonkeyPatch.context() as patch, ProcessPoolExecutor(1, get_context("spawn")) as process:
        patch.setenv("TRITON_INTERPRET", "1")
        yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.fixture(params=["calls", "kernel"])
def run(request, launch):
    return nms if request.param == "calls" else functools.partial(launch, by_kernel)


def crowded(count, objects, seed):
    """Boxes in heaps around a few objects, as a detector gives them. Some have no area."""
    random = torch.Generator().manual_seed(seed)
    centres = 600 * torch.rand(2, objects, 2, generator=random)
    corner = centres[:, torch.randint(objects, (count,), generator=random)] + 6 * torch.rand(
        2, count, 2, generator=random
    )
    extent = (40 + 8 * torch.rand(2, count, 2, generator=random)) * (torch.rand(2, count, 1, generator=random) > 0.002)
    scores = torch.stack([torch.randperm(count, generator=random) / count for _ in range(2)])
    return torch.cat([corner, corner + extent], 2), scores, torch.randint(2, (2, count), generator=random).float()


def expected(boxes, scores, classes, iou, min_score, limit):
    from torchvision.ops import nms as single_class_nms  # here, as the interpreter's process imports this module too

    kept = []
    for number in classes.unique():
        [members] = torch.nonzero((classes == number) & (scores > min_score), as_tuple=True)
        kept += members[single_class_nms(boxes[members], scores[members], iou)].tolist()
    kept = sorted(kept, key=lambda index: -scores[index])[:limit]
    return kept + [-1] * (limit - len(kept))


@pytest.mark.parametrize(
    ("count", "objects", "iou", "min_score", "limit"),
    [
        (1, 1, 0.7, 0.0, 5),
        (300, 40, 0.7, 0.001, 20),
        (1024, 9, 0.7, 0.5, 100),
        (2500, 5, 0.65, 0.1, 100),
        (8400, 3, 0.5, 0.001, 100),
    ],
)
def test_it_keeps_what_torchvision_keeps(run, count, objects, iou, min_score, limit):
    inputs = crowded(count, objects, seed=count)
    found = run(*(tensor.to(DEVICE) for tensor in inputs), iou, min_score, limit).tolist()
    assert found == [expected(*image, iou, min_score, limit) for image in zip(*inputs, strict=True)]
    if count == 8400:  # no cut at some thousands of candidates
        assert inputs[1][0, [index for index in found[0] if index >= 0]].min() < 0.3


def test_a_tie_goes_to_the_earlier_box_and_nan_is_shown(run):
    boxes = torch.tensor([[[0.0, 0, 9, 9]] * 3 + [[20, 20, 30, 30]]], device=DEVICE)
    scores = torch.tensor([[0.2, 0.5, 0.5, torch.nan]], device=DEVICE)
    assert run(boxes, scores, torch.zeros_like(scores), 0.7, 0.001, 3).tolist() == [[3, 1, -1]]


@pytest.mark.parametrize(("queries", "keys", "width"), [(20, 12, 16), (100, 200, 32), (150, 128, 32)])
def test_attention_with_a_mask_of_keys(launch, queries, keys, width):
    torch.manual_seed(0)
    tensors = [(2 * torch.randn(2, count, 3, width)).half() for count in (queries, keys, keys)]
    visible = torch.stack([torch.arange(keys) % 7 < 4, torch.arange(keys) >= keys - 5])
    bias = torch.zeros(2, keys).half().masked_fill(~visible, torch.finfo(torch.half).min)
    found = launch(gpu_kernels.attend, *(tensor.to(DEVICE) for tensor in (*tensors, bias)), width**-0.5)
    by_head = (tensor.transpose(1, 2).float() for tensor in tensors)
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, visible[:, None, None]).transpose(1, 2)
    torch.testing.assert_close(found.cpu().float(), expected, atol=5e-3, rtol=2e-3)  # fp16's rounding


@pytest.mark.parametrize("size_hw", [(1, 1), (5, 9), (20, 13)])
def test_sampling_inside_and_outside_the_map(launch, size_hw):
    torch.manual_seed(0)
    features, grid = torch.randn(3, *size_hw, 32).half(), 0.8 * torch.randn(3, 30, 4, 2)
    grid[0, 0] = torch.tensor([[-1, 1], [0, 0], [1e20, 0], [0, -1e20]])
    found = launch(gpu_kernels.sample, features.to(DEVICE), grid.to(DEVICE))
    expected = torch.nn.functional.grid_sample(features.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    torch.testing.assert_close(found.cpu(), expected.permute(0, 2, 3, 1), atol=2e-5, rtol=0)
