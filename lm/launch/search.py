"""Hyperparameter search for each arm. Its trials have their own seed, and are scored on held-out training text.

Keys with an `interval` are searched by Optuna. optim.lr=auto uses a grid of powers of two, which widens as needed.
"""

import itertools
import math
from dataclasses import replace

from lm.console import say, warn_once
from lm.errors import UserError, import_extra
from lm.keys import as_typed
from lm.launch.planning.plan import Plan, derive
from lm.launch.running.launchers import Policy
from lm.schema import Settings
from lm.storage.folder import masking
from lm.storage.runs import Masks, shared_scores
from lm.storage.sweep_record import Interval, Search
from lm.training.job import Job

TRIAL_SEED = 1_000_000
FEWEST_RATES = 3
MOST_RATES = 12
CHECKED_INTEGERS = 100
# The number of trials in a round is fixed, so that the search does not depend on how many jobs run at once.
FIRST_ROUND = 4
LATER_ROUNDS = 2

Point = tuple[float, ...]  # A point has a value for each key that is searched.
Trials = list[tuple[Point, float]]  # Each point comes with its score, which is infinite if the trial diverged.


def next_rates(start: float, trials: Trials) -> list[Point]:
    """Return the learning rates to try next, or none once the best has a worse one on each side.

    If every trial has diverged, the search moves to lower rates.
    """
    scores = {round(math.log2(rate / start)): score for (rate,), score in trials}
    powers = [0, -1, 1]
    if scores:
        best = min(scores, key=lambda power: (scores[power], power if scores[power] == math.inf else abs(power)))
        powers = [power for power in (best - 1, best + 1) if power not in scores and len(scores) < MOST_RATES]
    return [(float(f"{start * 2**power:.10g}"),) for power in powers]


def next_points(start: Point, intervals: dict[str, Interval], trials: Trials) -> list[Point]:
    """Return the next round of a Bayesian optimization with a Gaussian process. It depends only on the trials."""
    optuna = import_extra("optuna", "search")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    kinds = {int: optuna.distributions.IntDistribution, float: optuna.distributions.FloatDistribution}
    space = {key: kinds[type(each.low)](each.low, each.high, log=each.log) for key, each in intervals.items()}
    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=len(trials), n_startup_trials=FIRST_ROUND))
    worst = max((score for _, score in trials if score < math.inf), default=0)
    for point, score in trials:
        values = dict(zip(space, point, strict=True))
        told = round(min(score, worst), 4)  # The last digits depend on the number of threads.
        study.add_trial(optuna.trial.create_trial(params=values, distributions=space, value=told))

    points = [] if trials else [tuple(map(Interval.nearest, intervals.values(), start))]
    while len(points) < (LATER_ROUNDS if trials else FIRST_ROUND):
        values = study.ask(space).params
        points.append(tuple(interval.rounded(values[key]) for key, interval in intervals.items()))
    return points


def tune_arms(plan: Plan) -> Policy:
    """Run trials until every arm's search has ended, and put the best settings in the plan."""
    searches: list[tuple[Job, Trials]] = [(arm, []) for arm in plan.arms if plan.spec_of(arm).searched]
    for arm, _ in searches:
        _check_intervals(plan, arm)
    if not searches or plan.sweep.run.dry:
        return
    keys = dict.fromkeys(key for spec in plan.sweep.specs for key in spec.searched)
    say(f"Searching for the best {', '.join(keys)}. The trials are scored on a held-out part of the training text.")
    if (score := plan.sweep.question.score) not in (None, "val_bpb"):
        warn_once(f"The search minimizes bits per byte over all sources, so other settings may be better for {score}.")
    for rounds in itertools.zip_longest(*(_search(plan, *search) for search in searches), fillvalue=()):
        yield list(itertools.chain(*rounds))

    for arm, trials in searches:
        spec = plan.spec_of(arm)
        rows = [[*point, score if score < math.inf else None] for point, score in trials]
        search = Search(spec.arm, arm.config.optim.lr, rows, spec.intervals)
        whose = f" for {arm.origin.arm_label}" if spec.arm else ""
        if search.best_trial[-1] is None:
            raise UserError(
                f"All {len(rows)} trials{whose} diverged. Search other values of {' or '.join(search.space)}, or "
                "check the other settings."
            )
        best = " ".join(f"{key}={as_typed(value)}" for key, value in search.best.items())
        say(f"  {best}{whose} was the best of {len(rows)} trials.")
        if not plan.is_sweep:  # A sweep's report has these warnings.
            for warning in search.edge_warnings():
                warn_once(warning)
        plan.searches[spec.arm] = replace(search, rate=search.best.get("optim.lr", search.rate))
    plan.update()
    say()


def _check_intervals(plan: Plan, arm: Job) -> None:
    """Refuse an interval with an invalid value now, rather than when the search happens to draw that value."""
    spec = plan.spec_of(arm)
    for key, interval in spec.intervals.items():
        try:
            for value in interval.low, interval.high:
                plan.planner.job(spec.with_values({key: value}))
            if isinstance(interval.low, int):  # A key such as model.d_model does not take every whole number.
                for value in range(interval.low, int(interval.high))[:CHECKED_INTEGERS]:
                    spec.with_values({key: value})
        except UserError as error:
            raise UserError(
                f"The search could try {key}={value}, which would fail. Change its interval, or sweep it as in "
                f"{key}=A,B. The error would be: {error}"
            ) from error


def _search(plan: Plan, arm: Job, trials: Trials) -> Policy:
    """Run one arm's search, round by round, and add each point and its score to `trials`."""
    spec = plan.spec_of(arm)
    start = tuple(arm.settings[key] or 0 for key in spec.searched)
    used_seeds = {job.config.seed for job in plan.jobs}
    seed = next(seed for seed in itertools.count(TRIAL_SEED) if seed not in used_seeds)
    masked = frozenset().union(*(masking(job.settings) for job in plan.arms))  # The report leaves these out too.

    def trial_at(point: Point) -> Job:
        """A trial is as long as the real run would be. It has no logger, since it would only be clutter there."""
        values: Settings = dict(zip(spec.searched, point, strict=True))
        tuned = spec.with_values(values)
        real = arm if arm.config.train.minutes else plan.planner.job(tuned)
        overrides = values | {"seed": seed, "train.steps": real.steps, "wandb.mode": "disabled", "loggers": {}}
        trial = plan.planner.job(derive(replace(tuned, arm=spec.arm.at(values)), "trial", overrides))
        if spec.intervals and trial.flops != real.flops and real.config.train.minutes:
            raise UserError(
                "The searched keys change the cost of a step, and lm does not time each trial. "
                "Set train.flops in place of train.minutes."
            )
        return trial

    while spec.auto_rate or len(trials) < spec.n_trials:
        if spec.intervals:
            points = next_points(start, spec.intervals, trials)[: spec.n_trials - len(trials)]
        elif not (points := next_rates(start[0], trials)):
            return
        jobs = list(map(trial_at, points))
        yield jobs
        for point, job in zip(points, jobs, strict=True):
            trials.append((point, trial_score(job, masked, plan.sweep.question.metric)))


def trial_score(trial: Job, masked: Masks, metric: str = "final") -> float:
    """Return the trial's bits per byte without the `masked` tokens, or infinity if it diverged."""
    if trial.folder.status() == "finished":
        if scores := shared_scores(trial.folder.result(), masking(trial.settings), masked):
            return getattr(scores, metric)
        raise UserError(
            "The search cannot score its trials, because the arms mask all of the text that it holds out. "
            "Set the values yourself, or mask less with loss.ignore_roles and loss.ignore_symbols."
        )
    failure = trial.folder.failure()
    if failure and failure.diverged:
        return math.inf
    raise UserError(
        f"The trial {trial.label} failed. {failure.message if failure else ''} Repeat the command to try it again."
    )
