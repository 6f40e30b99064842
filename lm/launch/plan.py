"""All the jobs of a command. Timing, the search for rates and seed=auto each settle more of it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lm.config.by_passes import describe
from lm.config.precedence import Rank, Source
from lm.config.request import Cell, Request
from lm.errors import UserError
from lm.ideas.loading import loaded
from lm.launch.axes import require_effect
from lm.launch.planner import Planner
from lm.launch.short_runs import with_budget
from lm.runs.sweep_record import SEED_LOOKS, PlannedJob, RateSearch, SweepRecord
from lm.training.hardware import MissingDeviceError
from lm.training.job import Job


class Plan:
    def __init__(self, request: Request, command: str, *, on_cluster: bool = False, is_sweep: bool = True) -> None:
        self.request, self.is_sweep = request, is_sweep
        self.planner = Planner(command, on_cluster, request.question.auto_seeds)
        self.cells = list(request.cells)
        if request.question.auto_seeds:
            self.cells = [with_seed(cell, seed) for seed in range(SEED_LOOKS[0]) for cell in request.cells]
        self.rates: dict[str, RateSearch] = {}  # by arm
        self.update()
        require_effect(request, self.arms)
        self.unused_plugins: set[str] = set()
        self._check_plugins_are_used()

    def update(self) -> None:
        """Make the jobs again, from what is known by now."""
        self.jobs: list[Job] = []
        self.planned: list[PlannedJob] = []
        self._uses: Counter[str] = Counter()
        baselines = []
        for cell in map(self._with_chosen_rate, self.cells):
            try:
                job = self._add(cell)
                baselines += [(cell, job)] * self._is_baseline(cell)
            except MissingDeviceError as error:
                if not self.is_sweep:
                    raise
                self.planned.append(PlannedJob(cell.levels, cell.config.seed, None, str(error)))
        if not self.jobs:
            raise UserError(f"No job can run here. {self.planned[0].skipped}")
        for cell, baseline in baselines:
            for rung in sorted({*self.request.question.ladder} - {1}) if self.is_sweep else ():
                self._add(with_steps(cell, max(1, round(rung * baseline.steps))), rung, baseline)
        seeds = list(dict.fromkeys(job.config.seed for job in self.jobs))
        self.jobs.sort(key=lambda job: seeds.index(job.config.seed))

    def add_seeds(self, arms: Sequence[dict[str, Any]], seeds: Iterable[int]) -> None:
        self.cells += [with_seed(cell, seed) for seed in seeds for cell in self.request.cells if cell.levels in arms]
        self.update()

    @property
    def arms(self) -> list[Job]:
        """One job of each, without the ladder's."""
        return list({repr(job.origin.levels): job for job in self.jobs if not job.origin.rung}.values())

    @property
    def fits(self) -> list[str]:
        """What was fitted to the arms' passes, in words."""
        rules = {repr(cell.levels): cell.by_passes for cell in self.cells}
        fits = [(rules[repr(job.origin.levels)], job.tokens / job.tokens_per_pass) for job in self.arms]
        return list(dict.fromkeys(describe(rules, passes) for rules, passes in fits if rules))

    @property
    def record(self) -> SweepRecord:
        request, rates = self.request, list(self.rates.values())
        return SweepRecord(self.planner.command, request.axes, request.tuned, self.planned, request.question, rates)

    def _add(self, cell: Cell, rung: float | None = None, timed_as: Job | None = None) -> Job:
        job = self.planner.job(cell, rung=rung)
        self._uses[job.id] += 1
        if self._uses[job.id] > 1:
            job = self.planner.job(cell, rung=rung, twin=True)
        timing = self.planner.timings.get((timed_as or job).timing_key)
        self.jobs.append(job)
        self.planned.append(PlannedJob(cell.levels, cell.config.seed, job.folder.path.name, None, rung, timing))
        return job

    def _with_chosen_rate(self, cell: Cell) -> Cell:
        search = self.rates.get(repr(cell.levels))
        return with_rate(cell, search.rate) if search else cell

    def _is_baseline(self, cell: Cell) -> bool:
        free = self.request.question.by, *self.request.tuned
        return all(level == self.cells[0].levels[key] for key, level in cell.levels.items() if key not in free)

    def _check_plugins_are_used(self) -> None:
        used = {own.plugin for job in self.jobs for own in job.own_code.definitions.values()}
        for job in self.arms:
            for plugin, code in self.planner.catalog(job.config).plugins.items():
                if plugin in used:
                    continue
                self.unused_plugins.add(plugin)
                keys = [
                    f"ideas.{name}=true" if kind == "idea" else f"optim={name}" for kind, name in loaded(code).declared
                ]
                if not keys:
                    raise UserError(
                        f"The plug-in {plugin} would do nothing. Put @lm.idea or @lm.optimizer on a function in it."
                    )
                self.planner.warn(f"No job uses the plug-in {plugin}. To turn it on, add {' or '.join(keys)}.")


def with_seed(cell: Cell, seed: int) -> Cell:
    return replace(cell, config=replace(cell.config, seed=seed))


def with_rate(cell: Cell, rate: float) -> Cell:
    return replace(cell, config=replace(cell.config, optim=replace(cell.config.optim, lr=rate)))


def with_steps(cell: Cell, steps: int) -> Cell:
    sources = cell.sources | {"train.steps": Source("the sweep", Rank.AXIS)}
    return replace(cell, config=with_budget(cell.config, steps=steps), sources=sources)
