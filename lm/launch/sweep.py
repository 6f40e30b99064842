"""A sweep as the user sees it: the plan, progress over all the jobs, and the report, also in W&B."""

import functools
import io
import itertools
from collections.abc import Callable
from pathlib import Path

from lm.config.sweep import Sweep
from lm.console import say, warn
from lm.data.reading.sources import some
from lm.errors import UserError, require
from lm.launch.describing import describe_plan, describe_texts
from lm.launch.folders.confirmation import plan_confirmation
from lm.launch.folders.home import Home, at_home
from lm.launch.measuring.dry_run import describe_cost, describe_resolution
from lm.launch.measuring.rates import choose_rates
from lm.launch.measuring.timing import time_arms
from lm.launch.planning.plan import Plan
from lm.launch.running.jobs import find_elsewhere, job_runner, unsettled
from lm.launch.running.launchers import Launcher, read_launcher
from lm.launch.running.processes import call_isolated
from lm.reporting import Report, make_report, open_arms
from lm.reporting.collecting.stored_runs import is_crash
from lm.reporting.outputs.json_and_csv import as_json
from lm.reporting.pages.page import Page
from lm.reporting.pages.sharing import for_sharing
from lm.reporting.plots.figures import draw_plots
from lm.storage.sweep_record import SEED_LOOKS
from lm.training.job import Job
from lm.training.machine.ranks import current_ranks
from lm.training.wandb_mirror import wandb_run


def run_sweep(sweep: Sweep, command: str, show: Callable[[Report], object]) -> Report | None:
    """None for a dry run. `show` gets the report also where some jobs have failed."""
    if (ranks := current_ranks()).count > 1:
        raise UserError(f"Each of {ranks.launcher}'s processes would run the whole sweep. Start it with python alone.")
    launcher = read_launcher(sweep.launcher_overrides, sweep.run.jobs)
    if not launcher.on_cluster and (nodes := max(spec.config.hardware.nodes for spec in sweep.specs)) > 1:
        raise UserError(f"A sweep with hardware.nodes={nodes} needs hydra/launcher=submitit_slurm.")
    if launcher.on_cluster:
        for device in dict.fromkeys(spec.config.hardware.device for spec in sweep.specs):
            require(device in ("cpu", "gpu"), "hardware", device, "cpu or gpu for jobs that go to a cluster")
    make_plan = functools.partial(Plan, command=command, elsewhere=launcher.on_cluster)
    plan = plan_confirmation(sweep, make_plan) if sweep.question.confirms else make_plan(sweep)
    with at_home(plan) as home:
        return _carry_out(plan, home, launcher, show)


def _carry_out(plan: Plan, home: Home, launcher: Launcher, show: Callable[[Report], object]) -> Report | None:
    sweep = plan.sweep
    dry = sweep.run.dry
    run = job_runner(sweep, launcher)
    time_arms(plan)
    describe_texts(plan)
    if not dry:
        choose_rates(plan, run)
    copies = {} if sweep.afresh else find_elsewhere(plan.jobs)
    describe_plan(plan, set(copies), launcher.side_by_side(plan.jobs) if launcher.name == "basic" else 1)
    if dry:
        describe_cost(plan, [job for job in unsettled(plan.jobs) if job.id not in copies])
        describe_resolution(plan)
        return None

    new_jobs = _run_until_answered(plan, home, run)
    if edited := sorted({file for job in plan.arms for file in plan.planner.corpus(job.config).edited_files()}):
        warn(f"{some(edited)} changed during the sweep, which kept to the old text. Repeat it to train on the new.")
    failed = unsettled(plan.jobs)
    report = _report(plan, home, show, log_to_wandb=new_jobs > 0) if len(failed) < len(plan.jobs) else None
    if failed:
        first = f" The first: {failure.message}" if (failure := failed[0].folder.failure()) else ""
        raise UserError(f"{len(failed)} of {len(plan.jobs)} jobs failed. Repeat the command to try them again.{first}")
    return report


def _run_until_answered(plan: Plan, home: Home, run: Callable[[list[Job]], int]) -> int:
    """A repeat takes the same looks at the same scores, and so asks for the same seeds."""
    home.write_record(plan)
    new_jobs = run(plan.jobs)
    if not plan.sweep.question.auto_seeds:
        return new_jobs
    for done, wanted in itertools.pairwise(SEED_LOOKS):
        have_ended = all(is_crash(job.folder.failure()) for job in unsettled(plan.jobs))
        if not have_ended or not (arms := open_arms(home.folder)):
            break
        say(f"\nAfter {done} seeds a question is still open, so {len(arms)} arms go on to {wanted}.")
        plan.add_seeds(arms, range(done, wanted))
        home.write_record(plan)
        new_jobs += run([job for job in plan.jobs if job.config.seed >= done])
    return new_jobs


def _report(plan: Plan, home: Home, show: Callable[[Report], object], log_to_wandb: bool) -> Report:
    folder = plan.sweep.folder
    wandb = plan.jobs[0].config.wandb
    home.write_record(plan)
    report = make_report(folder, planned_only=True)
    say()
    show(report)
    if log_to_wandb and wandb.mode != "disabled":
        # In a process of its own, since ending W&B here would also end a run that the user has open.
        call_isolated(
            functools.partial(log_summary, report, folder, mode=wandb.mode, project=wandb.project, entity=wandb.entity)
        )
    return report


def log_summary(report: Report, folder: Path, *, mode: str, project: str, entity: str | None) -> None:
    name = folder.resolve().name
    names = {"name": f"{name} report", "group": name, "job_type": "report"}
    with wandb_run(mode=mode, project=project, entity=entity, folder=folder, **names) as run:
        if run is None:
            return
        import wandb
        from PIL import Image

        report = for_sharing(report)
        page = Page(report)
        tables = {
            f"report/{key}": wandb.Table(columns=[column.title for column in table.columns], data=[*table.rows])
            for key, table in page.tables.items()
        }
        for key, table in tables.items():
            table.bind_to_run(run, key, 0)  # else W&B also makes it an artifact, and records that by its absolute path
        plots = {
            f"report/{key}_plot": wandb.Image(Image.open(io.BytesIO(plot.images["png"])), caption=plot.caption)
            for key, plot in draw_plots(report, "png").items()
        }
        run.log(tables | plots)
        content = as_json(report, page)
        run.summary.update({key: content[key] for key in ("answer", "score", "effects", "effects_by", "warnings")})
