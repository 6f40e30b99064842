"""ablation.minutes: the real sweep if it fits in the time, and otherwise the largest proxy sweeps that do."""

import functools
import glob
import itertools
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lm.config.sweep import Sweep
from lm.console import note_once
from lm.errors import UserError
from lm.keys import AUTO
from lm.launch.cost import Cost, estimate_cost, prior_seconds, time_arms
from lm.launch.planning.plan import Plan, derive
from lm.launch.running.launchers import Launcher, read_launcher, still_to_train
from lm.launch.scaling import Proxy, fair_proxies
from lm.launch.sweep_folder import folders_beside
from lm.reporting.forecast import MOST_TIMES_LARGER
from lm.schema import Config, HardwareConfig
from lm.source import digest
from lm.storage.folder import DAMAGE
from lm.storage.records import distinct
from lm.storage.sweep_record import (
    INTERIM_SEEDS,
    NextStep,
    PlannedProxy,
    ScalesRecord,
    Size,
    holds_proxies,
    read_scales_record,
)
from lm.training.hardware import require_room, resolve_hardware
from lm.training.job import Job

MOST_SEEDS = 10
MOST_PROXIES = 3
GAP = 2  # each proxy has at least this many times the parameters of the one before
UNSCALED_FROM = 1 / 3  # the relative difference between an arm's parameters and its fair share
SAFETY = 1.1  # on a rough timing
SAFETY_OF_ADVICE = 1.25  # so that the next timing, as rough, does not refuse it
SECONDS_TO_REPORT = 5
SECONDS_PER_STEP = 0.01  # of overhead, which is most of a small proxy's time
MOST_PRIOR_ERROR = 20  # no machine is taken to be this many times as fast as the prior says


class RealSweep:
    """The sweep that the user wrote, planned for wherever it would run, and the plans of its proxies here."""

    def __init__(self, sweep: Sweep, command: str, launcher: Launcher) -> None:
        self.command = command
        self.asked = replace(sweep, question=replace(sweep.question, minutes=None))
        # These are the choices of seeds, with the fewest first.
        self.seeds = [list(range(count)) for count in range(INTERIM_SEEDS[0], MOST_SEEDS + 1)]
        if sweep.specs[0].gives("seed") and not sweep.question.auto_seeds:
            self.seeds = [distinct(spec.config.seed for spec in sweep.specs)]
        self.runs_here = not launcher.on_cluster and all(_can_run_here(spec.config) for spec in sweep.specs)
        fewest = self.asked.on_seeds(self.seeds[0])
        for place, spec in enumerate(fewest.specs):
            if not self.runs_here and spec.config.hardware.device == AUTO:
                fewest.specs[place] = spec.with_values({"hardware.device": "gpu"})
        self.plan = Plan(fewest, command, elsewhere=not self.runs_here)
        if any(job.config.train.minutes for job in self.plan.arms):
            time_arms(self.plan)
        self._plans: dict[object, Plan] = {}
        # This is equal for commands whose proxies of one scale would be the same sweep, but for the seeds.
        self.question = digest([[job.origin.arm, job.id] for job in self.plan.arms])

    @functools.cached_property
    def proxies(self) -> list[Proxy]:
        return fair_proxies(self.plan)

    def find_folder(self) -> tuple[Path, ScalesRecord | None]:
        """Return the folder that has this sweep's proxies, with its record, or else a free one."""
        asked = self.asked.folder
        for folder in asked, *sorted(asked.parent.glob(f"{glob.escape(asked.name)}-copies*")):
            with suppress(*DAMAGE):  # another folder's damage is no reason to stop
                if holds_proxies(folder) and (record := read_scales_record(folder)).question == self.question:
                    return folder, record
        return next(filter(_is_free, itertools.chain([asked], folders_beside(asked, "copies")))), None

    def plan_of(self, proxy: Proxy, seeds: list[int], folder: Path) -> Plan:
        """Plan the proxy as an ordinary sweep inside `folder`."""
        if (key := (proxy.scale, len(seeds), folder)) in self._plans:
            return self._plans[key]
        real = self.plan.sweep
        jobs = {job.origin.arm: job for job in self.plan.arms}
        specs = []
        for spec in real.on_seeds(seeds).specs:
            config = jobs[spec.arm].config  # with what lm has fitted to the real run
            at_once = config.run.jobs if spec.gives("run.jobs") else AUTO
            config = replace(
                config,
                run=replace(config.run, root=str(folder), name=f"{folder.name}-{proxy.parameters}", jobs=at_once),
                hardware=config.hardware if self.runs_here else HardwareConfig(),
                seed=spec.config.seed,
            )
            settled = replace(spec, config=config, by_passes={}, recipe=None)
            specs.append(derive(settled, "proxy", proxy.overrides[spec.arm]))
        question = replace(real.question, ladder=[])
        launcher = real.launcher_overrides if self.runs_here else []
        sweep = replace(real, specs=specs, question=question, launcher_overrides=launcher)
        return self._plans.setdefault(key, Plan(sweep, self.command))

    def record(
        self, proxies: list[Proxy], seeds: list[int], folder: Path, minutes: float, next_step: NextStep | None
    ) -> ScalesRecord:
        """Describe these proxies for scales.json. A dry run plans none of them, since each tokenizes the text anew."""
        first = self.plan.arms[0]
        changed = {key for proxy in proxies for key, value in proxy.overrides[first.origin.arm].items() if value}
        shown = sorted(changed - {"data.thin_to", "train.epochs", "train.eval_every"})
        real = Size(
            parameters=first.model_facts.parameters,
            text_tokens=len(self.plan.planner.corpus(first.config).train),
            passes=first.passes,
            steps=first.steps,
            width=first.config.model.d_model,
            layers=first.config.model.n_layers,
            flops=sum(job.flops for job in self.plan.arms) * len(seeds),
            settings={key: first.settings[key] for key in shown},
        )
        planned = []
        for proxy in proxies:
            settings = proxy.overrides[first.origin.arm]
            size = Size(
                parameters=proxy.parameters,
                text_tokens=settings["data.thin_to"],
                passes=real.passes,
                steps=proxy.steps,
                width=settings["model.d_model"],
                layers=settings["model.n_layers"],
                flops=real.flops * proxy.tokens * proxy.flops_per_token / first.flops,
                settings=real.settings | {key: settings[key] for key in shown if key in settings},
            )
            unscaled = [] if self.asked.run.dry else self._unscaled(proxy, self.plan_of(proxy, seeds, folder))
            planned.append(PlannedProxy(f"{folder.name}-{proxy.parameters}", proxy.scale, size, unscaled))
        return ScalesRecord(self.command, self.question, minutes, seeds, real, planned, next_step)

    def _unscaled(self, proxy: Proxy, plan: Plan) -> list[str]:
        """Name the arms whose parameters did not shrink as the baseline's did."""
        share = proxy.parameters / self.plan.arms[0].model_facts.parameters
        return [
            job.origin.arm_label
            for job, small in zip(self.plan.arms, plan.arms, strict=True)
            if not math.isclose(small.model_facts.parameters, share * job.model_facts.parameters, rel_tol=UNSCALED_FROM)
        ]


class Chooser:
    """Chooses what to run in `minutes`, counted from `began`. The time that it takes to choose counts too."""

    def __init__(self, real: RealSweep, minutes: float, began: float) -> None:
        self.real = real
        self.minutes = minutes
        self.began = began
        self.real_cost: Cost | None = None
        self.nothing_fits = False
        self.timed: list[tuple[Proxy, Cost]] = []

    def real_sweep_that_fits(self) -> Sweep | None:
        real = self.real
        if not real.runs_here:
            return None
        waiting = still_to_train(real.plan)
        prior = sum(prior_seconds(job, job.tokens, job.flops_per_token) for job in waiting)
        if prior > MOST_PRIOR_ERROR * 60 * self.minutes:  # even timing a few steps would take long
            return None
        self.real_cost = cost = _cost(real.plan, waiting)
        if real.asked.question.auto_seeds:
            if self._fits(cost.seconds(INTERIM_SEEDS[-1])):
                return real.asked
            if fitting := [seeds for seeds in real.seeds if self._fits(cost.seconds(len(seeds)))]:
                note_once(f"seed=auto could outlast ablation.minutes, so lm runs {len(fitting[-1])} seeds.")
                return real.asked.on_seeds(fitting[-1])
        return real.plan.sweep if not waiting or self._fits(cost.seconds(cost.seeds)) else None

    def choose_proxies(self, folder: Path) -> tuple[ScalesRecord, float]:
        """Take the largest proxies that fit, or else the smallest, and as many seeds as fit. Return their seconds."""
        real = self.real
        self._require_scalable()
        sets = list(proxy_sets(real.proxies))
        if not sets:
            if real.runs_here and not self.real_cost:
                self.real_cost = _cost(real.plan, real.plan.jobs)
            raise self.refusal("Its runs are too small to be scaled down", math.inf)
        fewest = real.seeds[0]
        untimed = sets[0]
        while untimed:
            plan = real.plan_of(untimed[-1], fewest, folder)
            self.timed.append((untimed[-1], _cost(plan, plan.jobs)))
            fitting = [proxies for proxies in sets if self._fits(self._seconds(proxies, fewest))]
            chosen = fitting[-1] if fitting else sets[0]
            untimed = [proxy for proxy in chosen if all(proxy is not timed for timed, _ in self.timed)]
            if real.asked.run.dry:
                break
        self.nothing_fits = not fitting
        seeds = max((seeds for seeds in real.seeds if self._fits(self._seconds(chosen, seeds))), default=fewest)
        next_step = None
        within_reach = real.plan.arms[0].model_facts.parameters / MOST_TIMES_LARGER
        wanted = within_reach if chosen[-1].parameters < within_reach else GAP * chosen[-1].parameters
        if larger := [proxies for proxies in sets if proxies[-1].parameters >= wanted]:
            next_step = NextStep(self._minutes_for(self._seconds(larger[0], fewest)), larger[0][-1].parameters)
        return real.record(chosen, seeds, folder, self.minutes, next_step), self._seconds(chosen, seeds)

    def _require_scalable(self) -> None:
        jobs = self.real.plan.arms
        refusal = "The sweep does not fit in ablation.minutes here, and {}. Raise that, or leave it out."
        if any(job.config.train.init_from or job.config.run.extend or job.config.run.resume for job in jobs):
            raise UserError(refusal.format("a model that has been trained cannot be made smaller"))
        if len({(job.hardware.device, job.config.hardware.ranks) for job in jobs}) > 1:
            raise UserError(refusal.format("a proxy says nothing about other hardware"))
        if len(self.real.seeds[0]) < 2:
            raise UserError("One seed never gives a verdict. Leave out seed, and ablation.minutes chooses the seeds.")

    def _seconds(self, proxies: list[Proxy], seeds: list[int]) -> float:
        """A proxy that has not been timed is reckoned from the nearest that has, by the ratio of their priors."""
        total = 0.0
        for proxy in proxies:
            timed, cost = min(self.timed, key=lambda found: abs(math.log(found[0].scale / proxy.scale)))
            own, known = (
                prior_seconds(cost.baseline, each.tokens, each.flops_per_token) + SECONDS_PER_STEP * each.steps
                for each in (proxy, timed)
            )
            total += cost.seconds(len(seeds)) * own / known
        return total + (len(proxies) - 1) * SECONDS_TO_REPORT

    def _needed(self, seconds: float) -> float:
        """Return the minutes from the command's start to its end, if its runs take that many seconds."""
        return (time.monotonic() - self.began + SAFETY * seconds + SECONDS_TO_REPORT) / 60

    def _fits(self, seconds: float) -> bool:
        return self._needed(seconds) <= self.minutes

    def _minutes_for(self, seconds: float) -> int:
        return math.ceil(SAFETY_OF_ADVICE * self._needed(seconds))

    def refusal(self, reason: str, seconds: float) -> UserError:
        if self.real_cost:
            seconds = min(seconds, self.real_cost.seconds(self.real_cost.seeds))
        hint = "Run it where its hardware is, without ablation.minutes."
        if seconds < math.inf:
            hint = f"Set ablation.minutes={self._minutes_for(seconds)} or more."
        return UserError(f"The sweep does not fit in ablation.minutes={self.minutes:g} here. {reason}. {hint}")


def proxy_sets(fair: list[Proxy]) -> Iterator[list[Proxy]]:
    """Yield the sets that could show a trend, from the least useful to the most."""
    for largest in fair:
        proxies = [largest]
        for proxy in reversed(fair):
            if GAP * proxy.parameters <= proxies[0].parameters and len(proxies) < MOST_PROXIES:
                proxies = [proxy, *proxies]
                yield proxies


def _cost(plan: Plan, waiting: list[Job]) -> Cost:
    launcher = read_launcher(plan.sweep.launcher_overrides, plan.sweep.run.jobs)
    return estimate_cost(plan, waiting, launcher.side_by_side(plan.jobs))


def _can_run_here(config: Config) -> bool:
    """It must run on one device, where it can be timed."""
    try:
        require_room(config, resolve_hardware(config.hardware))
    except UserError:
        return False
    return config.hardware.ranks == 1


def _is_free(folder: Path) -> bool:
    return not (holds_proxies(folder) or (folder / "sweep.json").exists() or any(folder.glob("*/manifest.json")))
