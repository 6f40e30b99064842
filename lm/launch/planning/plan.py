"""All the jobs of a command. Timing, the search for rates and seed=auto each settle more of it."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence

from lm.config.composing.by_passes import describe
from lm.config.precedence import Rank
from lm.config.sweep import RunSpec, Sweep
from lm.errors import UserError
from lm.keys import as_typed
from lm.launch.planning.idle_axes import require_effect
from lm.launch.planning.planner import Planner
from lm.launch.planning.same_text import with_same_text
from lm.launch.planning.starts import check_repeat
from lm.launch.planning.variants import derive, overridden
from lm.plugins.catalog import Definition
from lm.plugins.loading import loaded
from lm.schema import INHERITED_KEYS
from lm.storage.arm_id import ArmId
from lm.storage.sweep_record import SEED_LOOKS, PlannedJob, RateSearch, SweepRecord
from lm.training.job import Job
from lm.training.machine.hardware import MissingDeviceError


class Plan:
    """The jobs of a sweep, made again whenever more is known."""

    def __init__(self, sweep: Sweep, command: str, *, elsewhere: bool = False, is_sweep: bool = True) -> None:
        self.is_sweep = is_sweep
        self.planner = Planner(command, elsewhere)
        self.remarks = self.planner.remarks
        self.rates: dict[ArmId, RateSearch] = {}
        self._start(sweep)
        if (matched := with_same_text(sweep, self.arms, self.planner)) != sweep:
            self._start(matched)
        require_effect(sweep, self.arms)
        self.unused_plugins: set[str] = set()
        self._check_plugins_are_used()

    def _start(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.specs = list(sweep.specs)
        if sweep.question.auto_seeds:
            self.specs = [spec.with_seed(seed) for seed in range(SEED_LOOKS[0]) for spec in sweep.specs]
        self.update()

    def update(self) -> None:
        """Make the jobs again, from what is known by now."""
        self.jobs: list[Job] = []
        self.planned: list[PlannedJob] = []
        self._uses: Counter[str] = Counter()
        baselines = []
        for spec in self.specs:
            if search := self.rates.get(spec.arm):
                spec = spec.with_config(overridden(spec.config, {"optim.lr": search.rate}))
            try:
                job = self._add(spec)
                if self.is_sweep and self._is_baseline(spec):
                    baselines.append((spec, job))
            except MissingDeviceError as error:
                self.planned.append(PlannedJob(spec.arm, spec.config.seed, None, str(error)))
        if not self.jobs:
            if not self.sweep.run.dry:
                raise UserError(f"{'No job can run here. ' if self.is_sweep else ''}{self.planned[0].skipped}")
            self.remarks.note(f"This plan is for another machine. Here: {self.planned[0].skipped}")
            self.planner.elsewhere = True
            self.update()
            return
        for spec, baseline in baselines:
            for multiple in sorted({*self.sweep.question.ladder} - {1}):
                steps = max(1, round(multiple * baseline.steps))
                self._add(derive(spec, "rung", {"train.steps": steps}, multiple), timed_as=baseline)
        seeds = list(dict.fromkeys(job.config.seed for job in self.jobs))
        self.jobs.sort(key=lambda job: seeds.index(job.config.seed))

    def add_seeds(self, arms: Sequence[ArmId], seeds: Iterable[int]) -> None:
        self.specs += [spec.with_seed(seed) for seed in seeds for spec in self.sweep.specs if spec.arm in arms]
        self.update()

    @property
    def arms(self) -> list[Job]:
        """One job of each arm, and none of a ladder."""
        return list({job.origin.arm: job for job in self.jobs if job.origin.variant.role != "rung"}.values())

    def spec_of(self, job: Job) -> RunSpec:
        return next(spec for spec in self.specs if spec.arm == job.origin.arm)

    @property
    def fits(self) -> list[str]:
        """What lm has fitted to the arms' text and length, or taken from their starting model, as sentences."""
        fits = []
        for job in self.arms:
            spec = self.spec_of(job)
            if spec.recipe:
                fits.append(spec.recipe.describe(job.settings))
            elif spec.by_passes:
                fits.append(describe(spec.by_passes, job.passes))
            inherited = {key for key, source in spec.sources.items() if source.rank == Rank.STARTING_MODEL}
            if keys := [key for key in (*INHERITED_KEYS, "model.dropout") if key in inherited]:
                settings = shlex.join(f"{key}={as_typed(job.settings[key])}" for key in keys)
                fits.append(f"Carried over from train.init_from, with its shape. Set any yourself:\n  {settings}")
        return list(dict.fromkeys(fits))

    @property
    def record(self) -> SweepRecord:
        sweep = self.sweep
        rates = list(self.rates.values())
        return SweepRecord(self.planner.command, sweep.axes, sweep.tuned, self.planned, sweep.question, rates)

    def _add(self, spec: RunSpec, timed_as: Job | None = None) -> Job:
        job = self.planner.job(spec)
        check_repeat(spec, job, self.remarks)
        self._uses[job.id] += 1
        if self._uses[job.id] > 1:
            job = self.planner.job(spec, twin=True)
        timing = self.planner.timings.get((timed_as or job).timing_key)
        self.jobs.append(job)
        multiple = spec.variant.budget_multiple
        self.planned.append(PlannedJob(spec.arm, spec.config.seed, job.folder.path.name, None, multiple, timing))
        return job

    def _is_baseline(self, spec: RunSpec) -> bool:
        free = self.sweep.question.by, *self.sweep.tuned
        return spec.arm.without(*free) == self.specs[0].arm.without(*free)

    def _check_plugins_are_used(self) -> None:
        used = {own.plugin for job in self.jobs for own in job.own_code.definitions.values()}
        for job in self.arms:
            for plugin, code in self.planner.catalog(job.config).plugins.items():
                if plugin in used:
                    continue
                self.unused_plugins.add(plugin)
                keys = [Definition(kind, name, code).word for kind, name in loaded(code).declared]
                if not keys:
                    raise UserError(
                        f"The plug-in {plugin} would do nothing. Put @lm.idea or @lm.optimizer on a function in it."
                    )
                self.remarks.warn(f"No job uses the plug-in {plugin}. To turn it on, add {' or '.join(keys)}.")
