"""The report's tables, and the conditions under which its verdicts hold."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from statistics import fmean

from lm.data.summary import percent
from lm.keys import AUTO, as_typed
from lm.model.config import ModelConfig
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
from lm.reporting.pages.fields import MEASURES, SECONDS
from lm.reporting.pages.headline import arm_name, price, speedups
from lm.reporting.report import Report
from lm.reporting.statistics.verdicts import Effect
from lm.schema import BUDGET_KEYS, UNITS
from lm.storage import metrics
from lm.storage.records import ArmId, Manifest
from lm.storage.runs import DAMAGE, StoredRun

MOST_LISTED = 6


def scope(report: Report) -> str:
    seeds = {run_status.seed for run_status in report.counted}
    parts = [counted(len(report.counted), "run"), counted(len(report.arms), "arm"), counted(len(seeds), "seed")]
    if tokens := sorted(
        run_status.run.result.tokens for run_status in report.counted if run_status.run and run_status.run.result
    ):
        parts.append(f"{' to '.join(dict.fromkeys(map(compact, (tokens[0], tokens[-1]))))} tokens per run")
    if rungs := len(report.rungs):
        parts.append(f"and {counted(rungs, 'run')} of the baseline at other budgets")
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
    return " ".join(sentences + _regime(report)) or None


def _regime(report: Report) -> list[str]:
    """A verdict can flip where the text is repeated more, or the model is larger for its text."""
    results = [run.result for run in report.compared_runs if run.result]
    if not (report.effects and results):
        return []
    amounts = [f"{_span(result.tokens_per_parameter for result in results)} tokens per parameter"]
    if all(result.passes for result in results):
        amounts.insert(0, f"{_span(result.passes or 0 for result in results)} passes over the text")
    return [f"The answer is for {' and '.join(amounts)}."]


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{float(f'{value:.2g}'):,g}" for value in (ordered[0], ordered[-1])))


def setup(report: Report) -> Table:
    runs = [arm.runs[0] for arm in report.arms.values()]
    sizes = {run.text: run.result.val_bytes for run in report.compared_runs if run.result}
    manifests = [run.manifest for run in report.runs if run.manifest.overlap is not None]
    overlaps = {manifest.data_fingerprint: manifest for manifest in manifests}
    seeds = ", ".join(map(str, sorted({run.seed for run in report.compared_runs})))
    planned = {job.folder for job in report.record.jobs}
    commands = [run.manifest.command for run in runs if run.name not in planned]
    aspects = {
        "Text": [_text(run, sizes.get(run.text)) for run in runs],
        "Text's hash": [run.manifest.data_fingerprint for run in runs],
        "Overlap": [_overlap(overlaps.get(run.manifest.data_fingerprint)) for run in runs],
        "Tokenizer": [_tokenizer(run) for run in runs],
        "Model": [_shape(run) for run in runs],
        "Optimizer": [_optimizer(run) for run in runs],
        "Budget": [_amounts(*run.budget) for run in runs],
        "Batch": [f"{run.config['train.batch_size']} × {run.config['model.context']} tokens" for run in runs],
        "Precision": [run.manifest.precision for run in runs],
        "Hardware": [
            f"{r.manifest.hardware.get('devices', '?')} × {r.manifest.hardware.get('name', '?')}" for r in runs
        ],
        "Software": [f"lm {r.manifest.packages.get('lm')}, torch {r.manifest.packages.get('torch')}" for r in runs],
        "Seeds": [f"{seeds} (seed=auto)" if report.record.question.auto_seeds else seeds],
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


def _text(run: StoredRun, val_bytes: int | None) -> str:
    path, held_out = run.config["data.path"], run.config["data.val_path"]
    cut = run.config["data.thin_to"] or run.config["data.max_tokens"]
    text = "the built-in State of the Union speeches" if path is None else as_typed(path)
    text += "" if cut is None else f", cut to {as_typed(cut)} tokens"
    if weights := run.config.get("data.weights"):
        text += f", mixed as {as_typed(weights)}"
    if run.in_confirmation:
        return f"{text}, scored on another part of the training text for each seed, which that seed does not train on"
    size = f"{compact(val_bytes)} bytes" if val_bytes else "a part"
    return f"{text}, scored on {size} {'held out of it' if held_out is None else f'of {as_typed(held_out)}'}"


def _overlap(manifest: Manifest | None) -> str:
    if manifest is None:
        return "not recorded by the earlier lm that trained it"
    if manifest.left_out:
        return f"{percent(manifest.left_out)} of the validation text was trained on, and is left out of the scores"
    return f"{manifest.overlap:.1%} of the validation text also occurs in the training text"


def _tokenizer(run: StoredRun) -> str:
    if run.borrowed_tokenizer:
        return f"from {run.borrowed_tokenizer}"
    return f"{run.config['tokenizer.type']}, up to {as_typed(run.config['tokenizer.vocab_size'])} pieces"


def _shape(run: StoredRun) -> str:
    settings = {part.name: run.config[f"model.{part.name}"] for part in fields(ModelConfig)}
    try:
        feed_forward = f", feed-forward {ModelConfig(**settings).ff_width}"
    except DAMAGE:  # a family that this lm does not know
        feed_forward = ""
    shape = "{arch}, {n_layers} layers, width {d_model}, {n_heads} heads".format(**settings)
    return f"{shape}{feed_forward}, context {settings['context']}"


def _optimizer(run: StoredRun) -> str:
    chosen = " (chosen by lm)" if run.config["optim.lr"] == AUTO else ""
    return f"{run.config['optim.name']}, rate {as_typed(run.rate)}{chosen}, {run.config['optim.schedule']} schedule"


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
        "rates": _searches(report),
        "tuning": _tuning(report),
        "interactions": _interactions(report),
        "changes": _changes(report),
        "exceptions": _exceptions(report),
    }


def _method(report: Report) -> str:
    number = report.record.question.confirmation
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
    if report.record.question.confirmation:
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


def _score_title(report: Report) -> str:
    return report.score.measure or f"{report.metric.capitalize()} bits/byte"


def _score(arm: Arm, field: str = "value", of: str = "score") -> str:
    endings = {"diverged": arm.diverged, "crashed": arm.crashed, "unscored": arm.unscored}
    if (mean := arm.mean(field, of)) is None:
        return " or ".join(ending for ending, count in endings.items() if count)
    endings["stopped early"] = arm.stopped_early
    spread = "" if (sd := arm.sd(field, of)) is None else f" ± {sd:.4f}"
    return f"{mean:.4f}{spread}" + "".join(f" ({count} {ending})" for ending, count in endings.items() if count)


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
            _score_title(report): "diverged" if rung.diverged else fixed(rung.score),
            "Tokens": compact(rung.mean("tokens")),
            "FLOPs": compact(rung.mean("flops")),
            **SECONDS.cell(rung, in_turns),
        }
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
            "n": str(len(arm.runs)),
            _score_title(report): _score(arm),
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
            "Run": f"{run_status.levels.label} seed={run_status.seed}"
            if run_status.levels
            else run_status.name or f"seed={run_status.seed}",
            "Status": run_status.status,
            "Why": run_status.detail,
            "Folder": run_status.name or NOTHING,
        }
        for run_status in sorted(report.statuses, key=lambda run_status: run_status.status)
        if run_status.status != "ladder" and (run_status.status != "finished" or run_status.detail)
    ]
    title = "Runs that diverged, crashed, stopped early or do not count"
    listed = {"Status": "{}", "Why": "{}", "Folder": "in {}"}
    return Table(title, rows, text=list(listed), listed=listed, most_listed=MOST_EXCEPTIONS)
