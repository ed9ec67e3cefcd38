"""Which models a build has, and the files of each."""

import math
from pathlib import Path

import numpy as np

from dalidet import admit
from dalidet.builds.card import Card
from dalidet.builds.engines import ENGINES
from dalidet.pipelines.dali.graphs import engine_graphs, graphs_of, serialize
from dalidet.pipelines.dali.video import video_graph
from dalidet.pipelines.engines import builder_of
from dalidet.pipelines.ensembles import configs
from dalidet.pipelines.ensembles.configs import Model, ensemble
from dalidet.pipelines.ensembles.tensors import LABEL_OUTPUTS, detector_outputs, frame_outputs, named, sample_tensors
from dalidet.pipelines.ensembles.warmup import blank_sample, photo_inputs, warm_with, warm_with_zeros

_ADMIT_ENTRY = b'''"""Triton's entry point to the admission rules beside it."""

from admit.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''


def models_of(card: Card) -> dict[str, Model]:
    """Every model by its role, complete but for the detector's weights."""
    models = {"admit": Model(configs.admit_config(card), _admission_files())}
    for role, graph in graphs_of(card).items():
        config = configs.dali_config(card, role, graph.inputs, graph.outputs, handles_pixels=graph.handles_pixels)
        models[role] = Model(config, {"1/model.dali": serialize(graph, card)})
    config = configs.detector_config(card)
    builder_of(card).configure(config, card)
    if ENGINES[card.engine].decodes:
        graphs = engine_graphs(card) | {"video.dali": video_graph(card)}
        pipelines = {f"1/{name}": serialize(graph, card) for name, graph in graphs.items()}
        models["detector"] = Model(config, pipelines)
        detecting = evaluating = ["detector"]
        if card.device == "gpu":  # only `preprocess` uses this step, and a second process takes a gigabyte of the GPU
            models["decode_image"].config.parameters["on_demand"].string_value = "yes"
    else:
        models["detector"] = Model(config)
        detecting = ["admit", "decode_image", "detector"]
        evaluating = ["admit", "decode_npy", "prepare_boxes", "decode_image", "detector"]
    if card.sample:
        models["prepare_sample"].config.max_batch_size = _sample_batch_size(card)
    if card.device == "gpu":
        _add_warmup(card, models)

    ensembles = {
        "detect": (detecting, ["IMAGE"], detector_outputs(card)),
        "evaluate": (evaluating, ["IMAGE", "LABELS"], (*detector_outputs(card), *LABEL_OUTPUTS)),
        "preprocess": (
            ["admit", "decode_npy", "decode_image", "prepare_canvas_boxes"],
            ["IMAGE", "LABELS"],
            ("PIXELS", "CANVAS_TARGETS", "TARGET_COUNT", "GEOMETRY"),
        ),
    }
    if ENGINES[card.engine].decodes:
        ensembles["detect_video"] = (["detector"], ["VIDEO", "FRAMES"], frame_outputs(card))
        ensembles["detect_stream"] = (["detector"], ["PACKETS", "STREAM"], frame_outputs(card))
    wiring = {role: (steps, named(card, *ins), named(card, *outs)) for role, (steps, ins, outs) in ensembles.items()}
    if card.sample:
        models["admit_sample"] = Model(configs.admit_sample_config(card), _admission_files())
        inputs, _, outputs = sample_tensors(card)
        seed = named(card, "SEED") if card.sample.augment else []
        wiring["sample"] = (["admit_sample", "prepare_sample"], inputs + seed, outputs)
    for role, (steps, inputs, outputs) in wiring.items():
        step_configs = [models[step].config for step in steps]
        config = configs.ensemble_config(card, role, step_configs, inputs, outputs)
        models[role] = ensemble(config, card.model_version)
    return models


def _sample_batch_size(card: Card) -> int:
    """Fewer samples where each has many pictures: 32 clips of 64 frames would be 13 GB of pixels."""
    assert card.sample
    pictures = card.sample.clip.max_frames if card.sample.clip else len(card.sample.image_inputs())
    return min(card.scheduling.max_batch_size, math.ceil(4 * card.scheduling.max_batch_size / pictures))


def _add_warmup(card: Card, models: dict[str, Model]) -> None:
    photo = photo_inputs(card)
    inputs = {"detector" if ENGINES[card.engine].decodes else "decode_image": photo}
    if "IMAGE" in photo:
        inputs["admit"] = photo
    if card.sample:
        inputs["prepare_sample"] = blank_sample(card) | {"SEED": np.zeros(1, np.int64)}
    if card.preprocessing.canvas_hw and not ENGINES[card.engine].decodes:
        models["detector"].files.update(warm_with_zeros(models["detector"].config, card.shapes_hw))
    for role, sample in inputs.items():
        models[role].files.update(warm_with(models[role].config, sample))


def _admission_files() -> dict[str, bytes]:
    """A copy of the rules, so that the repository runs where dalidet is not installed."""
    package = Path(admit.__file__).parent
    sources = {path.relative_to(package): path for path in package.rglob("*") if path.suffix in (".py", ".c")}
    return {"1/model.py": _ADMIT_ENTRY} | {f"1/admit/{name}": path.read_bytes() for name, path in sources.items()}
