"""Under what conditions the verdicts hold: what was held equal, the text, the model and the command."""

from collections.abc import Iterable
from dataclasses import fields

from lm.data.summary import percent
from lm.keys import AUTO, as_typed
from lm.model.config import ModelConfig
from lm.reporting.collecting.stored_runs import DAMAGE, StoredRun
from lm.reporting.pages.document import Table
from lm.reporting.pages.wording import compact, counted, listing
from lm.reporting.report import Report
from lm.schema import BUDGET_KEYS, UNITS
from lm.storage.records import Manifest

MOST_LISTED = 6


def scope(report: Report) -> str:
    seeds = {fate.seed for fate in report.counted}
    parts = [counted(len(report.counted), "run"), counted(len(report.arms), "arm"), counted(len(seeds), "seed")]
    if tokens := sorted(fate.run.result.tokens for fate in report.counted if fate.run and fate.run.result):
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
