"""How long jobs take. A prior guesses it from their FLOPs, and timed steps measure it."""

import functools
import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from scipy import special

from lm.config.auto import LARGE_MODEL, prior_tokens_per_second
from lm.console import note_once, say, warn_once
from lm.errors import UserError
from lm.files import make_output_folder, read_json, write_json
from lm.launch.planning.plan import Plan
from lm.launch.running.processes import call_isolated
from lm.launch.running.progress import steps_done
from lm.launch.search import FEWEST_RATES
from lm.source import digest
from lm.storage.sweep_record import Timing
from lm.training.job import Job

FORMAT_VERSION = 1
FEWEST_ROUNDS = 10
MOST_ROUNDS = 60
ROUGH_ROUNDS = 4
GOOD_ERROR = 0.005
SECONDS_PER_ARM = 20  # After the fewest rounds, timing ends at this limit, or at a third of the run's length.
SLOWEST_DRY_STEP = 0.5  # in seconds. A dry run times no step that the prior expects to take longer.
SECONDS_TO_START_JOB = 1
USUAL_TRIALS = FEWEST_RATES + 1

# An entry of timings.json has the number of its group, whose times can be compared. Entries are never changed.
Entry = tuple[int, Timing]


@dataclass(frozen=True)
class Cost:
    """The parts of a plan's time, in seconds."""

    baseline: Job
    seeds: int  # The plan has this many.
    waiting: float  # This is for the jobs that have yet to train, and for the trials of any intervals.
    per_seed: float
    per_trial: float  # This is for one trial of every arm that has optim.lr=auto.

    def seconds(self, seeds: int, trials: int = USUAL_TRIALS) -> float:
        return self.waiting + (seeds - self.seeds) * self.per_seed + trials * self.per_trial


def estimate_cost(plan: Plan, waiting: list[Job], at_once: int = 1) -> Cost:
    speeds = _rough_speeds(plan, at_once)

    def seconds(job: Job) -> float:
        step, validation = speeds[job.timing_key]
        training = 60 * job.config.train.minutes if job.config.train.minutes else job.steps * step
        return (training + math.ceil(job.steps / job.eval_every) * validation + SECONDS_TO_START_JOB) / at_once

    left = [seconds(job) * (1 - steps_done(job) / job.steps) for job in waiting]
    last_alone = max(left, default=0) * (at_once - 1) / 2
    seeds = len({job.config.seed for job in plan.jobs})
    left += [seconds(job) * plan.spec_of(job).n_trials for job in plan.arms]
    per_trial = sum(seconds(job) for job in plan.arms if plan.spec_of(job).auto_rate)
    return Cost(plan.jobs[0], seeds, sum(left) + last_alone, sum(map(seconds, plan.jobs)) / seeds, per_trial)


def prior_seconds(job: Job, tokens: float, flops_per_token: int) -> float:
    """Guess how long the job's hardware takes to train on that many tokens, with nothing timed."""
    device = "gpu" if job.device == "cuda" else job.device
    return tokens / prior_tokens_per_second(job.config.hardware, device, flops_per_token)


def _rough_speeds(plan: Plan, at_once: int = 1) -> dict[str, np.ndarray]:
    """Return the seconds of a step and of a validation, by timing key.

    A dry run should answer quickly. It times only the first job, and corrects the other priors by that job's error.
    """
    jobs = {job.timing_key: job for job in plan.jobs}
    sharing = at_once if all(job.device == "cpu" for job in plan.jobs) else 1

    def timed(jobs: list[Job]) -> np.ndarray:
        return np.array(call_isolated(functools.partial(_one_lap_each, jobs, sharing), variables=[{}] * sharing))

    def prior(job: Job) -> np.ndarray:
        validated = len(plan.planner.corpus(job.config).val) / 3  # Scoring takes a third of the FLOPs of training.
        return np.array([prior_seconds(job, n, job.flops_per_token) for n in (job.config.tokens_per_step, validated)])

    if not plan.sweep.run.dry:
        return dict(zip(jobs, timed(list(jobs.values())), strict=True))
    first = plan.jobs[0]
    correction = timed([first])[0] / prior(first) if prior(first)[0] <= SLOWEST_DRY_STEP else sharing
    return {key: correction * prior(job) for key, job in jobs.items()}


def time_arms(plan: Plan, here: bool = False) -> None:
    """Time each arm's steps, if the budget is in minutes or there is a ladder. `here` lets this process do it."""
    arms = plan.arms
    run = plan.sweep.run
    minutes = any(job.config.train.minutes and not job.config.train.frozen for job in arms)
    if run.resume or not (minutes or (plan.sweep.question.ladder and plan.is_sweep)):
        return
    if plan.planner.elsewhere or any(job.config.hardware.ranks > 1 for job in arms):
        if minutes:
            raise UserError(
                "train.minutes works only on one device of this machine, where lm can time the steps. "
                "For another machine or several devices, set train.flops instead."
            )
        warn_once("lm can time steps only on one device of this machine, so speed-ups will be given only in FLOPs.")
        return
    jobs = {job.timing_key: job for job in arms}
    keys = list(jobs)
    file = Path(run.root, ".timings", "timings.json")

    def laps() -> list[list[float]]:
        if run.dry:
            note_once("In a dry run, the number of steps that fit in train.minutes is only an estimate.")
            speeds = _rough_speeds(plan)
            return [[speeds[key][0] for key in keys]] * FEWEST_ROUNDS
        timed = f"{len(jobs)} arms in turns" if len(jobs) > 1 else "this model"
        say(f"Timing the steps of {timed}. Please leave the machine idle meanwhile.")
        rounds = FEWEST_ROUNDS, MOST_ROUNDS
        if not plan.is_sweep and plan.sweep.specs[0].recipe:  # It is compared with nothing, so a rough time will do.
            rough = 2 if arms[0].model_facts.parameters >= LARGE_MODEL else ROUGH_ROUNDS
            rounds = rough, rough
        measure = functools.partial(_laps_in_turns, jobs, *rounds)
        return measure() if here else call_isolated(measure)

    if not run.dry:
        make_output_folder(file.parent)
    elif not minutes:
        return
    # Two commands that timed their steps at once would slow each other down.
    with nullcontext() if run.dry else FileLock(file.with_suffix(".lock")):
        try:
            stored = read_json(file, FORMAT_VERSION)["timings"] if file.exists() else []
            entries = [(row["group"], Timing(float(row["seconds"]), float(row["error"]), row["key"])) for row in stored]
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{file} is damaged ({error}). Restore it, or delete it to time the steps again."
            ) from error
        group, known = best_group(keys, entries)
        if len(known) < len(keys):
            for timing in on_scale_of(known, summarise(keys, laps())):
                known[timing.key] = timing
                entries.append((group, timing))
                stored.append({"group": group, "seconds": timing.seconds, "error": timing.error, "key": timing.key})
            if not run.dry:
                write_json(file, {"timings": stored}, FORMAT_VERSION)
    first = next(timing for own, timing in entries if own == group)
    scale = digest([first.key, first.seconds])  # The group's number would not do, since every run.root has a group 0.
    plan.planner.timings = {key: replace(timing, scale=scale) for key, timing in known.items()}
    plan.update()


def best_group(keys: Sequence[str], entries: Sequence[Entry]) -> tuple[int, dict[str, Timing]]:
    """Return the first group to have all these arms, so that a repeat gets the same times, or else the fullest."""
    groups: dict[int, dict[str, Timing]] = {}
    for group, timing in entries:
        if timing.key in keys:
            groups.setdefault(group, {})[timing.key] = timing
            if len(groups[group]) == len(keys):
                return group, groups[group]
    new = max((group for group, _ in entries), default=-1) + 1
    return max(groups.items(), key=lambda item: len(item[1]), default=(new, {}))


def summarise(keys: Sequence[str], laps: Sequence[Sequence[float]]) -> list[Timing]:
    """Average each arm's seconds over the rounds. A slowdown of a whole round cancels in a ratio, so it is no error."""
    logs = np.log(laps)
    arms = len(keys)
    own = (logs - logs.mean(1, keepdims=True)) * (arms / (arms - 1)) ** 0.5 if arms > 1 else logs
    # A few rounds give only a rough standard error. It is widened by Student's t, so that 1.96 of it still covers 95%.
    errors = own.std(0, ddof=1) / len(logs) ** 0.5 * special.stdtrit(len(logs) - 1, 0.975) / 1.96
    return [
        Timing(float(np.exp(mean)), float(error), key)
        for key, mean, error in zip(keys, logs.mean(0), errors, strict=True)
    ]


def on_scale_of(known: dict[str, Timing], measured: Sequence[Timing]) -> list[Timing]:
    """Return the new arms' times as they would have been when the known ones were timed."""
    again = [timing for timing in measured if timing.key in known]
    factor = np.exp(np.mean([np.log(known[t.key].seconds / t.seconds) for t in again])) if again else 1
    variance = sum(t.error**2 + known[t.key].error ** 2 for t in again) / max(1, len(again)) ** 2
    new = [timing for timing in measured if timing.key not in known]
    return [replace(t, seconds=float(factor * t.seconds), error=(t.error**2 + variance) ** 0.5) for t in new]


def _laps_in_turns(jobs: dict[str, Job], fewest: int, most: int) -> list[list[float]]:
    """Return each job's seconds for a step, by round. Taking turns makes a change of load affect all jobs alike."""
    from lm.training.measuring import Stopwatch

    threads = torch.get_num_threads()
    watches = [Stopwatch(job, threads) for job in jobs.values()]
    laps: list[list[float]] = []
    budgets = [
        60 * (job.config.train.minutes or 0) or job.steps * watch.lap()
        for job, watch in zip(jobs.values(), watches, strict=True)
    ]
    deadline = time.monotonic() + sum(min(SECONDS_PER_ARM, budget / 3) for budget in budgets)
    while len(laps) < most:
        # Going forwards and then backwards cancels a steady drift.
        laps.append([watch.lap() for watch in watches])
        laps.append([watch.lap() for watch in reversed(watches)][::-1])
        if len(laps) >= fewest:
            is_exact = max(timing.error for timing in summarise(list(jobs), laps)) < GOOD_ERROR
            if is_exact or time.monotonic() > deadline:
                break
    return laps


def _one_lap_each(jobs: list[Job], sharing: int) -> list[tuple[float, float]]:
    """Return each job's seconds for a step and for a validation. Only one model is in memory at a time."""
    from lm.training.measuring import Stopwatch

    threads = max(1, torch.get_num_threads() // sharing)
    watches = (Stopwatch(replace(job, compile=False), threads) for job in jobs)
    return [(watch.lap(), watch.validation_seconds()) for watch in watches]
