"""All the jobs of a command. Timing, a search and seed=auto each settle more of it.

A plan gives its arms the same text, and refuses an arm that would only repeat its baseline.
"""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lm.config.auto import describe
from lm.config.expand import unused_keys
from lm.config.settings import Rank
from lm.config.sweep import RunSpec, Sweep
from lm.console import note_once, warn_once
from lm.data.corpus import Corpus
from lm.errors import UserError
from lm.keys import as_typed
from lm.launch.planning.planner import Planner
from lm.launch.planning.starts import check_repeat
from lm.plugins.catalog import Definition
from lm.plugins.loading import loaded
from lm.reporting.collecting.factors import level_name
from lm.schema import BUDGET_KEYS, BUDGETS, INHERITED_KEYS, Settings, overridden, settings_of
from lm.storage.records import ARM, ArmId, Role, Variant
from lm.storage.sweep_record import INTERIM_SEEDS, PlannedJob, SweepRecord
from lm.training.hardware import MissingDeviceError
from lm.training.job import Job


def derive(spec: RunSpec, role: Role, overrides: Settings, budget_multiple: float | None = None) -> RunSpec:
    """Make a rung, a trial, a proxy run or a confirmation of the spec, with a description of it for its manifest."""
    derived = spec.with_config(overridden(spec.config, overrides), *overrides)
    return replace(derived, variant=Variant(role, spec.variant.overrides | overrides, budget_multiple))


class Plan:
    """The jobs of a sweep, made again whenever more is known."""

    def __init__(self, sweep: Sweep, command: str, *, elsewhere: bool = False, is_sweep: bool = True) -> None:
        self.is_sweep = is_sweep
        self.planner = Planner(command, elsewhere)
        self.searches = {spec.arm: replace(spec.search, levels=spec.arm) for spec in sweep.specs if spec.search}
        self.sweep = sweep
        if sweep.question.auto_seeds:
            specs = [spec.with_seed(seed) for seed in range(INTERIM_SEEDS[0]) for spec in sweep.specs]
            self.sweep = replace(sweep, specs=specs)
        self.update()
        if (matched := with_same_text(self.sweep, self.arms, self.planner)) != self.sweep:
            self.sweep = matched
            self.update()
        require_effect(sweep, self.arms)
        self.unused_plugins: set[str] = set()
        self._check_plugins_are_used()

    def update(self) -> None:
        """Make the jobs again, from what is known by now."""
        self.jobs: list[Job] = []
        self.planned: list[PlannedJob] = []
        self._uses: Counter[str] = Counter()
        baselines = []
        free = self.sweep.question.by, *self.sweep.tuned  # each level of these has a baseline
        for spec in self.sweep.specs:
            if spec.searched and spec.arm in self.searches:
                spec = spec.tuned_to(self.searches[spec.arm].best)
            try:
                job = self._add(spec)
                if self.is_sweep and spec.arm.without(*free) == self.sweep.specs[0].arm.without(*free):
                    baselines.append((spec, job))
            except MissingDeviceError as error:
                self.planned.append(PlannedJob(spec.arm, spec.config.seed, None, str(error)))
        if not self.jobs:
            if not self.sweep.run.dry:
                raise UserError(f"{'No job can run here. ' if self.is_sweep else ''}{self.planned[0].skipped}")
            note_once(f"This plan is for another machine. Here: {self.planned[0].skipped}")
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
        specs = [self.spec_of(job) for job in self.arms if job.origin.arm in arms]
        self.sweep.specs.extend(spec.with_seed(seed) for seed in seeds for spec in specs)
        self.update()

    @property
    def arms(self) -> list[Job]:
        """One job of each arm, and none of a ladder."""
        return list({job.origin.arm: job for job in self.jobs if job.origin.variant.role != "rung"}.values())

    def spec_of(self, job: Job) -> RunSpec:
        return next(spec for spec in self.sweep.specs if spec.arm == job.origin.arm)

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
        searches = list(self.searches.values())
        return SweepRecord(self.planner.command, sweep.axes, sweep.tuned, self.planned, sweep.question, searches)

    def _add(self, spec: RunSpec, timed_as: Job | None = None) -> Job:
        job = self.planner.job(spec)
        check_repeat(spec, job)
        self._uses[job.id] += 1
        if self._uses[job.id] > 1:
            job = self.planner.job(spec, twin=True)
        timing = self.planner.timings.get((timed_as or job).timing_key)
        self.jobs.append(job)
        multiple = spec.variant.budget_multiple
        self.planned.append(PlannedJob(spec.arm, spec.config.seed, job.folder.path.name, None, multiple, timing))
        return job

    def _check_plugins_are_used(self) -> None:
        used = {own.plugin for job in self.jobs for own in job.own_code.definitions.values()}
        for job in self.arms:
            for plugin, code in self.planner.catalog(job.config).plugins.items():
                if plugin in used or any(kind == "metric" for kind, _ in loaded(code).declared):
                    continue
                self.unused_plugins.add(plugin)
                keys = [Definition(kind, name, code).override for kind, name in loaded(code).declared]
                if not keys:
                    raise UserError(
                        f"The plug-in {plugin} would do nothing. Put @lm.idea or @lm.optimizer on a function in it."
                    )
                warn_once(f"No job uses the plug-in {plugin}. To turn it on, add {' or '.join(keys)}.")


def require_effect(sweep: Sweep, arms: Sequence[Job]) -> None:
    by_arm = {job.origin.arm: job for job in arms}
    for axis, (baseline, *others) in sweep.axes.items():
        for level in others:
            written = _written(sweep, level) if axis == ARM else None
            if written is not None and written == _written(sweep, baseline):
                continue  # the same arm twice, as a check of lm itself
            partners = {arm: arm.at({axis: baseline}) for arm in by_arm if arm == arm.at({axis: level})}
            pairs = [(by_arm[partner], by_arm[arm]) for arm, partner in partners.items() if partner in by_arm]
            if not pairs or any(_what_it_does(one) != _what_it_does(other) for one, other in pairs):
                continue
            one, other = pairs[0]
            unused = _unused(other)
            reasons = (f", since {unused[key]}" for key in unused if one.settings.get(key) != other.settings.get(key))
            same = f"would train the very same runs as {level_name(axis, baseline)}{next(reasons, '')}"
            if axis == ARM:
                raise UserError(
                    f"The arm {level} {same}. Change its settings, or remove it with '~ablation.arms.{level}'."
                )
            raise UserError(f"{level_name(axis, level)} {same}. Change that, or leave the level out.")


def _written(sweep: Sweep, arm: str) -> dict[str, Any] | None:
    """Return what a named arm sets, or None if the command line has replaced any of it."""
    spec = next(spec for spec in sweep.specs if spec.arm[ARM] == arm)
    own = {key: value for key, value in spec.varied.items() if key not in (*spec.arm, "seed")}
    is_replaced = any(spec.sources[key].rank != Rank.ARM for key in own.keys() & spec.sources.keys())
    return None if is_replaced else own


def _unused(job: Job) -> dict[str, str]:
    unused = unused_keys(job.config)
    own = job.own_code
    sections = [(f"ideas.{name}", choice) for name, choice in own.ideas.chosen.items()]
    sections += [("optim.options", choice) for choice in (own.optimizer, own.schedule) if choice]
    for section, choice in sections:
        for option in choice.definition.unread_options:
            unused[f"{section}.{option}"] = f"{choice.definition.name} never reads that argument"
    return unused


def _what_it_does(job: Job) -> dict[str, Any]:
    """Return its settings, with those that count only through what they come to replaced by that."""
    config = job.config
    model = replace(config.model.explicit(), n_kv_heads=config.model.kv_heads, head_dim=config.model.head_size)
    settings = settings_of(replace(config, model=model))
    settings["loss.ignore_roles"] = set(config.loss.ignore_roles)
    settings["loss.ignore_symbols"] = set(config.loss.ignore_symbols)
    settled = {*_unused(job), *(key for key in settings if key.startswith(("data.", "tokenizer.")))}
    if not config.train.minutes:  # whose steps are not known yet
        settled.update(BUDGET_KEYS)
    kept = {key: value for key, value in settings.items() if key not in settled}
    return kept | {"text": job.data_fingerprint, "steps": job.steps, "code": job.fingerprints}


def with_same_text(sweep: Sweep, arms: Sequence[Job], planner: Planner) -> Sweep:
    """Make each arm read as much as its baseline, where their tokenizers differ or no budget is given."""
    specs = {spec.arm: spec for spec in sweep.specs}
    jobs = {job.origin.arm: job for job in arms}
    corpora = {arm: planner.corpus(job.config) for arm, job in jobs.items()}

    def unequal_groups(*axes: str) -> list[list[ArmId]]:
        """Each has arms that differ on these axes alone, and that were asked to read the same."""
        groups = defaultdict(list)
        for arm in jobs:
            groups[arm.without(*axes), _asked(specs[arm])].append(arm)
        return [group for group in groups.values() if len(set(map(measure, group))) > 1]

    def measure(arm: ArmId) -> object:
        return corpora[arm].tokenizer.fingerprint, None if _budget(specs[arm]) else jobs[arm].tokens

    unequal_axes = [axis for axis in sweep.axes if unequal_groups(axis)]
    groups = unequal_groups(*unequal_axes)
    baselines = {arm: group[0] for group in groups for arm in group}

    def matched(spec: RunSpec) -> RunSpec:
        if (baseline := baselines.get(spec.arm)) is None:
            return spec
        spec = _with_same_cut(spec, corpora[spec.arm], corpora[baseline])
        if _is_at_equal_cost(spec) or spec.config.train.epochs:
            return spec
        job = jobs[baseline]
        passes = job.config.train.epochs or float(f"{0.99999 * job.passes:.6g}")  # passes are rounded up to steps
        note_once(
            f"So that all read the same text, the arms train for the baseline's {passes:.3g} passes, in however many "
            "steps. To compare at equal cost, set train.flops."
        )
        return spec.with_config(spec.config.with_budget(epochs=passes), "train.epochs")

    return replace(sweep, specs=list(map(matched, sweep.specs)))


def _is_at_equal_cost(spec: RunSpec) -> bool:
    return bool(spec.config.train.minutes or spec.config.train.flops)


def _budget(spec: RunSpec) -> list[object]:
    """Return the budget, or nothing where lm's default number of steps or tokens holds."""
    is_given = _is_at_equal_cost(spec) or any(map(spec.gives, BUDGET_KEYS))
    return [getattr(spec.config.train, name) for name in BUDGETS if is_given]


def _asked(spec: RunSpec) -> str:
    """Describe its text and budget. A cut counts only where the user varies it, since a proxy run has lm's own."""
    data = replace(spec.config.data, max_tokens=None, thin_to=None)
    return repr([data, spec.varied.get("data.max_tokens"), spec.varied.get("data.thin_to"), _budget(spec)])


def _with_same_cut(spec: RunSpec, own: Corpus, baseline: Corpus) -> RunSpec:
    """data.max_tokens and data.thin_to count the baseline's tokens."""
    data = spec.config.data
    ratio = baseline.summary.train_bytes / own.summary.train_bytes
    if not (data.thin_to or data.max_tokens) or abs(ratio - 1) < 0.01:
        return spec
    tokens = round(ratio * len(own.train))
    return spec.with_config(overridden(spec.config, {"data.thin_to" if data.thin_to else "data.max_tokens": tokens}))
