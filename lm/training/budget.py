"""From a budget, in whatever unit, to a number of steps."""

import math

from lm.config.schema import Config
from lm.ideas.checks import Findings


def total_steps(config: Config, findings: Findings, tokens_per_pass: int, seconds_per_step: float = math.inf) -> int:
    """Tokens and passes are rounded up. A cost is met to the nearest step; untimed, minutes are one step."""
    train, per_step = config.train, config.tokens_per_step
    if train.steps:
        return train.steps
    if train.tokens or train.epochs:
        return math.ceil((train.tokens or (train.epochs or 0) * tokens_per_pass) / per_step)
    if train.minutes:
        return max(1, round(60 * train.minutes / seconds_per_step))
    if train.flops:
        return max(1, round(train.flops / (findings.training_flops * per_step)))
    return max(1, round((train.tokens_per_parameter or 0) * findings.parameters / per_step))
