"""The plan, which has all the jobs of a command. It is updated after timing, a search, or an interim analysis.

A plan gives its arms the same amount of text, and refuses an arm that would only repeat the baseline.
"""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lm.config.settings import Rank
from lm.config.sweep import RunSpec, Sweep
from lm.config.unused import unused_keys
from lm.console import note_once, warn_once
from lm.errors import UserError
from lm.keys import as_typed
from lm.launch.planning.planner import Planner
from lm.launch.planning.starts import check_repeat
from lm.plugins.catalog import Definition
from lm.plugins.loading import loaded
from lm.reporting.collecting.factors import level_name
from lm.schema import BUDGET_KEYS, BUDGETS, INHERITED_KEYS, Settings, settings_of
from lm.storage.records import ARM, ArmId, Role, Variant, distinct
from lm.storage.sweep_record import INTERIM_SEEDS, PlannedJob
from lm.training.hardware import MissingDeviceError
from lm.training.job import Job


def derive(spec: RunSpec, role: Role, overrides: Settings, budget_multiple: float | None = None) -> RunSpec:
    """Derive a run from the spec, such as a trial or a proxy run. Its manifest will record the role and overrides."""
    return replace(
        spec.with_values(overrides), variant=Variant(role, spec.variant.overrides | overrides, budget_multiple)
    )


class Plan:
    """The jobs of a sweep, made again whenever more is known."""

    def __init__(self, sweep: Sweep, command: str, elsewhere: bool = False, is_sweep: bool = True) -> None:
        self.is_sweep = is_sweep
        self.planner = Planner(command, elsewhere)
        self.searches = {spec.arm: replace(spec.search, levels=spec.arm) for spec in sweep.specs if spec.search}
        self.sweep = sweep
        if sweep.question.auto_seeds:
            specs = [spec.with_seed(seed) for seed in range(INTERIM_SEEDS[0]) for spec in sweep.specs]
            self.sweep = replace(sweep, specs=specs)
        self.update()
        if (matched := _with_same_text(self)) != self.sweep.specs:
            self.sweep = replace(sweep, specs=matched)
            self.update()
        _require_effect(sweep, self.arms)

        self.has_unused_plugin = False
        used = {own.plugin for job in self.jobs for own in job.own_code.definitions.values()}
        for job in self.arms:
            for plugin, code in self.planner.catalog(job.config).plugins.items():
                declared = [Definition(kind, name, code) for kind, name in loaded(code).declared]
                if plugin in used or any(own.kind == "metric" for own in declared):
                    continue
                if not declared:
                    raise UserError(
                        f"The plug-in {plugin} would do nothing. Put @lm.idea or @lm.optimizer on a function in it."
                    )
                self.has_unused_plugin = True
                overrides = " or ".join(own.override for own in declared)
                warn_once(f"No job uses the plug-in {plugin}. To turn it on, add {overrides}.")

    def update(self) -> None:
        """Make the jobs again, from what is known by now."""
        self.jobs: list[Job] = []
        self.planned: list[PlannedJob] = []
        sweep = self.sweep
        ids = set()

        def add(spec: RunSpec, timed_as: Job | None = None) -> Job:
            job = self.planner.job(spec)
            check_repeat(spec, job)
            if job.id in ids:
                job = self.planner.job(spec, twin=True)
            ids.add(job.id)
            timing = self.planner.timings.get((timed_as or job).timing_key)
            self.jobs.append(job)
            multiple = spec.variant.budget_multiple
            self.planned.append(PlannedJob(spec.arm, spec.config.seed, job.folder.path.name, None, multiple, timing))
            return job

        baselines = []
        free = sweep.question.by, *sweep.tuned  # Each level of these axes has its own baseline.
        for spec in sweep.specs:
            if spec.searched and spec.arm in self.searches:
                spec = spec.with_values(self.searches[spec.arm].best)
            try:
                job = add(spec)
                if self.is_sweep and spec.arm.without(*free) == sweep.specs[0].arm.without(*free):
                    baselines.append((spec, job))
            except MissingDeviceError as error:
                self.planned.append(PlannedJob(spec.arm, spec.config.seed, None, str(error)))
        if not self.jobs:
            if not sweep.run.dry:
                raise UserError(f"{'No job can run here. ' if self.is_sweep else ''}{self.planned[0].skipped}")
            note_once(f"This plan is for another machine, because it cannot run on this one: {self.planned[0].skipped}")
            self.planner.elsewhere = True
            self.update()
            return
        for spec, baseline in baselines:
            for multiple in sorted({*sweep.question.ladder} - {1}):
                steps = max(1, round(multiple * baseline.steps))
                add(derive(spec, "rung", {"train.steps": steps}, multiple), timed_as=baseline)
        seeds = distinct(job.config.seed for job in self.jobs)
        self.jobs.sort(key=lambda job: seeds.index(job.config.seed))

    def add_seeds(self, arms: Sequence[ArmId], seeds: Iterable[int]) -> None:
        specs = [self.spec_of(job) for job in self.arms if job.origin.arm in arms]
        self.sweep.specs.extend(spec.with_seed(seed) for seed in seeds for spec in specs)
        self.update()

    @property
    def arms(self) -> list[Job]:
        """One job of each arm. The extra runs of ablation.ladder are left out."""
        return list({job.origin.arm: job for job in self.jobs if job.origin.variant.role != "rung"}.values())

    def spec_of(self, job: Job) -> RunSpec:
        return next(spec for spec in self.sweep.specs if spec.arm == job.origin.arm)

    @property
    def fits(self) -> list[str]:
        """Sentences about the settings that lm has fitted to the arms, or has taken from their starting model."""
        fits = []
        for job in self.arms:
            spec = self.spec_of(job)
            listed: dict[str, Iterable[str]] = {}  # These are keys, by the sentence that introduces them.
            if spec.recipe:
                listed[spec.recipe.heading] = spec.recipe.values
            else:
                listed[f"lm fitted these settings to {job.passes:,.2f} passes over the text."] = spec.by_passes
            inherited = {key for key, source in spec.sources.items() if source.rank == Rank.STARTING_MODEL}
            carried = [key for key in (*INHERITED_KEYS, "model.dropout") if key in inherited]
            listed["Carried over from train.init_from, with its shape."] = carried
            for heading, keys in listed.items():
                if settings := shlex.join(f"{key}={as_typed(job.settings.get(key, False))}" for key in keys):
                    fits.append(f"{heading} You can override any of them:\n  {settings}")
        return distinct(fits)


def _require_effect(sweep: Sweep, arms: list[Job]) -> None:
    """Refuse a level of an axis if it would train the same runs as the baseline's level."""
    by_arm = {job.origin.arm: job for job in arms}
    for axis, (baseline, *others) in sweep.axes.items():
        for level in others:
            written = _written(sweep, level) if axis == ARM else None
            if written is not None and written == _written(sweep, baseline):
                continue  # The user wrote the same arm twice on purpose, as an A/A test.
            partners = {arm: arm.at({axis: baseline}) for arm in by_arm if arm == arm.at({axis: level})}
            pairs = [(by_arm[partner], by_arm[arm]) for arm, partner in partners.items() if partner in by_arm]
            if not pairs or any(_what_it_does(one) != _what_it_does(other) for one, other in pairs):
                continue
            one, other = pairs[0]
            unused = _unused(other)
            reasons = (f", since {unused[key]}" for key in unused if one.settings.get(key) != other.settings.get(key))
            same = f"would train exactly the same runs as {level_name(axis, baseline)}{next(reasons, '')}"
            if axis == ARM:
                raise UserError(
                    f"The arm {level} {same}. Change its settings, or remove it with '~ablation.arms.{level}'."
                )
            raise UserError(f"{level_name(axis, level)} {same}. Change the other settings, or leave this value out.")


def _written(sweep: Sweep, arm: str) -> dict[str, Any] | None:
    """Return what a named arm sets, or None if the command line has replaced any of it."""
    spec = next(spec for spec in sweep.specs if spec.arm[ARM] == arm)
    own = {key: value for key, value in spec.varied.items() if key not in (*spec.arm, "seed")}
    is_replaced = any(spec.sources[key].rank != Rank.ARM for key in own.keys() & spec.sources.keys())
    return None if is_replaced else own


def _unused(job: Job) -> dict[str, str]:
    """Return the keys that have no effect on the job, each with the reason."""
    unused = unused_keys(job.config)
    own = job.own_code
    sections = [(f"ideas.{name}", choice) for name, choice in own.ideas.chosen.items()]
    sections += [("optim.options", choice) for choice in (own.optimizer, own.schedule) if choice]
    for section, choice in sections:
        for option in choice.definition.unread_options:
            unused[f"{section}.{option}"] = f"{choice.definition.name} never reads that argument"
    return unused


def _what_it_does(job: Job) -> dict[str, Any]:
    """Return the job's settings, with the text and the budget replaced by the tokens and steps that they give."""
    config = job.config
    model = replace(config.model.explicit(), n_kv_heads=config.model.kv_heads, head_dim=config.model.head_size)
    settings = settings_of(replace(config, model=model))
    settings["loss.ignore_roles"] = set(config.loss.ignore_roles)
    settings["loss.ignore_symbols"] = set(config.loss.ignore_symbols)
    settled = {*_unused(job), *(key for key in settings if key.startswith(("data.", "tokenizer.")))}
    if not config.train.minutes:  # Under minutes, the steps are not known yet.
        settled.update(BUDGET_KEYS)
    kept = {key: value for key, value in settings.items() if key not in settled}
    return kept | {"text": job.data_fingerprint, "steps": job.steps, "code": job.fingerprints}


def _with_same_text(plan: Plan) -> list[RunSpec]:
    """Make each arm read as much text as its baseline, if their tokenizers differ or the user gave no budget."""
    jobs = {job.origin.arm: job for job in plan.arms}
    corpora = {arm: plan.planner.corpus(job.config) for arm, job in jobs.items()}
    asked = {}  # the text and the budget that the user asked for
    amounts = {}  # Arms that agree in this already read the same amount.
    for arm, job in jobs.items():
        spec = plan.spec_of(job)
        train = spec.config.train
        has_budget = train.minutes or train.flops or any(map(spec.gives, BUDGET_KEYS))
        budget = [getattr(train, name) for name in BUDGETS if has_budget]
        # A limit on the text counts only if the user varies it, since lm sets its own for a proxy run.
        data = replace(spec.config.data, max_tokens=None, thin_to=None)
        asked[arm] = repr([data, spec.varied.get("data.max_tokens"), spec.varied.get("data.thin_to"), budget])
        amounts[arm] = corpora[arm].tokenizer.fingerprint, None if has_budget else job.tokens

    def unequal_groups(*axes: str) -> list[list[ArmId]]:
        """Group the arms that differ only on these axes, and return the groups whose arms read unequal amounts."""
        groups = defaultdict(list)
        for arm in jobs:
            groups[arm.without(*axes), asked[arm]].append(arm)
        return [group for group in groups.values() if len(set(map(amounts.get, group))) > 1]

    unequal_axes = filter(unequal_groups, plan.sweep.axes)
    baselines = {arm: group[0] for group in unequal_groups(*unequal_axes) for arm in group}

    def matched(spec: RunSpec) -> RunSpec:
        if (baseline := baselines.get(spec.arm)) is None:
            return spec
        # data.max_tokens and data.thin_to count the baseline's tokens.
        data = spec.config.data
        own = corpora[spec.arm]
        ratio = corpora[baseline].summary.train_bytes / own.summary.train_bytes
        if (data.thin_to or data.max_tokens) and abs(ratio - 1) >= 0.01:
            limit = {"data.thin_to" if data.thin_to else "data.max_tokens": round(ratio * len(own.train))}
            spec = spec.with_values(limit)
        train = spec.config.train
        if train.minutes or train.flops or train.epochs:
            return spec
        job = jobs[baseline]
        passes = job.config.train.epochs or float(f"{0.99999 * job.passes:.6g}")  # Steps are rounded up.
        note_once(
            f"Every arm trains for the baseline's {passes:.3g} passes, so that all read the same text. Their numbers "
            "of steps may differ. To compare them at equal cost instead, set train.flops."
        )
        return spec.with_values({"train.epochs": passes})

    return list(map(matched, plan.sweep.specs))
