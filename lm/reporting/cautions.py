"""What a reader should know before trusting a verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from lm.reporting.analysis import Report
from lm.reporting.effects import Effect
from lm.reporting.factors import is_bundle, is_number, label, printable, show
from lm.reporting.runs import Run


def cautions(report: Report) -> list[str]:
    checks = _exploratory, _grid_edges, _left_out, _overfitting, _texts, _unlike_pairs, _confounded, _records
    return [printable(caution) for check in checks for caution in check(report)]


def _exploratory(report: Report) -> Iterator[str]:
    if report.tuned and report.effects:
        yield (
            f"Exploratory: each arm is compared at its best {' and '.join(report.tuned)}, chosen on these same seeds. "
            "That makes false verdicts more likely, so confirm on fresh seeds."
        )


def _grid_edges(report: Report) -> Iterator[str]:
    for key in report.tuned:
        for cell, arm in report.arms.items():
            grid, chosen = {trial.tuned[key] for trial in report.trials[cell]}, arm.tuned[key]
            whose = f" for {label(arm.levels)}" if arm.levels else ""
            if arm.score is None or not all(map(is_number, grid)):
                continue
            if len(grid) == 1:
                yield f"Only {key}={show(chosen)} was tried{whose}, so it is not tuned."
            elif chosen == max(grid) or (chosen == min(grid) and chosen != 0):
                way = "higher" if chosen == max(grid) else "lower"
                yield f"The best {key}{whose}, {show(chosen)}, is at the edge of its grid: try {way} values."


def _left_out(report: Report) -> Iterator[str]:
    counts = Counter(entry.status for entry in report.entries)
    if counts["diverged"]:
        yield f"{_runs(counts['diverged'])} diverged. An arm that diverged cannot win."
    if absent := counts["missing"] + counts["skipped"]:
        yield f"The sweep lacks {_runs(absent)} that it planned, so some comparisons have fewer pairs."
    if counts["damaged"]:
        yield f"{_runs(counts['damaged'])} could not be read."


def _overfitting(report: Report) -> Iterator[str]:
    if count := sum(run.result.overfits for arm in report.arms.values() for run in arm.runs if run.result):
        yield (
            f"{_runs(count)} scored better earlier than at the end. The verdicts are about the final scores, so they "
            "partly measure overfitting: see the best scores too, or train for fewer passes."
        )


def _texts(report: Report) -> Iterator[str]:
    if len(report.texts) > 1:
        yield (
            f"The arms were scored on {len(report.texts)} different texts. Only arms that share a text are compared, "
            "and the best arm is the best on text 1."
        )


def _unlike_pairs(report: Report) -> Iterator[str]:
    affected = defaultdict(list)
    for effect in report.effects:
        pairs = report.paired_runs(effect)
        for aspect in dict.fromkeys(aspect for pair in pairs for aspect in _differences(*pair, effect)):
            affected[aspect].append(effect.name)
    for aspect, names in affected.items():
        yield f"Paired runs differ in {aspect}, which is mixed into the effect of {', '.join(names)}."


def _differences(base: Run, changed: Run, effect: Effect) -> list[str]:
    """How two paired runs differ, apart from what the factor is meant to change."""
    meant = {effect.factor, *(key for key in base.config if base.config[key] != changed.config.get(key))}
    sections = {key.partition(".")[0] for key in meant} if is_bundle(effect.factor) else {effect.factor.split(".")[0]}
    one, other = base.manifest, changed.manifest
    aspects: dict[str, tuple[Any, Any]] = {"code": (one.code_hash, other.code_hash)}
    if "hardware.precision" not in meant:
        aspects["precision"] = one.precision, other.precision
    if "hardware" not in sections:
        aspects["hardware"] = one.hardware, other.hardware
    if not sections & {"data", "tokenizer"}:
        aspects["training data"] = one.data_fingerprint, other.data_fingerprint
    if base.result and changed.result and not effect.factor.startswith("train."):
        tokens = sorted([base.result.tokens, changed.result.tokens])
        # A budget in tokens or epochs is rounded to whole steps.
        aspects["the number of tokens trained on"] = tokens[1] > 1.02 * tokens[0], False
    return [aspect for aspect, (first, second) in aspects.items() if first != second]


def _confounded(report: Report) -> Iterator[str]:
    followers = {
        effect.factor: keys
        for effect in report.effects
        if not is_bundle(effect.factor) and (keys := report.confounders(effect))
    }
    for factor, keys in followers.items():
        yield f"{factor} changes together with {', '.join(keys)}, so their effects cannot be told apart."


def _records(report: Report) -> Iterator[str]:
    for run in (run for arm in report.arms.values() for run in arm.runs):
        if run.manifest.resumed_with:
            yield f"{run.name} was resumed with other code, precision or hardware than it began with."
        if run.curves.damaged:
            yield f"{run.name}/metrics.jsonl is damaged: the run counts, but its curve is not drawn."


def _runs(count: int) -> str:
    return f"{count} run{'s' * (count != 1)}"
