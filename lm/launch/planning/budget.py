"""From a budget, in whatever unit, to a number of steps. lm's defaults give way to a short text and a short run."""

import math
from dataclasses import replace

from lm.config.composing.auto import MOST_PASSES
from lm.config.sweep import RunSpec
from lm.console import Remarks
from lm.schema import BUDGET_KEYS
from lm.training.job import Job

FEW_PASSES = 4
WARMUP_SHARE = 0.25


def total_steps(job: Job, seconds_per_step: float = math.inf) -> int:
    """Tokens and passes are rounded up. A cost is met to the nearest step; untimed, minutes are one step."""
    train = job.config.train
    per_step = job.config.tokens_per_step
    if train.tokens:
        return math.ceil(train.tokens / per_step)
    if train.epochs:
        return math.ceil(train.epochs * job.tokens_per_pass / per_step)
    if train.minutes:
        return max(1, round(60 * train.minutes / seconds_per_step))
    if train.flops:
        return max(1, round(train.flops / (job.flops_per_token * per_step)))
    if train.tokens_per_parameter:
        return max(1, round(train.tokens_per_parameter * job.model_facts.parameters / per_step))
    assert train.steps
    return train.steps


def with_length(job: Job, spec: RunSpec, remarks: Remarks) -> Job:
    job = replace(job, steps=total_steps(job))
    if round(job.passes) <= FEW_PASSES or spec.recipe or any(map(spec.gives, BUDGET_KEYS)):
        return job
    remarks.note(f"The text is short, so training stops after {FEW_PASSES} passes. Set train.epochs for more.")
    job = replace(job, config=job.config.with_budget(epochs=float(FEW_PASSES)))
    return replace(job, steps=total_steps(job))


def without_wasted_passes(job: Job, spec: RunSpec, remarks: Remarks) -> Job:
    """model=auto takes a budget in time or FLOPs as the most that it may spend."""
    train = job.config.train
    if not (spec.recipe and (train.minutes or train.flops) and job.passes > MOST_PASSES):
        return job
    more = "Only more text would give a better one." if spec.recipe.is_largest else "A larger budget buys a larger one."
    remarks.note(
        f"model=auto stops after {MOST_PASSES} passes, at {MOST_PASSES / job.passes:.0%} of the budget, since more "
        f"would not help this model. {more}"
    )
    job = replace(job, config=job.config.with_budget(epochs=float(MOST_PASSES)))
    return replace(job, steps=total_steps(job))


def with_fitting_warmup(job: Job, spec: RunSpec, remarks: Remarks) -> Job:
    optim = job.config.optim
    if optim.warmup >= job.steps and not spec.gives("optim.warmup"):
        shorter = replace(optim, warmup=int(WARMUP_SHARE * job.steps))
        remarks.note(f"A run of {job.steps} steps warms up for {shorter.warmup}, in place of {optim.warmup}.")
        origin = replace(job.origin, automatic=[*job.origin.automatic, "optim.warmup"])
        return replace(job, config=replace(job.config, optim=shorter), origin=origin)
    if optim.warmup > job.steps:
        remarks.warn(
            f"optim.warmup={optim.warmup} is longer than the run's {job.steps} steps, so the rate never reaches "
            "optim.lr. Lower it, or train for longer."
        )
    return job
