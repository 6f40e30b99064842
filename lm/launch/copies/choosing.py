"""What fits in the time: the real sweep, or else which copies, on how many seeds."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from lm.config.sweep import Sweep
from lm.errors import UserError
from lm.launch.copies.real_sweep import RealSweep, launcher_of
from lm.launch.copies.scaling import Copy, fair_copies
from lm.launch.measuring.rates import FIRST_TRIALS, searched_arms
from lm.launch.measuring.timing import run_timer
from lm.launch.planning.plan import Plan
from lm.launch.running.jobs import find_elsewhere, unsettled
from lm.storage.scales_record import NextStep
from lm.storage.sweep_record import SEED_LOOKS

MOST_COPIES = 3
GAP = 2  # each copy has at least this many times the parameters of the one before
SECONDS_TO_START_JOB = 1
SECONDS_TO_REPORT = 5
SAFETY = 1.1  # on a rough timing
SAFETY_OF_ADVICE = 1.25  # so that the next timing, as rough, does not refuse it
USUAL_TRIALS = FIRST_TRIALS + 1
FLOPS_POWER = 0.7  # time grows more slowly than FLOPs: a larger model uses the machine better
FLOPS_OUT_OF_REACH = {"cpu": 3e11, "mps": 3e13, "cuda": 1e15}  # in a second, on a CPU for each thread


@dataclass(frozen=True)
class Cost:
    """Of a sweep, in seconds."""

    once: float
    per_seed: float

    def on(self, seeds: int) -> float:
        return self.once + seeds * self.per_seed


@dataclass(frozen=True)
class Design:
    copies: list[Copy]  # the smallest first
    seeds: list[int]
    minutes: float  # that they were chosen for
    seconds: float  # that they will take
    next_step: NextStep | None


class Chooser:
    """The time that it takes to choose counts too."""

    def __init__(self, real: RealSweep, minutes: float, began: float) -> None:
        self.real = real
        self.minutes = minutes
        self.began = began
        self.real_cost: Cost | None = None
        self.costs: dict[float, tuple[Copy, Cost]] = {}  # by scale: those that have been timed

    @property
    def seconds_left(self) -> float:
        return 60 * self.minutes - (time.monotonic() - self.began)

    def real_sweep_that_fits(self) -> Sweep | None:
        real = self.real
        if not real.runs_here:
            return None
        plan = real.plan
        found = {} if plan.sweep.afresh else find_elsewhere(plan.jobs)
        waiting = sum(job.flops for job in unsettled(plan.jobs) if job.id not in found)
        device = plan.jobs[0].hardware.device
        units = {"cpu": torch.get_num_threads(), "cuda": torch.cuda.device_count(), "mps": 1}[device]
        if waiting > 60 * self.minutes * units * FLOPS_OUT_OF_REACH[device]:  # even a few steps would take long
            return None
        self.real_cost = _timed(plan)
        if real.asked.question.auto_seeds:
            if self.real_cost.on(SEED_LOOKS[-1]) <= self.seconds_left:
                return real.asked
            if fitting := [seeds for seeds in real.seeds if self.real_cost.on(len(seeds)) <= self.seconds_left]:
                real.plan.remarks.note(
                    f"seed=auto could outlast ablation.minutes, so lm runs {len(fitting[-1])} seeds."
                )
                return real.asked.on_seeds(fitting[-1])
        share = waiting / sum(job.flops for job in plan.jobs)
        return plan.sweep if not share or share * self._real_seconds() <= self.seconds_left else None

    def design(self) -> Design:
        """The largest copies that fit, and then as many seeds as fit."""
        self.real.require_copyable()
        sets = list(copy_sets(fair_copies(self.real.plan)))
        if not sets:
            raise self._refusal("Its runs are too small to be scaled down", math.inf)
        fewest = len(self.real.seeds[0])
        self._time(sets[0][-1])
        while True:
            fitting = [copies for copies in sets if self._seconds(copies, fewest) <= self.seconds_left]
            chosen = fitting[-1] if fitting else sets[0]
            if not (untimed := [copy for copy in chosen if copy.scale not in self.costs]):
                break
            self._time(untimed[-1])
        if not fitting:
            raise self._refusal("No fair copy of it does either", self._seconds(chosen, fewest))
        seeds = self.real.seeds[0]
        for more in self.real.seeds[1:]:
            seeds = more if self._seconds(chosen, len(more)) <= self.seconds_left else seeds
        larger = [copies for copies in sets if copies[-1].facts.parameters >= GAP * chosen[-1].facts.parameters]
        next_step = None
        if larger:
            next_step = NextStep(self._minutes_for(self._seconds(larger[0], fewest)), larger[0][-1].facts.parameters)
        return Design(chosen, seeds, self.minutes, self._seconds(chosen, len(seeds)), next_step)

    def _time(self, copy: Copy) -> None:
        plan = self.real.plan_of(copy, self.real.seeds[0], self.real.asked.folder)
        self.costs[copy.scale] = copy, _timed(plan)

    def _seconds(self, copies: list[Copy], seeds: int) -> float:
        """For a copy that has not been timed, by its FLOPs from the nearest that has."""
        total = 0.0
        for copy in copies:
            timed, cost = self.costs[min(self.costs, key=lambda scale: abs(math.log(scale / copy.scale)))]
            total += cost.on(seeds) * (copy.flops / timed.flops) ** FLOPS_POWER
        return total

    def _real_seconds(self) -> float:
        return self.real_cost.on(len(self.real.seeds[0])) if self.real_cost else math.inf

    def _minutes_for(self, seconds: float) -> int:
        return math.ceil(SAFETY_OF_ADVICE * (seconds + time.monotonic() - self.began) / 60)

    def _refusal(self, reason: str, seconds: float) -> UserError:
        if self.real.runs_here and not self.real_cost and seconds == math.inf:
            self.real_cost = _timed(self.real.plan)
        least = min(seconds, self._real_seconds())
        cure = "Run it where its hardware is, without ablation.minutes."
        if least < math.inf:
            cure = f"Set ablation.minutes={self._minutes_for(least)} or more."
        return UserError(f"The sweep does not fit in ablation.minutes={self.minutes:g} here. {reason}. {cure}")


def copy_sets(fair: list[Copy]) -> Iterator[list[Copy]]:
    """Those that could show a trend, from the least useful to the most."""
    for largest in fair:
        copies = [largest]
        for copy in reversed(fair):
            if GAP * copy.facts.parameters <= copies[0].facts.parameters and len(copies) < MOST_COPIES:
                copies = [copy, *copies]
                yield copies


def _timed(plan: Plan) -> Cost:
    at_once = launcher_of(plan).side_by_side(plan.jobs)
    seconds = run_timer(plan.jobs, at_once)
    seeds = len({job.config.seed for job in plan.jobs})
    runs = [SAFETY * seconds(job) + SECONDS_TO_START_JOB for job in plan.jobs]
    trials = sum(USUAL_TRIALS * seconds(job) for _, job in searched_arms(plan))
    last_alone = max(runs) * (1 - 1 / at_once) / 2
    return Cost(SECONDS_TO_REPORT + last_alone + trials / at_once, sum(runs) / seeds / at_once)
