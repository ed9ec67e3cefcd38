"""The rewrite that gives convolutions their SiLU, shortcut and concatenation."""

from unittest import mock

import pytest
import torch
from torch import nn

from dalidet.programs import gpu_convolutions
from dalidet.programs.network import BatchLayout, Program, run_steps
from dalidet.programs.silu_fusion import with_fused_silu
from dalidet.server.engines.cache import open_network

LAYOUT = BatchLayout(3, ((160, 256), (256, 160), (256, 256)))


class Layer(nn.Conv2d):
    def __init__(self, channels, filters, taps=1, **options):
        super().__init__(channels, filters, taps, **{"padding": taps // 2} | options)
        nn.init.normal_(self.weight, std=1.63 / self.weight[0].numel() ** 0.5)  # so that the picture reaches the end

    def forward(self, features):
        sums = super().forward(features)
        return sums * sums.sigmoid()


class Network(nn.Module):
    """A YOLO's kinds of layer, and then those that no kernel of ours takes."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(Layer(3, 32, 3, stride=2), Layer(32, 64, 3, stride=2))
        self.branches = nn.ModuleList(Layer(32, 32, 3) for _ in range(3))
        self.join, self.depthwise = Layer(160, 32), Layer(32, 32, 3, groups=32)
        self.stacked, self.narrow, self.shared = Layer(32, 32), Layer(32, 32), nn.Conv2d(32, 32, 1)
        self.others = nn.Sequential(
            Layer(32, 32, 3, dilation=2, padding=2),
            Layer(32, 32, 3, groups=2),
            Layer(32, 32, 3, padding=0),
            Layer(32, 32, 5),
            Layer(32, 32, stride=2),
            Layer(32, 32, bias=False),
            Layer(32, 24),
            Layer(24, 32),
            Layer(32, 48, 3),
        )

    def forward(self, pixels, geometry):
        parts = list(self.stem(pixels).split(32, 1))
        for branch in self.branches:
            parts.append(parts[-1] + branch(parts[-1]))
        features = self.depthwise(self.join(torch.cat(parts, 1)))
        features = self.stacked(torch.cat([features, features.flip(3)], 2)) + features.mean((2, 3), keepdim=True)
        sums = self.shared(self.narrow(torch.cat(features.split([8, 24], 1)[::-1], 1)))
        features = self.others(sums * sums.sigmoid() - sums)
        return {"SCORES": features[:, :, ::5, ::5].flatten(1).float().sigmoid() * geometry[:, 2:3]}


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return Network().eval().half()


@pytest.fixture(scope="module")
def path(network, tmp_path_factory):
    free = torch.export.Dim.DYNAMIC
    example, axes = (torch.rand(2, 3, 64, 96).half(), torch.ones(2, 6)), ({0: free, 2: free, 3: free}, {0: free})
    path = tmp_path_factory.mktemp("program") / "a.pt2"
    torch.export.save(torch.export.export(network, example, dynamic_shapes=axes), path)
    return path


@torch.no_grad()
def assert_same(scores_of, network, images, shape_hw, device):
    torch.manual_seed(0)
    pixels, geometry = torch.rand(images, *shape_hw, 3).half(), torch.ones(images, 6)
    weights = {name: value.float() for name, value in network.state_dict().items()}
    expected = torch.func.functional_call(network, weights, (pixels.permute(0, 3, 1, 2).float(), geometry))["SCORES"]
    found = scores_of(pixels.view(LAYOUT.blocks(images, shape_hw)).to(device), geometry.to(device))
    assert expected.std() > 0.03
    torch.testing.assert_close(found.cpu(), expected, atol=0.02, rtol=0)  # twenty layers in fp16 round by up to 0.006
    assert (found.cpu() - expected).abs().mean() < 0.001


def test_only_the_layers_that_have_a_kernel_are_rewritten_and_the_answer_stays(network, path):
    program = Program(path, torch.device("cpu"))
    steps = with_fused_silu(program.steps)
    fused = [node.args for node in steps.graph.nodes if getattr(node.target, "__name__", "") == "convolve"]
    assert [len(parts) for parts, *_ in fused] == [1, 1, 1, 1, 1, 5, 1, 1, 1]
    assert [index for index, arguments in enumerate(fused) if arguments[3]] == [2, 3, 4]  # with a shortcut
    assert_same(lambda *inputs: run_steps(steps, *program.weights, *inputs)[0], network, 2, (32, 64), "cpu")


@pytest.mark.gpu
def test_the_compiled_network_gives_the_modules_answer_for_every_shape(network, path, tmp_path, monkeypatch):
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "DALIDET_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    monkeypatch.setenv("DALIDET_INDUCTOR", "1")
    told, device = [], torch.device("cuda:0")
    compiled, _ = open_network(path, LAYOUT, device, told.append)
    assert not any(line.startswith("Running without") for line in told), told
    with mock.patch.object(gpu_convolutions, "convolve", wraps=gpu_convolutions.convolve) as ours:
        for images, shape_hw in zip((3, 1, 2), LAYOUT.shapes_hw, strict=True):
            assert_same(lambda *inputs: compiled(*inputs)["SCORES"], network, images, shape_hw, device)
    assert ours.called == (torch.cuda.get_device_capability(device) == (9, 0))
