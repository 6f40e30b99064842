"""What each change costs and what it is worth, in words."""

import math
import shlex
from statistics import fmean

from lm.reporting.collecting.arms import Arm
from lm.reporting.collecting.factors import shell_line, show
from lm.reporting.findings.effects import Effect
from lm.reporting.findings.speedups import Ratio, Speedup
from lm.reporting.pages.wording import NOTHING, Table, compact, counted, fixed
from lm.reporting.report import Report
from lm.reporting.statistics.t_test import ALPHA, critical_z, estimate

SIZES = {"parameters": "parameters", "flops_per_token": "FLOPs per token"}
SPEEDS = {"tokens_per_second": "training speed", "decode_tokens_per_second": "decoding speed"}
MOST_SENTENCES = 3


def price(report: Report, effect: Effect) -> str:
    """Such as "+2 parameters, training speed -8%". Sizes are exact; a speed is left out if it may be noise."""
    results = [(base.result, changed.result) for base, changed in report.paired_runs(effect)]
    alpha = ALPHA / len(report.effects)  # or a long table would name some speed by luck
    parts = []
    for measure, words in (SIZES | SPEEDS).items():
        pairs = [(getattr(base, measure, 0), getattr(changed, measure, 0)) for base, changed in results]
        pairs = [(base, changed) for base, changed in pairs if 0 < base * changed < math.inf]
        found = estimate([changed / base - 1 for base, changed in pairs])
        change, real = found.difference or 0, measure in SIZES or (found.p is not None and found.p < alpha)
        if measure == "tokens_per_second" and (timed := _timed_speed(report, effect, alpha)):
            change, real = timed
        if real and abs(change) >= 0.01:
            parts.append(f"{words} {change:+.0%}")
        elif measure in SIZES and pairs and (extra := round(fmean(changed - base for base, changed in pairs))):
            parts.append(f"{extra:+,} {words.removesuffix('s') if abs(extra) == 1 else words}")
    return ", ".join(parts)


def _timed_speed(report: Report, effect: Effect, alpha: float) -> tuple[float, bool] | None:
    """The change in tokens per second from steps timed in turns, and whether it stands out from their error."""
    changes, errors = [], []
    for base, changed in ([report.arms[cell] for cell in pair] for pair in effect.pairs):
        speeds = [(arm.mean("tokens") or 0) / (arm.seconds or math.inf) for arm in (base, changed)]
        if not (base.timing and changed.timing and all(speeds)):
            return None
        changes.append(math.log(speeds[1] / speeds[0]))
        errors.append(math.hypot(base.timing.error, changed.timing.error))
    return (math.expm1(fmean(changes)), abs(fmean(changes)) > critical_z(alpha) * fmean(errors)) if changes else None


def worth(report: Report) -> list[str]:
    """A sentence for each of the first few arms that have a ladder."""
    rivals = [(report.arms[cell], found) for cell, found in report.speedups.items() if found.place != "baseline"]
    sentences = [f"{arm.label}: {_sentence(found)}" for arm, found in rivals[:MOST_SENTENCES]]
    if left := len(rivals[MOST_SENTENCES:]):
        sentences.append(f"The table of speed-ups has {counted(left, 'more arm')}.")
    return sentences


def _sentence(found: Speedup) -> str:
    if not found.flops:
        return f"{_remark(found)}."
    amounts = [_times(found.flops, " times the compute", found.seeds)]
    amounts += [_times(found.seconds, " times the time", found.seeds)] if found.seconds else []
    return f"the baseline needs {', or '.join(amounts)} to reach this score."


def _times(ratio: Ratio | None, unit: str, seeds: int) -> str:
    if ratio is None:
        return NOTHING
    value, low, high = (None if end is None else f"{end:.3g}" for end in (ratio.value, ratio.low, ratio.high))
    if value is None and (low or high):
        return f"more than {low}{unit}" if low else f"less than {high}{unit}"
    if value is None:
        return f"an unknown number of{unit}" if unit else "cannot tell"
    if low and high:
        return f"{value}{unit} ({low} to {high})"
    unknown = "one seed, so no interval" if seeds == 1 else "could be anywhere on the ladder"
    return f"{value}{unit} ({f'at least {low}' if low else f'at most {high}' if high else unknown})"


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
    rows = [
        [
            report.arms[cell].label,
            *(
                "1" if ratio and found.place == "baseline" else _times(ratio, "", found.seeds)
                for ratio in (found.flops, found.seconds)
            ),
            _remark(found),
        ]
        for cell, found in report.speedups.items()
    ]
    caption = (
        "What the baseline must spend to reach the arm's score, divided by what the arm spent. Above 1, the arm saves. "
        "Brackets hold 95% intervals; those in seconds include the error of the timing."
    )
    return Table("Speed-ups", ["Arm", "In FLOPs", "In seconds", "Note"], rows, caption, words=(0, 3))


def ladder_table(report: Report) -> Table:
    def row(multiple: float, rung: Arm) -> list[str]:
        costs = [compact(rung.mean("tokens")), compact(rung.mean("flops")), compact(rung.seconds)]
        return [
            rung.label,
            f"{multiple:g}",
            str(len(rung.runs)),
            "diverged" if rung.diverged else fixed(rung.score),
            *costs,
        ]

    rows = [row(*rung) for ladder in dict.fromkeys(report.ladders.values()) for rung in ladder.rungs.items()]
    columns = ["Baseline", "Times the budget", "n", f"{report.metric.capitalize()} bits/byte"]
    return Table("The ladder", [*columns, "Tokens", "FLOPs", "Seconds"], rows)


def next_rung_command(report: Report) -> str | None:
    """The sweep again, with a ladder that reaches further towards the arms that are off it."""
    places = {found.place for found in report.speedups.values()}
    if not places & {"above", "below"}:
        return None
    multiples = {*report.record.question.ladder, *(m for ladder in report.ladders.values() for m in ladder.rungs)}
    multiples |= {2 * max(multiples)} if "above" in places else set()
    multiples |= {min(multiples) / 2} if "below" in places else set()
    newest = max((rung.run for rung in report.selection.rungs), key=lambda run: run.created)
    command = newest.manifest.command
    if report.record.question.ladder:  # the latest command may only have added an arm
        commands = report.record.commands
        command = next((each for each in reversed(commands) if "ablation.ladder=" in each), commands[0])
    try:
        words = [word for word in shlex.split(command) if not word.lstrip("+").startswith("ablation.ladder=")]
    except ValueError:
        words = []
    return shell_line([*words, f"ablation.ladder={show(sorted(multiples))}"])
