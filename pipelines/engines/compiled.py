"""The compiled engine: an exported PyTorch program, which the server fuses and captures."""

from pathlib import Path

from dalidet.builds.card import Card
from dalidet.pipelines.engines import Builder, trial_photos
from dalidet.pipelines.models import ModelSource, NoProgram


def _save(source: ModelSource, card: Card, path: Path) -> None:
    """Raises `NoProgram` unless the engine will start with the result."""
    from dalidet.pipelines.models.onnx.photos import photo_pixels
    from dalidet.programs.archive import save_program
    from dalidet.programs.trial import try_program

    try:
        program = source.program(card)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # this machine's paths
        program.example_inputs = None
        save_program(program, path)
        # A file's graph was traced at one of its shapes, and may have assumed something that another lacks.
        others = [photo_pixels(card.preprocessing, shape_hw)[:1] for shape_hw in card.shapes_hw[1:] if card.onnx]
        is_finite = try_program(path, trial_photos(card), *others)
    except (RuntimeError, AssertionError, IndexError, KeyError, TypeError) as error:
        raise NoProgram(f"the engine cannot run its program ({' '.join(str(error).split())[:200]})") from None
    if card.device == "gpu" and not is_finite:  # the server's warm-up would fail
        raise NoProgram(f"in {card.precision} it gives NaN or infinity for an ordinary photo")


BUILDER = Builder(_save)
