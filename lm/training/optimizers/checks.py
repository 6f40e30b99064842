"""Trying out a plug-in's optimizer before it is trusted with a run."""

from collections.abc import Callable
from dataclasses import replace

import torch

from lm.errors import UserError
from lm.model.transformer import Transformer
from lm.plugins.blame import blaming
from lm.storage.checkpoint import require_storable
from lm.training.job import Job
from lm.training.optimizers.combined import Combined, build_optimizer

STEPS = 2


def check_optimizer(job: Job, make_model: Callable[[], Transformer]) -> None:
    """It must follow the rate, move the weights, and go on exactly from a checkpoint."""
    config = job.config.optim
    title = f"The optimizer {config.name}"

    def build(model: Transformer, lr: float = config.lr) -> Combined:
        return build_optimizer(model, replace(config, lr=lr), job.hardware, job.own_code.optimizer)

    with blaming(title, "Its step() is called without a closure."), torch.random.fork_rng(devices=[]):
        model = make_model()
        other = make_model()
        optimizer = build(model)
        if optimizer.peak_rates == build(other, 2 * config.lr).peak_rates:
            raise UserError(f"{title} does not use its lr argument, so optim.lr would do nothing. Pass it on.")
        _take_steps(model, optimizer)
        if _same_weights(model, other):
            raise UserError(f"{title} changes no weight. Have its step() update them in place.")
        other.load_state_dict(model.state_dict())
        resumed = build(other)
        resumed.load_state_dict(require_storable(optimizer.state_dict(), f"{title}'s state"))
        _take_steps(model, optimizer)
        _take_steps(other, resumed)
        if not _same_weights(model, other):
            hint = "Keep all that it remembers in self.state or its groups."
            raise UserError(f"{title} would not resume exactly. {hint}")
        _take_steps(model, optimizer, rate_factor=0.5)
        _take_steps(other, resumed)
        if _same_weights(model, other):
            raise UserError(f'{title} would ignore the schedule. Have its step() read group["lr"].')


def _take_steps(model: Transformer, optimizer: Combined, rate_factor: float = 1) -> None:
    optimizer.scale_rates(rate_factor)
    torch.default_generator.manual_seed(0)
    for _ in range(STEPS):
        for weight in optimizer.weights:
            weight.grad = torch.randn_like(weight) / 100
        optimizer.step()


def _same_weights(one: Transformer, other: Transformer) -> bool:
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return all(torch.equal(ours.nan_to_num(), theirs.nan_to_num()) for ours, theirs in pairs)
