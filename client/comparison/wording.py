"""A comparison in a few sentences and one table, the same in the terminal, the page and `summary.md`."""

import re
from collections.abc import Sequence

from dalidet.client.comparison.result import Result
from dalidet.client.metrics.measures import MEASURES
from dalidet.client.metrics.verdicts.change import MIN_IMAGES_OF_A_SUBSET, Change
from dalidet.client.metrics.verdicts.judgement import MIN_IMAGES
from dalidet.client.report.wording import model_labelled_lines, percent, points, signed, span

TABLE_HEADERS = ("", "base", "new", "change", "95% interval")

_NAMED = 5  # classes in a sentence
_NO_LABELS = "Without labels, agreement cannot say which model is better; compare two replays for that"


def reason_for(gate: Change, max_drop: float, is_overall: bool, title: str) -> str:
    """Why it failed, or is not settled. `title` names the kind of AP."""
    where, allowed = "overall" if is_overall else f"in {gate.name}", f"the {points(max_drop)} allowed"
    if gate.outcome == "failed":
        loss = f"{points(-gate.difference)} {where} (95%: {span(gate.interval)})"
        return f"{title} fell by {loss}, which is beyond {allowed}"
    if not gate.interval:
        needed = MIN_IMAGES if is_overall else MIN_IMAGES_OF_A_SUBSET
        return f"{gate.images} images with objects can neither show a loss {where} nor rule one out; it takes {needed}"
    if max_drop >= gate.ap_base:
        return f"the base's AP {where} is only {points(gate.ap_base)}, so no loss could be beyond {allowed}"
    remedy = f"; about {gate.samples_to_settle:,} samples would settle it" if gate.samples_to_settle else ""
    return f"these samples do not rule out a loss of {points(-gate.interval[0])} {where}, beyond {allowed}{remedy}"


def headline(result: Result) -> str:
    if agreement := result.agreement:
        if agreement.share is None:
            return "Neither model detects anything"
        return f"The two models agree on {percent(agreement.share)} of their detections"
    assert result.overall and result.outcome
    if result.passed and result.equal_answers:
        return "Passed: the two models give the same answers"
    if result.outcome == "failed" and result.overall.outcome != "failed":
        return (
            f"Failed: the new model is worse in {_listed([one for one in result.by_class if one.outcome == 'failed'])}"
        )
    low, high = result.overall.interval or (0, 0)
    standing = "is better" if low > 0 else "is worse" if high < 0 else "is not clearly better or worse"
    return f"{result.outcome.capitalize()}: the new model {standing} overall"


def sentences(result: Result) -> list[str]:
    lines = [reason[0].upper() + reason[1:] for reason in result.reasons]
    if one := result.agreement:
        apart = f"{one.only_base:,} only in the base, {one.only_new:,} only in the new"
        return [f"{result.samples:,} items: {one.shared:,} detections in both, {apart}", _NO_LABELS]
    if result.passed and result.equal_answers:
        lines.append(f"Their detections differ by no more than rounding on these {result.samples:,} samples")
    elif result.passed:
        gated = [one for one in result.by_class if one.outcome]
        where = f"overall or in {_listed(gated)}" if gated else "overall"
        lines.append(f"These samples rule out a loss of more than {points(result.max_drop)} {where}")
    alone = [one for one in result.by_class if one.interval and one.interval[1] < -(result.max_drop or 0)]
    if unsure := [one for one in alone if not one.confirmed and not one.outcome]:
        lines.append(f"Possible loss in {_listed(unsure)}; among {len(result.by_class):,} classes it may be chance")
    if gains := [one for one in reversed(result.by_class) if one.confirmed == "gain"]:
        lines.append(f"Confirmed gain in {_listed(gains)}")
    lost, gained = sum(one.lost for one in result.by_class), sum(one.gained for one in result.by_class)
    lines.append(f"{result.samples:,} samples; the new model lost {lost:,} objects and gained {gained:,}")
    return lines + model_labelled_lines(result.model_labelled)


def table_rows(result: Result) -> list[tuple[str, ...]]:
    named = [(MEASURES[result.scored_by].title, result.overall)] if result.overall else []
    named += [(f"AP {one.name}", one) for one in result.by_size]
    named += [(f"AP of {one.name}", one) for one in result.by_class if one.outcome]
    rows: list[tuple[str, ...]] = [
        (name, points(one.ap_base), points(one.ap_new), signed(one.difference), span(one.interval))
        for name, one in named
    ]
    speeds = {
        "images/s": (result.base.images_per_s, result.new.images_per_s),
        "p50 ms": (result.base.latency_ms.p50, result.new.latency_ms.p50),
        "p99 ms": (result.base.latency_ms.p99, result.new.latency_ms.p99),
    }
    # One run of each cannot tell a change of speed from the machine's noise, so none is stated.
    return rows + [(name, f"{base:.1f}", f"{new:.1f}", "", "") for name, (base, new) in speeds.items() if base and new]


def markdown(result: Result) -> str:
    rows = [TABLE_HEADERS, *table_rows(result)]
    table = [f"| {' | '.join(map(_escaped, row))} |" for row in rows]
    models = f"Base: {result.base.model} ({result.base.build}). New: {result.new.model} ({result.new.build})"
    notes = [*sentences(result), *(f"Warning: {warning}" for warning in result.warnings), models]
    lines = [f"### {_escaped(headline(result))}", "", table[0], "|---|--:|--:|--:|--:|", *table[1:], ""]
    return "\n".join([*lines, *(f"- {_escaped(note)}" for note in notes)]) + "\n"


def _listed(classes: Sequence[Change]) -> str:
    more = f" and {len(classes) - _NAMED} more" if len(classes) > _NAMED else ""
    return ", ".join(f"{one.name} ({signed(one.difference)})" for one in classes[:_NAMED]) + more


def _escaped(text: str) -> str:
    """So that a name stays text: on one line, and with no markup, mention or link."""
    text = re.sub(r"([\\`*_\[\]<>|&~$#!]|:(?=//)|(?<=www)\.)", r"\\\1", " ".join(text.split()))
    return text.replace("@", "@\u2060")  # a backslash does not stop a mention
