"""The report's tables, column by column."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from lm.console import one_line
from lm.keys import as_typed
from lm.reporting.collecting.arms import Arm, timed_in_turns
from lm.reporting.findings.effects import Effect
from lm.reporting.pages.columns import MEASURES, SECONDS, Column, Table
from lm.reporting.pages.costs import price, speedups
from lm.reporting.pages.headline import arm_name, on_tokens, unit
from lm.reporting.pages.setup import setup
from lm.reporting.pages.wording import NOTHING, compact, fixed, interval, listing, p_value, signed
from lm.reporting.report import Report


def tables(report: Report) -> dict[str, Table]:
    """The most important first."""
    keys = one_line(" and ".join(dict.fromkeys(part.by or "" for part in report.parts)))
    effects = _effects(report, "Effects", report.effects, _method(report))
    if report.parts:
        effects = _effects(report, "Effects, averaged over the other factors", report.effects, caption="")
    return {
        "effects_by": _effects(report, f"Effects at each level of {keys}", report.parts, _method(report)),
        "effects": effects,
        "speedups": speedups(report),
        "arms": _arms(report),
        "costs": _costs(report),
        "setup": setup(report),
        "ladder": _ladder(report),
        "rates": _rates(report),
        "tuning": _tuning(report),
        "interactions": _interactions(report),
        "changes": _changes(report),
        "exceptions": _exceptions(report),
    }


def _method(report: Report) -> str:
    number = report.record.question.confirmation
    covers_text = number or all(effect.covers_text for effect in report.effects if effect.estimate.seeds)
    allowed = ["the luck of the seeds and of the validation text" if covers_text else "the luck of the seeds"]
    if any(effect.estimate.timing_error for effect in report.effects):
        allowed.append("the error of the timing")
    if report.looks > 1:
        allowed.append(f"the {number} confirmations so far" if number else f"the {report.looks} looks of seed=auto")
    if len(report.effects) > 1:
        allowed.append("the number of questions")
    return (
        f"Differences are in {report.metric} validation {unit(report)}, between runs of the same seed; negative is "
        f"better. The 95% interval is where the true difference probably lies, allowing for {listing(allowed)}. "
        "A verdict needs an interval that leaves out zero, which is the same as p below 0.05."
    )


def _effects(report: Report, title: str, effects: Sequence[Effect], caption: str) -> Table:
    averages = not any(effect.by for effect in effects)
    columns = [
        Column("Change", [effect.name + effect.where for effect in effects], words=True),
        Column("Against", [as_typed(e.baseline) for e in effects], words=True, in_terminal=averages, in_latex=averages),
        Column("Verdict", [e.outcome for e in effects], words=True),
        Column("Difference", [signed(e.estimate.difference) for e in effects]),
        Column("95% interval", [interval(e.estimate) for e in effects]),
        Column("p", [p_value(e.p_adjusted) for e in effects], in_terminal=False),
        Column("Seeds", [str(e.estimate.seeds) for e in effects], in_terminal=False),
        Column("Price", [price(report, e) for e in effects], words=True, in_terminal=False, in_latex=False),
        Column("Note", [e.note for e in effects], words=True, in_terminal=False, in_latex=False),
    ]
    return Table(f"{title} (exploratory)" if report.exploratory else title, columns, caption)


def _arms(report: Report) -> Table:
    arms = report.arms.values()
    columns = [
        Column("Arm", [arm_name(report, arm) for arm in arms], words=True),
        Column("n", [str(len(arm.runs)) for arm in arms]),
        Column("Final bits/byte", [_score(replace(arm, metric="final")) for arm in arms]),
        Column("Best bits/byte", [fixed(replace(arm, metric="best").score) for arm in arms]),
        Column("Training loss", [fixed(_training_loss(arm), 3) for arm in arms]),
        Column("Validation loss", [fixed(replace(arm, metric="loss").score, 3) for arm in arms]),
    ]
    caption = (
        "Means over the n seeds, ± their typical spread (one standard deviation). Losses are in nats per token; "
        "the training loss is over the last tenth of the run, and includes any dropout."
    )
    if report.trained:
        columns.append(Column("All tokens", [fixed(arm.mean("val_bpb")) for arm in arms], in_latex=False))
        caption += f' The scores are {on_tokens(report)}. "All tokens" is the final bits per byte with the masked ones.'
    if report.record.question.confirmation:
        caption += " Each seed is scored on another text, so the spread is wide. It cancels in the effect."
    if report.seeds_differ:
        caption += " The arms ran different seeds, so compare them by the effects and not by these means."
    return Table("Arms", columns, caption)


def _training_loss(arm: Arm) -> float | None:
    """Over the last tenth of each run, since one batch's is noisy."""
    curves = [run.curves.training for run in arm.runs if run.result and run.curves.training]
    losses = [fmean(loss for tokens, loss in curve if tokens >= 0.9 * curve[-1][0]) for curve in curves]
    return fmean(losses) if losses else None


def _score(arm: Arm) -> str:
    endings = {"diverged": arm.diverged, "crashed": arm.crashed, "unscored": arm.unscored}
    if arm.score is None:
        return " or ".join(ending for ending, count in endings.items() if count)
    endings["stopped early"] = arm.stopped_early
    spread = "" if arm.spread is None else f" ± {arm.spread:.4f}"
    return f"{arm.score:.4f}{spread}" + "".join(f" ({count} {ending})" for ending, count in endings.items() if count)


def _costs(report: Report) -> Table:
    arms = report.arms.values()
    columns = [Column("Arm", [arm_name(report, arm) for arm in arms], words=True)]
    columns += filter(None, (measure.column(arms) for measure in sorted(MEASURES, key=lambda measure: measure.place)))
    source = "Seconds are from steps timed in turns with the other arms."
    if not timed_in_turns(arms):
        source = (
            "Clock seconds depend on what else the machine was doing, so they do not show which arm is faster. "
            "A sweep with ablation.ladder or train.minutes times the arms in turns."
        )
    return Table("What a run costs", columns, f"FLOPs are for training. {source}")


def _ladder(report: Report) -> Table:
    rungs = [rung for ladder in report.ladders for rung in ladder.rungs.values()]
    columns = [
        Column("Baseline", [rung.label for rung in rungs], words=True),
        Column("Times the budget", [f"{multiple:g}" for ladder in report.ladders for multiple in ladder.rungs]),
        Column("n", [str(len(rung.runs)) for rung in rungs]),
        Column(
            f"{report.metric.capitalize()} bits/byte", ["diverged" if r.diverged else fixed(r.score) for r in rungs]
        ),
        Column("Tokens", [compact(rung.mean("tokens")) for rung in rungs]),
        Column("FLOPs", [compact(rung.mean("flops")) for rung in rungs]),
        *filter(None, [SECONDS.column(rungs)]),
    ]
    return Table("The ladder", columns)


def _rates(report: Report) -> Table:
    searches = report.record.rates
    tried = []
    for search in searches:
        trials = sorted(search.trials, key=lambda trial: trial[0])
        tried.append(
            ", ".join(f"{as_typed(rate)}: {'diverged' if bpb is None else fixed(bpb)}" for rate, bpb in trials)
        )
    columns = [
        Column("Arm", [search.levels.label or "all runs" for search in searches], words=True),
        Column("Chosen", [as_typed(search.rate) for search in searches]),
        Column("Rates tried, with their bits per byte", tried, words=True),
    ]
    caption = (
        "Each arm's rate was chosen on another seed, and scored on a part of the training text that was held out. "
        "The choice saw neither the seeds nor the text that the verdicts use."
    )
    return Table("Learning rates", columns, caption)


def _tuning(report: Report) -> Table:
    chosen = {arm for arm in report.arms.values() if arm.score is not None}
    arms = [arm for tried in report.trials.values() for arm in tried if report.tuned]
    columns = [
        Column("Arm", [arm.levels.label or "all runs" for arm in arms], words=True),
        Column("Level", [arm.tuned.label for arm in arms], words=True),
        Column("n", [str(len(arm.runs)) for arm in arms]),
        Column(f"{report.metric.capitalize()} bits/byte", [_score(arm) for arm in arms]),
        Column("Chosen", ["best" if arm in chosen else "" for arm in arms], words=True),
    ]
    return Table("Tuning", columns, "Levels are ranked seed for seed.")


def _interactions(report: Report) -> Table:
    cells: dict[str, dict[str, str]] = {}
    for found in report.interactions:
        reach = "" if found.estimate.low is None else f" ({interval(found.estimate)})"
        cells.setdefault(found.second.name, {})[found.first.name] = signed(found.estimate.difference) + reach
    firsts = list(dict.fromkeys(found.first.name for found in report.interactions))
    columns = [Column(second, [own.get(first, NOTHING) for first in firsts]) for second, own in cells.items()]
    caption = (
        "Both changes together, less the sum of each alone, with a 95% interval and no verdict. "
        "Near zero they simply add up; negative means better together."
    )
    return Table("Interactions", [Column("Together with", firsts, words=True), *columns], caption)


def _changes(report: Report) -> Table:
    found = [(effect, changes) for effect in report.effects if (changes := report.changes(effect))]
    keys = [[f"{key} {as_typed(old)} → {as_typed(new)}" for key, (old, new) in each.items()] for _, each in found]
    columns = [
        Column("Change", [effect.name for effect, _ in found], words=True),
        Column("Keys", list(map(", ".join, keys)), words=True),
    ]
    return Table("What each change sets", columns)


def _exceptions(report: Report) -> Table:
    fates = [fate for fate in report.fates if fate.status != "ladder" and (fate.status != "finished" or fate.detail)]
    fates.sort(key=lambda fate: fate.status)
    names = [f"{f.levels.label} seed={f.seed}" if f.levels else f.name or f"seed={f.seed}" for f in fates]
    columns = [
        Column("Run", names, words=True),
        Column("Status", [fate.status for fate in fates], words=True),
        Column("Why", [fate.detail for fate in fates], words=True),
        Column("Folder", [fate.name or NOTHING for fate in fates], words=True),
    ]
    return Table("Runs that diverged, crashed, stopped early or do not count", columns)
