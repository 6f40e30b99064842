"""What a reader should know before trusting a verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from lm.data.summary import HIGH_OVERLAP, UNKNOWN_PAST
from lm.keys import Kind, as_typed
from lm.reporting.collecting.arms import timed_in_turns
from lm.reporting.collecting.factors import is_bundle, is_number, level_name
from lm.reporting.pages.document import counted, listing
from lm.reporting.report import Report, problem_with_by
from lm.reporting.statistics.contrasts import UNRECORDED_ERROR
from lm.reporting.statistics.verdicts import Effect
from lm.schema import is_of
from lm.storage.records import FILE
from lm.storage.runs import StoredRun

ROUNDED_STEPS = 1.02  # a budget is rounded to whole steps
BY_STATUS = {
    "diverged": "{} diverged. An arm with such a run cannot be the best. A lower optim.lr often helps.",
    "crashed": "{} crashed. An arm with such a run cannot be the best. Repeat the sweep's command to try again.",
    "missing": "The sweep lacks {} that it planned, so some comparisons have fewer seeds.",
    "damaged": "{} could not be read.",
}


def cautions(report: Report) -> list[str]:
    checks = _unscored, _overlap, _tuning, _attempts, _question, _scores, _timings, _confounded, _records
    return list(dict.fromkeys(caution for check in checks for caution in check(report)))


def _overlap(report: Report) -> Iterator[str]:
    overlap = max((run.manifest.overlap or 0 for run in report.runs), default=0)
    if overlap >= HIGH_OVERLAP:
        yield (
            f"{overlap:.0%} of the validation text also occurs in the training text. So the scores are too good, and "
            "favour whatever memorizes text. Train the runs again, since lm now leaves that text out."
        )
    if any(run.manifest.unknown_past for run in report.runs):
        yield f"The scores may be too good: {UNKNOWN_PAST}."


def _tuning(report: Report) -> Iterator[str]:
    for search in report.record.rates:
        yield from search.edge_warnings()
    if report.tuned and report.effects:
        yield (
            f"Exploratory: each arm is compared at its best {' and '.join(report.tuned)}, which was chosen on these "
            "same seeds. That makes a false verdict more likely, so confirm the result on fresh seeds."
        )
    for key in report.tuned:
        for arm in report.arms.values():
            grid = {trial.tuned[key] for trial in report.trials[arm.levels]}
            chosen = arm.tuned[key]
            whose = f" for {arm.levels.label}" if arm.levels else ""
            if arm.score is None or not arm.runs[0].uses(key) or not all(map(is_number, grid)):
                continue
            if len(grid) == 1:
                yield f"Only {key}={as_typed(chosen)} was tried{whose}, so it is not tuned."
            elif chosen == max(grid) or (chosen == min(grid) and chosen != 0):
                way = "higher" if chosen == max(grid) else "lower"
                yield f"The best {key}{whose}, {as_typed(chosen)}, is at the edge of those tried. Try {way} values."


def _attempts(report: Report) -> Iterator[str]:
    if report.tried and report.tries > 1:
        yield (
            f"Exploratory: {report.tries:,} attempts, one after another, were judged on the same seeds and text. The "
            "best one may owe its place and its verdict to chance."
        )
    for version in report.versions:
        files = [name for name in version.run.code if name.startswith(FILE)]
        is_best = report.best_arm and report.best_arm.levels[version.factor] == version.level
        if files and is_best and not version.is_latest:
            yield (
                f"{level_name(version.factor, version.level)} read the {listing(files)}, of which lm keeps no copy. To "
                "use that version, restore what it read, in the place where its code looks for it."
            )
    number = report.question.confirmation
    if number > 1:
        yield (
            f"This is confirmation {number} on this text. Each one is another chance of a false verdict, so p is "
            f"multiplied by {report.analyses} and the interval is widened."
        )
    if report.confirmed and not report.score.measure:
        tried_on = "data.val_path" if report.runs[0].config["data.val_path"] else "the usual validation text"
        yield f"These scores are on parts of the training text. On {tried_on}, the gain may be larger or smaller."


def _question(report: Report) -> Iterator[str]:
    question = report.question
    if question.by and not report.by:
        yield f"There are no separate verdicts, because ablation.by={problem_with_by(report, question.by)}"
    for effect in report.effects:
        if not effect.flips and effect.factor != report.by:
            for key in effect.may_flip:
                yield f"Whether {effect.name} helps may depend on {key}, and the average hides that. Try --by {key}."
    sharing = defaultdict(list)
    for job in report.record.jobs:
        if job.folder and job.rung is None:
            sharing[job.folder].append(job.levels.label)
    for names in sharing.values():
        if len(names) > 1:
            yield f"{listing(names)} have the same settings, so their runs count once, as {names[-1]}."
    if report.answers.open_arms:
        yield "This seed=auto sweep has not settled every comparison yet. Repeat its command to run the next seeds."
    # If this sweep planned a run and only reused it, then the scores played no part in choosing that seed.
    if any("seed" in run.manifest.automatic for run in report.compared_runs if run.name not in report.planned):
        yield (
            "Some runs come from a seed=auto sweep, and these verdicts do not allow for its early stopping. "
            "Repeat that sweep's command to get its own report."
        )
    if question.ladder and report.arms and (count := len(report.arms) - len(report.ladder_of)):
        yield f"There is no speed-up for {counted(count, 'arm')}: on that text, the baseline has only one budget."


def _unscored(report: Report) -> Iterator[str]:
    name = report.score.measure
    count = sum(not run.score for run in report.runs if run.result)
    if count and name:
        yield (
            f"There is no up-to-date value of {name} for {counted(count, 'run')}. Run lm report with --score {name}, "
            "and give --plugin for the measure and for the ideas as they were when those runs were trained. For an "
            "earlier version of an idea, name the copy in its run's plugins/ folder, one version at a time."
        )
    elif count:
        yield (
            f"There is no score on the tokens that all arms train on for {counted(count, 'run')}. If an earlier lm "
            "stored them, repeat the sweep's command. Otherwise the arms together mask all of the validation text, or "
            "one masks a symbol that another lacks in tokenizer.symbols, so compare fewer masks at once, with the same "
            "symbols."
        )
    if report.score.flaw:
        yield f"{name} gives no verdict, and a ranking by it may mislead: {report.score.flaw}."
    if report.score.metric != report.metric:
        yield f"A run has only one value of {name}, so its best value is also its final one."


def _timings(report: Report) -> Iterator[str]:
    arms = report.arms.values()
    if report.effects and any(arm.runs[0].budget[0] == "train.minutes" and not arm.timing for arm in arms):
        yield (
            f"sweep.json has no timing for some arms with train.minutes, so lm allows for a timing error of "
            f"{UNRECORDED_ERROR:.0%}. Repeat the sweep's command for narrower intervals."
        )
    pairs = [pair for effect in report.effects for pair in report.paired_arms(effect)]
    if any(base.timing and changed.timing and not timed_in_turns([base, changed]) for base, changed in pairs):
        yield (
            "Some arms were not timed together with their baseline, so their speeds cannot be compared, and their "
            "train.minutes may not be equal. Name all the arms in one command, with a new run.name."
        )
    for ladder in report.ladders:
        runs = [run.manifest for rung in ladder.rungs.values() for run in rung.runs]
        if len({(run.code_hash, run.precision, run.data_fingerprint, repr(run.definitions)) for run in runs}) > 1:
            yield f"The runs of {ladder.baseline.label} at other budgets differ in code, precision or training data."


def _scores(report: Report) -> Iterator[str]:
    counts = Counter(entry.status.replace("skipped", "missing") for entry in report.statuses)
    for status, caution in BY_STATUS.items():
        if counts[status]:
            yield caution.format(counted(counts[status], "run"))
    if stopped := [arm.label for arm in report.arms.values() if arm.stopped_early]:
        yield f"A callback stopped runs of {listing(stopped)} early, so they did not use their whole budget."
    count = sum(run.scores.overfits for run in report.compared_runs if run.scores)
    if count and report.metric == "final" and not report.score.measure:
        yield (
            f"{counted(count, 'run')} scored better earlier than at the end. The verdicts are about the final scores, "
            "so they partly measure overfitting. Try lm report --metric best, or train for fewer passes."
        )
    if len(report.texts) > 1 and (not report.by or any(e.other_text for e in report.effects if e.factor != report.by)):
        yield (
            f"The arms were scored on {len(report.texts)} different texts. Only arms that share a text are compared, "
            "and the best arm is the best on text 1."
        )


def _confounded(report: Report) -> Iterator[str]:
    affected = defaultdict(list)
    for effect in report.effects:
        pairs = [pair for pair in report.paired_runs(effect) if not any(run.crashed for run in pair)]
        edited = {name for version in report.versions if version.factor == effect.factor for name in version.marks}
        for aspect in dict.fromkeys(aspect for pair in pairs for aspect in _differences(*pair, effect, edited)):
            affected[aspect].append(effect.name)
        if not is_bundle(effect.factor) and (keys := report.confounders(effect)):
            yield f"{effect.factor} changes together with {', '.join(keys)}, so their effects cannot be told apart."
    for aspect, names in affected.items():
        yield f"The compared runs also differ in {aspect}, which may explain some of the effect of {', '.join(names)}."


def _differences(base: StoredRun, changed: StoredRun, effect: Effect, edited: set[str]) -> Iterator[str]:
    """Yield the ways in which two paired runs differ, apart from what the factor is meant to change."""
    meant = {effect.factor, *(key for key in base.config if base.config[key] != changed.config.get(key))}
    sections = {key.partition(".")[0] for key in meant} if is_bundle(effect.factor) else {effect.factor.split(".")[0]}
    one, other = base.manifest, changed.manifest
    if one.code_hash != other.code_hash:
        yield "code"
    for name, mark in base.code.items():
        if changed.code.get(name, mark) != mark and name not in edited:
            yield f"the {name}" if name.startswith(FILE) else f"the code of {name}"
    if one.precision != other.precision and "hardware.precision" not in meant:
        yield "precision"
    if one.hardware != other.hardware and "hardware" not in sections:
        yield "hardware"
    changes_tokens = sections & {"data", "tokenizer"} or "train.init_from" in meant  # It brings its own tokenizer.
    if one.data_fingerprint != other.data_fingerprint and not changes_tokens:
        yield "training data"
    if not (base.result and changed.result) or base.result.stopped_early or changed.result.stopped_early:
        return
    budget = base.budget[0]
    if budget == "train.flops" and base.budget == changed.budget and _apart(base.result.flops, changed.result.flops):
        yield "FLOPs, which are rounded to whole steps"
    tokens_may_differ = is_of(budget, Kind.COST) or effect.factor.startswith("train.")
    if budget == "train.epochs" and one.tokenizer_fingerprint != other.tokenizer_fingerprint:
        tokens_may_differ |= base.budget == changed.budget and base.config["data.path"] == changed.config["data.path"]
    if _apart(base.result.tokens, changed.result.tokens) and not tokens_may_differ:
        yield "the number of tokens trained on"


def _apart(*amounts: float) -> bool:
    return max(amounts) > ROUNDED_STEPS * min(amounts)


def _records(report: Report) -> Iterator[str]:
    for run in report.compared_runs:
        if run.manifest.resumed_with:
            yield f"{run.name} was resumed with other code, precision or hardware than it began with."
        if run.config.get("run.extend"):
            yield f"{run.name} was extended from a shorter run, so it may score differently from one planned this long."
        if run.lacks_its_curve:
            yield f"{run.name}/metrics.jsonl is damaged. The run counts, but its curve is missing or cut short."
