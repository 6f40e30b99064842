"""run.dry=true: how long a plan would take, from a few uncompiled steps of each arm on one device."""

import functools
import math
from dataclasses import replace

from lm.console import duration
from lm.launch.measuring.rates import FIRST_TRIALS, MOST_TRIALS, searched_arms
from lm.launch.planning.plan import Plan
from lm.launch.running.processes import call_isolated
from lm.launch.running.progress import steps_done
from lm.runs.sweep_record import SEED_LOOKS
from lm.training.job import Job


def estimate(plan: Plan, waiting: list[Job]) -> str:
    """Such as "about 3.0 min", or a range where lm will decide how many runs it takes."""
    searched = [job for _, job in searched_arms(plan)]
    auto_seeds = plan.sweep.question.auto_seeds
    arms = {job.timing_key: job for job in (plan.jobs if searched or auto_seeds else waiting)}
    measured = call_isolated(functools.partial(_measure, list(arms.values()))) if arms else []
    speeds = dict(zip(arms, measured, strict=True))

    def seconds(job: Job) -> float:
        step, validation = speeds[job.timing_key]
        training = 60 * job.config.train.minutes if job.config.train.minutes else job.steps * step
        return training + math.ceil(job.steps / job.eval_every) * validation

    trial = sum(map(seconds, searched))
    shortest = sum(seconds(job) * (1 - steps_done(job) / job.steps) for job in waiting) + FIRST_TRIALS * trial
    if not searched and not auto_seeds:
        return f"about {duration(shortest)}"
    longest = shortest + (MOST_TRIALS - FIRST_TRIALS) * trial
    if auto_seeds:
        longest += sum(map(seconds, plan.jobs)) * (SEED_LOOKS[-1] / SEED_LOOKS[0] - 1)
    return f"about {duration(shortest)} at the shortest and {duration(longest)} at the longest"


def _measure(jobs: list[Job]) -> list[tuple[float, float]]:
    """Each one's seconds for a step and for a validation."""
    import torch

    from lm.training.stepping.stopwatch import Stopwatch

    threads = torch.get_num_threads()
    watches = (Stopwatch(replace(job, compile=False), threads) for job in jobs)
    return [(watch.lap(), watch.validation_seconds()) for watch in watches]
