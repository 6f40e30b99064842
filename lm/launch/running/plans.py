"""Carrying out a sweep's plan: the timing, the rates, the jobs, and as many more seeds as seed=auto needs."""

import itertools
from collections.abc import Callable

from lm.console import say, warn
from lm.data.reading.sources import some
from lm.errors import UserError
from lm.launch.describing import describe_plan, describe_texts
from lm.launch.folders.home import Home
from lm.launch.measuring.dry_run import describe_cost, describe_resolution
from lm.launch.measuring.rates import choose_rates
from lm.launch.measuring.timing import time_arms
from lm.launch.planning.plan import Plan
from lm.launch.running.jobs import find_elsewhere, job_runner, unsettled
from lm.launch.running.launchers import Launcher
from lm.reporting import open_arms
from lm.storage.sweep_record import SEED_LOOKS
from lm.training.job import Job


def carry_out(plan: Plan, home: Home, launcher: Launcher) -> int:
    """Returns how many jobs were new to the folder. A dry run only describes them."""
    sweep = plan.sweep
    dry = sweep.run.dry
    run = job_runner(sweep, launcher)
    time_arms(plan)
    describe_texts(plan)
    if not dry:
        choose_rates(plan, run)
    found = {} if sweep.afresh else find_elsewhere(plan.jobs)
    describe_plan(plan, set(found), launcher.side_by_side(plan.jobs) if launcher.name == "basic" else 1)
    if dry:
        describe_cost(plan, [job for job in unsettled(plan.jobs) if job.id not in found])
        describe_resolution(plan)
        return 0

    new_jobs = _run_until_answered(plan, home, run)
    home.write_record(plan)
    if edited := sorted({file for job in plan.arms for file in plan.planner.corpus(job.config).edited_files()}):
        warn(f"{some(edited)} changed during the sweep, which kept to the old text. Repeat it to train on the new.")
    return new_jobs


def _run_until_answered(plan: Plan, home: Home, run: Callable[[list[Job]], int]) -> int:
    """A repeat takes the same looks at the same scores, and so asks for the same seeds."""
    home.write_record(plan)
    new_jobs = run(plan.jobs)
    if not plan.sweep.question.auto_seeds:
        return new_jobs
    for done, wanted in itertools.pairwise(SEED_LOOKS):
        have_ended = all(job.folder.crashed() for job in unsettled(plan.jobs))
        if not have_ended or not (arms := open_arms(home.folder)):
            break
        say(f"\nAfter {done} seeds a question is still open, so {len(arms)} arms go on to {wanted}.")
        plan.add_seeds(arms, range(done, wanted))
        home.write_record(plan)
        new_jobs += run([job for job in plan.jobs if job.config.seed >= done])
    return new_jobs


def require_settled(jobs: list[Job]) -> None:
    if failed := unsettled(jobs):
        first = f" The first: {failure.message}" if (failure := failed[0].folder.failure()) else ""
        raise UserError(f"{len(failed)} of {len(jobs)} jobs failed. Repeat the command to try them again.{first}")
