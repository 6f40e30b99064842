"""Running jobs: one after another, side by side, or through a Hydra launcher such as joblib or submitit.

A job that has finished under another run.name is copied instead of trained.
"""

import functools
import getpass
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import psutil
import torch
from omegaconf import DictConfig

from lm.config.launcher import hydra_config, launcher_kind, own_hydra
from lm.console import say, warn
from lm.errors import Stopped, UserError
from lm.files import atomic, make_output_folder
from lm.launch.measures import check_score, measure_plan
from lm.launch.planning.plan import Plan
from lm.launch.running.processes import PRE_EMPTION, Poll, StopRequest, call_isolated, handling_stops, keep_one_worker
from lm.launch.running.progress import watching
from lm.schema import settings_of
from lm.storage.folder import TRIALS_FOLDER, RunFolder
from lm.storage.records import Failure
from lm.training.hardware import rank_variables
from lm.training.job import Job, record_failure

BYTES_FOR_A_JOB = 2 * 2**30  # run.jobs=auto needs this much free memory for each job.
SCRATCH_PREFIX = ".launch-"
POLL_SECONDS = {"submitit_slurm": 20, "submitit_local": 0.5}  # Slurm's controller serves other users too.


@dataclass(frozen=True)
class Launcher:
    """One of Hydra's launchers, with its overrides. For "basic", lm starts the jobs itself."""

    name: str
    overrides: list[str]
    workers: int | None  # This is joblib's n_jobs, or run.jobs. With None, lm chooses.

    @property
    def on_cluster(self) -> bool:
        return self.name == "submitit_slurm"

    def side_by_side(self, jobs: list[Job]) -> int:
        """Return how many jobs run at once. run.jobs=auto gives each a core or a GPU, as far as the memory allows."""
        workers = self.workers or len(jobs)
        if not self.workers and self.name == "basic":
            places = {"cpu": torch.get_num_threads(), "cuda": torch.cuda.device_count(), "mps": 1}
            in_memory = psutil.virtual_memory().available // BYTES_FOR_A_JOB
            for job in jobs:
                wanted = job.config.hardware
                threads = (job.device == "cpu" and wanted.threads) or 1
                workers = min(workers, min(places[job.device] // threads, in_memory) // wanted.devices)
        return max(1, min(len(jobs), workers if workers >= 0 else (os.cpu_count() or 1) + 1 + workers))


def read_launcher(overrides: list[str], jobs: int | str = 1) -> Launcher:
    """`jobs` is run.jobs."""
    hydra = hydra_config(overrides) if overrides else None  # Composing Hydra's own config is slow.
    if hydra is None or (name := launcher_kind(hydra)) == "basic":
        return Launcher("basic", overrides, None if jobs == "auto" else int(jobs))
    if jobs not in (1, "auto"):
        raise UserError(f"hydra/launcher={name} and run.jobs both set how many jobs run at once. Leave one out.")
    if name == "submitit_local" and hydra.launcher.timeout_min == 60:  # This default would cut a long job short.
        overrides = ["hydra.launcher.timeout_min=525600", *overrides]
    return Launcher(name, overrides, hydra.launcher.get("n_jobs"))


def launch(jobs: list[Job], launcher: Launcher, folder: Path) -> None:
    """Return when every job has ended. Their folders hold the outcomes."""
    wait_for_submitted(folder, launcher.name)  # An earlier command may have submitted these same jobs.
    if not (jobs := [job for job in jobs if job.folder.status() == "unfinished"]):
        return
    at_once = launcher.side_by_side(jobs)
    if launcher.name == "basic" and at_once == 1:
        for job in jobs:
            with _going_on_after_failure(job):
                run_isolated(job)
        return
    make_output_folder(folder)
    scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=folder)).absolute()
    cores = None if launcher.on_cluster else max(1, torch.get_num_threads() // at_once)
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))).split(",")
    task = _Task(jobs, scratch, cores, gpus, socket.gethostname(), os.getpid())
    stop = StopRequest()

    def tell_jobs(number: int, frame: object) -> None:
        if stop.signal_number and launcher.on_cluster:  # A second signal does not wait for jobs in the queue.
            raise Stopped(number)
        stop(number)
        (scratch / f"stop-{stop.signal_number}").touch()

    with handling_stops(tell_jobs):
        try:
            if launcher.name == "basic":
                with ThreadPoolExecutor(at_once) as pool:  # Each thread only waits for a process.
                    list(pool.map(task.run, jobs))
                keep_one_worker()
            else:
                directory = str(scratch).replace("${", r"\${").replace("'", r"\'")
                quiet = ["hydra/hydra_logging=disabled", "hydra/job_logging=disabled", "hydra.output_subdir=null"]
                ours = [f"hydra.sweep.dir='{directory}'", "hydra.job.chdir=false", f"+job=range({len(jobs)})"]
                with own_hydra() as hydra:
                    hydra.multirun(None, task, [*quiet, *launcher.overrides, *ours], with_log_configuration=False)
        except Exception as error:
            if not stop.signal_number:
                warn(f"The {launcher.name} launcher failed: {error}. Its files are in {scratch}.")
            wait_for_submitted(folder, launcher.name)  # Once one job is lost, Hydra stops waiting for the others.
        else:
            shutil.rmtree(scratch, ignore_errors=True)
    if stop.signal_number:
        raise Stopped(stop.signal_number)


def run_isolated(
    job: Job, cores: int | None = None, environment: Mapping[str, str] = {}, meanwhile: Poll = lambda: None
) -> None:
    """Train the job in a process of its own for each device, with the output in its log."""
    variables = [{**environment, **own} for own in rank_variables(job.config.hardware.devices)]
    try:
        call_isolated(functools.partial(_train, job, cores), variables, job.folder.log, meanwhile)
    except Exception as error:  # A job that was killed cannot record that itself.
        record_failure(job, Failure.of(error))
        raise


def _train(job: Job, cores: int | None) -> None:
    from lm.launch.running.in_process import train_here  # It imports Lightning, which is slow.

    train_here(job, cores)


@contextmanager
def _going_on_after_failure(job: Job) -> Iterator[None]:
    """Warn of a failure that the job's folder could not record. The other jobs go on."""
    try:
        yield
    except UserError as error:
        if not job.folder.failure():
            warn(f"{job.label}: {error}")


@dataclass(frozen=True)
class _Task:
    """What a launcher's worker runs. A file tells it to stop, since a signal could not reach another machine."""

    jobs: list[Job]
    scratch: Path
    cores: int | None  # Each job gets this many. It is None on a cluster, which hands out cores and GPUs itself.
    gpus: list[str]  # These are the GPUs that the sweep sees. submitit hides them from its local workers.
    host: str
    sweep_pid: int

    def __call__(self, config: DictConfig) -> None:
        if os.getpid() != self.sweep_pid:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # If one worker died, joblib would kill the others unsaved.
        if (number := self.run(self.jobs[config.job])) in PRE_EMPTION and not self._stop_signal():
            signal.raise_signal(number)  # The job has saved, so submitit may now put it back in the queue.

    def run(self, job: Job) -> int:
        """Return the number of the signal that stopped it, if any."""
        try:
            with _going_on_after_failure(job), self._own_gpus(job) as environment:
                if not self._stop_signal():
                    run_isolated(job, self.cores, environment, self._stop_signal)
        except Stopped as stop:
            return stop.signal_number
        return 0

    def _stop_signal(self) -> int:
        if self.cores and socket.gethostname() == self.host and not psutil.pid_exists(self.sweep_pid):
            return signal.SIGTERM
        return next((int(file.name.removeprefix("stop-")) for file in self.scratch.glob("stop-*")), 0)

    @contextmanager
    def _own_gpus(self, job: Job) -> Iterator[dict[str, str]]:
        """Wait for GPUs that no other job of this sweep is using."""
        if job.device != "cuda" or not self.cores:
            yield {}
            return
        width = max(other.config.hardware.devices for other in self.jobs if other.device == "cuda")
        with free_slot(self.scratch, len(self.gpus) // width) as slot:
            yield {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus[slot * width : (slot + 1) * width])}


@contextmanager
def free_slot(folder: Path, slots: int) -> Iterator[int]:
    while True:
        for slot in range(slots):
            try:
                held = filelock.FileLock(folder / f"slot-{slot}").acquire(timeout=0)
            except filelock.Timeout:
                continue
            with held:
                yield slot
                return
        time.sleep(0.5)


def wait_for_submitted(folder: Path, launcher: str) -> None:
    """Wait until none of the jobs that were submitted for this sweep's folder is queued or running."""
    if launcher not in POLL_SECONDS:
        return
    going = {file.parent.name for file in folder.glob(f"{SCRATCH_PREFIX}*/.submitit/*/*_submitted.pkl")}
    announced = False
    while going:
        if launcher == "submitit_slurm":
            command = ["squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
            try:
                going &= set(subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).split())
            except (OSError, subprocess.CalledProcessError) as error:
                raise UserError(
                    "squeue gives no answer, so lm cannot tell whether this sweep's earlier jobs still run. Try again."
                ) from error
        else:  # A local job's id is its process id, which may belong to another program by now.
            commands = {str(process.pid): process.info["cmdline"] for process in psutil.process_iter(["cmdline"])}
            going = {id for id in going if str(folder.absolute()) in " ".join(commands.get(id) or [])}
        if not going:
            return
        if not announced:
            say(f"Waiting for the jobs that are still queued or running: {', '.join(sorted(going))}")
        announced = True
        time.sleep(POLL_SECONDS[launcher])


SETTLED = "finished", "diverged"

# A policy yields the jobs that it wants next. When it is resumed they have ended, and their folders hold the results.
# It decides only from those results, so a repeated command makes the same decisions, and trains only what is missing.
Policy = Iterator[list[Job]]


def run_policy(policy: Policy, plan: Plan, launcher: Launcher) -> int:
    """Run what the policy asks for until it asks for no more. Return how many jobs were new to the folder."""
    if plan.is_sweep and (score := plan.sweep.question.score):
        check_score(plan, score)
    count = 0
    for jobs in policy:
        new = unsettled(list({job.id: job for job in jobs}.values()))
        count += len(new)
        elsewhere = find_elsewhere(plan, new)
        for job in new:
            if source := elsewhere.get(job.id):
                with atomic(job.folder.path) as draft:  # Its W&B files stay behind, or they would be synced twice.
                    shutil.copytree(source.path, draft, ignore=shutil.ignore_patterns("wandb", ".lock"))
                say(f"{job.label}: copied from {source.path}")
        if waiting := unsettled(new):
            with trying_again(waiting), watching(waiting):
                launch(waiting, launcher, plan.sweep.folder)
        if not all(job.trial for job in jobs):
            measure_plan(plan)
    return count


@contextmanager
def trying_again(jobs: list[Job]) -> Iterator[None]:
    """Clear the jobs' failures, and restore each one if its job still has no result, as when the user stops it."""
    failed = [(job, failure) for job in jobs if (failure := job.folder.failure())]
    for job in jobs:
        job.folder.clear_failure()
    try:
        yield
    finally:
        for job, failure in failed:
            record_failure(job, failure)


def unsettled(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if job.folder.status() not in SETTLED]


def still_to_train(plan: Plan) -> list[Job]:
    elsewhere = find_elsewhere(plan, plan.jobs)
    return [job for job in unsettled(plan.jobs) if job.id not in elsewhere]


def find_elsewhere(plan: Plan, jobs: Sequence[Job]) -> dict[str, RunFolder]:
    """For the jobs that have not started, find the same runs under another run.name. The result is by job id."""
    wanted = {job.id: job for job in jobs if not job.folder.path.exists()}
    found: dict[str, RunFolder] = {}
    if not wanted or plan.sweep.afresh:
        return found
    root = Path(plan.sweep.run.root)
    for path in sorted([*root.glob("*/*-*"), *root.glob(f"*/{TRIALS_FOLDER}/*-*")]):
        job = wanted.get(path.name.rpartition("-")[2])
        if not job or job.id in found:
            continue
        run = RunFolder(path)
        with suppress(UserError, OSError):  # Damage in another sweep's folder should not stop this one.
            if run.status() != "diverged" and not (run.has_result() and run.has_model()):
                continue
            # It must have the output of the job's loggers and callbacks, and must not have resumed with other code.
            stored = settings_of(run.config())
            attached = [key for key in job.settings if key.startswith(("callbacks.", "loggers."))]
            has_output = all(stored.get(key) == job.settings[key] for key in attached)
            if has_output and all(change["code_hash"] == job.code_hash for change in run.manifest().resumed_with):
                found[job.id] = run
    return found
