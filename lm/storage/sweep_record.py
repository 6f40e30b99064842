"""sweep.json, which has what a folder's sweeps set out to run, and scales.json, which describes its proxy sweeps."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from lm.files import make_output_folder, read_json, write_json
from lm.privacy import without_credentials
from lm.source import digest
from lm.storage.records import ArmId, read_record, validated

FORMAT_VERSION = 2

INTERIM_SEEDS = 3, 5, 10, 20  # how many seeds seed=auto has run at each interim analysis
CONFIRMING_SEEDS = 5
NEAR_EDGE = 0.03  # of an interval


@dataclass(frozen=True)
class Timing:
    """An arm's step, timed in turns with the other arms, without start-up and compiling."""

    seconds: float
    error: float  # the standard error of log(seconds); two arms' errors add in squares to that of their ratio
    key: str  # arms with the same key share one measurement, and so its error
    scale: str | None = None  # seconds compare only where this agrees: others were timed under another load


@dataclass(frozen=True)
class Interval:
    """The values of a key that a search may try. They are whole numbers if its ends are."""

    low: int | float
    high: int | float
    log: bool = False

    def nearest(self, value: float) -> float:
        return type(self.low)(min(max(value, self.low), self.high))

    def rounded(self, value: float) -> float:
        """Keep three digits, or more where the ends share their first ones."""
        shared = int(math.log10(max(self.high, -self.low) / (self.high - self.low)))
        return self.nearest(float(f"{value:.{3 + shared}g}"))

    def share_below(self, value: float) -> float:
        scale = math.log if self.log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low) or 1)


@dataclass(frozen=True)
class Search:
    """How one arm was tuned."""

    levels: ArmId
    rate: float  # the optim.lr that it ends with
    # Each has a value for every key, and then the bits per byte on text set aside, which are None where it diverged.
    trials: list[list[Any]]
    intervals: dict[str, Interval] = field(default_factory=dict)  # optim.lr=auto has none

    @property
    def space(self) -> dict[str, Interval]:
        """The keys that were searched, and how far."""
        rates = [trial[0] for trial in self.trials]
        return self.intervals or {"optim.lr": Interval(min(rates), max(rates), log=True)}

    @property
    def best_trial(self) -> list[Any]:
        return min(self.trials, key=lambda trial: math.inf if trial[-1] is None else trial[-1])

    @property
    def best(self) -> dict[str, Any]:
        return dict(zip(self.space, self.best_trial, strict=False))

    @property
    def error(self) -> float:
        """The error of a search of intervals: another would end about as far off as its best trials lie apart."""
        best = sorted({trial[-1] for trial in self.trials} - {None})[:3]  # a point that was tried twice counts once
        return statistics.stdev(best) if self.intervals and len(best) > 1 else 0.0

    def edge_warnings(self) -> Iterator[str]:
        whose = f" for {self.levels.label}" if self.levels else ""
        for key, value in self.best.items():
            share = self.space[key].share_below(value)
            if share > 1 - NEAR_EDGE or (share < NEAR_EDGE and self.space[key].low != 0):  # nothing lies below 0
                way = "higher" if share > NEAR_EDGE else "lower"
                yield f"The best {key}{whose}, {value:g}, is at the edge of what was searched: try {way} values."


@dataclass(frozen=True)
class Question:
    """The `ablation.*` keys that say what the report is to answer."""

    by: str | None = None
    metric: str = "final"
    margin: float | None = None  # None: the report's default
    ladder: list[float] = field(default_factory=list)
    auto_seeds: bool = False
    confirms: list[str] = field(default_factory=list)  # a run of the baseline and one of the winner of earlier tries
    confirmation: int = 0  # with `confirms`: its number among those on the same text, from 1
    minutes: float | None = None  # that the user can wait; None in the sweeps that lm then runs
    score: str | None = None  # the name of a measure; None for bits per byte
    better: str | None = None  # "lower" or "higher"; None for what the measure says

    @property
    def given(self) -> dict[str, Any]:
        """What is not at its default."""
        return {name: value for name, value in vars(self).items() if value != getattr(Question(), name)}

    def updated(self, **given: Any) -> "Question":
        """Change what is given. A margin and a direction belong to their score, so they go with it."""
        is_other = (given.get("score") or self.score or "val_bpb") != (self.score or "val_bpb")
        kept = replace(self, margin=None, better=None) if is_other else self
        return replace(kept, **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class PlannedJob:
    levels: ArmId
    seed: int
    folder: str | None  # relative to the sweep's folder; None where the job was skipped
    skipped: str | None  # why
    rung: float | None = None  # not an arm: the baseline of these levels, at this multiple of its budget (never 1)
    timing: Timing | None = None  # in sweeps with train.minutes or a ladder
    edited: bool = False  # a later command ran another version of its code


@dataclass(frozen=True)
class SweepRecord:
    command: str  # the latest
    axes: dict[str, list[Any]]  # a key, a group or ARM -> its levels, the baseline first; never the seed
    tuned: list[str]
    jobs: list[PlannedJob]
    question: Question = field(default_factory=Question)
    rates: list[Search] = field(default_factory=list)  # of all searches, whichever keys they had
    earlier_commands: list[str] = field(default_factory=list)  # that planned some of the jobs
    asked_name: str | None = None  # the sweep's run.name, where the folder of that name held another question
    extended: list[str] = field(default_factory=list)  # the axes that got a level after others had been scored

    @property
    def commands(self) -> list[str]:
        return [*self.earlier_commands, self.command]

    def search_of(self, run: str) -> Search | None:
        """The search that tuned the run in that folder."""
        levels = [job.levels for job in self.jobs if job.folder == run]
        return next((search for search in self.rates if search.levels in levels), None)

    def write(self, folder: Path) -> None:
        make_output_folder(folder)
        write_json(folder / "sweep.json", asdict(self), FORMAT_VERSION)


def read_sweep_record(folder: Path) -> SweepRecord | None:
    """Read the folder's record, if it has one, without the credentials that an earlier lm stored in it."""
    path = folder / "sweep.json"
    if not path.is_file():
        return None
    hint = "Repeat the sweep's command, which writes it again, or delete it."
    record = validated(SweepRecord, without_credentials(read_json(path, FORMAT_VERSION, hint)), path, hint)
    # An earlier lm timed all of a sweep's arms together.
    scale = digest([job.timing.seconds for job in record.jobs if job.timing])
    jobs = [
        replace(job, timing=job.timing and replace(job.timing, scale=job.timing.scale or scale)) for job in record.jobs
    ]
    return replace(record, jobs=jobs)


SCALES_VERSION = 1
SCALES_FILE = "scales.json"


@dataclass(frozen=True)
class Size:
    """The size of a sweep's baseline, and the FLOPs of the whole sweep."""

    parameters: int
    text_tokens: int  # that it trains on, each counted once
    passes: float
    steps: int
    width: int
    layers: int
    flops: float  # of all the sweep's runs
    settings: dict[str, Any] = field(default_factory=dict)  # those that differ between the proxies and the real runs


@dataclass(frozen=True)
class PlannedProxy:
    """One proxy sweep, which this file's fields call a copy."""

    folder: str  # of an ordinary sweep, inside the record's own
    scale: float
    size: Size
    unscaled: list[str]  # the arms whose own parameters have not shrunk with the rest


@dataclass(frozen=True)
class NextStep:
    """What a surer answer would take."""

    minutes: int
    parameters: int  # of the largest proxy then


@dataclass(frozen=True)
class ScalesRecord:
    command: str
    question: str  # a digest of the real runs
    minutes: float
    seeds: list[int]
    real: Size
    copies: list[PlannedProxy]  # the smallest first
    next_step: NextStep | None

    @property
    def times_larger(self) -> float:
        """The real runs' parameters, over those of the largest proxy."""
        return self.real.parameters / self.copies[-1].size.parameters

    def write(self, folder: Path) -> None:
        make_output_folder(folder)
        write_json(folder / SCALES_FILE, asdict(self), SCALES_VERSION)


def holds_proxies(folder: Path) -> bool:
    return (folder / SCALES_FILE).is_file()


def read_scales_record(folder: Path) -> ScalesRecord:
    hint = "Delete it and repeat the sweep's command, which reuses the finished runs."
    return read_record(folder / SCALES_FILE, SCALES_VERSION, ScalesRecord, hint)
