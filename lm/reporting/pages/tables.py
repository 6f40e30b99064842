"""The report's tables."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from lm.keys import as_typed
from lm.reporting.collecting.arms import Arm, timed_in_turns
from lm.reporting.findings.effects import Effect
from lm.reporting.pages.columns import MEASURES, SECONDS
from lm.reporting.pages.costs import price, speedups
from lm.reporting.pages.document import Table
from lm.reporting.pages.headline import arm_name, on_tokens, unit
from lm.reporting.pages.setup import setup
from lm.reporting.pages.wording import (
    NOTHING,
    arrows,
    compact,
    fixed,
    interval,
    listing,
    p_value,
    signed,
    with_interval,
)
from lm.reporting.report import Report

MOST_EXCEPTIONS = 16  # in the terminal


def tables(report: Report) -> dict[str, Table]:
    keys = " and ".join(dict.fromkeys(part.by or "" for part in report.parts))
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
    rows = [
        {
            "Change": effect.name + effect.where,
            "Against": as_typed(effect.baseline),
            "Verdict": effect.outcome,
            "Difference": signed(effect.estimate.difference),
            "95% interval": interval(effect.estimate),
            "p": p_value(effect.p_adjusted),
            "Seeds": str(effect.estimate.seeds),
            "Price": price(report, effect),
            "Note": effect.note,
        }
        for effect in effects
    ]
    seeds = "{} seed(s)" if any(effect.estimate.seeds == 1 for effect in effects) else "{} seeds"
    by_level = {"Against": "against {}"} if any(effect.by for effect in effects) else {}  # the names take its room
    return Table(
        f"{title} (exploratory)" if report.exploratory else title,
        rows,
        caption,
        text=["Against", "Verdict", "Price", "Note"],
        listed={**by_level, "Seeds": seeds, "p": "p {}", "Note": "{}", "Price": "{}"},
        not_in_latex=[*by_level, "Price", "Note"],
    )


def _arms(report: Report) -> Table:
    arms = list(report.arms.values())
    rows = [
        {
            "Arm": arm_name(report, arm),
            "n": str(len(arm.runs)),
            "Final bits/byte": _score(replace(arm, metric="final")),
            "Best bits/byte": fixed(replace(arm, metric="best").score),
            "Training loss": fixed(_training_loss(arm), 3),
            "Validation loss": fixed(replace(arm, metric="loss").score, 3),
            **({"All tokens": fixed(arm.mean("val_bpb"))} if report.trained else {}),
        }
        for arm in arms
    ]
    caption = (
        "Means over the n seeds, ± their typical spread (one standard deviation). Losses are in nats per token; "
        "the training loss is over the last tenth of the run, and includes any dropout."
    )
    if report.trained:
        caption += f' The scores are {on_tokens(report)}. "All tokens" is the final bits per byte with the masked ones.'
    if report.record.question.confirmation:
        caption += " Each seed is scored on another text, so the spread is wide. It cancels in the effect."
    if report.seeds_differ:
        caption += " The arms ran different seeds, so compare them by the effects and not by these means."
    best_row = arms.index(report.best_arm) if report.best_arm else None
    return Table("Arms", rows, caption, not_in_latex=["All tokens"], best_row=best_row)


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
    rows = []
    for arm in report.arms.values():
        rows.append({"Arm": arm_name(report, arm)})
        for measure in sorted(MEASURES, key=lambda measure: measure.place):
            rows[-1] |= measure.cell(arm, report.timed_in_turns)
    source = "Seconds are from steps timed in turns with the other arms."
    if not report.timed_in_turns:
        source = (
            "Clock seconds depend on what else the machine was doing, so they do not show which arm is faster. "
            "A sweep with ablation.ladder or train.minutes times the arms in turns."
        )
    extras = [measure.title for measure in MEASURES if measure.title and not measure.in_latex]
    return Table("What a run costs", rows, f"FLOPs are for training. {source}", not_in_latex=extras)


def _ladder(report: Report) -> Table:
    rungs = [each for ladder in report.ladders for each in ladder.rungs.items()]
    in_turns = timed_in_turns(rung for _, rung in rungs)
    rows = [
        {
            "Baseline": rung.label,
            "Times the budget": f"{multiple:g}",
            "n": str(len(rung.runs)),
            f"{report.metric.capitalize()} bits/byte": "diverged" if rung.diverged else fixed(rung.score),
            "Tokens": compact(rung.mean("tokens")),
            "FLOPs": compact(rung.mean("flops")),
            **SECONDS.cell(rung, in_turns),
        }
        for multiple, rung in rungs
    ]
    return Table("The ladder", rows)


def _rates(report: Report) -> Table:
    tried = "Rates tried, with their bits per byte"
    rows = []
    for search in report.record.rates:
        trials = sorted(search.trials, key=lambda trial: trial[0])
        scores = ", ".join(f"{as_typed(rate)}: {'diverged' if bpb is None else fixed(bpb)}" for rate, bpb in trials)
        rows.append({"Arm": search.levels.label or "all runs", "Chosen": as_typed(search.rate), tried: scores})
    caption = (
        "Each arm's rate was chosen on another seed, and scored on a part of the training text that was held out. "
        "The choice saw neither the seeds nor the text that the verdicts use."
    )
    return Table("Learning rates", rows, caption, text=[tried], listed={"Chosen": "{}", tried: "tried {}"})


def _tuning(report: Report) -> Table:
    rows = [
        {
            "Arm": levels.label or "all runs",
            "Level": arm.tuned.label,
            "n": str(len(arm.runs)),
            f"{report.metric.capitalize()} bits/byte": _score(arm),
            "Chosen": "best" if arm is report.arms[levels] and arm.score is not None else "",
        }
        for levels, tried in report.trials.items()
        for arm in tried
        if report.tuned
    ]
    return Table("Tuning", rows, "Levels are ranked seed for seed.", text=["Level", "Chosen"])


def _interactions(report: Report) -> Table:
    empty = {found.second.name: NOTHING for found in report.interactions}
    rows: dict[str, dict[str, str]] = {}
    for found in report.interactions:
        row = rows.setdefault(found.first.name, {"Together with": found.first.name, **empty})
        row[found.second.name] = with_interval(found.estimate)
    caption = (
        "Both changes together, less the sum of each alone, with a 95% interval and no verdict. "
        "Near zero they simply add up; negative means better together."
    )
    return Table("Interactions", list(rows.values()), caption)


def _changes(report: Report) -> Table:
    rows = [
        {"Change": effect.name, "Keys": keys} for effect in report.effects if (keys := arrows(report.changes(effect)))
    ]
    return Table("What each change sets", rows, text=["Keys"], listed={"Keys": "{}"})


def _exceptions(report: Report) -> Table:
    rows = [
        {
            "Run": f"{fate.levels.label} seed={fate.seed}" if fate.levels else fate.name or f"seed={fate.seed}",
            "Status": fate.status,
            "Why": fate.detail,
            "Folder": fate.name or NOTHING,
        }
        for fate in sorted(report.fates, key=lambda fate: fate.status)
        if fate.status != "ladder" and (fate.status != "finished" or fate.detail)
    ]
    title = "Runs that diverged, crashed, stopped early or do not count"
    listed = {"Status": "{}", "Why": "{}", "Folder": "in {}"}
    return Table(title, rows, text=list(listed), listed=listed, most_listed=MOST_EXCEPTIONS)
