"""What a dry run says beforehand: the cost, and how small a difference the sweep could show."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lm.console import one_line, say
from lm.launch.measuring.timing import estimate
from lm.launch.planning.plan import Plan
from lm.reporting import analyse
from lm.reporting.pages.wording import compact
from lm.reporting.statistics.noise import expected_resolution
from lm.storage.folder import DAMAGE, RunFolder
from lm.storage.sweep_record import SEED_LOOKS, read_sweep_record
from lm.training.job import Job


def describe_cost(plan: Plan, waiting: list[Job]) -> None:
    flops = compact(sum(job.flops_per_token * job.tokens for job in waiting))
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
    for folder in _sweeps_on_the_same_text(plan):
        with suppress(*DAMAGE):
            earlier = [effect.estimate for effect in analyse(folder, planned_only=True).effects]
            looks = len(SEED_LOOKS) if question.auto_seeds else 1
            if least := expected_resolution(earlier, seeds, questions, looks):
                say(
                    f"With {seeds} seeds it would probably show a difference of {least:.2g} bits per byte or more, "
                    f"if its luck is like that of {one_line(str(folder))}."
                )
                return
    say("How small a difference it would show is not known until a sweep has run on this text.")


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
