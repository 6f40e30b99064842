"""The answer in a few sentences that are true without the rest, and each change's price and speed-up."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from lm.keys import as_typed
from lm.reporting.collecting.arms import Arm, timed_in_turns
from lm.reporting.collecting.factors import level_name
from lm.reporting.collecting.scores import Score
from lm.reporting.pages.document import NOTHING, Table, counted, listing
from lm.reporting.report import Report
from lm.reporting.statistics.ladders import Ratio
from lm.reporting.statistics.t_test import ALPHA, critical_t
from lm.reporting.statistics.verdicts import NEGLIGIBLE, Effect
from lm.storage.records import ARM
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
            return [f"The best setting tried is {report.best_arm.label}."]
        return ["There is only one arm, so there is nothing to compare."]
    if report.question.confirmation:
        return _confirmation(report)

    flipping = []
    varying = []
    on_average = []
    uniform = defaultdict(list)
    effects = report.effects
    if len(effects) > 4:  # The largest come first, since a long list is cut short.
        effects = sorted(effects, key=lambda effect: -abs(effect.estimate.difference or 0))
    for effect in (effect for effect in effects if effect.factor != report.by):
        parts = effect.parts
        if effect.flips:
            flipping.append(f"The answer depends on another setting: {_by_level(list(effect.flips.values())[-1])}")
        elif len({part.outcome for part in parts}) > 1:
            varying.append(_by_level(parts))
        else:
            uniform[(parts or [effect])[0].outcome].append(quoted_name(effect))
            if parts and effect.outcome not in (parts[0].outcome, "cannot tell"):
                on_average.append(f"{quoted_name(effect)} {VERBS[effect.outcome][0]}")

    sentences = (flipping + varying)[:MOST_SPELLED_OUT]
    if left := len(flipping + varying) - len(sentences):
        sentences.append(f"For {counted(left, 'more change')}, the answer depends on another setting.")
    everywhere = f" at every value of {report.by}" if report.by else ""
    for outcome, verbs in VERBS.items():
        if names := uniform[outcome]:
            sentences.append(f"{listing(names)} {verbs[len(names) > 1]}{everywhere}.")
    if names := uniform["cannot tell"]:
        sentences.append(f"Cannot tell for {listing(names, 'or')}{everywhere.replace('every', 'any', 1)}.")
    if on_average:
        sentences.append(f"On average over {report.by}, {listing(on_average)}.")
    if basis := _basis(report.score):
        sentences[0] = f"{basis[0].upper()}{basis[1:]}: {sentences[0]}"
    if report.tried and report.tries > 1 and report.best_arm:
        sentences.append(
            f"The best of {report.tries:,} attempts is {report.best_arm.label}. Confirm it, as that may be chance."
            if report.finalists
            else f"After {report.tries:,} attempts, the baseline is still the best."
        )
    return sentences


def _basis(score: Score) -> str:
    """Say which score the verdicts are on, unless that is the final bits per byte on all tokens."""
    best = "best " if score.metric == "best" else ""
    if not score.measure:
        return f"{best and 'by best score'} {score.tokens}".strip()
    return f"by {best}{score.measure}" + ("" if score.flaw else f" ({score.better} is better)")


def _confirmation(report: Report) -> list[str]:
    effect = report.effects[0]
    fresh = "on fresh seeds" if report.score.measure else "on fresh seeds and unused text"
    where = " ".join(filter(None, [fresh, _basis(report.score)]))
    if report.confirmed is None:
        done = f"{len(effect.paired_seeds)} of its {CONFIRMING_SEEDS} seeds have finished"
        return [f"Not confirmed yet: only {done}. Repeat the command."]
    if report.confirmed:
        size = ", though by too little to matter" if effect.negligible else ""
        return [f"Confirmed: {quoted_name(effect)} helps {where}{size}."]
    if effect.verdict == "hurts":
        return [f"Not confirmed: {quoted_name(effect)} hurts {where}."]
    return [f"Not confirmed: {where}, seed variance could explain how {quoted_name(effect)} did."]


def about_the_winner(report: Report) -> str:
    if not (report.best_arm and (winner := report.winner)):
        return ""
    how = ", compared seed for seed," * report.seeds_differ
    whose = f"The arm with the best mean score{how} is {arm_name(report, report.best_arm)}. Its"
    when = ""
    if winner.step is None:
        when = ", with earlier weights than its last"
    elif winner.step != winner.run.steps:
        when = f", with the weights of step {winner.step:,}"
    value = winner.run.score.value if report.score.measure and winner.run.score else winner.score
    score = f"{value:.4f} {report.score.unit}"
    return f"{whose if report.factors else 'The'} best run is seed {winner.run.seed}, at {score}{when}."


def against_ngram_baseline(report: Report) -> str | None:
    if not ((result := report.ngram_result) and report.best_arm and report.best_arm.score):
        return None
    return result.against_counts("the best arm" if len(report.arms) > 1 else "this model", report.best_arm.score)


def arm_name(report: Report, arm: Arm) -> str:
    return f"{arm.label} (text {report.texts.index(arm.text) + 1})" if len(report.texts) > 1 else arm.label


def quoted_name(effect: Effect) -> str:
    return f'"{effect.name}"' if effect.factor == ARM else effect.name


def _by_level(parts: Sequence[Effect]) -> str:
    """Return a sentence such as "model.ple=true helps at train.epochs=1 and hurts at 16; cannot tell at 4."."""
    where: dict[str, list[str]] = {}
    for part in sorted(parts, key=lambda part: part.outcome == "cannot tell"):
        level = as_typed(part.at) if where else level_name(part.by or "", part.at)
        where.setdefault(part.outcome, []).append(level)
    clauses = [f"{VERBS[outcome][0]} at {listing(at)}" for outcome, at in where.items() if outcome in VERBS]
    unknown = f"; cannot tell at {listing(where['cannot tell'], 'or')}" if "cannot tell" in where else ""
    return f"{quoted_name(parts[0])} {', and '.join(clauses)}{unknown}."


SIZES = {"parameters": "parameters", "flops_per_token": "FLOPs per token"}
LEAST_CHANGE = 0.01
MOST_SENTENCES = 3


def price(report: Report, effect: Effect) -> str:
    """Return a phrase such as "parameters +60%, training speed -8%". A speed is given only for arms timed together."""
    arms = report.paired_arms(effect)
    parts = []
    for field, words in SIZES.items():
        sizes = [(old, new) for base, changed in arms if (old := base.mean(field)) and (new := changed.mean(field))]
        if sizes and (extra := round(fmean(new - old for old, new in sizes))):
            change = fmean(new / old - 1 for old, new in sizes)
            parts.append(f"{words} {change:+.0%}" if abs(change) >= LEAST_CHANGE else f"{words} {extra:+,}")

    changes = []
    errors = []
    for base, changed in filter(timed_in_turns, arms):
        if base.timing and base.timed_speed and changed.timing and changed.timed_speed:
            changes.append(math.log(changed.timed_speed / base.timed_speed))
            errors.append(math.hypot(base.timing.error, changed.timing.error))
    # This is corrected for the number of changes, or a long table would show some difference in speed by chance.
    noise = critical_t(math.inf, ALPHA / len(report.effects)) * fmean(errors or [0])
    if changes and len(changes) == len(arms) and abs(change := fmean(changes)) > max(noise, LEAST_CHANGE):
        parts.append(f"training speed {math.expm1(change):+.0%}")
    return ", ".join(parts)


def speedup_sentences(report: Report) -> list[str]:
    """Return a sentence for each of the first few arms that have a speed-up. The table has them all."""
    sentences = []
    for arm, found in report.speedups.items():
        ratios = {" times the compute": found.flops, " times the time": found.seconds}
        amounts = ", or ".join(_times(ratio, unit) for unit, ratio in ratios.items() if ratio)
        if arm is not report.ladder_of[arm].baseline:
            sentences.append(f"{arm.label}: {found.note or f'the baseline needs {amounts} to reach this score'}.")
    return sentences[:MOST_SENTENCES]


def _times(ratio: Ratio | None, unit: str = "") -> str:
    if not ratio:
        return NOTHING
    value, low, high = (end and f"{end:.3g}" for end in ratio)
    if not value:
        bound = f"more than {low}" if low else f"less than {high}" if high else "an unknown number of"
        return bound + (unit or " times")
    if low and high:
        return f"{value}{unit}" if low == high else f"{value}{unit} ({low} to {high})"
    span = f"at least {low}" if low else f"at most {high}" if high else "too few seeds for an interval"
    return f"{value}{unit} ({span})"


def speedups(report: Report) -> Table:
    rows = [
        {"Arm": arm.label, "In FLOPs": _times(found.flops), "In seconds": _times(found.seconds), "Note": found.note}
        for arm, found in report.speedups.items()
    ]
    caption = (
        "A speed-up is what the baseline must spend to reach the arm's score, divided by what the arm spent. Above 1, "
        "the arm saves work. The brackets hold 95% confidence intervals, and those in seconds include the timing error."
    )
    return Table("Speed-ups", rows, caption, listed={"Note": "{}"}, not_in_latex=["Note"])
