"""A check from start to end: the search, what it says of each question, and the recipe that results."""

import itertools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from dalidet.data.classes import Names
from dalidet.data.store import Shards
from dalidet.errors import InputError
from dalidet.pipelines.checking.examples import read_examples
from dalidet.pipelines.checking.questions import Question, Setting, questions_of
from dalidet.pipelines.checking.scoring import LEAST_SCORE, ROUNDS, Scoreboard
from dalidet.pipelines.models.onnx.file import chooser_of
from dalidet.pipelines.recipe import Recipe

log = logging.getLogger(__name__)


def checked(recipe: Recipe, shards: Shards, numbering: Names | None) -> Recipe:
    path = Path(recipe.model).expanduser().resolve()
    chooser = chooser_of(path, recipe)
    questions = questions_of(chooser, recipe)
    usual = Setting(**{question.name: question.values[0] for question in questions})
    examples = read_examples(shards, recipe, usual.reading.outputs.class_names, numbering, limit=ROUNDS[-1])
    objects = sum(len(one.category_ids) for one in examples.images)
    log.info("Checking %s on %d images, which show %d labelled objects", path.name, len(examples.images), objects)
    board = Scoreboard(chooser.run, examples, usual.reading)
    best = _search(board, questions, usual)
    if board.score(best) < LEAST_SCORE:
        raise InputError(
            f"{path} finds almost none of the labelled objects, whichever settings are tried. Check that names in "
            "the recipe lists the classes in the model's own order. If the labels have class numbers but no names, "
            "check --classes and label_format too"
        )
    chosen = {question.name: _conclude(board, question, best) for question in questions}
    return _recipe_with(recipe, path, Setting(**chosen))


def _search(board: Scoreboard, questions: list[Question], usual: Setting) -> Setting:
    """The best setting, whatever the recipe allows: one wrong key would otherwise hide every other answer.

    A wrong reading or wrong colours can leave nothing to see, so those are first tried in every combination.
    """
    grave = {one.name: one.values for one in questions if one.name in ("reading", "scale", "channels")}
    combinations = (dict(zip(grave, values, strict=True)) for values in itertools.product(*grave.values()))
    best = board.best_of([replace(usual, **values) for values in combinations])
    for question in questions * 2:  # the first were asked before the last had changed
        best = best.with_value(question, _favourite(board, question, question.values, best))
    return best


def _favourite(board: Scoreboard, question: Question, values: list[Any], others: Setting) -> Any:
    """The value that scores best, unless the first is known and not clearly worse."""
    settings = [others.with_value(question, value) for value in values]
    if not any(board.differ(settings[0], setting) for setting in settings):
        return values[0]
    best = board.best_of(settings)
    stays = question.is_known and not board.beats(best, settings[0], question.clear_lead)
    return values[0] if stays else getattr(best, question.name)


def _conclude(board: Scoreboard, question: Question, best: Setting) -> Any:
    """Returns the value to build with, and says how it did against its closest rival."""
    value = _favourite(board, question, question.allowed, best)
    ours = best.with_value(question, value)
    others = (best.with_value(question, other) for other in question.values)
    rivals = [other for other in others if board.differ(ours, other)]
    if not rivals:
        return value
    board.best_of([ours, *rivals])
    unbeaten = [rival for rival in rivals if not board.beats(ours, rival, question.clear_lead)]
    rival = max(unbeaten or rivals, key=lambda one: board.score(one, ours) - board.score(ours, one))
    taken, other = question.describe(value), question.describe(getattr(rival, question.name))
    scores = f"{100 * board.score(ours, rival):.1f} against {100 * board.score(rival, ours):.1f}"
    if board.beats(rival, ours, question.clear_lead):
        log.warning("the build keeps the recipe's %s, but that scores clearly worse than %s: %s", taken, other, scores)
    elif not unbeaten:
        if not question.is_detail or value != question.values[0]:
            log.info("Clearly best: %s, which scores %s for %s", taken, scores, other)
    elif not question.is_detail:
        _say_open(question, value, f"these images cannot tell {taken} from {other} ({scores})")
    return value


def _say_open(question: Question, value: Any, tie: str) -> None:
    if len(question.allowed) == 1:
        log.info("Not settled: %s, so the build keeps the recipe's setting", tie)
    elif question.is_known and value == question.values[0]:
        log.info("Not settled: %s, so the build takes the first, which is usual for this kind of file", tie)
    else:
        log.warning("%s. The first is only a guess: set it as in training, or check with more images", tie)


def _recipe_with(recipe: Recipe, path: Path, setting: Setting) -> Recipe:
    own = recipe.model_dump(exclude_unset=True, exclude_none=True)
    given = own.get("onnx", {})
    found = setting.reading.keys | setting.pixel_keys()
    onnx = given | {key: value for key, value in found.items() if key not in given}
    return Recipe(**own | {"model": str(path), "resize": setting.resize, "onnx": onnx})
