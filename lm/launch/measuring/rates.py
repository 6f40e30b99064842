"""optim.lr=auto: each arm's own best rate, found on a seed and a text that its score does not use."""

import math
from collections.abc import Callable
from dataclasses import replace

from lm.config.sweep import RunSpec
from lm.console import say
from lm.errors import UserError
from lm.launch.planning.plan import Plan
from lm.reporting.collecting.stored_runs import Masks, shared_scores
from lm.schema import settings_of
from lm.storage.folder import masking
from lm.storage.sweep_record import RateSearch
from lm.training.job import Job, Origin

FIRST_TRIALS = 3
MOST_TRIALS = 12
TRIAL_SEED = 1_000_000

TrialScores = dict[
    int, float
]  # by the power of two that the starting rate is multiplied by; infinite where it diverged


def next_powers(scores: TrialScores) -> list[int]:
    """None once the best has a worse rate on each side. Where all have diverged, the way is down."""
    if not scores:
        return [-1, 0, 1]
    best = best_power(scores)
    return [power for power in (best - 1, best + 1) if power not in scores and len(scores) < MOST_TRIALS]


def best_power(scores: TrialScores) -> int:
    return min(scores, key=lambda power: (scores[power], power if scores[power] == math.inf else abs(power)))


def searched_arms(plan: Plan) -> list[tuple[RunSpec, Job]]:
    specs = {spec.arm: spec for spec in plan.specs if spec.auto_rate}
    return [(specs[job.origin.arm], job) for job in plan.arms if job.origin.arm in specs]


def choose_rates(plan: Plan, run: Callable[[list[Job]], object]) -> None:
    """`run` carries out those jobs that have not finished before, so a repeat only reads their scores."""
    arms = searched_arms(plan)
    if not arms:
        return
    say("Choosing the learning rate, by runs that are scored on a part of the training text.")
    seed = next(
        seed for seed in range(TRIAL_SEED, 2 * TRIAL_SEED) if all(spec.config.seed != seed for spec in plan.specs)
    )
    left_out = frozenset().union(*(masking(settings_of(spec.config)) for spec in plan.specs))  # as in the report
    searches: list[TrialScores] = [{} for _ in arms]
    while trials := [
        (scores, power, _trial(plan, spec, job, seed, power))
        for (spec, job), scores in zip(arms, searches, strict=True)
        for power in next_powers(scores)
    ]:
        run(list({job.id: job for *_, job in trials}.values()))
        for scores, power, job in trials:
            scores[power] = _score(job, left_out)
    for (spec, _), scores in zip(arms, searches, strict=True):
        plan.rates[spec.arm] = _conclude(plan, spec, scores)
    plan.update()
    say()


def _rate(spec: RunSpec, power: int) -> float:
    return float(f"{spec.config.optim.lr * 2**power:.10g}")


def _trial(plan: Plan, spec: RunSpec, job: Job, seed: int, power: int) -> Job:
    """As long as the real run. Its folder and W&B would only be clutter."""
    config = replace(spec.config, wandb=replace(spec.config.wandb, mode="disabled"), loggers={})
    like_the_job = replace(spec, config=config, auto_rate=False).with_seed(seed).with_steps(job.steps)
    return plan.planner.job(like_the_job.with_rate(_rate(spec, power)), trial=True)


def _score(job: Job, left_out: Masks) -> float:
    if job.folder.status() == "finished":
        if scores := shared_scores(job.folder.result(), masking(job.settings), left_out):
            return scores.final
        raise UserError(
            "optim.lr=auto has nothing to score its trials on: the arms mask all of the text that it holds out. "
            "Set a rate, or mask less with loss.ignore_roles and loss.ignore_symbols."
        )
    failure = job.folder.failure()
    if failure and failure.diverged:
        return math.inf
    raise UserError(
        f"The trial {job.label} failed. {failure.message if failure else ''} Repeat the command to try it again."
    )


def _conclude(plan: Plan, spec: RunSpec, scores: TrialScores) -> RateSearch:
    best = best_power(scores)
    rate = _rate(spec, best)
    whose = f" for {Origin(arm=spec.arm).arm_label}" if spec.arm else ""
    if scores[best] == math.inf:
        raise UserError(
            f"Every rate down to {rate:g} diverged{whose}, so the rate is not the cause. Check the other settings."
        )
    if best in (min(scores), max(scores)):
        plan.remarks.warn(
            f"After {len(scores)} trials, the best rate{whose} is still the last one tried. Set optim.lr by hand."
        )
    tried = sorted(scores)
    say(f"  optim.lr={rate:g}{whose}, the best of {_rate(spec, tried[0]):g} to {_rate(spec, tried[-1]):g}")
    return RateSearch(spec.arm, rate, [[_rate(spec, p), scores[p] if scores[p] < math.inf else None] for p in tried])
