"""From a budget, in whatever unit, to a number of steps. lm's defaults give way to a short text and a short run."""

import math
from dataclasses import replace
from typing import Any

from lm.config.sweep import RunSpec
from lm.ideas.checks.examine import ModelFacts
from lm.schema import BUDGET_KEYS, BUDGETS, Config

FEW_PASSES = 4
WARMUP_SHARE = 0.25


def total_steps(
    config: Config, model_facts: ModelFacts, tokens_per_pass: int, seconds_per_step: float = math.inf
) -> int:
    """Tokens and passes are rounded up. A cost is met to the nearest step; untimed, minutes are one step."""
    train, per_step = config.train, config.tokens_per_step
    if train.steps:
        return train.steps
    if train.tokens or train.epochs:
        return math.ceil((train.tokens or (train.epochs or 0) * tokens_per_pass) / per_step)
    if train.minutes:
        return max(1, round(60 * train.minutes / seconds_per_step))
    if train.flops:
        return max(1, round(train.flops / (model_facts.training_flops * per_step)))
    return max(1, round((train.tokens_per_parameter or 0) * model_facts.parameters / per_step))


def with_budget(config: Config, **budget: Any) -> Config:
    budgets: dict[str, Any] = dict.fromkeys(BUDGETS) | budget
    return replace(config, train=replace(config.train, **budgets))


def with_few_passes(config: Config, spec: RunSpec, passes: float) -> Config:
    if round(passes) <= FEW_PASSES or any(map(spec.gives, BUDGET_KEYS)):
        return config
    return with_budget(config, epochs=float(FEW_PASSES))


def with_short_warmup(config: Config, spec: RunSpec, steps: int) -> Config:
    if config.optim.warmup < steps or spec.gives("optim.warmup"):
        return config
    return replace(config, optim=replace(config.optim, warmup=int(WARMUP_SHARE * steps)))
