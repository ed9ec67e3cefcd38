"""A comparison in sentences and tables, the same in the terminal, the page and `summary.md`."""

import re
from collections.abc import Sequence

from dalidet.client.comparison.result import Contender, Result
from dalidet.client.comparison.trade import Counts, Trade
from dalidet.client.metrics.measures import MEASURES
from dalidet.client.metrics.verdicts.change import MIN_IMAGES_OF_A_SUBSET, Change
from dalidet.client.metrics.verdicts.judgement import MIN_IMAGES
from dalidet.client.report.statement import Statement
from dalidet.client.report.wording import counted, model_labelled_lines, percent, points, sentence, signed, span

Row = tuple[str, ...]

TABLE_HEADERS = ("", "base", "new", "change", "95% interval")
TRADE_HEADERS = ("", "threshold", "objects found", "false boxes")

_NAMED = 5  # classes in a sentence


def reason_for(gate: Change, max_drop: float, is_overall: bool, title: str) -> str:
    """Says why a gate failed or is not settled, and what would settle it. `title` names the kind of AP."""
    where, allowed = "overall" if is_overall else f"in {gate.name}", _allowed(max_drop)
    if gate.outcome == "failed":
        loss = f"{points(-gate.difference)} points {where} (95% interval {span(gate.interval)})"
        return f"{title} fell by {loss}, which is more than the {allowed} that --max-drop allows"
    if not gate.interval:
        needed = MIN_IMAGES if is_overall else MIN_IMAGES_OF_A_SUBSET
        holding = f"{counted(gate.images, 'image')} with {'labelled objects' if is_overall else gate.name}"
        return f"{holding} can neither show a loss nor rule one out. Replay both models on at least {needed}"
    if max_drop >= gate.ap_base:
        return (
            f"the base's AP {where} is only {points(gate.ap_base)}, so no loss could be beyond the {allowed} allowed. "
            "Give a lower --max-drop"
        )
    remedy = "Replay both models on more images"
    if gate.samples_to_settle:
        remedy = f"If the change stays as it is, about {gate.samples_to_settle:,} images would settle it"
    return f"these images do not rule out a loss of {points(-gate.interval[0])} points {where}. {remedy}"


def statement_of(result: Result) -> Statement:
    models = [_model_line("base", result.base), _model_line("new model", result.new)]
    if result.agreement:
        return _of_predictions(result, models)
    assert result.overall
    # Where the whole has failed, the line on the AP already gives the reason.
    reasons = result.reasons[1:] if result.overall.outcome == "failed" else result.reasons
    lead = [_ap_line(result), *map(sentence, reasons), *_passing_lines(result), *_class_lines(result)]
    if result.trade and not result.equal_answers:
        lead += _trade_lines(result.trade)
    lead += model_labelled_lines(result.model_labelled)
    return Statement(result.outcome, _finding(result), lead, models)


def _of_predictions(result: Result, models: list[str]) -> Statement:
    one = result.agreement
    assert one
    if one.share is None:
        return Statement(None, f"Neither model detects anything in {counted(result.samples, 'picture')}", (), models)
    lead = [
        f"In {counted(result.samples, 'picture')}, both models have {counted(one.shared, 'detection')}. "
        f"Only the base has {one.only_base:,} more, and only the new model has {one.only_new:,}.",
        "Without labels, this cannot say which model is better. Compare two replays for that.",
    ]
    return Statement(None, f"The two models agree on {percent(one.share)} of their detections", lead, models)


def _finding(result: Result) -> str:
    assert result.overall and result.max_drop is not None
    overall, (low, high) = result.overall, result.overall.interval or (0, 0)
    classes = [one for one in result.by_class if one.outcome == result.outcome]
    if result.outcome == "failed":
        if overall.outcome == "failed":
            return f"the new model is worse, by {points(-overall.difference)} points of AP"
        return f"the new model is worse in {_listed(classes)}"
    if result.passed:
        if result.equal_answers:
            return "the two models give the same answers"
        if overall.difference < 0:
            return f"the new model's AP is within the allowed {_allowed(result.max_drop)} of the base's"
        if low > 0:
            return f"the new model is better, by {points(overall.difference)} points of AP"
        return "the new model is no worse"
    if overall.outcome == "passed":
        if classes:
            return f"a loss in {_listed(classes)} is not ruled out"
        return "the two replays did not measure the same things"
    if not overall.interval:
        return "there are too few labelled images to compare the two models"
    if result.max_drop >= overall.ap_base:
        return "--max-drop allows the loss of all of the base's AP"
    if high < 0:
        return "the new model is worse, but perhaps by no more than is allowed"
    return "these images cannot show that the new model is no worse"


def _ap_line(result: Result) -> str:
    assert result.overall and result.max_drop is not None
    one, title = result.overall, MEASURES[result.scored_by].title
    line = f"{title} went from {points(one.ap_base)} to {points(one.ap_new)} on {counted(result.samples, 'image')}"
    # Equal answers pass without the interval, which allows for differences that they do not have.
    sureness = f"95% interval {span(one.interval)}; " if one.interval and not result.equal_answers else ""
    return f"{line}: {signed(one.difference)} points ({sureness}a drop of {_allowed(result.max_drop)} is allowed)."


def _passing_lines(result: Result) -> list[str]:
    if not result.passed:
        return []
    if result.equal_answers:
        return ["Their detections differ by no more than rounding."]
    gated = [one for one in result.by_class if one.outcome]
    return [f"A larger drop is also ruled out in {_listed(gated)}."] if gated else []


def _trade_lines(trade: Trade) -> list[str]:
    base, matched, as_many = trade.base, trade.new_at_equal_false_boxes, trade.new_at_equal_found
    setting = f"At {counted(base.false_boxes, 'false box', 'false boxes')} each"
    if matched.false_boxes != base.false_boxes:
        setting = f"With no more false boxes than the base ({matched.false_boxes:,} against {base.false_boxes:,})"
    lines = [
        f"{setting}, the new model finds {matched.found:,} of the {counted(trade.objects, 'labelled object')} and the "
        f"base finds {base.found:,}. The new model loses {trade.lost:,} of the base's, and gains {trade.gained:,}."
    ]
    if as_many:
        false = counted(as_many.false_boxes, "false box", "false boxes")
        lines.append(
            f"To find as many objects as the base, it makes {false} where the base makes {base.false_boxes:,}."
        )
    elif base.found:
        lines.append("At no threshold does it find as many objects as the base.")
    return lines


def _class_lines(result: Result) -> list[str]:
    lines, most = [], result.max_drop or 0
    alone = [one for one in result.by_class if one.interval and one.interval[1] < -most]
    if unsure := [one for one in alone if not one.confirmed and not one.outcome]:
        lines.append(
            f"Possible loss in {_listed(unsure)}. Among {len(result.by_class):,} classes that can be chance; "
            "name a class with --class to make it part of the verdict."
        )
    if gains := [one for one in reversed(result.by_class) if one.confirmed == "gain"]:
        lines.append(f"Confirmed gain in {_listed(gains)}.")
    return lines


def _model_line(role: str, side: Contender) -> str:
    return f"The {role} is {side.model} ({side.build}), with its results in {side.folder}."


def table_rows(result: Result) -> list[Row]:
    named = [(MEASURES[result.scored_by].title, result.overall)] if result.overall else []
    named += [(f"AP of {one.name} objects", one) for one in result.by_size]
    named += [(f"AP of {one.name}", one) for one in result.by_class if one.outcome]
    rows: list[Row] = [
        (name, points(one.ap_base), points(one.ap_new), signed(one.difference), span(one.interval))
        for name, one in named
    ]
    speeds = {
        "images/s": (result.base.images_per_s, result.new.images_per_s),
        "p50 latency, ms": (result.base.latency_ms.p50, result.new.latency_ms.p50),
        "p99 latency, ms": (result.base.latency_ms.p99, result.new.latency_ms.p99),
    }
    # One run of each cannot tell a change of speed from the machine's noise, so none is stated.
    return rows + [(name, f"{base:.1f}", f"{new:.1f}", "", "") for name, (base, new) in speeds.items() if base and new]


def trade_rows(result: Result) -> list[Row]:
    """Empty where there is no trade to weigh."""
    if not (trade := result.trade) or result.equal_answers:
        return []
    named: dict[str, Counts | None] = {
        "base, at its best F1": trade.base,
        "new, with no more false boxes": trade.new_at_equal_false_boxes,
        "new, finding as many objects": trade.new_at_equal_found,
        "new, at its best F1": trade.new_at_best_f1,
    }
    return [
        (name, f"{one.min_score:g}", f"{one.found:,}", f"{one.false_boxes:,}") for name, one in named.items() if one
    ]


def markdown(result: Result) -> str:
    statement = statement_of(result)
    notes = [*statement.details, *(f"Warning: {warning}" for warning in result.warnings)]
    blocks = [
        f"### {_escaped(statement.headline)}",
        *map(_escaped, statement.lead),
        _markdown_table(TABLE_HEADERS, table_rows(result)),
        _markdown_table(TRADE_HEADERS, trade_rows(result)),
        "\n".join(f"- {_escaped(note)}" for note in notes),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_table(headers: Row, rows: Sequence[Row]) -> str:
    head, *body = (f"| {' | '.join(map(_escaped, row))} |" for row in (headers, *rows))
    return "\n".join([head, "|---|" + "--:|" * (len(headers) - 1), *body]) if rows else ""


def _allowed(max_drop: float) -> str:
    return f"{100 * max_drop:g} point{'' if max_drop == 0.01 else 's'}"


def _listed(classes: Sequence[Change]) -> str:
    more = f" and {len(classes) - _NAMED} more" if len(classes) > _NAMED else ""
    return ", ".join(f"{one.name} ({signed(one.difference)} points)" for one in classes[:_NAMED]) + more


def _escaped(text: str) -> str:
    """So that a name stays text: on one line, and with no markup, mention or link."""
    text = re.sub(r"([\\`*_\[\]<>|&~$#!]|:(?=//)|(?<=www)\.)", r"\\\1", " ".join(text.split()))
    return text.replace("@", "@\u2060")  # a backslash does not stop a mention
