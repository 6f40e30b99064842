"""The Report: everything that was found, from which every output is drawn."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lm.errors import UserError, require, require_choice
from lm.reporting.collecting.arms import METRICS, Arm, Winner, best, best_weights, gather_trials
from lm.reporting.collecting.factors import Cell, Factor, applies
from lm.reporting.collecting.rungs import job_key
from lm.reporting.collecting.selection import Entry, Selection, select_runs
from lm.reporting.collecting.stored_runs import StoredRun
from lm.reporting.findings.effects import DEFAULT_MARGIN, Effect
from lm.reporting.findings.ladders import Ladder, find_ladders, timed_budget
from lm.reporting.findings.questions import Findings, ask, replay
from lm.reporting.findings.speedups import Speedup, speedup
from lm.reporting.statistics.contrasts import Contrast, Grid, Interaction, Scores
from lm.runs.arm_id import ArmId
from lm.runs.folder import masking
from lm.runs.sweep_record import SEED_LOOKS, SweepRecord

TEXT_PATHS = "data.path", "data.val_path", "data.sha256", "tokenizer.path"  # a copy elsewhere is the same text


@dataclass(frozen=True)
class Report:
    folder: Path
    selection: Selection
    by: str | None
    metric: str
    out: Path | None  # where its files go; None if they could not be written
    shared: bool = False  # it is for others to see, and names no private path

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def factors(self) -> list[Factor]:
        """Tuned ones included."""
        return self.selection.factors

    @property
    def compared(self) -> list[Factor]:
        return [factor for factor in self.factors if factor.name not in self.tuned]

    @property
    def tuned(self) -> list[str]:
        return self.selection.tuned

    @property
    def entries(self) -> list[Entry]:
        return self.selection.entries

    @property
    def record(self) -> SweepRecord:
        return self.selection.record

    @property
    def margin(self) -> float:
        return DEFAULT_MARGIN if self.record.question.margin is None else self.record.question.margin

    @property
    def looks(self) -> int:
        """How many looks at the scores the intervals and p-values pay for."""
        return len(SEED_LOOKS) if self.record.question.auto_seeds else 1

    @cached_property
    def trials(self) -> dict[Cell, list[Arm]]:
        """Each arm at every tuned level."""
        return gather_trials(self.selection, self.metric)

    @cached_property
    def arms(self) -> dict[Cell, Arm]:
        """Each arm at its best tuned level."""
        return {cell: best(tried) for cell, tried in self.trials.items()}

    @cached_property
    def ladders(self) -> dict[Cell, Ladder]:
        return find_ladders(self.selection, self.arms)

    @cached_property
    def speedups(self) -> dict[Cell, Speedup]:
        """Ladder by ladder: its baseline, and then the arms from the largest speed-up down."""
        found = {cell: speedup(self.arms[cell], ladder, self.looks) for cell, ladder in self.ladders.items()}
        order = {ladder: place for place, ladder in enumerate(dict.fromkeys(self.ladders.values()))}
        ranked = sorted(
            found, key=lambda cell: (order[self.ladders[cell]], -found[cell].rank, self.arms[cell].score or 0)
        )
        return {cell: found[cell] for cell in ranked}

    @cached_property
    def findings(self) -> Findings:
        if not self.record.question.auto_seeds:
            return ask(self.compared, _scores(self.arms, self.ladders), self.by, self.margin)
        seeds = sorted({job.seed for job in self.record.jobs})
        looks = [self._scores_on(seeds[:count]) for count in SEED_LOOKS if count <= max(len(seeds), SEED_LOOKS[0])]
        return replay(self.compared, looks, self.by, self.margin)

    @property
    def effects(self) -> list[Effect]:
        return self.findings.effects

    @property
    def effects_by(self) -> list[Effect]:
        return self.findings.effects_by

    @property
    def parts(self) -> list[Effect]:
        """The effects at single levels that a reader is shown: those asked for, and those whose sign flips."""
        flips = [flip for effect in self.effects for flip in effect.flips if flip.by != self.by]
        return self.effects_by + [part for flip in flips for part in flip.parts]

    @cached_property
    def interactions(self) -> list[Interaction]:
        return list(Grid(self.compared, _scores(self.arms, self.ladders), self.looks).interactions(self.effects))

    @property
    def score_name(self) -> str:
        """The field of result.json whose final or best value the verdicts are about."""
        return "val_bpb_trained" if self.trained else "val_bpb"

    @cached_property
    def trained(self) -> bool:
        """Whether any run leaves tokens out of its loss. Then the scores leave them out too."""
        return any(masking(run.config) or (run.result and run.result.masked) for run in self.selection.runs)

    @property
    def masks_differ(self) -> bool:
        return any(run.masks_less for run in self.selection.runs)

    @cached_property
    def texts(self) -> list[str]:
        """The validation texts, the one with the most runs first."""
        runs = Counter(run.text for arm in self.arms.values() for run in arm.runs)
        return [text for text, _ in runs.most_common()]

    @cached_property
    def best_arm(self) -> Arm | None:
        """On the main text. An arm cannot win if it diverged or crashed, or lost a verdict on it and one rival."""
        rivals = {cell: arm for cell, arm in self.arms.items() if arm.text == self.texts[0] and not arm.lost}
        if not all(arm.scores for arm in rivals.values()):
            return None
        duels = [e for e in self.effects + self.effects_by if len(e.pairs) == 1 and e.verdict != "cannot tell"]
        beaten = {e.pairs[0][e.verdict == "hurts"] for e in duels if e.cells <= rivals.keys()}
        unbeaten = [arm for cell, arm in rivals.items() if cell not in beaten]
        return best(unbeaten or list(rivals.values())) if rivals else None

    @cached_property
    def winner(self) -> Winner | None:
        return best_weights(self.best_arm.runs) if self.best_arm else None

    def paired_runs(self, effect: Contrast) -> list[tuple[StoredRun, StoredRun]]:
        pairs = []
        for base, changed in effect.pairs:
            partners = {run.seed: run for run in self.arms[changed].runs}
            pairs += [(run, partners[run.seed]) for run in self.arms[base].runs if run.seed in partners]
        return pairs

    def changes(self, effect: Contrast) -> dict[str, tuple[Any, Any]]:
        """The keys, other than the factor itself and the tuned ones, that differ between its paired arms."""
        firsts = [(self.arms[base].runs[0], self.arms[changed].runs[0]) for base, changed in reversed(effect.pairs)]
        return {
            key: (base.value(key), changed.value(key))
            for base, changed in firsts
            for key in base.identity | changed.identity
            if base.value(key) != changed.value(key)
            and key not in (effect.factor, *self.tuned)
            and not (key in TEXT_PATHS and base.manifest.data_fingerprint == changed.manifest.data_fingerprint)
        }

    def confounders(self, effect: Contrast) -> list[str]:
        """Those of its changes that are neither options of something that it turns on, nor fitted to the passes."""
        firsts = [self.arms[cell].runs[0] for cell in effect.cells]
        return [key for key in self.changes(effect) if all(applies(key, r) and key not in r.fitted for r in firsts)]

    def _scores_on(self, seeds: Sequence[int]) -> dict[Cell, Scores]:
        """As a report would have seen them when only these seeds had run."""
        trials = {cell: [arm.on(seeds) for arm in tried] for cell, tried in self.trials.items()}
        begun = {cell: [arm for arm in tried if arm.runs] for cell, tried in trials.items()}
        arms = {cell: best(tried) for cell, tried in begun.items() if tried}
        earlier = replace(self.selection, rungs=[rung for rung in self.selection.rungs if rung.run.seed in seeds])
        return _scores(arms, find_ladders(earlier, arms))


def analyse(
    folder: Path,
    *,
    planned_only: bool = False,
    tuned: Sequence[str] = (),
    baselines: Sequence[str] = (),
    by: str | None = None,
    metric: str | None = None,
) -> Report:
    """Read the runs, ready to compare them. Writes nothing."""
    if metric is not None:
        require_choice("--metric", metric, METRICS)
    selection = select_runs(folder, planned_only, tuned, baselines)
    question = selection.record.question
    require_choice("ablation.metric", question.metric, METRICS)
    sound = question.margin is None or (isinstance(question.margin, int | float) and 0 <= question.margin < math.inf)
    require(sound, "ablation.margin", question.margin, "0 or more")
    if by is not None and (problem := problem_with_by(selection, by)):
        raise UserError(f"--by {problem}")
    if by is None and question.by and not problem_with_by(selection, question.by):  # else it becomes a caution
        by = question.by
    return Report(folder, selection, by, metric or question.metric, out=folder)


def problem_with_by(selection: Selection, by: str) -> str | None:
    names = [factor.name for factor in selection.factors if factor.name not in selection.tuned]
    if by in selection.tuned:
        return f"{by} is tuned, so each arm counts at one level of it. Choose another key, or do not tune it."
    if by not in names:
        cure = f"Choose from: {', '.join(names)}." if names else "Sweep over it first."
        return f"{by} does not vary by itself between the runs. {cure}"
    if len(names) == 1:
        return f"{by} is all that varies, so there is nothing to compare at each of its levels. Sweep another key too."
    return None


def open_arms(folder: Path) -> list[ArmId]:
    """The planned arms that seed=auto needs more seeds of. Writes nothing."""
    report = analyse(folder, planned_only=True)
    wanted = {run.name for cell in report.findings.open_cells for arm in report.trials[cell] for run in arm.runs}
    jobs = [job for job in report.record.jobs if job.rung is None and job.folder in wanted]
    return list({job_key(job): job.levels for job in jobs}.values())


def _scores(arms: Mapping[Cell, Arm], ladders: Mapping[Cell, Ladder]) -> dict[Cell, Scores]:
    scores = {}
    for cell, arm in arms.items():
        crashes = {run.seed: run.failure.message for run in arm.runs if run.failure and run.crashed}
        timed = timed_budget(arm, ladders.get(cell))
        scores[cell] = Scores(arm.text, arm.scores, timed, crashes, unscored=bool(arm.unscored))
    return scores
