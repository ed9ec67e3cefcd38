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
    device: Annotated[str | None, Option(metavar="cpu|gpu", help="Default: what this machine has.")] = None,
    out: options.Out = Path("model_repository"),
    recipe: Annotated[Path | None, Option(metavar="FILE", help="A TOML recipe; flags override it.")] = None,
    name: Annotated[str | None, Option(metavar="PREFIX", help="Prefixes every model, to share a server.")] = None,
    resize: Annotated[str | None, Option(metavar="MODE", help="letterbox, stretch or checkpoint.")] = None,
    canvas: Annotated[str | None, Option(metavar="HxW", help="The detector's input, such as 800x1088.")] = None,
    label_format: Annotated[
        str | None, Option(metavar="FORMAT", help="xyxy (default), xywh or cxcywh; add _normalised for 0 to 1.")
    ] = None,
    precision: Annotated[str | None, Option(metavar="fp32|fp16", help="Default: fp16 on GPU, else fp32.")] = None,
    engine: Annotated[str | None, Option(metavar="NAME", help="onnx, compiled or tensorrt.")] = None,
    max_batch_size: Annotated[int | None, Option(metavar="N", help="Images in one batch.")] = None,
    max_detections: Annotated[
        int | None, Option(metavar="N", help="Detections for one image. Default: the model's own limit.")
    ] = None,
    max_boxes: Annotated[int | None, Option(metavar="N", help="Most labels for one image.")] = None,
    max_pixels: Annotated[int | None, Option(metavar="N", help="Pixels in one image (default 2^28).")] = None,
    max_file_bytes: Annotated[int | None, Option(metavar="N", help="Bytes in one file (default 2^27).")] = None,
    check: Annotated[
        list[str] | None,
        Option(metavar="SHARDS", help="Labelled images, on which an .onnx file's colours, scale and resize are found."),
    ] = None,
    classes: options.Classes = None,
    thresholds: options.ThresholdsToStore = None,
    new_version: Annotated[
        bool, Option("--new-version", help="Add the build beside the live one, for dalidet rollout.")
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
    print_lines(f"Built {card.model} for {card.device.upper()}: {card.engine}, {card.precision}, {size}.")
    version, where = card.model_version, f"--model-repository {shlex.quote(str(out))}"
    if new_version:
        named = f" --name {settings.name}" if settings.name else ""
        print_lines(f"It is version {version}, not yet live; try it with --name {card.name}.")
        print_lines(f"Switch to it with: dalidet rollout {version} {where}{named} --url HOST:PORT")
    else:
        print_lines(f"Serve it with: dalidet serve {where}")


def serialize(model_repository: Annotated[Path, Option(metavar="DIR")] = Path("model_repository")) -> None:
    """Write a repository's pipelines again with the DALI that is installed here, as in another of NVIDIA's images."""
    from dalidet.pipelines.repository import serialize_again

    for card in serialize_again(model_repository):
        print_lines(f"Serialized {card.model} with DALI {card.libraries['dali']}.")
    print_lines("Another DALI may give other pixels; dalidet verify shows whether it does.")
