"""The Report: everything that was found, from which every output is drawn."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lm.data.summary import HIGH_OVERLAP
from lm.errors import UserError, require, require_choice
from lm.keys import Kind, owner, within
from lm.reporting.collecting.arms import (
    CUTS,
    Arm,
    BestWeights,
    best,
    best_weights,
    gather_arms,
    read_unequal_text,
    timed_in_turns,
)
from lm.reporting.collecting.scores import Score, score_runs
from lm.reporting.collecting.selection import Selection, choices, select_runs
from lm.reporting.pages.sharing import Redactor
from lm.reporting.statistics.contrasts import ArmScores, Interaction, ScoreGrid
from lm.reporting.statistics.ladders import Ladder, Speedup, find_ladders, speedup, timed_budget
from lm.reporting.statistics.verdicts import DEFAULT_MARGIN, Answers, Effect, judge_fixed_design, judge_sequentially
from lm.schema import BUDGET_KEYS, keys_of
from lm.storage.records import ArmId, Result
from lm.storage.runs import StoredRun
from lm.storage.sweep_record import CONFIRMING_SEEDS, INTERIM_SEEDS, Question, holds_proxies

# These keys can differ while the text is the same, since a file may have been copied.
TEXT_PATHS = [key for key in keys_of(Kind.INDIRECT) if within(key, "data", "tokenizer")]


@dataclass(frozen=True)
class Report(Selection):
    """The selected runs, a question, and what follows from them."""

    folder: Path
    question: Question  # the sweep's own, with what the report's flags have changed
    score: Score
    by: str | None
    out: Path | None  # where its files go; None if they could not be written

    @cached_property
    def redact(self) -> Redactor:
        return Redactor([self], [self.folder, self.out])

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def metric(self) -> str:
        return self.question.metric

    @property
    def margin(self) -> float:
        """The default is in bits per byte, so a measure in any other unit has none."""
        default = DEFAULT_MARGIN if self.score.is_in_bits else 0
        return default if self.question.margin is None else self.question.margin

    @property
    def analyses(self) -> int:
        """How many interim analyses the intervals and p-values allow for, by Bonferroni's correction."""
        if number := self.question.confirmation:
            return number**2  # A false claim passes 1 time in 40, then 160, then 360: in all, under 1 time in 20.
        return len(INTERIM_SEEDS) if self.question.auto_seeds else 1

    @cached_property
    def trials(self) -> dict[ArmId, list[Arm]]:
        """Each arm at every tuned level."""
        return gather_arms(self, self.counted)

    @cached_property
    def arms(self) -> dict[ArmId, Arm]:
        """Each arm at its best tuned level."""
        return {levels: best(tried, self.score.sign) for levels, tried in self.trials.items()}

    @property
    def compared_runs(self) -> list[StoredRun]:
        return [run for arm in self.arms.values() for run in arm.runs]

    @cached_property
    def ladder_of(self) -> dict[Arm, Ladder]:
        return find_ladders(self, self.arms, self.score.sign)

    @property
    def ladders(self) -> list[Ladder]:
        return list(dict.fromkeys(self.ladder_of.values()))

    @cached_property
    def speedups(self) -> dict[Arm, Speedup]:
        """For each ladder in turn, its arms from the largest speed-up down. The baseline's own is 1."""
        sign = self.score.sign
        found = {arm: speedup(arm, ladder, self.analyses, sign) for arm, ladder in self.ladder_of.items()}
        ranked = sorted(found, key=lambda arm: (-found[arm].rank, sign * (arm.score or 0)))
        return {arm: found[arm] for ladder in self.ladders for arm in ranked if self.ladder_of[arm] is ladder}

    @cached_property
    def answers(self) -> Answers:
        if not self.question.auto_seeds:
            return judge_fixed_design(self.compared, self.scores(), self.by, self.margin, self.analyses)
        seeds = sorted({job.seed for job in self.record.jobs})
        interim = []
        for count in [count for count in INTERIM_SEEDS if count <= len(seeds)] or INTERIM_SEEDS[:1]:
            # This is the report as it was when only these seeds had run.
            statuses, rungs = (
                [each for each in kind if each.seed in seeds[:count]] for kind in (self.statuses, self.rungs)
            )
            interim.append(replace(self, statuses=statuses, rungs=rungs).scores())
        return judge_sequentially(self.compared, interim, self.by, self.margin)

    @property
    def effects(self) -> list[Effect]:
        return self.answers.effects

    @property
    def effects_by(self) -> list[Effect]:
        return [part for effect in self.effects for part in effect.parts]

    @property
    def parts(self) -> list[Effect]:
        """The effects at single levels that a reader is shown: those asked for, and those whose sign flips."""
        unasked = [parts for effect in self.effects for by, parts in effect.flips.items() if by != self.by]
        return self.effects_by + [part for parts in unasked for part in parts]

    @cached_property
    def interactions(self) -> list[Interaction]:
        return list(ScoreGrid(self.compared, self.scores(), self.analyses).interactions(self.effects))

    @cached_property
    def measures(self) -> list[str]:
        """The names of all the measures that its runs have, whichever one the verdicts are on."""
        return list(dict.fromkeys(name for run in self.runs for name in run.measures))

    @cached_property
    def timed_in_turns(self) -> bool:
        return timed_in_turns(self.arms.values())

    @property
    def seeds_differ(self) -> bool:
        return len({tuple(arm.scores) for arm in self.arms.values()}) > 1

    @cached_property
    def texts(self) -> list[str]:
        """The validation texts, the one with the most runs first."""
        return [text for text, _ in Counter(run.text for run in self.compared_runs).most_common()]

    @cached_property
    def best_arm(self) -> Arm | None:
        """The best on the main text. It has not diverged or crashed, nor lost a direct comparison with another arm."""
        rivals = {levels: arm for levels, arm in self.arms.items() if arm.text == self.texts[0] and not arm.lost}
        if self.score.flaw or not rivals or not all(arm.scores for arm in rivals.values()):
            return None
        beaten = set()
        for effect in self.effects + self.effects_by:
            if len(effect.pairs) == 1 and effect.verdict != "cannot tell" and effect.arms <= rivals.keys():
                base, changed = effect.pairs[0]
                beaten.add(changed if effect.verdict == "hurts" else base)
        unbeaten = [rivals[levels] for levels in rivals if levels not in beaten]
        return best(unbeaten or list(rivals.values()), self.score.sign)

    @cached_property
    def winner(self) -> BestWeights | None:
        """A confirmation has none, since its seeds are scored on different texts."""
        runs = self.best_arm.runs if self.best_arm and not self.question.confirmation else []
        if runs and self.score.measure:
            runs = [min(runs, key=lambda run: self.score.sign * run.score.value if run.score else math.inf)]
        return min(filter(None, map(best_weights, runs)), key=lambda winner: winner.score, default=None)

    @property
    def ngram_result(self) -> Result | None:
        """A result of the best arm, if the score of its n-gram baseline can be compared with the report's scores."""
        if not self.best_arm or self.score.masks_differ or self.score.measure or self.question.confirmation:
            return None
        return self.best_arm.runs[0].result

    @cached_property
    def tried(self) -> list[str]:
        """The factors that were tried one after another, as versions of the user's code or as added arms."""
        names = [factor.name for factor in self.compared]
        rivals = list(self.arms.values())[1:]
        commands = {min(arm.runs, key=lambda run: run.created).manifest.command for arm in rivals}
        # Commands that sweep.json does not know of may have brought some of the arms.
        began_apart = len(commands) > 1 and any(self.planned.isdisjoint(run.name for run in arm.runs) for arm in rivals)
        changed = {*(names if began_apart else self.record.extended)} - {self.by, *BUDGET_KEYS}
        changed |= {version.factor for version in self.versions}
        ideas = {owner(name) for name in changed if within(name, "ideas")}  # Each goes with its options.
        tried = [name for name in names if name in changed or owner(name) in ideas]
        return tried if self.versions or self._rivals_on(tried) > 1 else []

    @property
    def tries(self) -> int:
        """The number of attempts: the versions or arms that were compared with the baseline."""
        return self._rivals_on(self.tried or [factor.name for factor in self.compared])

    def _rivals_on(self, factors: Sequence[str]) -> int:
        return max(0, len({tuple(levels[name] for name in factors) for levels in self.arms}) - 1)

    @property
    def exploratory(self) -> bool:
        """Whether the verdicts use the same seeds and text that were used to choose the best setting."""
        return bool(self.tuned or self.tried)

    @property
    def finalists(self) -> tuple[Arm, Arm] | None:
        """The best attempt's baseline, and then that attempt. This is None if the baseline is the best."""
        if not (self.tried and (winner := self.best_arm)):
            return None
        conditions = winner.text, winner.levels.without(*self.tried)
        baseline = next(arm for arm in self.arms.values() if (arm.text, arm.levels.without(*self.tried)) == conditions)
        return None if baseline is winner else (baseline, winner)

    @property
    def confirmed(self) -> bool | None:
        """Whether the attempt was confirmed. This is None unless all the runs of a confirmation have ended."""
        if not (self.question.confirmation and self.effects):
            return None
        effect = self.effects[0]
        return effect.verdict == "helps" if len(effect.paired_seeds) == CONFIRMING_SEEDS else None

    def paired_arms(self, effect: Effect) -> list[tuple[Arm, Arm]]:
        return [(self.arms[base], self.arms[changed]) for base, changed in effect.pairs]

    def paired_runs(self, effect: Effect) -> list[tuple[StoredRun, StoredRun]]:
        arms = self.paired_arms(effect)
        return [
            (old, new) for base, changed in arms for old in base.runs for new in changed.runs if old.seed == new.seed
        ]

    def changes(self, effect: Effect) -> dict[str, tuple[Any, Any]]:
        """Return the keys, other than the factor itself and the tuned ones, that differ between its paired arms."""
        firsts = [(base.runs[0], changed.runs[0]) for base, changed in reversed(self.paired_arms(effect))]
        return {
            key: (base.value(key), changed.value(key))
            for base, changed in firsts
            for key in base.identity | changed.identity
            if base.value(key) != changed.value(key)
            and key not in (effect.factor, *self.tuned)
            and not (key in TEXT_PATHS and base.manifest.data_fingerprint == changed.manifest.data_fingerprint)
        }

    def confounders(self, effect: Effect) -> list[str]:
        """Return its changes, without the options of what it turns on and the defaults that follow the passes."""
        firsts = [self.arms[levels].runs[0] for levels in effect.arms]
        keys = [key for key in self.changes(effect) if all(run.uses(key) and key not in run.fitted for run in firsts)]
        # To give different tokenizers the same text, lm changes the cut and states the budget in passes.
        if within(effect.factor, "tokenizer"):
            return [key for key in keys if key not in CUTS]
        return [key for key in keys if not (key in BUDGET_KEYS and effect.factor in BUDGET_KEYS)]

    def scores(self) -> dict[ArmId, ArmScores]:
        edited = {job.folder for job in self.record.jobs if job.edited}
        scores = {}
        for levels, arm in self.arms.items():
            search = self.record.search_of(arm.runs[0].name)
            scores[levels] = ArmScores(
                text=arm.text,
                by_seed=arm.scores,
                timed=timed_budget(arm, self.ladder_of.get(arm)),
                search_error=search.error if search and self.score.is_in_bits else 0,
                crashed={run.seed for run in arm.runs if run.crashed},
                unscored=bool(arm.unscored),
                edited=all(run.name in edited for run in arm.runs),
                sign=self.score.sign,
                runs_differ=bool(arm.sd("val_bpb")),
                flaw=_flaw(arm, self.score),
                unequal_text={
                    other for other, rival in self.arms.items() if any(map(read_unequal_text, arm.runs, rival.runs))
                },
                block_bytes=next((run.score.sizes for run in arm.runs if run.score), ()),
                by_block={run.seed: run.score.shares for run in arm.runs if run.score},
            )
        return scores


def _flaw(arm: Arm, score: Score) -> str:
    if score.measure and arm.unscored:  # The runs that lack it may be the worst.
        return f"some runs have no value of {score.measure}"
    if any((run.manifest.overlap or 0) >= HIGH_OVERLAP for run in arm.runs):
        return "much of the validation text was trained on; train the runs again, and lm will leave that text out"
    # Such a run shows how training starts, and not how well it learns.
    if any(2 * run.value("optim.warmup") > run.steps for run in arm.runs):
        return "most of the steps are warm-up; train for longer, or lower optim.warmup"
    return score.flaw


def analyse(
    folder: Path,
    *,
    planned_only: bool = False,
    tuned: Sequence[str] = (),
    baselines: Sequence[str] = (),
    by: str | None = None,
    metric: str | None = None,
    score: str | None = None,
    better: str | None = None,
) -> Report:
    """Read the runs below `folder`, ready to compare them. Nothing is written.

    With `planned_only`, only the jobs in its sweep.json count. `tuned` adds to the keys that the sweep marked as tuned.
    `baselines` names levels to compare the others with, in place of the first ones. The others replace the
    sweep's own `ablation.*` keys.
    """
    if holds_proxies(folder):
        raise UserError(f"{folder} holds proxy runs. Report on it alone, or name one of the proxy sweeps in it.")
    selection = select_runs(folder, planned_only, tuned, baselines)
    question = selection.record.question.updated(metric=metric, score=score, better=better)
    require_choice("--metric" if metric else "ablation.metric", question.metric, ("final", "best"))
    require_choice("--better", question.better or "lower", ("lower", "higher"))
    require(0 <= (question.margin or 0) < math.inf, "ablation.margin", question.margin, "0 or more")
    if question.confirmation and (tuned or baselines or question != selection.record.question):
        raise UserError(
            f"{folder} is a confirmation, whose question was fixed before it ran. "
            "Leave out --score, --better, --metric, --baseline and --tuned."
        )
    if by is not None and (problem := problem_with_by(selection, by)):
        raise UserError(f"--by {problem}")
    if by is None and question.by and not problem_with_by(selection, question.by):  # Otherwise it gets a warning.
        by = question.by
    chosen = score_runs(selection.runs, question)
    return Report(**vars(selection), folder=folder, question=question.updated(by=by), score=chosen, by=by, out=folder)


def problem_with_by(selection: Selection, by: str) -> str | None:
    names = [factor.name for factor in selection.compared]
    if by in selection.tuned:
        return f"{by} is tuned, so each arm counts only at its best value. Choose another key, or do not tune it."
    if by not in names:
        return f"{by} does not vary by itself between the runs. {choices(names)}"
    if len(names) == 1:
        return f"{by} is all that varies, so there is nothing to compare at each of its values. Sweep another key too."
    return None


def open_arms(folder: Path) -> list[ArmId]:
    """Return the planned arms of which seed=auto needs more seeds. Nothing is written."""
    report = analyse(folder, planned_only=True)
    wanted = {run.name for levels in report.answers.open_arms for arm in report.trials[levels] for run in arm.runs}
    return list(dict.fromkeys(job.levels for job in report.record.jobs if job.rung is None and job.folder in wanted))
