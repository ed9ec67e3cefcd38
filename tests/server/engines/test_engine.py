"""The compiled engine apart from Triton: its fusions, its compiler and its choice of batches."""

import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

from dalidet.admit.pulse import Pulse
from dalidet.builds.card import Preprocessing, shape_for
from dalidet.machine import gpu_count
from dalidet.programs.archive import load_program, save_program
from dalidet.programs.network import BatchLayout, Program
from dalidet.server.engines.cache import open_network
from dalidet.server.engines.compiled import CompiledEngine
from dalidet.server.engines.waiting import Activity, WaitingRoom

DEVICE = torch.device("cuda:0" if gpu_count() else "cpu")
LAYOUT = BatchLayout(3, ((64, 96), (96, 64), (96, 96)))


class Network(nn.Module):
    """One of everything that is fused."""

    def __init__(self):
        super().__init__()
        block = Bottleneck(8, 4, 2, nn.Conv2d(8, 16, 1, 2), norm_layer=nn.Identity)
        block.conv3 = nn.Conv2d(4, 16, 1)
        self.convolutions = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.ReLU(), block)
        self.linear = nn.Sequential(nn.Linear(16, 16), nn.ReLU())
        self.register_buffer("anchors", torch.rand(1, 2, 16, 1, 1))  # of rank 5, as in YOLOv5

    def forward(self, pixels, geometry):
        features = (self.convolutions(pixels)[:, None] * self.anchors).mean(1)
        sampled = nn.functional.grid_sample(
            features, 3 * features[:, :2].permute(0, 2, 3, 1) - 0.5, align_corners=False
        )
        tokens = self.linear(sampled.flatten(2).mT)[:, None]
        mask = torch.arange(tokens.shape[2], device=pixels.device) < geometry[:, :1]
        mixed = nn.functional.scaled_dot_product_attention(tokens, tokens, tokens, mask[:, None, None])[:, 0, :5]
        return {
            "BOXES": mixed[..., :4],
            "SCORES": mixed[..., 4],
            "WIDE": geometry[:, :3] > 0,
            "COUNT": geometry[:, :1].long(),
        }


@pytest.fixture(scope="module")
def network():
    return Network().eval()


@pytest.fixture(scope="module")
def exported(network):
    free = torch.export.Dim.DYNAMIC
    axes = ({0: free, 2: free, 3: free}, {0: free})
    return torch.export.export(network, (torch.rand(2, 3, 64, 96), torch.ones(2, 6)), dynamic_shapes=axes)


@pytest.fixture(scope="module")
def path(exported, tmp_path_factory):
    torch.export.save(exported, path := tmp_path_factory.mktemp("program") / "a.pt2")
    return path


def assert_same(found, network):
    for images, shape_hw in zip((3, 1, 2), LAYOUT.shapes_hw, strict=True):
        pixels, geometry = torch.randn(images, *shape_hw, 3), torch.full((images, 6), 100.0)
        with torch.no_grad():
            expected = network(pixels.permute(0, 3, 1, 2), geometry)
            outputs = found(pixels.view(LAYOUT.blocks(images, shape_hw)).to(DEVICE), geometry.to(DEVICE))
        torch.testing.assert_close(outputs, expected, atol=2e-5, rtol=1e-4, check_device=False)


def test_a_program_is_saved_and_loaded_as_pytorch_alone_does_it(exported, path, tmp_path):
    def described(program):
        values = [node.meta.get("val") for node in program.graph.nodes]
        return [repr((one.shape, one.stride(), one.dtype) if torch.is_tensor(one) else one) for one in values]

    save_program(exported, tmp_path / "a.pt2")
    with zipfile.ZipFile(path) as expected, zipfile.ZipFile(tmp_path / "a.pt2") as found:
        assert found.read("a/models/model.json") == expected.read("a/models/model.json")
    assert described(load_program(path)) == described(torch.export.load(path))


def test_the_fused_program_equals_the_module(network, path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    program = Program(path, DEVICE)
    calls = [str(node.target) for node in program.steps.graph.nodes]
    assert [calls.count(f"dalidet.{name}.default") for name in ("convolution_relu", "linear_relu", "attention")] == [
        4,
        1,
        1,
    ]
    assert_same(program, network)


def test_a_launch_gives_each_output_in_its_own_type(network, path, monkeypatch):
    monkeypatch.setenv("DALIDET_INDUCTOR", "0")
    engine = CompiledEngine(path, LAYOUT, DEVICE, print)

    def launched(blocks, geometry):
        pixels = blocks.flatten(3, 4).flatten(1, 2)
        outputs = engine.launch(pixels, geometry.cpu().numpy(), tuple(pixels.shape[1:3])).result()
        return {name: torch.from_numpy(rows.copy()) for name, rows in outputs.items()}

    def check():
        engine.capture()
        assert_same(launched, network)

    with ThreadPoolExecutor(1) as own_thread:  # an engine changes its thread's CUDA stream
        own_thread.submit(check).result()


@pytest.fixture
def opened(network, path, tmp_path, monkeypatch):
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "DALIDET_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    monkeypatch.setenv("DALIDET_INDUCTOR", "1")

    def messages():
        told = []
        assert_same(open_network(path, LAYOUT, DEVICE, told.append)[0], network)
        return told

    return messages


@pytest.mark.slow
def test_inductor_compiles_once_for_every_shape(opened):
    told = opened()
    assert (told[0].startswith("Compiling"), told[-1].startswith("Compiled in")) == (True, True), told
    assert opened() == []


def test_without_a_compiler_it_runs_and_says_so(opened, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    [message] = opened()
    assert "without Inductor" in message and "there is no C compiler" in message


@pytest.mark.parametrize(
    ("size_hw", "shape_hw"),
    [
        ((1080, 1920), (576, 1024)),
        ((427, 640), (704, 1024)),
        ((480, 640), (768, 1024)),
        ((481, 640), (1024, 1024)),
        ((640, 480), (1024, 768)),
        ((1, 9000), (576, 1024)),
        ((5, 5), (1024, 1024)),
    ],
)
def test_the_smallest_shape_that_holds_the_image(size_hw, shape_hw):
    shapes_hw = [(576, 1024), (704, 1024), (768, 1024), (1024, 768), (1024, 1024)]
    letterbox = Preprocessing(resize="letterbox", canvas_hw=(1024, 1024))
    assert shape_for(size_hw, shapes_hw, letterbox.model_dump()) == shape_hw


def test_the_oldest_shape_goes_first_and_a_busy_engine_pads_nothing():
    room = WaitingRoom(dict.fromkeys("ab", (1, 2, 4)), 9, Activity(Pulse("test")), lambda _: 1)
    room.add(zip("abaabbbb", range(8), strict=True))
    assert [room.take(), room.take()] == [("a", [0, 2]), ("b", [1, 4, 5, 6])]
    room.finish()
    room.add([("a", 8)])
    assert room.take() == ("a", [3, 8])
    room.finish()
    assert room.take() == ("b", [7])
