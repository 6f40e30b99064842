"""The headline: a few sentences that are true without the rest of the report."""

from collections import defaultdict
from collections.abc import Sequence

from lm.reporting.collecting.factors import level_name, show
from lm.reporting.findings.effects import NEGLIGIBLE, Effect
from lm.reporting.pages.wording import counted, listing
from lm.reporting.report import Report
from lm.runs.arm_id import ARM

MOST_SPELLED_OUT = 3  # changes whose answer differs from level to level
# What is said of one change, and of several.
VERBS = {
    "helps": ("helps", "help"),
    "hurts": ("hurts", "hurt"),
    NEGLIGIBLE: ("makes too small a difference to matter", "make too small a difference to matter"),
}


def answer(report: Report) -> list[str]:
    if all(run.crashed for arm in report.arms.values() for run in arm.runs):
        return ["No run has finished, so there is nothing to compare."]
    if not report.effects:
        if report.tuned and report.best_arm:
            return [f"The best level tried is {report.best_arm.label}."]
        return ["There is only one arm, so there is nothing to compare."]

    levels = defaultdict(list)
    for part in report.effects_by:
        levels[part.factor, part.level].append(part)
    flipping, varying, on_average = [], [], []
    uniform = defaultdict(list)
    # The largest come first, since a long list is cut short.
    largest = sorted(report.effects, key=lambda effect: -abs(effect.estimate.difference or 0))
    for effect in (
        effect for effect in (largest if len(largest) > 4 else report.effects) if effect.factor != report.by
    ):
        parts = levels[effect.factor, effect.level]
        if effect.flips:
            flipping += [f"The sign flips: {_by_level(flip.parts)}" for flip in effect.flips[-1:]]
        elif len({part.outcome for part in parts}) > 1:
            varying.append(_by_level(parts))
        else:
            uniform[(parts or [effect])[0].outcome].append(_name(effect))
            if parts and effect.outcome not in (parts[0].outcome, "cannot tell"):
                on_average.append(f"{_name(effect)} {VERBS[effect.outcome][0]}")

    sentences = (flipping + varying)[:MOST_SPELLED_OUT]
    if left := len(flipping[MOST_SPELLED_OUT:]):
        sentences.append(f"The sign also flips for {counted(left, 'more change')}.")
    if left := len(varying[max(0, MOST_SPELLED_OUT - len(flipping)) :]):
        sentences.append(f"For {counted(left, 'more change')}, the answer varies with {report.by}.")
    for outcome, verbs in VERBS.items():
        if names := uniform[outcome]:
            where = f" at every level of {report.by}" if report.by else ""
            sentences.append(f"{listing(names)} {verbs[len(names) > 1]}{where}.")
    if names := uniform["cannot tell"]:
        sentences.append(
            f"Cannot tell for {listing(names, 'or')}{f' at any level of {report.by}' if report.by else ''}."
        )
    if on_average:
        sentences.append(f"On average over {report.by}, {listing(on_average)}.")
    if basis := _basis(report):
        sentences[0] = f"{basis.capitalize()}: {sentences[0]}"
    return sentences


def _basis(report: Report) -> str:
    words = []
    if report.metric == "best":
        words.append("by best score")
    if report.trained:
        words.append(on_tokens(report))
    return " ".join(words)


def on_tokens(report: Report) -> str:
    if report.masks_differ:
        return "on the tokens that all arms train on"
    return "on the trained tokens" if report.trained else ""


def _name(effect: Effect) -> str:
    return f'"{effect.name}"' if effect.factor == ARM else effect.name


def _by_level(parts: Sequence[Effect]) -> str:
    """Such as "model.ple=true helps at train.epochs=1 and hurts at 16; cannot tell at 4."."""
    where: dict[str, list[str]] = {}
    for part in sorted(parts, key=lambda part: part.outcome == "cannot tell"):
        level = show(part.at) if where else level_name(part.by or "", part.at)
        where.setdefault(part.outcome, []).append(level)
    clauses = [f"{VERBS[outcome][0]} at {listing(at)}" for outcome, at in where.items() if outcome in VERBS]
    unknown = f"; cannot tell at {listing(where['cannot tell'], 'or')}" if "cannot tell" in where else ""
    return f"{_name(parts[0])} {', and '.join(clauses)}{unknown}."
