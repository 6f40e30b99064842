"""optim.lr=auto: each arm's own best rate, found on a seed and a text that its score does not use."""

import math
from collections.abc import Callable
from dataclasses import replace

from lm.config.request import Cell
from lm.config.schema import settings_of
from lm.console import say
from lm.errors import UserError
from lm.launch.plan import Plan, with_rate, with_seed, with_steps
from lm.reporting.masks import Masks, shared_scores
from lm.runs.folder import masking
from lm.runs.sweep_record import RateSearch
from lm.training.job import Job, Origin

FIRST_TRIALS, MOST_TRIALS = 3, 12
TRIAL_SEED = 1_000_000

Scores = dict[int, float]  # by the power of two that the starting rate is multiplied by; infinite where it diverged


def next_powers(scores: Scores) -> list[int]:
    """None once the best has a worse rate on each side. Where all have diverged, the way is down."""
    if not scores:
        return [-1, 0, 1]
    best = best_power(scores)
    return [power for power in (best - 1, best + 1) if power not in scores and len(scores) < MOST_TRIALS]


def best_power(scores: Scores) -> int:
    return min(scores, key=lambda power: (scores[power], power if scores[power] == math.inf else abs(power)))


def searched_arms(plan: Plan) -> list[tuple[Cell, Job]]:
    cells = {repr(cell.levels): cell for cell in plan.cells if cell.auto_rate}
    return [(cells[arm], job) for job in plan.arms if (arm := repr(job.origin.levels)) in cells]


def choose_rates(plan: Plan, run: Callable[[list[Job]], object]) -> None:
    """`run` carries out those jobs that have not finished before, so a repeat only reads their scores."""
    arms = searched_arms(plan)
    if not arms:
        return
    say("Choosing the learning rate, by runs that are scored on a part of the training text.")
    seed = next(
        seed for seed in range(TRIAL_SEED, 2 * TRIAL_SEED) if all(cell.config.seed != seed for cell in plan.cells)
    )
    left_out = frozenset().union(*(masking(settings_of(cell.config)) for cell in plan.cells))  # as in the report
    searches: list[Scores] = [{} for _ in arms]
    while trials := [
        (scores, power, _trial(plan, cell, job, seed, power))
        for (cell, job), scores in zip(arms, searches, strict=True)
        for power in next_powers(scores)
    ]:
        run(list({job.id: job for *_, job in trials}.values()))
        for scores, power, job in trials:
            scores[power] = _score(job, left_out)
    for (cell, _), scores in zip(arms, searches, strict=True):
        plan.rates[repr(cell.levels)] = _conclude(plan, cell, scores)
    plan.update()
    say()


def _rate(cell: Cell, power: int) -> float:
    return float(f"{cell.config.optim.lr * 2**power:.10g}")


def _trial(plan: Plan, cell: Cell, job: Job, seed: int, power: int) -> Job:
    """As long as the real run. Its folder and W&B would only be clutter."""
    config = replace(cell.config, wandb=replace(cell.config.wandb, mode="disabled"), loggers={})
    like_the_job = with_steps(with_seed(replace(cell, config=config, auto_rate=False), seed), job.steps)
    return plan.planner.job(with_rate(like_the_job, _rate(cell, power)), trial=True)


def _score(job: Job, left_out: Masks) -> float:
    if job.folder.status() == "finished":
        if scores := shared_scores(job.folder.result(), masking(settings_of(job.config)), left_out):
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


def _conclude(plan: Plan, cell: Cell, scores: Scores) -> RateSearch:
    best, whose = best_power(scores), Origin(levels=cell.levels).arm_label
    rate, whose = _rate(cell, best), f" for {whose}" * bool(whose)
    if scores[best] == math.inf:
        raise UserError(
            f"Every rate down to {rate:g} diverged{whose}, so the rate is not the cause. Check the other settings."
        )
    if best in (min(scores), max(scores)):
        plan.planner.warn(
            f"After {len(scores)} trials, the best rate{whose} is still the last one tried. Set optim.lr by hand."
        )
    tried = sorted(scores)
    say(f"  optim.lr={rate:g}{whose}, the best of {_rate(cell, tried[0]):g} to {_rate(cell, tried[-1]):g}")
    return RateSearch(cell.levels, rate, [[_rate(cell, p), scores[p] if scores[p] < math.inf else None] for p in tried])
