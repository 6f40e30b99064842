"""Tuning each arm by trials, which have a seed and a text of their own.

Keys with an `interval` are searched by Optuna. optim.lr=auto has a simpler rule: a grid of powers of two that widens.
"""

import itertools
import math
from dataclasses import replace

from lm.console import say, warn_once
from lm.errors import UserError, import_extra
from lm.keys import as_typed
from lm.launch.planning.plan import Plan, derive
from lm.launch.running.jobs import Policy
from lm.schema import Settings
from lm.storage.folder import masking
from lm.storage.runs import Masks, shared_scores
from lm.storage.sweep_record import Interval, Search
from lm.training.job import Job

TRIAL_SEED = 1_000_000
FEWEST_RATES = 3
MOST_RATES = 12
# The rounds do not depend on how many jobs run at once, so neither do the trials.
FIRST_ROUND = 4
LATER_ROUNDS = 2

Point = tuple[float, ...]  # a value of each key that is searched
Trials = list[tuple[Point, float]]  # each with its score, which is infinite where it diverged


def next_rates(start: float, trials: Trials) -> list[Point]:
    """Return nothing once the best has a worse rate on each side. Where all have diverged, the way is down."""
    scores = {round(math.log2(rate / start)): score for (rate,), score in trials}
    powers = [0, -1, 1]
    if scores:
        best = min(scores, key=lambda power: (scores[power], power if scores[power] == math.inf else abs(power)))
        powers = [power for power in (best - 1, best + 1) if power not in scores and len(scores) < MOST_RATES]
    return [(float(f"{start * 2**power:.10g}"),) for power in powers]


def next_points(start: Point, intervals: dict[str, Interval], trials: Trials) -> list[Point]:
    """Return the next round of a Bayesian optimization with a Gaussian process. It depends on the trials alone."""
    optuna = import_extra("optuna", "search")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    kinds = {int: optuna.distributions.IntDistribution, float: optuna.distributions.FloatDistribution}
    space = {key: kinds[type(each.low)](each.low, each.high, log=each.log) for key, each in intervals.items()}
    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=len(trials), n_startup_trials=FIRST_ROUND))
    worst = max((score for _, score in trials if score < math.inf), default=0)
    for point, score in trials:
        values = dict(zip(space, point, strict=True))
        told = round(min(score, worst), 4)  # the last digits depend on the number of threads
        study.add_trial(optuna.trial.create_trial(params=values, distributions=space, value=told))

    def ask() -> Point:
        values = study.ask(space).params
        return tuple(interval.rounded(values[key]) for key, interval in intervals.items())

    if trials:
        return [ask() for _ in range(LATER_ROUNDS)]
    return [tuple(map(Interval.nearest, intervals.values(), start)), *(ask() for _ in range(FIRST_ROUND - 1))]


class _ArmSearch:
    """The search of one arm, as far as it has come."""

    def __init__(self, plan: Plan, arm: Job) -> None:
        self.plan = plan
        self.arm = arm
        self.spec = plan.spec_of(arm)
        self.trials: Trials = []

    def next_round(self) -> list[Point]:
        start = tuple(self.arm.settings[key] or 0 for key in self.spec.searched)
        if self.spec.auto_rate:
            return next_rates(start[0], self.trials)
        left = self.spec.n_trials - len(self.trials)
        return next_points(start, self.spec.intervals, self.trials)[:left] if left else []

    def job(self, point: Point, seed: int) -> Job:
        """A trial is as long as the real run would be. It logs to no service, where it would only be clutter."""
        values: Settings = dict(zip(self.spec.searched, point, strict=True))
        tuned = self.spec.tuned_to(values)
        real = self.arm if self.arm.config.train.minutes else self.plan.planner.job(tuned)
        overrides = values | {"seed": seed, "train.steps": real.steps, "wandb.mode": "disabled", "loggers": {}}
        trial = self.plan.planner.job(derive(replace(tuned, arm=tuned.arm.at(values)), "trial", overrides))
        if self.spec.intervals and trial.flops != real.flops and real.config.train.minutes:
            raise UserError("These trials differ in cost, and lm does not time each. Set train.flops, not minutes.")
        return trial

    def conclude(self) -> Search:
        rows = [[*point, score if score < math.inf else None] for point, score in self.trials]
        search = Search(self.spec.arm, self.arm.config.optim.lr, rows, self.spec.intervals)
        whose = f" for {self.arm.origin.arm_label}" if self.spec.arm else ""
        if all(score == math.inf for _, score in self.trials):
            keys = " or ".join(search.space)
            raise UserError(f"All {len(rows)} trials{whose} diverged. Give {keys} other values, or check the rest.")
        best = " ".join(f"{key}={as_typed(value)}" for key, value in search.best.items())
        say(f"  {best}{whose}, the best of {len(rows)} trials")
        if not self.plan.is_sweep:  # a sweep's report has them
            for warning in search.edge_warnings():
                warn_once(warning)
        return replace(search, rate=search.best.get("optim.lr", search.rate))


def tune_arms(plan: Plan) -> Policy:
    """Ask for trials until each arm's search has ended, and put the best settings in the plan."""
    searches = [_ArmSearch(plan, arm) for arm in plan.arms if plan.spec_of(arm).searched]
    if not searches or plan.sweep.run.dry:
        return
    keys = dict.fromkeys(key for search in searches for key in search.spec.searched)
    say(f"Choosing {', '.join(keys)} by trials, which are scored on a part of the training text.")
    if (score := plan.sweep.question.score) not in (None, "val_bpb"):
        warn_once(f"The trials go by bits per byte on all sources. Other settings may be better for {score}.")
    used_seeds = {job.config.seed for job in plan.jobs}
    seed = next(seed for seed in itertools.count(TRIAL_SEED) if seed not in used_seeds)
    left_out = frozenset().union(*(masking(job.settings) for job in plan.arms))  # as in the report
    while wanted := [(search, point) for search in searches for point in search.next_round()]:
        jobs = [search.job(point, seed) for search, point in wanted]
        yield jobs
        for (search, point), job in zip(wanted, jobs, strict=True):
            search.trials.append((point, _score(job, left_out, plan.sweep.question.metric)))
    plan.searches |= {search.spec.arm: search.conclude() for search in searches}
    plan.update()
    say()


def _score(job: Job, left_out: Masks, metric: str = "final") -> float:
    if job.folder.status() == "finished":
        if scores := shared_scores(job.folder.result(), masking(job.settings), left_out):
            return getattr(scores, metric)
        raise UserError(
            "The search has nothing to score its trials on: the arms mask all of the text that it holds out. "
            "Set the values yourself, or mask less with loss.ignore_roles and loss.ignore_symbols."
        )
    failure = job.folder.failure()
    if failure and failure.diverged:
        return math.inf
    raise UserError(
        f"The trial {job.label} failed. {failure.message if failure else ''} Repeat the command to try it again."
    )
