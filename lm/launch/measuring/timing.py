"""How long each arm's step takes, measured once in turns and kept, and how long a plan would take."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock
from scipy import special

from lm.console import duration, say
from lm.errors import UserError
from lm.files import make_output_folder, read_json, write_json
from lm.launch.measuring.rates import FIRST_TRIALS, MOST_TRIALS, searched_arms
from lm.launch.planning.plan import Plan
from lm.launch.running.processes import call_isolated
from lm.launch.running.progress import steps_done
from lm.source import digest
from lm.storage.sweep_record import SEED_LOOKS, Timing
from lm.training.job import Job

FORMAT_VERSION = 1
FEWEST_ROUNDS = 10
MOST_ROUNDS = 60
ROUGH_ROUNDS = 4
GOOD_ERROR = 0.005
SECONDS_PER_ARM = 20  # after the fewest rounds; and at most a third of its run

# Each entry belongs to a group of arms whose times are on one scale. Entries are only ever added.
Entry = tuple[int, Timing]


def time_arms(plan: Plan, here: bool = False) -> None:
    """Where the budget is in minutes, or there is a ladder. A dry run stores nothing. `here` allows this process."""
    arms = plan.arms
    run = plan.sweep.run
    minutes = any(job.config.train.minutes for job in arms)
    if run.resume or not (minutes or (plan.sweep.question.ladder and plan.is_sweep)):
        return
    if plan.planner.elsewhere or any(job.config.hardware.ranks > 1 for job in arms):
        if minutes:
            raise UserError(
                "train.minutes needs steps timed here, on one device. Use train.flops for another machine or several."
            )
        plan.remarks.warn(
            "Steps are timed only here and on one device, so speed-ups will be in FLOPs and not in seconds."
        )
        return
    jobs = list({job.timing_key: job for job in arms}.values())
    is_rough = not plan.is_sweep and plan.specs[0].recipe  # it is compared with nothing, so a rough time will do
    rounds = (ROUGH_ROUNDS, ROUGH_ROUNDS) if is_rough else (FEWEST_ROUNDS, MOST_ROUNDS)
    measure = functools.partial(_measure, jobs, *rounds)
    laps = measure if here else functools.partial(call_isolated, measure)
    file = Path(run.root, ".timings", "timings.json")
    if run.dry:
        plan.planner.timings = _timings(jobs, _read(file), laps)
    else:
        make_output_folder(file.parent)
        with FileLock(file.with_suffix(".lock")):  # two commands that timed at once would also slow each other
            plan.planner.timings = _timings(jobs, entries := _read(file), laps)
            stored = [{"group": group, "seconds": t.seconds, "error": t.error, "key": t.key} for group, t in entries]
            write_json(file, {"timings": stored}, FORMAT_VERSION)
    plan.update()


def _read(file: Path) -> list[Entry]:
    try:
        stored = read_json(file, FORMAT_VERSION)["timings"] if file.exists() else []
        return [
            (entry["group"], Timing(float(entry["seconds"]), float(entry["error"]), entry["key"])) for entry in stored
        ]
    except (KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged ({error}). Restore it, or delete it to time the steps again.") from error


def _timings(jobs: list[Job], entries: list[Entry], laps: Callable[[], list[list[float]]]) -> dict[str, Timing]:
    """Adds to `entries` whatever it has to measure."""
    keys = [job.timing_key for job in jobs]
    group, known = best_group(keys, entries)
    if len(known) < len(keys):
        arms = f"{len(jobs)} arms in turns" if len(jobs) > 1 else "1 arm"
        say(f"Timing the steps of {arms}. Leave the machine otherwise idle.")
        fresh = on_scale_of(known, summarise(keys, laps()))
        entries += [(group, timing) for timing in fresh]
        known |= {timing.key: timing for timing in fresh}
    first = next(timing for own, timing in entries if own == group)
    scale = digest([first.key, first.seconds])  # another run.root has groups of the same numbers
    return {key: replace(timing, scale=scale) for key, timing in known.items()}


def best_group(keys: Sequence[str], entries: Sequence[Entry]) -> tuple[int, dict[str, Timing]]:
    """The group that first held all these arms, so that a command always gets the same times; else the fullest."""
    groups: dict[int, dict[str, Timing]] = {}
    for group, timing in entries:
        if timing.key in keys:
            groups.setdefault(group, {})[timing.key] = timing
            if len(groups[group]) == len(keys):
                return group, groups[group]
    new = max((group for group, _ in entries), default=-1) + 1
    return max(groups.items(), key=lambda item: len(item[1]), default=(new, {}))


def summarise(keys: Sequence[str], laps: Sequence[Sequence[float]]) -> list[Timing]:
    """From seconds by round and arm. What a round's arms have in common is the machine's, and no error of a ratio."""
    logs = np.log(laps)
    arms = len(keys)
    own = (logs - logs.mean(1, keepdims=True)) * (arms / (arms - 1)) ** 0.5 if arms > 1 else logs
    # Few rounds give a rough standard error. Widened like this, 1.96 of it still covers 95%.
    errors = own.std(0, ddof=1) / len(logs) ** 0.5 * special.stdtrit(len(logs) - 1, 0.975) / 1.96
    return [
        Timing(float(np.exp(mean)), float(error), key)
        for key, mean, error in zip(keys, logs.mean(0), errors, strict=True)
    ]


def on_scale_of(known: dict[str, Timing], measured: Sequence[Timing]) -> list[Timing]:
    """The new arms' times as they would have been when the known ones were timed."""
    again = [timing for timing in measured if timing.key in known]
    factor = np.exp(np.mean([np.log(known[t.key].seconds / t.seconds) for t in again])) if again else 1
    variance = sum(t.error**2 + known[t.key].error ** 2 for t in again) / max(1, len(again)) ** 2
    new = [timing for timing in measured if timing.key not in known]
    return [replace(t, seconds=float(factor * t.seconds), error=(t.error**2 + variance) ** 0.5) for t in new]


def _measure(jobs: list[Job], fewest: int = FEWEST_ROUNDS, most: int = MOST_ROUNDS) -> list[list[float]]:
    from lm.training.stepping.stopwatch import rounds_of_laps, stopwatches

    watches = stopwatches(jobs)
    keys = [job.timing_key for job in jobs]
    laps = []
    budgets = [
        60 * (job.config.train.minutes or 0) or job.steps * watch.lap()
        for job, watch in zip(jobs, watches, strict=True)
    ]
    deadline = time.monotonic() + sum(min(SECONDS_PER_ARM, budget / 3) for budget in budgets)
    for lap in rounds_of_laps(watches):
        laps.append(lap)
        if len(laps) >= fewest and len(laps) % 2 == 0:
            exact = max(timing.error for timing in summarise(keys, laps)) < GOOD_ERROR
            if exact or len(laps) >= most or time.monotonic() > deadline:
                break
    return laps


def estimate(plan: Plan, waiting: list[Job]) -> str:
    """Such as "about 3.0 min", or a range where lm will decide how many runs it takes."""
    searched = [job for _, job in searched_arms(plan)]
    auto_seeds = plan.sweep.question.auto_seeds
    seconds = run_timer(plan.jobs if searched or auto_seeds else waiting)
    trial = sum(map(seconds, searched))
    shortest = sum(seconds(job) * (1 - steps_done(job) / job.steps) for job in waiting) + FIRST_TRIALS * trial
    if not searched and not auto_seeds:
        return f"about {duration(shortest)}"
    longest = shortest + (MOST_TRIALS - FIRST_TRIALS) * trial
    if auto_seeds:
        longest += sum(map(seconds, plan.jobs)) * (SEED_LOOKS[-1] / SEED_LOOKS[0] - 1)
    return f"about {duration(shortest)} at the shortest and {duration(longest)} at the longest"


def run_timer(jobs: list[Job], at_once: int = 1) -> Callable[[Job], float]:
    """Times them roughly. The function gives the seconds of a whole run that is like one of them."""
    arms = {job.timing_key: job for job in jobs}
    sharing = at_once if all(job.hardware.device == "cpu" for job in jobs) else 1
    measure = functools.partial(_steps_and_validations, list(arms.values()), sharing)
    speeds = dict(zip(arms, call_isolated(measure, variables=[{}] * sharing) if arms else [], strict=True))

    def seconds(job: Job) -> float:
        step, validation = speeds[job.timing_key]
        training = 60 * job.config.train.minutes if job.config.train.minutes else job.steps * step
        return training + math.ceil(job.steps / job.eval_every) * validation

    return seconds


def _steps_and_validations(jobs: list[Job], sharing: int) -> list[tuple[float, float]]:
    """Each one's seconds for a step and for a validation."""
    import torch

    from lm.training.stepping.stopwatch import Stopwatch

    threads = max(1, torch.get_num_threads() // sharing)
    watches = (Stopwatch(replace(job, compile=False), threads) for job in jobs)
    return [(watch.lap(), watch.validation_seconds()) for watch in watches]
