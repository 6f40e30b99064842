"""A few short runs of a small model, to learn how large the luck is on a text that no sweep has used."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from lm.config.sweep import RunSpec, Sweep
from lm.keys import AUTO
from lm.launch.copies.scaling import AT_THE_END, scaled_model
from lm.launch.planning.plan import Plan
from lm.launch.running.jobs import job_runner
from lm.launch.running.launchers import read_launcher
from lm.reporting import analyse
from lm.reporting.statistics.t_test import Estimate
from lm.schema import HardwareConfig, RunConfig, WandbConfig
from lm.storage.sweep_record import SEED_LOOKS
from lm.training.job import Job

MOST_WIDTH = 64
MOST_STEPS = 100
MOST_BATCH = 4


def run_pilot(plan: Plan) -> list[Estimate]:
    """Of the sweep's first change. It keeps no file."""
    specs = {spec.arm: spec for spec in plan.specs}
    baseline, *others = plan.arms
    untuned = baseline.origin.arm.without(*plan.sweep.tuned)
    changed = [job for job in others if job.origin.arm.without(*plan.sweep.tuned) != untuned]
    with TemporaryDirectory() as root:
        arms = [_shortened(specs[job.origin.arm], job, Path(root)) for job in (baseline, *changed[:1])]
        pilot = Plan(Sweep(arms, tuned=[], launcher_overrides=[]).on_seeds(range(SEED_LOOKS[0])), "")
        pilot.record.write(pilot.sweep.folder)
        job_runner(pilot.sweep, read_launcher([], AUTO))(pilot.jobs)
        return estimates_in(pilot.sweep.folder)


def estimates_in(folder: Path) -> list[Estimate]:
    return [effect.estimate for effect in analyse(folder, planned_only=True).effects]


def _shortened(spec: RunSpec, job: Job, root: Path) -> RunSpec:
    real = job.config
    steps = min(job.steps, MOST_STEPS)
    batch_size = min(real.train.batch_size, MOST_BATCH)
    config = replace(
        real,
        model=scaled_model(real.model, min(1, MOST_WIDTH / real.model.d_model), vocabulary=1),
        optim=replace(real.optim, warmup=min(real.optim.warmup, steps // 4)),
        train=replace(real.train, batch_size=batch_size, micro_batch_size=None, eval_every=AT_THE_END),
        hardware=HardwareConfig(device="cpu"),
        run=RunConfig(root=str(root)),
        wandb=WandbConfig(mode="disabled"),
        callbacks={},
        loggers={},
    )
    return replace(spec, config=config, auto_rate=False, by_passes={}, recipe=None).with_steps(steps)
