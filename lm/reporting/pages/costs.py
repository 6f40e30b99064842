"""What each change costs and what it is worth, in words."""

import math
from statistics import fmean

from lm.reporting.collecting.arms import timed_in_turns
from lm.reporting.findings.effects import Effect
from lm.reporting.findings.ladders import Ratio, Speedup
from lm.reporting.pages.document import Table
from lm.reporting.pages.wording import NOTHING, counted
from lm.reporting.report import Report
from lm.reporting.statistics.t_test import ALPHA, critical_z

SIZES = {"parameters": "parameters", "flops_per_token": "FLOPs per token"}
LEAST_CHANGE = 0.01
MOST_SENTENCES = 3


def price(report: Report, effect: Effect) -> str:
    """Such as "+2 parameters, training speed -8%". Sizes are exact, and a speed is one that was timed in turns."""
    results = [(base.result, changed.result) for base, changed in report.paired_runs(effect)]
    parts = []
    for measure, words in SIZES.items():
        pairs = [(getattr(base, measure, 0), getattr(changed, measure, 0)) for base, changed in results]
        pairs = [(base, changed) for base, changed in pairs if 0 < base * changed < math.inf]
        if not pairs:
            continue
        if abs(change := fmean(changed / base - 1 for base, changed in pairs)) >= LEAST_CHANGE:
            parts.append(f"{words} {change:+.0%}")
        elif extra := round(fmean(changed - base for base, changed in pairs)):
            parts.append(f"{extra:+,} {words.removesuffix('s') if abs(extra) == 1 else words}")
    if abs(change := _change_in_speed(report, effect)) >= LEAST_CHANGE:
        parts.append(f"training speed {change:+.0%}")
    return ", ".join(parts)


def _change_in_speed(report: Report, effect: Effect) -> float:
    """In tokens per second. It is 0 unless every pair was timed in turns, and it stands out from their error."""
    changes = []
    errors = []
    for base, changed in report.paired_arms(effect):
        if not (base.timing and base.timed_speed and changed.timing and changed.timed_speed):
            return 0
        if not timed_in_turns([base, changed]):
            return 0
        changes.append(math.log(changed.timed_speed / base.timed_speed))
        errors.append(math.hypot(base.timing.error, changed.timing.error))
    alpha = ALPHA / len(report.effects)  # or a long table would name some speed by chance
    return math.expm1(fmean(changes)) if changes and abs(fmean(changes)) > critical_z(alpha) * fmean(errors) else 0


def worth(report: Report) -> list[str]:
    """A sentence for each of the first few arms that have a ladder."""
    rivals = [(arm, found) for arm, found in report.speedups.items() if found.place != "baseline"]
    sentences = [f"{arm.label}: {_sentence(found)}" for arm, found in rivals[:MOST_SENTENCES]]
    if left := len(rivals[MOST_SENTENCES:]):
        sentences.append(f"The table of speed-ups has {counted(left, 'more arm')}.")
    return sentences


def _sentence(found: Speedup) -> str:
    if not found.flops:
        return f"{_remark(found)}."
    amounts = _times(found.flops, " times the compute", found.seeds)
    if found.seconds:
        amounts += f", or {_times(found.seconds, ' times the time', found.seeds)}"
    return f"the baseline needs {amounts} to reach this score."


def _times(ratio: Ratio, unit: str, seeds: int) -> str:
    value, low, high = (None if end is None else f"{end:.3g}" for end in (ratio.value, ratio.low, ratio.high))
    if value is None and (low or high):
        return f"more than {low}{unit}" if low else f"less than {high}{unit}"
    if value is None:
        return f"an unknown number of{unit}" if unit else "cannot tell"
    if low and high:
        return f"{value}{unit} ({low} to {high})"
    if low or high:
        return f"{value}{unit} (at least {low})" if low else f"{value}{unit} (at most {high})"
    return f"{value}{unit} ({'one seed, so no interval' if seeds == 1 else 'could be anywhere on the ladder'})"


def _remark(found: Speedup) -> str:
    return {
        "baseline": "the baseline",
        "within": "",
        "above": "better than the longest run of the baseline",
        "below": "worse than the shortest run of the baseline",
        "stalled": "no figure: as far as the seeds show, the baseline has stopped improving "
        f"at {found.last_rung or 1:g} times its budget",
        "unknown": "no figure: a run diverged or crashed, or the ladder lacks its seeds",
    }[found.place]


def speedups(report: Report) -> Table:
    def cell(ratio: Ratio | None, found: Speedup) -> str:
        if ratio is None:
            return NOTHING
        return "1" if found.place == "baseline" else _times(ratio, "", found.seeds)

    rows = [
        {
            "Arm": arm.label,
            "In FLOPs": cell(found.flops, found),
            "In seconds": cell(found.seconds, found),
            "Note": _remark(found),
        }
        for arm, found in report.speedups.items()
    ]
    caption = (
        "What the baseline must spend to reach the arm's score, divided by what the arm spent. Above 1, the arm saves. "
        "Brackets hold 95% intervals; those in seconds include the error of the timing."
    )
    return Table("Speed-ups", rows, caption, text=["Note"], listed={"Note": "{}"}, not_in_latex=["Note"])
