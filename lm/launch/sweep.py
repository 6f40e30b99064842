"""A sweep as the user sees it: the plan, progress over all the jobs, and the report, also in W&B."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path

from lm.config.sweep import Sweep
from lm.console import duration, note_once, say, warn, warn_once
from lm.data.reading.sources import some
from lm.errors import UserError, require
from lm.launch.confirmation import plan_confirmation
from lm.launch.cost import time_arms
from lm.launch.describing import describe_cost, describe_plan, describe_proxies, describe_resolution, describe_texts
from lm.launch.planning.plan import Plan
from lm.launch.proxies import Chooser, RealSweep
from lm.launch.running.launchers import Launcher, Policy, read_launcher, run_policy, still_to_train, unsettled
from lm.launch.running.processes import call_isolated
from lm.launch.search import tune_arms
from lm.launch.sweep_folder import SweepFolder, claim_folder
from lm.launch.wandb_summary import log_summary
from lm.reporting import Report, open_arms
from lm.reporting.answers import make_report
from lm.reporting.forecast import TOO_LARGE, Forecast, advice, beyond_the_backtest
from lm.storage.sweep_record import INTERIM_SEEDS, ScalesRecord
from lm.training.hardware import current_ranks

Answer = Report | Forecast
Show = Callable[[Answer], object]


def run_sweep(sweep: Sweep, command: str, show: Show, began: float) -> None:
    """`show` gets the answer, even if some jobs have failed. `began` is the time at which the command started."""
    if (ranks := current_ranks()).count > 1:
        raise UserError(f"Under {ranks.launcher}, each process would run the whole sweep. Start it with plain python.")
    launcher = read_launcher(sweep.launcher_overrides, sweep.run.jobs)
    if minutes := sweep.question.minutes:
        _run_in_time(Chooser(RealSweep(sweep, command, launcher), minutes, began), launcher, show)
    else:
        _run_as_written(sweep, command, launcher, show)


def _run_as_written(sweep: Sweep, command: str, launcher: Launcher, show: Show) -> None:
    if not launcher.on_cluster and (nodes := max(spec.config.hardware.nodes for spec in sweep.specs)) > 1:
        raise UserError(f"A sweep with hardware.nodes={nodes} needs a cluster. Add hydra/launcher=submitit_slurm.")
    if launcher.on_cluster:
        for device in dict.fromkeys(spec.config.hardware.device for spec in sweep.specs):
            require(device in ("cpu", "gpu"), "hardware", device, "cpu or gpu for jobs that go to a cluster")
    make_plan = plan_confirmation if sweep.question.confirms else Plan
    plan = make_plan(sweep, command, launcher.on_cluster)
    with claim_folder(plan) as home:
        new_jobs = run_policy(_sweep_policy(plan, home, launcher), plan, launcher)
        if not sweep.run.dry:
            _conclude([plan], new_jobs, lambda: make_report(home.folder, planned_only=True), show)


def _run_in_time(chooser: Chooser, launcher: Launcher, show: Show) -> None:
    real = chooser.real
    folder, record = real.find_folder()
    if record and record.minutes == chooser.minutes and record.seeds in real.seeds:
        describe_proxies(record, folder)
    elif fitting := chooser.real_sweep_that_fits():
        say(f"The real sweep fits in ablation.minutes={chooser.minutes:g}, so it needs no proxy runs.")
        _run_as_written(fitting, real.command, launcher, show)
        return
    else:
        record, seconds = chooser.choose_proxies(folder)
        describe_proxies(record, folder)
        say(f"That is about {duration(seconds)} here.")
    arms = real.plan.arms
    if doubt := beyond_the_backtest(record, [job.settings for job in arms], max(job.passes for job in arms)):
        warn_once(f"The proxies will show a trend, but lm will not say whether a change helps: {doubt}.")
    if doubt == TOO_LARGE:
        say(advice(record))
    if chooser.nothing_fits:
        raise chooser.refusal("Even these proxy runs, the smallest that resemble it, take too long", seconds)
    if real.asked.question.ladder:
        note_once("The proxies leave out ablation.ladder, since a speed-up holds for one size alone.")
    if not real.asked.run.dry:
        run_proxies(real, record, folder, show)


def run_proxies(real: RealSweep, record: ScalesRecord, folder: Path, show: Show) -> None:
    """Train the record's proxy sweeps, the smallest first, and show the forecast."""
    record.write(folder)
    scales = [planned.scale for planned in record.copies]
    plans = [real.plan_of(proxy, record.seeds, folder) for proxy in real.proxies if proxy.scale in scales]
    new_jobs = 0
    for number, plan in enumerate(plans, 1):
        say(f"\nProxy {number} of {len(plans)}")
        launcher = read_launcher(plan.sweep.launcher_overrides, plan.sweep.run.jobs)
        with claim_folder(plan) as home:
            new_jobs += run_policy(_sweep_policy(plan, home, launcher), plan, launcher)
    _conclude(plans, new_jobs, lambda: make_report(folder), show)


def _sweep_policy(plan: Plan, home: SweepFolder, launcher: Launcher) -> Policy:
    """Ask for the trials of any search, then for the planned jobs, then for more seeds. A dry run asks for none."""
    time_arms(plan)
    describe_texts(plan)
    yield from tune_arms(plan)
    if plan.searches:
        time_arms(plan)  # The best settings may change the time of a step.
    describe_plan(plan, launcher.side_by_side(plan.jobs) if launcher.name == "basic" else 1)
    if plan.sweep.run.dry:
        describe_cost(plan, still_to_train(plan))
        describe_resolution(plan)
        return
    home.write_record(plan)
    yield plan.jobs
    if plan.sweep.question.auto_seeds:
        yield from _more_seeds(plan, home)
    home.write_record(plan)
    if edited := sorted({file for job in plan.arms for file in plan.planner.corpus(job.config).edited_files()}):
        warn(f"{some(edited)} changed during the sweep, which used the old text. To use the new text, repeat it.")


def _more_seeds(plan: Plan, home: SweepFolder) -> Policy:
    """seed=auto is a group sequential design: after each interim analysis, only the open questions get more seeds.

    A repeat analyses the same scores, and so asks for the same seeds.
    """
    for done, wanted in itertools.pairwise(INTERIM_SEEDS):
        have_ended = all(job.folder.crashed() for job in unsettled(plan.jobs))
        if not have_ended or not (arms := open_arms(home.folder)):
            return
        say(f"\nAfter {done} seeds some effects are still unclear, so {len(arms)} arms go on to {wanted} seeds.")
        plan.add_seeds(arms, range(done, wanted))
        home.write_record(plan)
        yield [job for job in plan.jobs if job.config.seed >= done]


def _conclude(plans: list[Plan], new_jobs: int, make_answer: Callable[[], Answer], show: Show) -> None:
    jobs = [job for plan in plans for job in plan.jobs]
    failed = unsettled(jobs)
    if len(failed) < len(jobs):
        answer = make_answer()
        say()
        show(answer)
        if new_jobs and (wandb := jobs[0].config.wandb).mode != "disabled":
            # This needs its own process, since ending W&B here would also end a W&B run that the user has open.
            call_isolated(functools.partial(log_summary, answer, wandb))
    if failed:
        first = f" The first error was: {failure.message}" if (failure := failed[0].folder.failure()) else ""
        raise UserError(f"{len(failed)} of {len(jobs)} jobs failed. Repeat the command to try them again.{first}")
