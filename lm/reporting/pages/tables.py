"""The report's tables, and the conditions under which its verdicts hold."""

from collections import defaultdict
from collections.abc import Callable, Sequence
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

MOST_EXCEPTIONS = 16  # in the terminal


def scope(report: Report) -> str:
    runs = [entry.run for entry in report.counted if entry.run]
    parts = [
        counted(len(runs), "run"),
        counted(len(report.arms), "arm"),
        counted(len({run.seed for run in runs}), "seed"),
    ]
    if tokens := [run.result.tokens for run in runs if run.result]:
        parts.append(f"{span(tokens, compact)} tokens per run")
    if report.rungs:
        parts.append(f"and {counted(len(report.rungs), 'run')} of the baseline at other budgets")
    return ", ".join(parts)


def held_equal(report: Report) -> str:
    """Say what budget both sides of each comparison had. Comparisons of one budget with another are left out."""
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
        repeated = f"{span(passes)} passes over the text and " if all(passes) else ""
        per_parameter = span([result.tokens_per_parameter for result in results])
        sentences.append(f"The answer holds for {repeated}{per_parameter} tokens per parameter.")
    return " ".join(sentences)


def span(values: Sequence[float], shown: Callable[[float], str] = lambda value: f"{float(f'{value:.2g}'):,g}") -> str:
    return " to ".join(dict.fromkeys([shown(min(values)), shown(max(values))]))


def _setup(report: Report) -> Table:
    runs = [min(arm.runs, key=lambda run: run.lost) for arm in report.arms.values()]
    aspects = defaultdict(list)
    for run in runs:
        for what, text in _setup_of(run).items():
            aspects[what].append(text)
    seeds = ", ".join(map(str, sorted({run.seed for run in report.compared_runs})))
    aspects["Seeds"] = [f"{seeds} (seed=auto)" if report.question.auto_seeds else seeds]
    commands = [run.manifest.command for run in runs if run.name not in report.planned]
    aspects["Command"] = report.record.commands + commands if len(commands) < len(runs) else commands
    rows = [{"What": what, "Value": "; ".join(dict.fromkeys(texts))} for what, texts in aspects.items() if runs]
    return Table("Setup", rows, listed={"Value": "{}"})


def _setup_of(run: StoredRun) -> dict[str, str]:
    config = run.config
    manifest = run.manifest
    if manifest.overlap is None:
        overlap = "not recorded by the earlier version of lm that trained some runs"
    elif manifest.left_out:
        overlap = f"{percent(manifest.left_out)} of the validation text was trained on, and is left out of the scores"
    else:
        overlap = f"{manifest.overlap:.1%} of the validation text also occurs in the training text"
    tokenizer = f"{config['tokenizer.type']}, up to {config['tokenizer.vocab_size']} tokens"
    arch, layers, width, heads, context = (
        config[f"model.{key}"] for key in ("arch", "n_layers", "d_model", "n_heads", "context")
    )
    rate = as_typed(run.rate) + (" (chosen by lm)" if config["optim.lr"] == AUTO else "")
    return {
        "Text": _text(run),
        "Hash of the tokens": manifest.data_fingerprint,
        "Overlap": overlap,
        "Tokenizer": f"from {run.borrowed_tokenizer}" if run.borrowed_tokenizer else tokenizer,
        "Model": f"{arch}, {counted(layers, 'layer')}, width {width}, {counted(heads, 'head')}, context {context}",
        "Optimizer": f"{config['optim.name']}, learning rate {rate}, {config['optim.schedule']} schedule",
        "Budget": _amounts(*run.budget),
        "Batch": f"{config['train.batch_size']} × {context} tokens",
        "Precision": manifest.precision,
        "Hardware": f"{manifest.hardware.get('devices', '?')} × {manifest.hardware.get('name', '?')}",
        "Software": f"lm {manifest.packages.get('lm')}, torch {manifest.packages.get('torch')}",
    }


def _amounts(key: str, *sizes: float) -> str:
    _, unit, units = UNITS[key]
    shown = [compact(size) if size >= 1e5 else as_typed(size) for size in dict.fromkeys(sizes)]
    return f"{listing(shown, 'or')} {unit if set(sizes) == {1} else units}"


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


def tables(report: Report) -> dict[str, Table]:
    keys = " and ".join(dict.fromkeys(part.by or "" for part in report.parts))
    method = _method(report)
    title, caption = ("Effects, averaged over the other settings", "") if report.parts else ("Effects", method)
    return {
        "effects_by": _effects(report, f"Effects at each value of {keys}", report.parts, method),
        "effects": _effects(report, title, report.effects, caption),
        "speedups": speedups(report),
        "arms": _arms(report),
        "costs": _costs(report),
        "setup": _setup(report),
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
    allowed = ["random variation between seeds"]
    if covers_text:
        allowed.append(f"the choice of {'examples' if score.measure else 'validation text'}")
    if any(effect.estimate.timing_error for effect in report.effects):
        allowed.append("the error of any timing or search")
    if report.analyses > 1:
        allowed.append(
            f"the {number} confirmations so far" if number else f"the {report.analyses} interim analyses of seed=auto"
        )
    if len(report.effects) > 1:
        allowed.append("the number of comparisons")
    return (
        f"A difference is the {score.metric} score with the change minus the score without it, on the same seed. It is "
        f"in {score.unit}, and {score.gain} is better. The true difference probably lies in the 95% confidence "
        f"interval, which allows for {listing(allowed)}. A change helps or hurts only if its interval leaves out zero, "
        "which is the same as p below 0.05."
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
    by_level = {"Against": "against {}"} if any(effect.by for effect in effects) else {}  # The names need its room.
    return Table(
        f"{title} (exploratory)" if report.exploratory else title,
        rows,
        caption,
        listed={
            **by_level,
            "Seeds": "{} seeds" if all(effect.estimate.seeds != 1 for effect in effects) else "{} seed(s)",
            "p": "p {}",
            "Note": "{}",
            "Price": "{}",
        },
        not_in_latex=[*by_level, "Price", "Note"],
    )


def _arms(report: Report) -> Table:
    rows = [
        {
            "Arm": arm_name(report, arm),
            "n": str(len(arm.runs)),
            **({report.score.measure: _score(arm)} if report.score.measure else {}),
            "Final bits/byte": _score(arm, "scores.final"),
            "Best bits/byte": fixed(arm.mean("scores.best")),
            "Training loss": fixed(_training_loss(arm), 3),
            "Validation loss": fixed(arm.mean("scores.loss"), 3),
            **({"All tokens": fixed(arm.mean("val_bpb"))} if report.score.trained else {}),
        }
        for arm in report.arms.values()
    ]
    caption = (
        "Each row is one arm, which is one combination of settings. It gives means over n seeds, ± one standard "
        "deviation. A loss is the cross-entropy of a token. The training loss is that of the last tenth of the run, "
        "and includes any dropout."
    )
    if report.score.trained:
        caption += f' The scores are {report.score.tokens}. "All tokens" includes the masked ones too.'
    if report.question.confirmation:
        caption += " Each seed is scored on a different text, so the scores vary widely. That cancels in a difference."
    if report.seeds_differ:
        caption += " The arms ran different seeds, so compare them by the effects and not by these means."
    return Table("Arms", rows, caption, not_in_latex=["All tokens"])


def _training_loss(arm: Arm) -> float | None:
    """Average it over the last tenth of each run, since the loss of one batch is noisy."""
    curves = filter(None, (run.logged(metrics.TRAIN_LOSS) for run in arm.runs if run.result))
    losses = [fmean(loss for tokens, loss in curve if tokens >= 0.9 * curve[-1][0]) for curve in curves]
    return fmean(losses) if losses else None


def _scored(report: Report, arm: Arm) -> dict[str, str]:
    return {"n": str(len(arm.runs)), report.score.measure or f"{report.metric.capitalize()} bits/byte": _score(arm)}


def _score(arm: Arm, field: str = "score.value") -> str:
    endings = {"diverged": arm.diverged, "crashed": arm.crashed, "unscored": arm.unscored}
    if (mean := arm.mean(field)) is None:
        return " or ".join(ending for ending, count in endings.items() if count)
    endings["stopped early"] = arm.stopped_early
    spread = "" if (sd := arm.sd(field)) is None else f" ± {sd:.4f}"
    return f"{mean:.4f}{spread}" + "".join(f" ({count} {ending})" for ending, count in endings.items() if count)


def _spent(arm: Arm, in_turns: bool) -> dict[str, str]:
    """Return what a run spent. Wall-clock time depends on what else the machine did, so it gets another title."""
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
    source = "The arms were timed together, in alternating turns, so their seconds can be compared."
    if not report.timed_in_turns:
        source = (
            "Clock seconds depend on what else the machine was doing, so they do not show which arm is faster. "
            "For a fair timing, add ablation.ladder or train.minutes to the sweep."
        )
    extras = "FLOPs/token", "Train tok/s", "Peak MiB"
    return Table("What a run costs", rows, f"FLOPs count the arithmetic of training. {source}", not_in_latex=extras)


def _ladder(report: Report) -> Table:
    rungs = [each for ladder in report.ladders for each in ladder.rungs.items()]
    in_turns = timed_in_turns(rung for _, rung in rungs)
    rows = [
        {"Baseline": rung.label, "Times the budget": f"{multiple:g}", **_scored(report, rung), **_spent(rung, in_turns)}
        for multiple, rung in rungs
    ]
    return Table("The baseline at other budgets", rows)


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
        "The scores are in bits per byte. The trials have their own seed, and are scored on a part of the training "
        "text that they do not train on. So the search has seen neither the seeds nor the text that the verdicts use."
    )
    return Table("Hyperparameter searches", rows, caption, listed={"Chosen": "{}"})


def _tuning(report: Report) -> Table:
    rows = [
        {
            "Arm": levels.label or "all runs",
            "Setting": arm.tuned.label,
            **_scored(report, arm),
            "Chosen": "best" if arm is report.arms[levels] and arm.score is not None else "",
        }
        for levels, tried in report.trials.items()
        for arm in tried
        if report.tuned
    ]
    return Table("Tuning", rows, "The settings are ranked by comparing runs of the same seed.")


def _interactions(report: Report) -> Table:
    rows = [
        {"Changes": f"{first.name} with {second.name}", "Interaction": with_interval(found)}
        for first, second, found in report.interactions
    ]
    caption = (
        "An interaction is the effect of both changes together, minus the effects of each alone. It has a 95% interval "
        f"and no verdict. Near zero, the effects simply add up. If it is {report.score.gain}, they do better together."
    )
    return Table("Interactions", rows, caption)


def _changes(report: Report) -> Table:
    rows = [
        {"Change": effect.name, "Keys": keys} for effect in report.effects if (keys := arrows(report.changes(effect)))
    ]
    return Table("What each change sets", rows, listed={"Keys": "{}"})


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
    return Table(title, rows, listed=listed, most_listed=MOST_EXCEPTIONS)
