"""The sweep that the user wrote, planned wherever it would run, and the plans of its copies here."""

import functools
import math
from dataclasses import replace
from pathlib import Path

from lm.config.sweep import RunSpec, Sweep
from lm.errors import UserError
from lm.keys import AUTO
from lm.launch.copies.scaling import Copy
from lm.launch.measuring.timing import time_arms
from lm.launch.planning.plan import Plan
from lm.launch.running.launchers import Launcher, read_launcher
from lm.schema import Config, HardwareConfig
from lm.source import digest
from lm.storage.arm_id import distinct
from lm.storage.scales_record import PlannedCopy, Size
from lm.storage.sweep_record import SEED_LOOKS
from lm.training.job import Origin
from lm.training.machine.hardware import require_room, resolve_hardware

MOST_SEEDS = 10
UNSCALED_FROM = 1.5  # times its share of the parameters in the real runs


class RealSweep:
    def __init__(self, sweep: Sweep, command: str, launcher: Launcher) -> None:
        self.command = command
        self.seeds = _seed_choices(sweep)
        self.asked = replace(sweep, question=replace(sweep.question, minutes=None))
        self.runs_here = not launcher.on_cluster and all(_can_run_here(spec.config) for spec in sweep.specs)
        fewest = self.asked.on_seeds(self.seeds[0])
        if not self.runs_here:
            fewest = replace(fewest, specs=list(map(_on_named_device, fewest.specs)))
        self.plan = Plan(fewest, command, elsewhere=not self.runs_here)
        if any(job.config.train.minutes for job in self.plan.arms):
            time_arms(self.plan)

    @functools.cached_property
    def question(self) -> str:
        """Equal for commands whose copies of one scale would be the same sweep, but for the seeds."""
        return digest([[job.origin.arm, job.id] for job in self.plan.arms])

    def require_copyable(self) -> None:
        jobs = self.plan.arms
        if any(job.config.train.init_from or job.config.run.extend or job.config.run.resume for job in jobs):
            self._refuse("a model that has been trained cannot be made smaller")
        if len({(job.hardware.device, job.config.hardware.ranks) for job in jobs}) > 1:
            self._refuse("a copy says nothing about other hardware")
        if len(self.seeds[0]) < 2:
            raise UserError("One seed never gives a verdict. Leave out seed, and ablation.minutes chooses the seeds.")

    def _refuse(self, reason: str) -> None:
        raise UserError(f"The sweep does not fit in ablation.minutes here, and {reason}. Raise that, or leave it out.")

    def plan_of(self, copy: Copy, seeds: list[int], folder: Path) -> Plan:
        """An ordinary sweep inside `folder`."""
        real = self.plan.sweep
        specs = []
        for spec in real.on_seeds(seeds).specs:
            config = copy.configs[spec.arm]
            run = replace(config.run, root=str(folder), name=f"{folder.name}-{copy.facts.parameters}")
            config = replace(
                config,
                run=run if spec.gives("run.jobs") else replace(run, jobs=AUTO),
                hardware=config.hardware if self.runs_here else HardwareConfig(),
                seed=spec.config.seed,
            )
            specs.append(replace(spec.with_config(config, "train.epochs", "data.thin_to"), by_passes={}, recipe=None))
        question = replace(real.question, ladder=[])
        launcher = real.launcher_overrides if self.runs_here else []
        return Plan(replace(real, specs=specs, question=question, launcher_overrides=launcher), self.command)

    def describe(self, copy: Copy, plan: Plan) -> PlannedCopy:
        shares = [job.model_facts.parameters / copy.facts.parameters for job in plan.arms]
        baseline = self.plan.arms[0].model_facts.parameters
        unscaled = [
            Origin(arm=job.origin.arm).arm_label
            for job, share in zip(self.plan.arms, shares, strict=True)
            if abs(math.log(share * baseline / job.model_facts.parameters)) > math.log(UNSCALED_FROM)
        ]
        return PlannedCopy(plan.sweep.folder.name, copy.scale, size_of(plan), unscaled)


def launcher_of(plan: Plan) -> Launcher:
    return read_launcher(plan.sweep.launcher_overrides, plan.sweep.run.jobs)


def size_of(plan: Plan) -> Size:
    baseline = plan.arms[0]
    return Size(
        parameters=baseline.model_facts.parameters,
        text_tokens=len(plan.planner.corpus(baseline.config).train),
        passes=baseline.passes,
        steps=baseline.steps,
        width=baseline.config.model.d_model,
        layers=baseline.config.model.n_layers,
        flops=sum(job.flops for job in plan.jobs),
    )


def _seed_choices(sweep: Sweep) -> list[list[int]]:
    """The fewest first."""
    if sweep.specs[0].gives("seed") and not sweep.question.auto_seeds:
        return [distinct(spec.config.seed for spec in sweep.specs)]
    return [list(range(count)) for count in range(SEED_LOOKS[0], MOST_SEEDS + 1)]


def _can_run_here(config: Config) -> bool:
    """On one device, where it can be timed."""
    try:
        require_room(config, resolve_hardware(config.hardware))
    except UserError:
        return False
    return config.hardware.ranks == 1


def _on_named_device(spec: RunSpec) -> RunSpec:
    hardware = spec.config.hardware
    named = replace(hardware, device="gpu") if hardware.device == AUTO else hardware
    return spec.with_config(replace(spec.config, hardware=named))
