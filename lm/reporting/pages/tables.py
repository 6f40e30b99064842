"""The report's tables, and the conditions under which its verdicts hold."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from lm.data.summary import percent
from lm.keys import AUTO, as_typed
from lm.reporting.collecting.arms import Arm, timed_in_turns
from lm.reporting.pages.document import (
    NOTHING,
    Table,
    arrows,
    compact,
    counted,
    fixed,
    interval,
    listing,
    p_value,
    signed,
    with_interval,
)
from lm.reporting.pages.headline import arm_name, price, speedups
from lm.reporting.report import Report
from lm.reporting.statistics.verdicts import Effect
from lm.schema import BUDGET_KEYS, UNITS
from lm.storage import metrics
from lm.storage.records import ArmId
from lm.storage.runs import StoredRun

MOST_LISTED = 6


def scope(report: Report) -> str:
    runs = [entry.run for entry in report.counted if entry.run]
    parts = [
        counted(len(runs), "run"),
        counted(len(report.arms), "arm"),
        counted(len({run.seed for run in runs}), "seed"),
    ]
    if tokens := [run.result.tokens for run in runs if run.result]:
        parts.append(f"{_span(tokens, compact)} tokens per run")
    if report.rungs:
        parts.append(f"and {counted(len(report.rungs), 'run')} of the baseline at other budgets")
    return ", ".join(parts)


def held_equal(report: Report) -> str | None:
    """Between the two sides of each comparison, leaving out the comparisons of one budget with another."""
    budgets: dict[str, list[float]] = {}
    unequal = []
    for effect in (effect for effect in report.effects if effect.factor not in BUDGET_KEYS):
        for base, changed in report.paired_arms(effect):
            key, size = base.runs[0].budget
            if (key, size) == changed.runs[0].budget:
                budgets.setdefault(key, []).append(size)
            else:
                unequal.append(effect.name)
    sentences = []
    if held := [f"{UNITS[key].holds_equal} ({_amounts(key, *sizes)})" for key, sizes in budgets.items()]:
        sentences.append(f"Held equal in each comparison: {', or '.join(held)}.")
    if unequal:
        sentences.append(f"The budget is not equal for {listing(list(dict.fromkeys(unequal)))}.")
    # A verdict can flip where the text is repeated more, or the model is larger for its text.
    if report.effects and (results := [run.result for run in report.compared_runs if run.result]):
        passes = [result.passes or 0 for result in results]
        repeated = f"{_span(passes)} passes over the text and " if all(passes) else ""
        per_parameter = _span([result.tokens_per_parameter for result in results])
        sentences.append(f"The answer is for {repeated}{per_parameter} tokens per parameter.")
    return " ".join(sentences) or None


def _span(values: Sequence[float], shown: Callable[[float], str] = lambda value: f"{float(f'{value:.2g}'):,g}") -> str:
    return " to ".join(dict.fromkeys([shown(min(values)), shown(max(values))]))


def setup(report: Report) -> Table:
    runs = [min(arm.runs, key=lambda run: run.lost) for arm in report.arms.values()]
    recorded = {run.manifest.data_fingerprint: run for run in report.runs if run.manifest.overlap is not None}
    seeds = ", ".join(map(str, sorted({run.seed for run in report.compared_runs})))
    planned = {job.folder for job in report.record.jobs}
    commands = [run.manifest.command for run in runs if run.name not in planned]
    aspects: dict[str, Iterable[str]] = {
        "Text": map(_text, runs),
        "Text's hash": [run.manifest.data_fingerprint for run in runs],
        "Overlap": [_overlap(recorded.get(run.manifest.data_fingerprint, run)) for run in runs],
        "Tokenizer": map(_tokenizer, runs),
        "Model": map(_shape, runs),
        "Optimizer": map(_optimizer, runs),
        "Budget": [_amounts(*run.budget) for run in runs],
        "Batch": [f"{run.config['train.batch_size']} × {run.config['model.context']} tokens" for run in runs],
        "Precision": [run.manifest.precision for run in runs],
        "Hardware": [
            f"{r.manifest.hardware.get('devices', '?')} × {r.manifest.hardware.get('name', '?')}" for r in runs
        ],
        "Software": [f"lm {r.manifest.packages.get('lm')}, torch {r.manifest.packages.get('torch')}" for r in runs],
        "Seeds": [f"{seeds} (seed=auto)" if report.question.auto_seeds else seeds],
        "Command": report.record.commands + commands if len(commands) < len(runs) else commands,
    }
    rows = [{"What": what, "Value": _distinct(texts)} for what, texts in aspects.items() if runs]
    return Table("Setup", rows, text=["Value"], listed={"Value": "{}"})


def _amounts(key: str, *sizes: float) -> str:
    _, unit, units = UNITS[key]
    shown = [compact(size) if size >= 1e5 else as_typed(size) for size in dict.fromkeys(sizes)]
    return f"{listing(shown, 'or')} {unit if set(sizes) == {1} else units}"


def _distinct(texts: Iterable[str]) -> str:
    found = list(dict.fromkeys(texts))
    more = f"; and {len(found) - MOST_LISTED} more" if len(found) > MOST_LISTED else ""
    return "; ".join(found[:MOST_LISTED]) + more


def _text(run: StoredRun) -> str:
    path, held_out = run.config["data.path"], run.config["data.val_path"]
    cut = run.config["data.thin_to"] or run.config["data.max_tokens"]
    text = "the built-in State of the Union speeches" if path is None else as_typed(path)
    text += "" if cut is None else f", cut to {as_typed(cut)} tokens"
    if weights := run.config.get("data.weights"):
        text += f", mixed as {as_typed(weights)}"
    if run.in_confirmation:
        return f"{text}, scored on another part of the training text for each seed, which that seed does not train on"
    size = f"{compact(run.result.val_bytes)} bytes" if run.result else "a part"
    return f"{text}, scored on {size} {'held out of it' if held_out is None else f'of {as_typed(held_out)}'}"


def _overlap(run: StoredRun) -> str:
    manifest = run.manifest
    if manifest.overlap is None:
        return "not recorded by the earlier lm that trained it"
    if manifest.left_out:
        return f"{percent(manifest.left_out)} of the validation text was trained on, and is left out of the scores"
    return f"{manifest.overlap:.1%} of the validation text also occurs in the training text"


def _tokenizer(run: StoredRun) -> str:
    if run.borrowed_tokenizer:
        return f"from {run.borrowed_tokenizer}"
    return f"{run.config['tokenizer.type']}, up to {as_typed(run.config['tokenizer.vocab_size'])} pieces"


def _shape(run: StoredRun) -> str:
    shape = "{}, {} layers, width {}, {} heads, context {}"
    return shape.format(*(run.config[f"model.{key}"] for key in ("arch", "n_layers", "d_model", "n_heads", "context")))


def _optimizer(run: StoredRun) -> str:
    chosen = " (chosen by lm)" if run.config["optim.lr"] == AUTO else ""
    return f"{run.config['optim.name']}, rate {as_typed(run.rate)}{chosen}, {run.config['optim.schedule']} schedule"


MOST_EXCEPTIONS = 16  # in the terminal


def tables(report: Report) -> dict[str, Table]:
    keys = " and ".join(dict.fromkeys(part.by or "" for part in report.parts))
    method = _method(report)
    title, caption = ("Effects, averaged over the other factors", "") if report.parts else ("Effects", method)
    return {
        "effects_by": _effects(report, f"Effects at each level of {keys}", report.parts, method),
        "effects": _effects(report, title, report.effects, caption),
        "speedups": speedups(report),
        "arms": _arms(report),
        "costs": _costs(report),
        "setup": setup(report),
        "ladder": _ladder(report),
        "rates": _searches(report),
        "tuning": _tuning(report),
        "interactions": _interactions(report),
        "changes": _changes(report),
        "exceptions": _exceptions(report),
    }


def _method(report: Report) -> str:
    number = report.question.confirmation
    score = report.score
    covers_text = (number and not score.measure) or all(
        effect.covers_text for effect in report.effects if effect.estimate.seeds
    )
    allowed = (
        ["seed variance", f"the choice of {'examples' if score.measure else 'validation text'}"]
        if covers_text
        else ["seed variance"]
    )
    if any(effect.estimate.timing_error for effect in report.effects):
        allowed.append("the error of any timing or search")
    if report.analyses > 1:
        allowed.append(
            f"the {number} confirmations so far" if number else f"the {report.analyses} interim analyses of seed=auto"
        )
    if len(report.effects) > 1:
        allowed.append("the number of questions")
    return (
        f"Differences are in {score.metric} {score.unit}, between runs of the same seed; "
        f"{score.gain} is better. The 95% interval is where the true difference probably lies, allowing for "
        f"{listing(allowed)}. A verdict needs an interval that leaves out zero, which is the same as p below 0.05."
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
    seeds = "{} seed(s)" if any(row["Seeds"] == "1" for row in rows) else "{} seeds"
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
            **({report.score.measure: _score(arm)} if report.score.measure else {}),
            "Final bits/byte": _score(arm, "final", of="scores"),
            "Best bits/byte": fixed(arm.mean("best", of="scores")),
            "Training loss": fixed(_training_loss(arm), 3),
            "Validation loss": fixed(arm.mean("loss", of="scores"), 3),
            **({"All tokens": fixed(arm.mean("val_bpb"))} if report.score.trained else {}),
        }
        for arm in arms
    ]
    caption = (
        "Means over the n seeds, ± their typical spread (one standard deviation). Losses are in nats per token; "
        "the training loss is over the last tenth of the run, and includes any dropout."
    )
    if report.score.trained:
        caption += (
            f' The scores are {report.score.tokens}. "All tokens" is the final bits per byte with the masked ones.'
        )
    if report.question.confirmation:
        caption += " Each seed is scored on another text, so the spread is wide. It cancels in the effect."
    if report.seeds_differ:
        caption += " The arms ran different seeds, so compare them by the effects and not by these means."
    best_row = arms.index(report.best_arm) if report.best_arm else None
    return Table("Arms", rows, caption, not_in_latex=["All tokens"], best_row=best_row)


def _training_loss(arm: Arm) -> float | None:
    """Over the last tenth of each run, since one batch's is noisy."""
    curves = filter(None, (run.logged(metrics.TRAIN_LOSS) for run in arm.runs if run.result))
    losses = [fmean(loss for tokens, loss in curve if tokens >= 0.9 * curve[-1][0]) for curve in curves]
    return fmean(losses) if losses else None


def _scored(report: Report, arm: Arm) -> dict[str, str]:
    return {"n": str(len(arm.runs)), report.score.measure or f"{report.metric.capitalize()} bits/byte": _score(arm)}


def _score(arm: Arm, field: str = "value", of: str = "score") -> str:
    endings = {"diverged": arm.diverged, "crashed": arm.crashed, "unscored": arm.unscored}
    if (mean := arm.mean(field, of)) is None:
        return " or ".join(ending for ending, count in endings.items() if count)
    endings["stopped early"] = arm.stopped_early
    spread = "" if (sd := arm.sd(field, of)) is None else f" ± {sd:.4f}"
    return f"{mean:.4f}{spread}" + "".join(f" ({count} {ending})" for ending, count in endings.items() if count)


def _spent(arm: Arm, in_turns: bool) -> dict[str, str]:
    """A time by the clock depends on what else the machine did, so it has another title."""
    seconds = {"Seconds": arm.seconds} if in_turns else {"Clock seconds": arm.mean("train_seconds")}
    amounts = {"Tokens": arm.mean("tokens"), "FLOPs": arm.mean("flops"), **seconds}
    return {title: compact(amount) for title, amount in amounts.items()}


def _costs(report: Report) -> Table:
    rows = [
        {
            "Arm": arm_name(report, arm),
            "Params": compact(arm.mean("parameters")),
            **_spent(arm, report.timed_in_turns),
            "FLOPs/token": compact(arm.mean("flops_per_token")),
            **({"Train tok/s": compact(arm.timed_speed)} if report.timed_in_turns else {}),
            "Peak MiB": f"{size / 2**20:,.0f}" if (size := arm.mean("peak_memory_bytes")) else NOTHING,
        }
        for arm in report.arms.values()
    ]
    source = "Seconds are from steps timed in turns with the other arms."
    if not report.timed_in_turns:
        source = (
            "Clock seconds depend on what else the machine was doing, so they do not show which arm is faster. "
            "A sweep with ablation.ladder or train.minutes times the arms in turns."
        )
    extras = "FLOPs/token", "Train tok/s", "Peak MiB"
    return Table("What a run costs", rows, f"FLOPs are for training. {source}", not_in_latex=extras)


def _ladder(report: Report) -> Table:
    rungs = [each for ladder in report.ladders for each in ladder.rungs.items()]
    in_turns = timed_in_turns(rung for _, rung in rungs)
    rows = [
        {"Baseline": rung.label, "Times the budget": f"{multiple:g}", **_scored(report, rung), **_spent(rung, in_turns)}
        for multiple, rung in rungs
    ]
    return Table("The ladder", rows)


def _searches(report: Report) -> Table:
    rows = []
    for search in report.record.rates:
        scores = ["diverged" if trial[-1] is None else fixed(trial[-1]) for trial in search.trials]
        rows.append(
            {
                "Arm": search.levels.label or "all runs",
                "Trials": str(len(scores)),
                "First": scores[0],
                "Best": scores[search.trials.index(search.best_trial)],
                "Chosen": ArmId(search.best).label,
            }
        )
    caption = (
        "The trials' bits per byte are from another seed, and on a part of the training text that was held out. "
        "So the choice saw neither the seeds nor the text that the verdicts use."
    )
    return Table("Searches", rows, caption, text=["Chosen"], listed={"Chosen": "{}"})


def _tuning(report: Report) -> Table:
    rows = [
        {
            "Arm": levels.label or "all runs",
            "Level": arm.tuned.label,
            **_scored(report, arm),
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
        f"Near zero they simply add up; {report.score.gain} means better together."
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
            "Run": f"{entry.levels.label} seed={entry.seed}" if entry.levels or not entry.name else entry.name,
            "Status": entry.status,
            "Why": entry.detail,
            "Folder": entry.name or NOTHING,
        }
        for entry in sorted(report.statuses, key=lambda entry: entry.status)
        if entry.status != "ladder" and (entry.status != "finished" or entry.detail)
    ]
    title = "Runs that diverged, crashed, stopped early or do not count"
    listed = {"Status": "{}", "Why": "{}", "Folder": "in {}"}
    return Table(title, rows, text=list(listed), listed=listed, most_listed=MOST_EXCEPTIONS)
