"""Giving the arms of a sweep the same text, where a step or a token would hold more of it in one than in another."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from lm.config.sweep import RunSpec, Sweep
from lm.data.corpus import Corpus
from lm.launch.planning.planner import Planner
from lm.schema import BUDGET_KEYS
from lm.storage.arm_id import ArmId
from lm.training.job import Job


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

    groups = unequal_groups(*filter(unequal_groups, sweep.axes))
    baselines = {arm: group[0] for group in groups for arm in group}

    def matched(spec: RunSpec) -> RunSpec:
        if (baseline := baselines.get(spec.arm)) is None:
            return spec
        spec = _with_same_cut(spec, corpora[spec.arm], corpora[baseline])
        if _is_at_equal_cost(spec) or spec.config.train.epochs:
            return spec
        job = jobs[baseline]
        passes = job.config.train.epochs or float(f"{0.99999 * job.passes:.6g}")  # passes are rounded up to steps
        planner.remarks.note(
            f"So that all read the same text, the arms train for the baseline's {passes:.3g} passes, in however many "
            "steps. To compare at equal cost, set train.flops."
        )
        return spec.with_config(spec.config.with_budget(epochs=passes), "train.epochs")

    return replace(sweep, specs=list(map(matched, sweep.specs)))


def _is_at_equal_cost(spec: RunSpec) -> bool:
    return bool(spec.config.train.minutes or spec.config.train.flops)


def _budget(spec: RunSpec) -> list[object]:
    """Return the budget, or nothing where lm's default number of steps or tokens holds."""
    if _is_at_equal_cost(spec) or any(map(spec.gives, BUDGET_KEYS)):
        return [getattr(spec.config.train, key.removeprefix("train.")) for key in BUDGET_KEYS]
    return []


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
    data = replace(data, thin_to=tokens) if data.thin_to else replace(data, max_tokens=tokens)
    return spec.with_config(replace(spec.config, data=data))
