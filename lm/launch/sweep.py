"""A sweep as the user sees it: the plan, progress over all the jobs, and the report, also in W&B."""

import functools
from collections.abc import Callable

from lm.config.sweep import Sweep
from lm.console import duration, say
from lm.errors import UserError, require
from lm.launch.copies.choosing import Chooser
from lm.launch.copies.real_sweep import RealSweep
from lm.launch.copies.running import find_folder, plan_copies, plans_again, train_copies
from lm.launch.folders.confirmation import plan_confirmation
from lm.launch.folders.home import at_home
from lm.launch.planning.plan import Plan
from lm.launch.running.jobs import unsettled
from lm.launch.running.launchers import Launcher, read_launcher
from lm.launch.running.plans import carry_out, require_settled
from lm.launch.running.processes import call_isolated
from lm.launch.wandb_summary import log_summary
from lm.reporting import Report
from lm.reporting.answers import make_forecast, make_report
from lm.reporting.forecast import ONE_PASS, Forecast
from lm.reporting.pages.forecast import REPEATED
from lm.training.job import Job
from lm.training.machine.ranks import current_ranks

Answer = Report | Forecast
Show = Callable[[Answer], object]


def run_sweep(sweep: Sweep, command: str, show: Show, began: float) -> None:
    """`show` gets the answer, if any, also where some jobs have failed. The user has waited since `began`."""
    if (ranks := current_ranks()).count > 1:
        raise UserError(f"Each of {ranks.launcher}'s processes would run the whole sweep. Start it with python alone.")
    launcher = read_launcher(sweep.launcher_overrides, sweep.run.jobs)
    if minutes := sweep.question.minutes:
        real = RealSweep(sweep, command, launcher)
        _run_in_time(real, Chooser(real, minutes, began), launcher, show)
    else:
        _run_as_written(sweep, command, launcher, show)


def _run_as_written(sweep: Sweep, command: str, launcher: Launcher, show: Show) -> None:
    if not launcher.on_cluster and (nodes := max(spec.config.hardware.nodes for spec in sweep.specs)) > 1:
        raise UserError(f"A sweep with hardware.nodes={nodes} needs hydra/launcher=submitit_slurm.")
    if launcher.on_cluster:
        for device in dict.fromkeys(spec.config.hardware.device for spec in sweep.specs):
            require(device in ("cpu", "gpu"), "hardware", device, "cpu or gpu for jobs that go to a cluster")
    make_plan = functools.partial(Plan, command=command, elsewhere=launcher.on_cluster)
    plan = plan_confirmation(sweep, make_plan) if sweep.question.confirms else make_plan(sweep)
    with at_home(plan) as home:
        new_jobs = carry_out(plan, home, launcher)
        if not sweep.run.dry:
            _conclude(plan.jobs, new_jobs, lambda: make_report(home.folder, planned_only=True), show)


def _run_in_time(real: RealSweep, chooser: Chooser, launcher: Launcher, show: Show) -> None:
    folder, record = find_folder(real)
    if record and record.minutes == chooser.minutes and record.seeds in real.seeds:
        plans = plans_again(real, record, folder)
    elif fitting := chooser.real_sweep_that_fits():
        say(f"The real sweep fits in ablation.minutes={chooser.minutes:g}, so it needs no copies.")
        _run_as_written(fitting, real.command, launcher, show)
        return
    else:
        design = chooser.design()
        record, plans = plan_copies(real, design, folder)
        say(f"That is about {duration(design.seconds)} here.")
    if any(job.passes > ONE_PASS for job in real.plan.arms):
        real.plan.remarks.warn(f"Beyond one pass, the copies will show a trend and give no forecast: {REPEATED}.")
    if real.asked.question.ladder:
        real.plan.remarks.note("The copies leave out ablation.ladder, since a speed-up holds for one size alone.")
    if not real.asked.run.dry:
        record.write(folder)
        new_jobs = train_copies(plans)
        _conclude([job for plan in plans for job in plan.jobs], new_jobs, lambda: make_forecast(folder), show)


def _conclude(jobs: list[Job], new_jobs: int, make_answer: Callable[[], Answer], show: Show) -> None:
    if len(unsettled(jobs)) < len(jobs):
        answer = make_answer()
        say()
        show(answer)
        if new_jobs and (wandb := jobs[0].config.wandb).mode != "disabled":
            # In a process of its own, since ending W&B here would also end a run that the user has open.
            call_isolated(functools.partial(log_summary, answer, wandb))
    require_settled(jobs)
