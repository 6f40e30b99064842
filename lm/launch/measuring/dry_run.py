"""What a dry run says beforehand: the cost, and how small a difference the sweep could show."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from lm.console import one_line, say
from lm.launch.measuring.pilot import estimates_in, run_pilot
from lm.launch.measuring.timing import estimate
from lm.launch.planning.plan import Plan
from lm.reporting.pages.wording import compact
from lm.reporting.statistics.noise import expected_resolution
from lm.reporting.statistics.t_test import Estimate
from lm.storage.folder import DAMAGE, RunFolder
from lm.storage.sweep_record import SEED_LOOKS, read_sweep_record
from lm.training.job import Job, earlier_model


def describe_cost(plan: Plan, waiting: list[Job]) -> None:
    flops = compact(sum(job.flops for job in waiting))
    subject = "one after another, the jobs" if plan.is_sweep else "training"
    if plan.planner.elsewhere:
        say(f"Dry run: {subject} would take {flops} FLOPs. For the time, repeat this where it will run.")
    else:
        say(f"Dry run: {subject} would take {estimate(plan, waiting)}, and {flops} FLOPs.")


def describe_resolution(plan: Plan) -> None:
    question = plan.sweep.question
    axes = {axis: levels for axis, levels in plan.sweep.axes.items() if axis not in plan.sweep.tuned}
    if not (questions := sum(len(levels) - 1 for levels in axes.values())):
        return
    if question.by in axes:
        questions += (questions - len(axes[question.by]) + 1) * len(axes[question.by])
    seeds = SEED_LOOKS[-1] if question.auto_seeds else len({job.config.seed for job in plan.jobs})
    if seeds == 1:
        say("One seed never gives a verdict. Add seed=0,1,2.")
        return
    looks = len(SEED_LOOKS) if question.auto_seeds else 1
    for source, estimates in _sources_of_luck(plan):
        with suppress(*DAMAGE):
            if least := expected_resolution(estimates(), seeds, questions, looks):
                say(
                    f"With {seeds} seeds it would probably show a difference of {least:.2g} bits per byte or more, "
                    f"if its luck is like that of {source}."
                )
                return
    say("How small a difference it would show is not known until a sweep has run on this text.")


def _sources_of_luck(plan: Plan) -> Iterator[tuple[str, Callable[[], list[Estimate]]]]:
    for folder in _sweeps_on_the_same_text(plan):
        yield one_line(str(folder)), functools.partial(estimates_in, folder)
    if not any(earlier_model(job.config) for job in plan.arms):  # which cannot be made smaller
        say("To learn how large the luck is on this text, lm runs a short pilot with a small model.")
        yield "the pilot", functools.partial(run_pilot, plan)


def _sweeps_on_the_same_text(plan: Plan) -> list[Path]:
    """Those whose runs were nearest in length come first."""
    job = plan.jobs[0]
    text = plan.planner.corpus(job.config).val_fingerprint
    lengths = dict(_tokens_per_run(Path(plan.sweep.run.root), text))
    return sorted(lengths, key=lambda folder: abs(math.log(lengths[folder] / job.tokens)))


def _tokens_per_run(root: Path, text: str) -> Iterator[tuple[Path, int]]:
    for file in sorted(root.glob("*/sweep.json")):
        with suppress(*DAMAGE):
            record = read_sweep_record(file.parent)
            runs = (RunFolder(file.parent / job.folder) for job in (record.jobs if record else []) if job.folder)
            run = next((run for run in runs if run.has_result()), None)
            if run and run.manifest().val_fingerprint == text:
                yield file.parent, run.result().tokens
