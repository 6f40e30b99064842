"""A sweep as the user sees it: the plan, progress over all the jobs, and the report."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from lm.config.request import Request
from lm.console import duration, progress, say
from lm.errors import UserError
from lm.launch.launchers import Launcher, launch, read_launcher
from lm.launch.plan import Plan, make_plan
from lm.launch.processes import fork_server
from lm.launch.single_run import describe_corpus
from lm.runs import metrics
from lm.training.job import Job, Origin
from lm.training.ranks import current_ranks

SETTLED = "finished", "diverged"
WATCH_SECONDS = 1


def sweep(request: Request, command: str) -> None:
    if (ranks := current_ranks()).count > 1:
        raise UserError(f"Each of {ranks.launcher}'s processes would run the whole sweep. Start it with python alone.")
    launcher, first = read_launcher(request.launcher_overrides), request.cells[0].config
    with fork_server() if launcher.name == "basic" and not first.run.dry else nullcontext():
        plan = make_plan(request, command, launcher.on_cluster)
        waiting = [job for job in plan.jobs if job.folder.status() not in SETTLED]
        _show_plan(plan, request)
        if first.run.dry:
            _show_estimate(plan, waiting, launcher)
            return
        plan.record.write(request.folder)
        if waiting:
            for job in waiting:
                job.folder.clear_failure()
            with _watching(waiting):
                launch(waiting, launcher, request.folder)
    _report(plan, request, log_to_wandb=bool(waiting))
    if unsettled := [job for job in plan.jobs if job.folder.status() not in SETTLED]:
        raise UserError(f"{len(unsettled)} of {len(plan.jobs)} jobs failed. Repeat the command to try them again.")


def _show_plan(plan: Plan, request: Request) -> None:
    for fingerprint, corpus in plan.corpora.items():
        describe_corpus(corpus, [job for job in plan.jobs if job.data_fingerprint == fingerprint])
    words = {"unfinished": "to run", "failed": "to try again"}
    counts = Counter(words.get(status := job.folder.status(), f"already {status}") for job in plan.jobs)
    say(
        f"\nSweep: {len(plan.jobs)} jobs in {request.folder} ({', '.join(f'{n} {word}' for word, n in counts.items())})"
    )
    arms: dict[str, list[Job]] = {}
    for job in plan.jobs:
        arms.setdefault(job.origin.arm_label or "one arm", []).append(job)
    for label, jobs in arms.items():
        size, seeds = f"{jobs[0].parameters:,} parameters", ",".join(str(job.config.seed) for job in jobs)
        say(f"  {label:<{max(map(len, arms))}}  {size}, {jobs[0].steps:,} steps, seeds {seeds}")
    for skipped in plan.skipped:
        say(f"  Skipped {Origin(levels=skipped.levels).arm_label} seed={skipped.seed}: {skipped.skipped}")
    say()


def _show_estimate(plan: Plan, waiting: list[Job], launcher: Launcher) -> None:
    from lm.launch.estimates import estimate_seconds

    if launcher.on_cluster:
        say("Dry run: every config is valid. For a time estimate, repeat it on a node, without the launcher.")
        return
    per_arm: dict[str, float] = {}
    for job in waiting:
        if job.origin.arm_label not in per_arm:
            per_arm[job.origin.arm_label] = estimate_seconds(job, plan.corpora[job.data_fingerprint])
    total = sum(per_arm[job.origin.arm_label] * (1 - _steps_done(job) / job.steps) for job in waiting)
    say(f"Dry run: {len(waiting)} jobs would take about {duration(total)} in all, one after another.")


def _steps_done(job: Job) -> float:
    with suppress(UserError, IndexError):  # a damaged file is for its job to report
        return job.folder.metrics()[-1][metrics.STEP]
    return 0


@contextmanager
def _watching(jobs: list[Job]) -> Iterator[None]:
    """Follow the jobs through their folders, which works wherever they run."""
    over = threading.Event()
    watcher = threading.Thread(target=_watch, args=(jobs, over), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def _watch(jobs: list[Job], over: threading.Event) -> None:
    going, last_look = list(jobs), False
    total = sum(job.tokens * job.flops_per_token for job in jobs)

    def work_left() -> float:
        return sum((1 - _steps_done(job) / job.steps) * job.tokens * job.flops_per_token for job in going)

    with progress("Sweep", total, start=total - work_left()) as update:
        while not last_look:
            last_look = over.wait(WATCH_SECONDS)
            with suppress(UserError, OSError):
                for job in [job for job in going if job.folder.status() != "unfinished"]:
                    going.remove(job)
                    say(f"[{len(jobs) - len(going)}/{len(jobs)}] {job.label}: {_outcome(job)}")
                update(total - work_left(), f"{len(jobs) - len(going)}/{len(jobs)} jobs")


def _outcome(job: Job) -> str:
    if failure := job.folder.failure():
        if failure.diverged:
            return f"diverged at step {failure.step}"
        return f"FAILED. {failure.message} Its output is in {job.folder.log}"
    result = job.folder.result()
    return f"{result.val_bpb:.4f} bits per byte, {duration(result.train_seconds + result.val_seconds)}"


def _report(plan: Plan, request: Request, log_to_wandb: bool) -> None:
    from lm.launch.summary_run import log_summary
    from lm.reporting import make_report, print_report

    if not any(job.folder.status() in SETTLED for job in plan.jobs):
        return
    plan.record.write(request.folder)  # again, in case another sweep has used the folder since
    report, wandb = make_report(request.folder, planned_only=True), plan.jobs[0].config.wandb
    say()
    print_report(report)
    if log_to_wandb:
        log_summary(report, request.folder, mode=wandb.mode, project=wandb.project, entity=wandb.entity)
