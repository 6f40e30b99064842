"""optim.lr=auto: a grid of powers of two that widens until the best rate is inside, on a seed and a text of its own."""

import itertools
import math
from dataclasses import replace

from lm.console import say
from lm.errors import UserError
from lm.launch.planning.plan import Plan, derive
from lm.launch.running.jobs import Policy
from lm.reporting.collecting.stored_runs import Masks, shared_scores
from lm.storage.folder import masking
from lm.storage.sweep_record import RateSearch
from lm.training.job import Job

FIRST_TRIALS = 3
MOST_TRIALS = 12
TRIAL_SEED = 1_000_000

# By the power of two that the starting rate is multiplied by. A trial that diverged scores infinity.
TrialScores = dict[int, float]


def next_powers(scores: TrialScores) -> list[int]:
    """Return nothing once the best has a worse rate on each side. Where all have diverged, the way is down."""
    if not scores:
        return [-1, 0, 1]
    best = best_power(scores)
    return [power for power in (best - 1, best + 1) if power not in scores and len(scores) < MOST_TRIALS]


def best_power(scores: TrialScores) -> int:
    return min(scores, key=lambda power: (scores[power], power if scores[power] == math.inf else abs(power)))


def search_rates(plan: Plan) -> Policy:
    """Ask for trials until each arm's rate is settled, and put those rates in the plan."""
    arms = [job for job in plan.arms if "optim.lr" in job.origin.automatic]
    if not arms or plan.sweep.run.dry:
        return
    say("Choosing the learning rate, by runs that are scored on a part of the training text.")
    used_seeds = {job.config.seed for job in plan.jobs}
    seed = next(seed for seed in itertools.count(TRIAL_SEED) if seed not in used_seeds)
    left_out = frozenset().union(*(masking(job.settings) for job in plan.arms))  # as in the report
    searches: list[tuple[Job, TrialScores]] = [(arm, {}) for arm in arms]
    while wanted := [(arm, scores, power) for arm, scores in searches for power in next_powers(scores)]:
        trials = [_trial(plan, arm, seed, power) for arm, _, power in wanted]
        yield trials
        for (_, scores, power), trial in zip(wanted, trials, strict=True):
            scores[power] = _score(trial, left_out)
    for arm, scores in searches:
        plan.rates[arm.origin.arm] = _conclude(plan, arm, scores)
    plan.update()
    say()


def _rate(arm: Job, power: int) -> float:
    return float(f"{arm.config.optim.lr * 2**power:.10g}")


def _trial(plan: Plan, arm: Job, seed: int, power: int) -> Job:
    """A trial is as long as the real run. It logs to no service, where it would only be clutter."""
    overrides = {"seed": seed, "train.steps": arm.steps, "optim.lr": _rate(arm, power)}
    quiet = {"wandb.mode": "disabled", "loggers": {}}
    return plan.planner.job(derive(replace(plan.spec_of(arm), auto_rate=False), "trial", overrides | quiet))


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


def _conclude(plan: Plan, arm: Job, scores: TrialScores) -> RateSearch:
    best = best_power(scores)
    rate = _rate(arm, best)
    whose = f" for {arm.origin.arm_label}" if arm.origin.arm else ""
    if scores[best] == math.inf:
        raise UserError(
            f"Every rate down to {rate:g} diverged{whose}, so the rate is not the cause. Check the other settings."
        )
    if best in (min(scores), max(scores)):
        plan.remarks.warn(
            f"After {len(scores)} trials, the best rate{whose} is still the last one tried. Set optim.lr by hand."
        )
    say(f"  optim.lr={rate:g}{whose}, the best of {_rate(arm, min(scores)):g} to {_rate(arm, max(scores)):g}")
    trials = [[_rate(arm, power), score if score < math.inf else None] for power, score in sorted(scores.items())]
    return RateSearch(arm.origin.arm, rate, trials)
