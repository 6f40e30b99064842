"""The headline: a few sentences that are true without the rest of the report."""

from collections import defaultdict
from collections.abc import Sequence

from lm.keys import as_typed
from lm.reporting.collecting.arms import Arm
from lm.reporting.collecting.factors import level_name
from lm.reporting.findings.effects import NEGLIGIBLE, Effect
from lm.reporting.pages.wording import counted, listing
from lm.reporting.report import Report
from lm.storage.arm_id import ARM
from lm.storage.sweep_record import CONFIRMING_SEEDS

MOST_SPELLED_OUT = 3  # changes whose answer differs from level to level
# What is said of one change, and of several.
VERBS = {
    "helps": ("helps", "help"),
    "hurts": ("hurts", "hurt"),
    NEGLIGIBLE: ("makes too small a difference to matter", "make too small a difference to matter"),
}


def answer(report: Report) -> list[str]:
    if all(run.crashed for run in report.compared_runs):
        return ["No run has finished, so there is nothing to compare."]
    if not report.effects:
        if report.tuned and report.best_arm:
            return [f"The best level tried is {report.best_arm.label}."]
        return ["There is only one arm, so there is nothing to compare."]
    if report.record.question.confirmation:
        return _confirmation(report)

    flipping = []
    varying = []
    on_average = []
    uniform = defaultdict(list)
    effects = report.effects
    if len(effects) > 4:  # the largest come first, since a long list is cut short
        effects = sorted(effects, key=lambda effect: -abs(effect.estimate.difference or 0))
    for effect in (effect for effect in effects if effect.factor != report.by):
        parts = [part for part in report.effects_by if (part.factor, part.level) == (effect.factor, effect.level)]
        if effect.flips:
            flipping.append(f"The sign flips: {_by_level(list(effect.flips.values())[-1])}")
        elif len({part.outcome for part in parts}) > 1:
            varying.append(_by_level(parts))
        else:
            uniform[(parts or [effect])[0].outcome].append(quoted_name(effect))
            if parts and effect.outcome not in (parts[0].outcome, "cannot tell"):
                on_average.append(f"{quoted_name(effect)} {VERBS[effect.outcome][0]}")

    sentences = (flipping + varying)[:MOST_SPELLED_OUT]
    if left := len(flipping[MOST_SPELLED_OUT:]):
        sentences.append(f"The sign also flips for {counted(left, 'more change')}.")
    if left := len(varying[max(0, MOST_SPELLED_OUT - len(flipping)) :]):
        sentences.append(f"For {counted(left, 'more change')}, the answer varies with {report.by}.")
    for outcome, (one, several) in VERBS.items():
        if names := uniform[outcome]:
            where = f" at every level of {report.by}" if report.by else ""
            sentences.append(f"{listing(names)} {several if len(names) > 1 else one}{where}.")
    if names := uniform["cannot tell"]:
        where = f" at any level of {report.by}" if report.by else ""
        sentences.append(f"Cannot tell for {listing(names, 'or')}{where}.")
    if on_average:
        sentences.append(f"On average over {report.by}, {listing(on_average)}.")
    if basis := f"{'by best score' if report.metric == 'best' else ''} {on_tokens(report)}".strip():
        sentences[0] = f"{basis.capitalize()}: {sentences[0]}"
    return sentences + _tries(report)


def _tries(report: Report) -> list[str]:
    if not report.tries.in_turn:
        return []
    count = report.tries.count
    if count == 1 or not report.best_arm:
        return []
    if report.finalists:
        return [f"The best of {count:,} tries is {report.best_arm.label}, which is flattered until you confirm it."]
    return [f"After {count:,} tries, the baseline is still the best."]


def _confirmation(report: Report) -> list[str]:
    effect = report.effects[0]
    where = " ".join(filter(None, ["on fresh seeds and unused text", on_tokens(report)]))
    if report.confirmed is None:
        done = f"{len(effect.paired_seeds)} of its {CONFIRMING_SEEDS} seeds have finished"
        return [f"Not confirmed yet: only {done}. Repeat the command."]
    if report.confirmed:
        size = ", though by too little to matter" if effect.negligible else ""
        return [f"Confirmed: {quoted_name(effect)} helps {where}{size}."]
    if effect.verdict == "hurts":
        return [f"Not confirmed: {quoted_name(effect)} hurts {where}."]
    return [f"Not confirmed: {where}, luck could explain how {quoted_name(effect)} did."]


def about_the_winner(report: Report) -> str | None:
    if not (report.best_arm and (winner := report.winner)):
        return None
    ranking = "Lowest mean, seed for seed" if report.seeds_differ else "Lowest mean"
    whose = f"{ranking}: {arm_name(report, report.best_arm)}. Its" if report.factors else "The"
    when = ""
    if winner.step is None:
        when = ", with earlier weights than its last"
    elif winner.run.result and winner.step != winner.run.result.steps:
        when = f", with the weights of step {winner.step:,}"
    return f"{whose} best run is seed {winner.run.seed}, at {winner.score:.4f} {unit(report)}{when}."


def against_counts(report: Report) -> str | None:
    if not ((result := report.measured_by_counts) and report.best_arm and report.best_arm.score):
        return None
    return result.against_counts("the best arm" if len(report.arms) > 1 else "this model", report.best_arm.score)


def arm_name(report: Report, arm: Arm) -> str:
    return f"{arm.label} (text {report.texts.index(arm.text) + 1})" if len(report.texts) > 1 else arm.label


def unit(report: Report) -> str:
    return f"bits per byte {on_tokens(report)}".strip()


def on_tokens(report: Report) -> str:
    if report.masks_differ:
        return "on the tokens that all arms train on"
    return "on the trained tokens" if report.trained else ""


def quoted_name(effect: Effect) -> str:
    return f'"{effect.name}"' if effect.factor == ARM else effect.name


def _by_level(parts: Sequence[Effect]) -> str:
    """Such as "model.ple=true helps at train.epochs=1 and hurts at 16; cannot tell at 4."."""
    where: dict[str, list[str]] = {}
    for part in sorted(parts, key=lambda part: part.outcome == "cannot tell"):
        level = as_typed(part.at) if where else level_name(part.by or "", part.at)
        where.setdefault(part.outcome, []).append(level)
    clauses = [f"{VERBS[outcome][0]} at {listing(at)}" for outcome, at in where.items() if outcome in VERBS]
    unknown = f"; cannot tell at {listing(where['cannot tell'], 'or')}" if "cannot tell" in where else ""
    return f"{quoted_name(parts[0])} {', and '.join(clauses)}{unknown}."
