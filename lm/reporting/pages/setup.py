"""Under what conditions the verdicts hold: what was held equal, the text, the model and the command."""

from collections.abc import Callable, Iterable
from dataclasses import fields

from lm.keys import AUTO
from lm.model.config import ModelConfig
from lm.reporting.collecting.factors import printable, show
from lm.reporting.collecting.stored_runs import DAMAGE, StoredRun
from lm.reporting.pages.wording import Table, compact, counted, listing
from lm.reporting.report import Report
from lm.schema import BUDGET_KEYS

# What each budget holds equal, and its unit for one and for several.
BUDGETS = {
    "train.steps": ("the number of steps", "step", "steps"),
    "train.epochs": ("the passes over the text", "pass", "passes"),
    "train.tokens": ("the number of tokens", "token", "tokens"),
    "train.flops": ("the compute", "FLOP", "FLOPs"),
    "train.minutes": ("the training time", "minute", "minutes"),
    "train.tokens_per_parameter": ("the tokens per parameter", "token per parameter", "tokens per parameter"),
}
MOST_LISTED = 6


def scope(report: Report) -> str:
    runs = [entry for entry in report.entries if entry.counts]
    counts = {"run": len(runs), "arm": len(report.arms), "seed": len({entry.seed for entry in runs})}
    parts = [counted(count, noun) for noun, count in counts.items()]
    if tokens := sorted(entry.run.result.tokens for entry in runs if entry.run and entry.run.result):
        parts.append(f"{' to '.join(dict.fromkeys(map(compact, (tokens[0], tokens[-1]))))} tokens per run")
    if rungs := len(report.selection.rungs):
        parts.append(f"and {counted(rungs, 'run')} of the baseline at other budgets")
    return ", ".join(parts)


def held_equal(report: Report) -> str | None:
    """Between the two sides of each comparison, leaving out the comparisons of one budget with another."""
    budgets: dict[str, list[float]] = {}
    unequal = []
    for effect in (effect for effect in report.effects if effect.factor not in BUDGET_KEYS):
        for base, changed in ([report.arms[cell].runs[0].budget for cell in pair] for pair in effect.pairs):
            if base == changed:
                budgets.setdefault(base[0], []).append(base[1])
            else:
                unequal.append(effect.name)
    held = [f"{BUDGETS[key][0]} ({_amounts(key, sizes)})" for key, sizes in budgets.items()]
    sentences = [f"Held equal in each comparison: {', or '.join(held)}."] * bool(held)
    if unequal:
        sentences.append(f"The budget is not equal for {listing(list(dict.fromkeys(unequal)))}.")
    return " ".join(sentences) or None


def setup(report: Report) -> Table:
    runs = [arm.runs[0] for arm in report.arms.values()]
    sizes = {run.text: run.result.val_bytes for arm in report.arms.values() for run in arm.runs if run.result}
    manifests = [run.manifest for run in report.selection.runs if run.manifest.overlap is not None]
    overlaps = {manifest.data_fingerprint: manifest.overlap for manifest in manifests}
    aspects: dict[str, Callable[[StoredRun], str]] = {
        "Text": lambda run: _text(run, sizes.get(run.text)),
        "Overlap": lambda run: _overlap(overlaps.get(run.manifest.data_fingerprint)),
        "Tokenizer": _tokenizer,
        "Model": _shape,
        "Optimizer": _optimizer,
        "Budget": lambda run: _amounts(run.budget[0], [run.budget[1]]),
        "Batch": lambda run: f"{run.config['train.batch_size']} × {run.config['model.context']} tokens",
        "Precision": lambda run: str(run.manifest.precision),
        "Hardware": lambda run: " × ".join(str(run.manifest.hardware.get(key, "?")) for key in ("devices", "name")),
    }
    rows = [[name, _distinct(map(describe, runs))] for name, describe in aspects.items() if runs]
    if runs:
        seeds = sorted({run.seed for arm in report.arms.values() for run in arm.runs})
        rows.append(["Seeds", ", ".join(map(str, seeds)) + " (seed=auto)" * report.record.question.auto_seeds])
        planned = {job.folder for job in report.record.jobs}
        commands = [str(run.manifest.command) for run in runs if run.name not in planned]
        if len(commands) < len(runs):
            commands = report.record.commands + commands
        rows.append(["Command", _distinct(commands)])
    return Table("Setup", ["What", "Value"], rows, words=(0, 1))


def _amounts(key: str, sizes: Iterable[float]) -> str:
    shown = [compact(size) if size >= 1e5 else show(size) for size in dict.fromkeys(sizes)]
    return f"{listing(shown, 'or')} {BUDGETS[key][1 if shown == ['1'] else 2]}"


def _distinct(texts: Iterable[str]) -> str:
    found = list(dict.fromkeys(texts))
    more = f"; and {len(found) - MOST_LISTED} more" if len(found) > MOST_LISTED else ""
    return printable("; ".join(found[:MOST_LISTED]) + more)


def _text(run: StoredRun, val_bytes: int | None) -> str:
    path, held_out, cut = (run.config[f"data.{name}"] for name in ("path", "val_path", "max_tokens"))
    text = "the built-in State of the Union speeches" if path is None else show(path)
    text += "" if cut is None else f", cut to {show(cut)} tokens"
    size = f"{compact(val_bytes)} bytes" if val_bytes else "a part"
    return f"{text}, scored on {size} {'held out of it' if held_out is None else f'of {show(held_out)}'}"


def _overlap(share: float | None) -> str:
    if share is None:
        return "not recorded by the earlier lm that trained it"
    return f"{share:.1%} of the validation text also occurs in the training text"


def _tokenizer(run: StoredRun) -> str:
    if source := run.config["tokenizer.path"] or run.config["train.init_from"]:
        return f"from {show(source)}"
    return f"{run.config['tokenizer.type']}, up to {show(run.config['tokenizer.vocab_size'])} pieces"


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
    return f"{run.config['optim.name']}, rate {show(run.rate)}{chosen}, {run.config['optim.schedule']} schedule"
