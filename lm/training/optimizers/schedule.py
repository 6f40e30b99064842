"""The share of the peak rate that each update gets."""

import math
from numbers import Real

from torch import Tensor

from lm.errors import UserError
from lm.ideas.chosen import Choice
from lm.schema import OptimConfig

CHECKED_STEPS = 2000


def rate_factor(step: int, total_steps: int, config: OptimConfig, own: Choice | None = None) -> float:
    """Return the share of the peak learning rate for update number `step`, counted from 0."""
    warmup = min(1, (step + 1) / max(1, config.warmup))
    if own:
        return warmup * _own_factor(own, step / total_steps)
    if step < config.warmup:
        return warmup
    decay_start = max(config.warmup, total_steps * (1 - config.decay_fraction) if config.schedule == "wsd" else 0)
    done = max(0, step - decay_start) / max(1, total_steps - decay_start)
    left = (1 + math.cos(math.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
    return config.final_lr_ratio + (1 - config.final_lr_ratio) * left


def _own_factor(own: Choice, progress: float) -> float:
    factor = own(progress)
    if isinstance(factor, Tensor) and factor.numel() == 1:
        factor = factor.item()
    if not isinstance(factor, Real) or not 0 <= float(factor) < math.inf:
        raise UserError(
            f"The schedule {own.definition.name} returns {factor} at progress {progress:.3g}. "
            "Return a number of 0 or more, by which lm multiplies optim.lr."
        )
    return float(factor)


def check_schedule(own: Choice, total_steps: int) -> None:
    title = f"The schedule {own.definition.name}"
    steps = [*range(0, total_steps, math.ceil(total_steps / CHECKED_STEPS)), total_steps - 1]
    first, again = ([_own_factor(own, step / total_steps) for step in steps] for _ in range(2))
    if first != again:
        raise UserError(f"{title} gives other rates when it is asked twice. Let it depend on progress alone.")
    if not any(first) and total_steps > 1:
        raise UserError(f"{title} is 0 at every step, so nothing would be learnt. Return 1 for the peak rate.")
