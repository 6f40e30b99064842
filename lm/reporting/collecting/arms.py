"""The runs of each arm, and which arm and weights are best."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from lm.console import one_line
from lm.keys import within
from lm.reporting.collecting.selection import RunStatus, Selection
from lm.storage.records import ArmId
from lm.storage.runs import StoredRun
from lm.storage.sweep_record import Timing

CUTS = "data.max_tokens", "data.thin_to"
SAME_TEXT = 1.05  # the largest ratio of two amounts that count as equal


@dataclass(frozen=True)
class BestWeights:
    """The best weights that a run kept."""

    run: StoredRun
    weights: Path  # relative to the run's folder; "." where they are those in its model/
    score: float
    step: int | None  # None where an earlier lm did not record it

    @property
    def path(self) -> Path:
        """What `lm.load` and `lm generate` take."""
        return self.run.path / self.weights


def best_weights(run: StoredRun) -> BestWeights | None:
    if not (run.result and run.scores):
        return None
    if run.result.best_step is not None:
        return BestWeights(run, Path(), run.scores.best, run.result.best_step)
    # An earlier lm kept the last weights in model/.
    checkpoint = run.folder.checkpoint("best")
    if run.scores.best < run.scores.final and checkpoint.is_file():
        return BestWeights(run, checkpoint.relative_to(run.path), run.scores.best, None)
    return BestWeights(run, Path(), run.scores.final, run.result.steps)


@dataclass(frozen=True, eq=False)
class Arm:
    """The runs at one level of every factor."""

    levels: ArmId  # of the factors that are compared
    tuned: ArmId  # of those that are tuned
    runs: list[StoredRun]  # one per seed, all scored on the same text

    @property
    def label(self) -> str:
        return one_line(self.levels.at(self.tuned).label) or "all runs"

    @property
    def text(self) -> str:
        return self.runs[0].text

    @property
    def diverged(self) -> int:
        return sum(run.diverged for run in self.runs)

    @property
    def crashed(self) -> int:
        return sum(run.crashed for run in self.runs)

    @property
    def lost(self) -> int:
        return self.diverged + self.crashed

    @property
    def unscored(self) -> int:
        """The runs that finished, but have no score that the report can compare."""
        return len(self.runs) - len(self.scores)

    @property
    def stopped_early(self) -> int:
        return sum(run.result.stopped_early for run in self.runs if run.result)

    @cached_property
    def scores(self) -> dict[int, float]:
        """The score of each seed. A divergence or a crash gives infinity."""
        return {run.seed: run.score.value if run.score else math.inf for run in self.runs if run.score or run.lost}

    @property
    def finished(self) -> list[float]:
        return self.values("score.value")

    @property
    def score(self) -> float | None:
        return self.mean("score.value")

    @property
    def timing(self) -> Timing | None:
        return next((run.timing for run in self.runs if run.timing), None)

    @property
    def seconds(self) -> float | None:
        """The training time, from the timing of all arms together if there is one, or else by the wall clock."""
        steps = self.mean("steps")
        return steps * self.timing.seconds if self.timing and steps else self.mean("train_seconds")

    @property
    def timed_speed(self) -> float | None:
        """The speed in tokens per second, from the timing of all arms together."""
        tokens = self.mean("tokens")
        return tokens / self.seconds if self.timing and tokens and self.seconds else None

    def values(self, field: str) -> list[float]:
        """Return a field of each run's result, or one such as "scores.best", from the runs that have it."""
        part, _, name = field.rpartition(".")
        values = [getattr(getattr(run, part or "result"), name, None) for run in self.runs]
        return [value for value in values if value is not None and math.isfinite(value)]

    def mean(self, field: str) -> float | None:
        return fmean(values) if (values := self.values(field)) else None

    def sd(self, field: str) -> float | None:
        return stdev(values) if len(values := self.values(field)) > 1 else None


def read_unequal_text(one: StoredRun, other: StoredRun) -> bool:
    """Whether their tokenizers gave them unequal text. At equal FLOPs or minutes, that is a part of the question."""
    if one.manifest.tokenizer_fingerprint == other.manifest.tokenizer_fingerprint or not (one.result and other.result):
        return False
    budgets = {one.budget[0], other.budget[0]}
    differing = {key for key in one.identity if within(key, "data") and one.config[key] != other.config.get(key)}
    if budgets & {"train.flops", "train.minutes"} or differing - set(CUTS):
        return False
    is_cut_alike = not differing and any(map(one.config.get, CUTS))
    if budgets == {"train.epochs"} and one.budget == other.budget and not is_cut_alike:
        return False
    # The loss is per token and the score per byte, so their ratio gives the bytes in a token.
    read = [result.tokens * result.val_loss / result.val_bpb for result in (one.result, other.result)]
    return max(read) > SAME_TEXT * min(read)


def timed_in_turns(arms: Iterable[Arm]) -> bool:
    """Whether they were timed together, in alternating turns. If not, the machine's load could pass for their speed."""
    timings = [arm.timing for arm in arms]
    return all(timings) and len({timing.scale for timing in timings if timing}) == 1


def gather_arms(selection: Selection, statuses: Iterable[RunStatus]) -> dict[ArmId, list[Arm]]:
    """Return each arm at every tuned level that it was tried at, in the order of the levels."""
    factors = sorted(selection.factors, key=lambda factor: factor.name in selection.tuned)
    runs = defaultdict(list)
    for entry in sorted(
        statuses, key=lambda entry: [*(f.levels.index(entry.levels[f.name]) for f in factors), entry.seed]
    ):
        runs[entry.levels].append(entry.run)
    arms: dict[ArmId, list[Arm]] = {}
    for levels, own in runs.items():
        compared = levels.without(*selection.tuned)
        arms.setdefault(compared, []).append(Arm(compared, levels.without(*compared), list(filter(None, own))))
    return arms


def best(arms: Sequence[Arm], sign: int) -> Arm:
    """Return the arm with the best score, seed for seed, among those that diverged or crashed least often."""
    if not (scored := [arm for arm in arms if arm.scores]):
        return arms[0]
    least = min(arm.lost / len(arm.scores) for arm in scored)
    rivals = [arm for arm in scored if arm.lost / len(arm.scores) == least]
    if len(rivals) == 1 or least == 1:
        return rivals[0]
    # These are the least-squares means of score = arm + seed, so that no arm gains by having run only on good seeds.
    # Of equally good fits, lstsq takes the smallest. So a small weight leaves to the seeds only what they must explain.
    seeds = {seed for arm in rivals for seed in arm.scores}
    cells = [(arm, seed) for arm in rivals for seed, score in arm.scores.items() if score < math.inf]
    design = [[arm is each for each in rivals] + [1e-4 * (seed == each) for each in seeds] for arm, seed in cells]
    means = np.linalg.lstsq(design, [arm.scores[seed] for arm, seed in cells], rcond=1e-9)[0][: len(rivals)]
    return rivals[np.argmin(sign * means.round(9))]
