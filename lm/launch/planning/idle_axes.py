"""Refusing a sweep that would compare a run with itself, and call the change too small to matter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lm.config.checks import unused_keys
from lm.config.precedence import Rank
from lm.config.sweep import Sweep
from lm.errors import UserError
from lm.keys import as_typed
from lm.schema import BUDGET_KEYS, settings_of
from lm.storage.arm_id import ARM
from lm.training.job import Job

JobPair = tuple[Job, Job]  # they differ on one axis, where the first has the baseline's level


def require_effect(sweep: Sweep, arms: Sequence[Job]) -> None:
    by_arm = {job.origin.arm: job for job in arms}
    for axis, (baseline, *others) in sweep.axes.items():
        for level in others:
            written = _written(sweep, level) if axis == ARM else None
            if written is not None and written == _written(sweep, baseline):
                continue  # the same arm twice, as a check of lm itself
            changed = [arm for arm in by_arm if arm == arm.at({axis: level})]
            partners = {arm: arm.at({axis: baseline}) for arm in changed}
            pairs = [(by_arm[partner], by_arm[arm]) for arm, partner in partners.items() if partner in by_arm]
            if pairs and all(_what_it_does(one) == _what_it_does(other) for one, other in pairs):
                _refuse(axis, baseline, level, pairs[0])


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


def _refuse(axis: str, baseline: Any, level: Any, pair: JobPair) -> None:
    one, other = (job.settings for job in pair)
    differing = [key for key in one if one[key] != other.get(key)]
    unused = _unused(pair[1])
    reason = next((f", since {unused[key]}" for key in differing if key in unused), "")
    if axis == ARM:
        raise UserError(
            f"The arm {level} would train the very same runs as {baseline}{reason}. "
            f"Change its settings, or remove it with '~ablation.arms.{level}'."
        )
    raise UserError(
        f"{axis}={as_typed(level)} would train the very same runs as {axis}={as_typed(baseline)}{reason}. "
        "Change that, or leave the level out."
    )
