"""The report's tables and sentences as plain text, worded once for the terminal, Markdown, HTML and W&B."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lm.reporting.analysis import Report
from lm.reporting.arms import Arm
from lm.reporting.cautions import cautions
from lm.reporting.confirm import confirm_command
from lm.reporting.effects import Effect
from lm.reporting.factors import label, printable, show
from lm.reporting.selection import describe
from lm.reporting.statistics import ALPHA, Estimate, estimate
from lm.runs.sweep_record import ARM

NOTHING = "-"
PRICES = {
    "parameters": "parameters",
    "tokens_per_second": "training speed",
    "decode_tokens_per_second": "decoding speed",
}
METHOD = (
    "Differences are in validation bits per byte, paired by seed; negative is better. "
    "Verdicts are Holm-corrected over all effects; the 95% intervals are unadjusted. "
    "They cover seed noise on this text at this budget, and nothing else."
)


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    caption: str = ""
    words: tuple[int, ...] = (0,)  # the columns that hold words, not numbers


@dataclass(frozen=True)
class Page:
    scope: str
    answer: list[str]  # a sentence per kind of verdict
    cautions: list[str]
    winner: str | None
    generate_command: str | None
    confirm_command: str | None
    tables: dict[str, Table]  # without the empty ones


def build_page(report: Report) -> Page:
    tables = {
        "effects": _effects(report),
        "arms": _arms(report),
        "tuning": _tuning(report),
        "interactions": _interactions(report),
        "changes": _changes(report),
        "exceptions": _exceptions(report),
    }
    winner = command = None
    if report.best_arm and (run := report.winner):
        whose = f"Lowest mean: {_arm_name(report, report.best_arm)}. Its" if report.factors else "The"
        winner = f"{whose} best run is seed {run.seed}, at {report.best_arm.scores[run.seed]:.4f} bits per byte."
        command = shlex.join(
            [
                "lm",
                "generate",
                str(run.path),
                *(f for p in run.config["plugins"] for f in ("--plugin", p)),
                "--prompt",
                "The",
            ]
        )
    filled = {name: table for name, table in tables.items() if table.rows}
    return Page(_scope(report), _answer(report), cautions(report), winner, command, confirm_command(report), filled)


def signed(value: float | None) -> str:
    if value is None:
        return NOTHING
    return f"{value:+.4f}" if not 1e-12 < abs(value) < 5e-5 else f"{value:+.0e}"


def interval(found: Estimate) -> str:
    return NOTHING if found.low is None else f"{signed(found.low)} to {signed(found.high)}"


def price(report: Report, effect: Effect) -> str:
    """Such as "parameters +60%, training speed -8%", without changes that are under 1% or may be timing noise."""
    parts = []
    for measure, words in PRICES.items():
        pairs = [[getattr(run.result, measure, 0) for run in pair] for pair in report.paired_runs(effect)]
        change = estimate([changed / base - 1 for base, changed in pairs if base * changed > 0])
        real = measure == "parameters" or (change.p is not None and change.p < ALPHA)
        if real and abs(change.difference or 0) >= 0.01:
            parts.append(f"{words} {change.difference:+.0%}")
    return ", ".join(parts)


def compact(value: float | None) -> str:
    if value is None:
        return NOTHING
    rounded = float(f"{value:.3g}")
    size, suffix = next((unit for unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if rounded >= unit[0]), (1, ""))
    return f"{rounded / size:.3g}{suffix}"


def _scope(report: Report) -> str:
    runs = [entry for entry in report.entries if entry.counts]
    counts = {"run": len(runs), "arm": len(report.arms), "seed": len({entry.seed for entry in runs})}
    parts = [f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items()]
    if tokens := sorted(entry.run.result.tokens for entry in runs if entry.run and entry.run.result):
        parts.append(f"{' to '.join(dict.fromkeys(map(compact, (tokens[0], tokens[-1]))))} tokens per run")
    return ", ".join(parts)


def _answer(report: Report) -> list[str]:
    if not report.arms:
        return ["No run has finished, so there is nothing to compare."]
    if not report.effects:
        if report.tuned and report.best_arm:
            return [f"The best level tried is {report.best_arm.label}."]
        return ["There is only one arm, so there is nothing to compare."]
    by_verdict: dict[str, list[str]] = defaultdict(list)
    for effect in report.effects:
        by_verdict[effect.verdict].append(f'"{effect.name}"' if effect.factor == ARM else effect.name)
    sentences = []
    for verdict in "helps", "hurts":
        if names := by_verdict[verdict]:
            sentences.append(f"{_listing(names, 'and')} {verdict if len(names) == 1 else verdict[:-1]}.")
    if names := by_verdict["cannot tell"]:
        sentences.append(f"Cannot tell for {_listing(names, 'or')}.")
    return sentences


def _listing(names: Sequence[str], conjunction: str) -> str:
    if len(names) > 4:
        names = [*names[:3], f"{len(names) - 3} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _effects(report: Report) -> Table:
    rows = [
        [
            effect.name,
            show(effect.baseline),
            effect.verdict,
            signed(effect.estimate.difference),
            interval(effect.estimate),
            _p_value(effect.p_adjusted),
            str(effect.estimate.seeds),
            price(report, effect),
            effect.note,
        ]
        for effect in report.effects
    ]
    columns = ["Change", "Against", "Verdict", "Difference", "95% interval", "Holm p", "Seeds", "Price", "Note"]
    return Table("Effects (exploratory)" if report.tuned else "Effects", columns, rows, METHOD, (0, 1, 2, 7, 8))


def _p_value(p: float | None) -> str:
    return NOTHING if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def _arms(report: Report) -> Table:
    rows = []
    for arm in report.arms.values():
        best, memory = arm.mean("best_val_bpb"), arm.mean("peak_memory_bytes")
        costs = "parameters", "flops_per_token", "tokens_per_second", "decode_tokens_per_second"
        rows.append(
            [
                _arm_name(report, arm),
                str(len(arm.runs)),
                _score(arm),
                NOTHING if best is None else f"{best:.4f}",
                *(compact(arm.mean(measure)) for measure in costs),
                NOTHING if memory is None else f"{memory / 2**20:,.0f}",
            ]
        )
    columns = ["Arm", "n", "Final bits/byte", "Best bits/byte", "Params", "FLOPs/token"]
    columns += ["Train tok/s", "Decode tok/s", "Peak MiB"]
    caption = (
        "Means over the seeds that finished, ± one standard deviation. FLOPs are for training; decoding is on CPU."
    )
    return Table("Arms", columns, rows, caption)


def _arm_name(report: Report, arm: Arm) -> str:
    return arm.label + (f" (text {report.texts.index(arm.text) + 1})" if len(report.texts) > 1 else "")


def _score(arm: Arm) -> str:
    if arm.score is None:
        return "diverged"
    spread = "" if arm.spread is None else f" ± {arm.spread:.4f}"
    return f"{arm.score:.4f}{spread}" + (f" ({arm.diverged} diverged)" if arm.diverged else "")


def _tuning(report: Report) -> Table:
    chosen = [arm for arm in report.arms.values() if arm.score is not None]
    rows = [
        [label(arm.levels) or "all runs", label(arm.tuned), str(len(arm.runs)), _score(arm), "best" * (arm in chosen)]
        for tried in report.trials.values()
        for arm in tried
        if report.tuned
    ]
    return Table("Tuning", ["Arm", "Level", "n", "Final bits/byte", "Chosen"], rows, words=(0, 1, 4))


def _interactions(report: Report) -> Table:
    cells = {
        (found.first.name, found.second.name): signed(found.estimate.difference)
        + ("" if found.estimate.low is None else f" ({interval(found.estimate)})")
        for found in report.interactions
    }
    down, across = (list(dict.fromkeys(names[side] for names in cells)) for side in (0, 1))
    rows = [[first, *(cells.get((first, second), NOTHING) for second in across)] for first in down]
    caption = (
        "Both changes together, less the sum of each alone, with an unadjusted 95% interval. "
        "Near zero they simply add up; negative means better together."
    )
    return Table("Interactions", ["Together with", *across], rows, caption)


def _changes(report: Report) -> Table:
    rows = [
        [effect.name, ", ".join(f"{key} {show(old)} → {show(new)}" for key, (old, new) in changes.items())]
        for effect in report.effects
        if (changes := report.changes(effect))
    ]
    return Table("What each change sets", ["Change", "Keys"], rows, words=(0, 1))


def _exceptions(report: Report) -> Table:
    rows = [
        [printable(text) for text in (describe(entry), entry.status, entry.detail, entry.name or NOTHING)]
        for entry in sorted(report.entries, key=lambda entry: entry.status)
        if entry.status != "finished"
    ]
    return Table("Runs that diverged or do not count", ["Run", "Status", "Why", "Folder"], rows, words=(0, 1, 2, 3))
