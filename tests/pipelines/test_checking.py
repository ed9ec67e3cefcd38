"""`build --check`: detectors that want other pixels than their heads usually get."""

import io
import json
import logging

import numpy as np
import onnx
import pytest
import torch
from PIL import Image, ImageDraw

from dalidet import InputError
from dalidet.builds.inventory import cards_in
from dalidet.data.classes import COCO_80
from dalidet.data.datasets.pack import pack
from dalidet.data.shards.shard import write_shard
from dalidet.pipelines import Recipe, build_repository, check_recipe
from tests.support.models.exported_forms import NAMES, Form, batched, before_nms, imagenet, save_form, yolo
from tests.support.samples import encode, npy, write_tar
from tests.support.servers import dalidet

SIZE_HW = (96, 256)  # wider than the canvas


def drawn(seed):
    """A PNG of a red and a blue rectangle, and its labels."""
    image, rows = Image.new("RGB", SIZE_HW[::-1], (90, 160, 160)), []
    for (left, top), colour in zip(np.random.default_rng(seed).integers(5, 35, (2, 2)), (0, 2), strict=True):
        box = (left + 64 * colour, top, left + 64 * colour + 80, top + 50)
        ImageDraw.Draw(image).rectangle(box, NAMES[colour])
        rows.append([*box, colour])
    return encode(image), np.float32(rows)


def members(seeds, first_id=0):
    pairs = {seed: drawn(seed) for seed in seeds}
    return {f"{seed}.png": image for seed, (image, _) in pairs.items()} | {
        f"{seed}.npy": npy(rows + np.float32([0, 0, 0, 0, first_id])) for seed, (_, rows) in pairs.items()
    }


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    """Its ids are not the model's, so only the names match them."""
    path, files = tmp_path_factory.mktemp("labelled") / "a.tar", members(range(5), first_id=7)
    samples = [(str(seed), {"png": files[f"{seed}.png"], "label.npy": files[f"{seed}.npy"]}) for seed in range(5)]
    write_shard(path, dict(enumerate(NAMES, 7)), samples)
    return path


@pytest.fixture
def said(monkeypatch, caplog):
    logger = logging.getLogger("dalidet")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, "dalidet")
    return lambda level: " ".join(record.getMessage() for record in caplog.records if record.levelname == level)


def saved(folder, form, **keys):
    return Recipe(model=save_form(folder / "a.onnx", form), device="cpu", onnx={"names": NAMES, **keys})


def minding_its_shape(image):
    """Boxes and scores, which fall where a rectangle has lost its proportions."""
    boxes, scores = before_nms(image)
    width, height = (boxes[:, 2:] - boxes[:, :2]).unbind(1)
    return batched(boxes, scores * torch.exp(-(width / height - 1.6).abs())[:, None])


BGR_IMAGENET = Form(minding_its_shape, "a b", as_rgb=lambda pixels: imagenet(pixels.flip(1)))


def test_the_printed_recipe_is_the_one_that_is_built(shard, tmp_path):
    (tmp_path / "a.toml").write_text(saved(tmp_path, BGR_IMAGENET).to_toml())
    done = dalidet("build", "--recipe", tmp_path / "a.toml", "--check", shard, "--out", tmp_path / "out")
    assert (done.status, "warning" in done.err) == (0, False), done.err
    for value in ('resize = "letterbox"', "ImageNet's mean and std", 'channels = "bgr"'):
        assert f"Clearly best: {value}, which scores" in done.err
    card = cards_in(tmp_path / "out")[""]
    settings = card.preprocessing
    assert (settings.resize, settings.channels) == ("letterbox", "bgr")
    assert (settings.mean, settings.std) == ((0.406, 0.456, 0.485), (0.225, 0.224, 0.229))
    (tmp_path / "b.toml").write_text(done.out.partition("Built ")[0])
    again = build_repository(Recipe.from_toml(tmp_path / "b.toml"), tmp_path / "again")
    assert cards_in(again)[""].fingerprint() == card.fingerprint()


def test_a_usual_value_goes_only_if_it_is_clearly_worse(shard, tmp_path):
    recipe = saved(tmp_path, Form(yolo, as_rgb=lambda pixels: (pixels[0] + 1) / 2))
    settings = cards_in(build_repository(recipe, tmp_path / "out", check=shard))[""].preprocessing
    assert (settings.mean, settings.std, settings.channels) == ((0.5,) * 3, (0.5,) * 3, "rgb")
    assert (settings.resize, settings.centred, settings.pad_level) == ("letterbox", True, 114)


def test_a_given_key_stays_with_a_warning_and_hides_no_other_answer(shard, tmp_path, said):
    found = check_recipe(saved(tmp_path, BGR_IMAGENET, std=(1, 1, 1), box_format="yxyx"), shard)
    assert (found.onnx.std, found.onnx.mean, found.onnx.box_format) == ((1, 1, 1), (0, 0, 0), "yxyx")
    assert (found.resize, found.onnx.channels) == ("letterbox", "bgr")
    assert "values from 0 to 1, but that scores clearly worse than ImageNet's mean and std" in said("WARNING")
    assert 'box_format = "yxyx", nms = true, but that scores clearly worse' in said("WARNING")


def test_labels_show_the_axes_of_a_file_that_is_blind_in_the_builds_pictures(shard, tmp_path):
    def y_first(image):
        boxes, scores = before_nms(image)
        return batched(boxes[:, [1, 0, 3, 2]], scores)

    form = Form(y_first, "a b", as_rgb=lambda pixels: pixels[0].flip(0) / 255)
    found = check_recipe(saved(tmp_path, form), shard).onnx
    assert (found.box_format, found.channels, found.std) == ("yxyx", "bgr", (1 / 255,) * 3)


def test_a_tie_is_called_a_guess(tmp_path, said):
    """Both resizes leave an image of the canvas's own size as it is."""
    image = Image.open(io.BytesIO(drawn(0)[0])).crop((0, 0, 128, 96))
    shard = write_tar(tmp_path / "a.tar", {"0.png": encode(image), "0.npy": npy(drawn(0)[1][:1])})
    check_recipe(saved(tmp_path, BGR_IMAGENET), shard)
    assert 'cannot tell resize = "stretch" from resize = "letterbox"' in said("WARNING")
    assert "only a guess" in said("WARNING")


def test_bare_numbers_need_their_numbering_and_a_bad_sample_is_counted(tmp_path, said):
    files = members(range(4), first_id=1) | {"9.png": b"no picture", "9.npy": npy([[0, 0, 5, 5, 1]])}
    shard, recipe = write_tar(tmp_path / "a.tar", sorted(files.items())), saved(tmp_path, Form(yolo))
    with pytest.raises(InputError, match=r"finds almost none of the labelled objects.*--classes"):
        check_recipe(recipe, shard)
    (tmp_path / "names.txt").write_text("\n".join(["nothing", *NAMES]))
    assert check_recipe(recipe, shard, classes=tmp_path / "names.txt").onnx.channels == "rgb"
    assert "leaves out 1 of the samples, which cannot be read; the first is 9: " in said("WARNING")


def test_what_cannot_be_checked_is_refused(shard, tmp_path):
    with pytest.raises(InputError, match=r"only an \.onnx file needs a check"):
        check_recipe(Recipe(), shard)
    with pytest.raises(InputError, match=r"classes \(a, b, c\) and the labels' \(red, green, blue\) share no name"):
        check_recipe(saved(tmp_path, Form(yolo), names=["a", "b", "c"]), shard)
    empty = write_tar(tmp_path / "a.tar", {"0.png": drawn(0)[0], "0.npy": npy(np.zeros((0, 5)))})
    with pytest.raises(InputError, match="no labelled object of the model's classes"):
        check_recipe(saved(tmp_path, Form(yolo)), empty)


def test_a_recipe_comes_back_from_its_text(tmp_path):
    names = {1: 'a "b"\\', 3: "猫\n"}
    recipe = Recipe(model="/a b.onnx", canvas="64x96", onnx={"names": names, "columns": {"depth": "x:0"}, "iou": 1e-5})
    (tmp_path / "a.toml").write_text(recipe.to_toml(), encoding="utf-8")
    assert Recipe.from_toml(tmp_path / "a.toml") == recipe


@pytest.mark.slow
def test_a_trained_yolox_that_takes_rgb_from_0_to_1(data, tmp_path):
    """Two nodes before the real one undo the difference, so that its head's usual colours are wrong."""
    model = onnx.load(data / "models/yolox_nano.onnx")
    name = model.graph.input[0].name
    model.graph.input[0].name = "rgb"
    constants = {"order": np.array([2, 1, 0]), "levels": np.float32(255)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, key) for key, value in constants.items())
    model.graph.node.insert(0, onnx.helper.make_node("Mul", ["bgr", "levels"], [name]))
    model.graph.node.insert(0, onnx.helper.make_node("Gather", ["rgb", "order"], ["bgr"], axis=1))
    onnx.save(model, tmp_path / "a.onnx")
    labels = json.loads((data / "coco/instances.json").read_text())
    labels["images"] = sorted(labels["images"], key=lambda image: image["id"])[:16]
    ids = {image["id"] for image in labels["images"]}
    labels["annotations"] = [one for one in labels["annotations"] if one["image_id"] in ids]
    (tmp_path / "few.json").write_text(json.dumps(labels))
    shards = pack(tmp_path / "few.json", tmp_path / "shards", images=data / "coco/images")
    found = check_recipe(Recipe(model=str(tmp_path / "a.onnx"), onnx={"names": COCO_80, "head": "yolox"}), shards)
    assert (found.resize, found.onnx.channels, found.onnx.std) == ("letterbox", "rgb", (1, 1, 1))
