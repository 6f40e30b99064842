"""Where the user has set nothing, lm's defaults give way to a short text and to a short run."""

from dataclasses import replace
from typing import Any

from lm.config.request import Cell
from lm.config.schema import BUDGET_KEYS, BUDGETS, Config

FEW_PASSES = 4
WARMUP_SHARE = 0.25


def with_budget(config: Config, **budget: Any) -> Config:
    budgets: dict[str, Any] = dict.fromkeys(BUDGETS) | budget
    return replace(config, train=replace(config.train, **budgets))


def with_few_passes(config: Config, cell: Cell, passes: float) -> Config:
    if round(passes) <= FEW_PASSES or any(map(cell.gives, BUDGET_KEYS)):
        return config
    return with_budget(config, epochs=float(FEW_PASSES))


def with_short_warmup(config: Config, cell: Cell, steps: int) -> Config:
    if config.optim.warmup < steps or cell.gives("optim.warmup"):
        return config
    return replace(config, optim=replace(config.optim, warmup=int(WARMUP_SHARE * steps)))
