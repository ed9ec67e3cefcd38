"""`dalidet build` and `dalidet serialize`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from dalidet.cli import options
from dalidet.cli.console import print_lines, progress_log
from dalidet.errors import InputError
from dalidet.thresholds import ThresholdsFile


def build(
    context: Context,
    model: Annotated[
        str | None,
        Option(
            metavar="ID_OR_PATH",
            help="A Hugging Face id or folder, an .onnx or an Ultralytics .pt. Default: facebook/detr-resnet-50.",
        ),
    ] = None,
    device: Annotated[
        str | None,
        Option(metavar="cpu|gpu", help="What the server will run on. Default: the GPU, if this machine has one."),
    ] = None,
    out: Annotated[Path, Option("--out", metavar="DIR", help="The model repository to write.")] = Path(
        "model_repository"
    ),
    recipe: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML file of build settings. Flags override what it says.")
    ] = None,
    name: Annotated[
        str | None,
        Option(metavar="PREFIX", help="A name for this build, so that several can share a repository and a server."),
    ] = None,
    resize: Annotated[
        str | None,
        Option(
            metavar="MODE",
            help="How an image is fitted to the model's input: letterbox keeps its shape and pads it, stretch does"
            " not, and checkpoint uses a Hugging Face model's own sizes. Default: as the model was trained.",
        ),
    ] = None,
    canvas: Annotated[
        str | None,
        Option(
            metavar="HxW", help="The height and width of the model's input, such as 800x1088. Default: the model's own."
        ),
    ] = None,
    label_format: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help="How the boxes in your own shards are written: xyxy (the default, and what dalidet pack writes), "
            "xywh or cxcywh. Add _normalised if they are fractions of the image.",
        ),
    ] = None,
    precision: Annotated[
        str | None,
        Option(
            metavar="fp32|fp16", help="The type that the model computes in. Default: fp16 on a GPU, and fp32 on a CPU."
        ),
    ] = None,
    engine: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="What runs the model: onnx, compiled or tensorrt. Default: compiled on a machine with a GPU, and "
            "otherwise onnx.",
        ),
    ] = None,
    max_batch_size: Annotated[
        int | None, Option(metavar="N", help="The most images that the server runs together.")
    ] = None,
    max_detections: Annotated[
        int | None,
        Option(metavar="N", help="The most detections returned for one image. Default: the model's own limit."),
    ] = None,
    max_boxes: Annotated[
        int | None, Option(metavar="N", help="The most labelled boxes that one sample may have.")
    ] = None,
    max_pixels: Annotated[
        int | None, Option(metavar="N", help="Refuse images with more pixels. Default: 2^28, about 268 million.")
    ] = None,
    max_file_bytes: Annotated[
        int | None, Option(metavar="N", help="Refuse larger files. Default: 2^27, which is 128 MiB.")
    ] = None,
    check: Annotated[
        list[str] | None,
        Option(
            metavar="SHARDS",
            help="Find an .onnx file's colour order, scale and resize by trying each on these labelled images.",
        ),
    ] = None,
    classes: options.Classes = None,
    thresholds: options.ThresholdsToStore = None,
    new_version: Annotated[
        bool,
        Option(
            "--new-version",
            help="Add the build as a new version beside the one that is served. dalidet rollout switches to it.",
        ),
    ] = False,
) -> None:
    """Write a Triton model repository for a detector."""
    from dalidet.pipelines import Recipe, check_recipe, repository
    from dalidet.pipelines.ensembles.rollout import live_recipe

    chosen = {key: value for key, value in context.params.items() if key in Recipe.model_fields and value is not None}
    if new_version and not recipe:
        chosen = live_recipe(out.resolve(), name or "") | chosen
    settings = Recipe.from_toml(recipe, **chosen) if recipe else Recipe(**chosen)
    file = ThresholdsFile.read(thresholds) if thresholds else None
    if check:
        with progress_log("Checking"):
            settings = check_recipe(settings, check, classes=classes)
        print_lines("# The recipe after the check. Save it, and build with --recipe FILE.", settings.to_toml())
    elif classes:
        raise InputError("--classes describes the labels of --check, which was not given")
    with progress_log("Building"):
        card = repository.build(settings, out.resolve(), new_version=new_version, thresholds=file)
    canvas_hw = card.preprocessing.canvas_hw
    size = "the checkpoint's own sizes"
    if canvas_hw and not card.preprocessing.hides_padding:
        size = f"{card.preprocessing.resize} {canvas_hw[0]}x{canvas_hw[1]}"
        size += ", cut down to fit each image" if card.onnx and card.shapes_hw else ""
    print_lines(f"Built {card.model} for {card.device.upper()}: {card.engine}, {card.precision}, {size}.")
    version, where = card.model_version, f"--model-repository {shlex.quote(str(out))}"
    if new_version:
        named = f" --name {settings.name}" if settings.name else ""
        print_lines(f"It is version {version}, not yet live; try it with --name {card.name}.")
        print_lines(f"Switch to it with: dalidet rollout {version} {where}{named} --url HOST:PORT")
    else:
        print_lines(f"Serve it with: dalidet serve {where}")


def serialize(model_repository: options.ModelRepository = Path("model_repository")) -> None:
    """Rewrite a repository for the DALI that is installed here."""
    from dalidet.pipelines.repository import serialize_again

    for card in serialize_again(model_repository):
        print_lines(f"Serialized {card.model} with DALI {card.libraries['dali']}.")
    print_lines("Another DALI may give other pixels; dalidet verify shows whether it does.")
