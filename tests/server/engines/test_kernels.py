"""Our GPU kernels against torchvision and PyTorch. Where there is no GPU, Triton interprets them."""

import functools
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch

from dalidet.machine import gpu_count, gpus
from dalidet.nms import kernel, nms
from dalidet.programs import gpu_convolutions, gpu_kernels

DEVICE = "cuda" if gpu_count() else "cpu"
hopper_or_none = pytest.mark.skipif(
    any(gpu.capability != (9, 0) for gpu in gpus()), reason="needs a GPU of Hopper's kind"
)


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


def in_a_wider_tensor(tensor, before):
    return torch.nn.functional.pad(tensor, (before, 16), value=torch.nan)[..., before:-16]


LAYERS = {  # the channels of each part, filters, taps, stride, groups, and the input's height and width
    "1x1": ([64], 80, 1, 1, 1, (5, 7)),
    "1x1 of two parts": ([32, 16], 32, 1, 1, 1, (9, 9)),
    "1x1 of four parts": ([64, 128, 64, 64], 256, 1, 1, 1, (1, 1)),
    "1x1 of many pixels": ([32, 32], 512, 1, 1, 1, (20, 20)),
    "3x3": ([128], 256, 3, 1, 1, (9, 7)),
    "3x3 of few channels": ([32], 32, 3, 1, 1, (8, 17)),
    "3x3 in steps of 2": ([32], 64, 3, 2, 1, (18, 12)),
    "3x3 in steps of 2 over odd sides": ([32], 64, 3, 2, 1, (7, 5)),
    "colours": ([3], 48, 3, 2, 1, (13, 24)),
    "depthwise": ([80], 80, 3, 1, 80, (5, 17)),
}


def layer(name, images, size_hw=None):
    channels, filters, taps, stride, groups, own_size_hw = LAYERS[name]
    torch.manual_seed(0)
    parts = [torch.randn(images, *size_hw or own_size_hw, count, device=DEVICE).half() for count in channels]
    weight = torch.randn(filters, taps, taps, sum(channels) // groups, device=DEVICE)
    return parts, (2 * weight / weight[0].numel() ** 0.5).half(), torch.randn(filters, device=DEVICE).half(), stride


def assert_is_convolution(found, parts, weight, bias, shortcut, stride):
    features, weight = (tensor.permute(0, 3, 1, 2).double().cpu() for tensor in (torch.cat(parts, 3), weight))
    geometry = (stride, weight.shape[2] // 2, 1, features.shape[1] // weight.shape[1])
    sums = torch.conv2d(features, weight, bias.double().cpu(), *geometry).permute(0, 2, 3, 1)
    expected = torch.nn.functional.silu(sums) + (0 if shortcut is None else shortcut.cpu())
    torch.testing.assert_close(found.double().cpu(), expected, atol=4e-3, rtol=1e-3)  # fp16's rounding


@hopper_or_none
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("images", "before"), [(2, None), (1, 16), (1, 3)], ids=["whole", "slices", "unaligned"])
def test_a_convolution_with_its_silu_and_shortcut(launch, name, images, before):
    (parts, weight, bias, stride), shortcut = layer(name, images), None
    if before:
        parts = [in_a_wider_tensor(part, before) for part in parts]
        places = parts[0][:, ::stride, ::stride].shape[:3]
        shortcut = in_a_wider_tensor(torch.randn(*places, len(weight), device=DEVICE).half(), before)
    operands = (parts, weight, bias, shortcut, stride)
    assert_is_convolution(launch(gpu_convolutions.convolve, *operands), *operands)


@hopper_or_none
@pytest.mark.parametrize("has_shortcut", [False, True])
def test_a_convolution_with_its_shortcut_and_then_relu(launch, has_shortcut):
    [features], weight, bias, _ = layer("1x1", images=2)
    shortcut = torch.randn(*features.shape[:3], len(weight), device=DEVICE).half() if has_shortcut else None
    features[1, 2, 3, 4] = torch.nan
    found = launch(gpu_convolutions.convolve_with_relu, features, weight, bias, shortcut)
    sums = features.double() @ weight.flatten(1).double().T + bias + (shortcut if has_shortcut else 0)
    torch.testing.assert_close(found.double(), sums.relu(), atol=4e-3, rtol=1e-3, equal_nan=True)


@hopper_or_none
@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_a_convolution_gives_the_same_bits_in_any_batch(name):
    parts, weight, bias, stride = layer(name, images=32, size_hw=(60, 80))

    def in_batches_of(images):
        batches = zip(*(part.split(images) for part in parts), strict=True)
        return torch.cat([gpu_convolutions.convolve(list(one), weight, bias, None, stride) for one in batches])

    together = in_batches_of(32)
    assert_is_convolution(together[-1:], [part[-1:] for part in parts], weight, bias, None, stride)
    assert [torch.equal(in_batches_of(images), together) for images in (1, 2, 3, 8)] == [True] * 4
