"""What the user is told before training: the text, the job or the plan, and in a dry run its cost."""

import math
from collections import Counter
from contextlib import suppress
from pathlib import Path

from lm.console import duration, note_once, one_line, say, warn, warn_once
from lm.data.config import source_names
from lm.data.corpus import Corpus
from lm.data.masks import trained_in_validation
from lm.launch.cost import estimate_cost
from lm.launch.planning.plan import Plan
from lm.launch.running.launchers import find_elsewhere
from lm.launch.search import FEWEST_RATES, MOST_RATES
from lm.reporting import analyse
from lm.reporting.forecast import passes_over
from lm.reporting.pages.document import compact, counted
from lm.reporting.pages.tables import span
from lm.reporting.statistics.t_test import expected_detectable_effect
from lm.storage.folder import DAMAGE, RunFolder, masking, run_folders
from lm.storage.sweep_record import INTERIM_SEEDS, ScalesRecord, Size
from lm.training.job import Job, Origin, training_batches

MANY_PASSES = 10
SAMPLED_STEPS = 200
MANY_BLANK = 0.05
TWO_DECIMALS = "{:,.2f}".format


def describe_texts(plan: Plan) -> None:
    for fingerprint in dict.fromkeys(job.data_fingerprint for job in plan.arms):
        jobs = [job for job in plan.jobs if job.data_fingerprint == fingerprint]
        corpus = plan.planner.corpus(jobs[0].config)
        for line in corpus.describe():
            say(line)
        if any(job.model_facts.mixes for job in jobs):
            aside = plan.planner.with_text_aside(corpus).aside
            none = "nothing, because too little of the text is new to the model. The weights stay as they are."
            say(
                "Held out from training, to fit the weights of the mixture: "
                f"{f'{len(aside.val):,} tokens' if aside else none}"
            )
        say(f"Passes over the training text: {span([job.passes for job in jobs], TWO_DECIMALS)}")
        if len(corpus.train_sizes) > 1:
            names = source_names(jobs[0].config.data.path)
            for name, *passes in zip(names, *(corpus.passes(job.tokens) for job in jobs), strict=True):
                say(f"  {name}: {span(passes, TWO_DECIMALS)} passes")
        if corpus.shares:
            note_once(
                "data.weights sets only each source's share of the batches. train.epochs, model=auto, by_passes rules "
                "and the n-gram counts take each source once, unless its weight is 0."
            )
        for warning in corpus.warnings:
            warn_once(warning)
    unplanned = [job for job in plan.jobs if job.config.data.weights or not plan.spec_of(job).recipe]
    most = max((max(plan.planner.corpus(job.config).passes(job.tokens)) for job in unplanned), default=0)
    if most > MANY_PASSES:
        warn(f"With {most:,.0f} passes over the text, the model may overfit. Add text, or set a lower train.epochs.")
    for fit in plan.fits:
        say(fit)
    for job in plan.arms:
        _warn_of_masks(job, plan.planner.corpus(job.config))


def _warn_of_masks(job: Job, corpus: Corpus) -> None:
    loss = job.config.loss
    if not masking(job.settings) and not len(corpus.train_marked):
        return
    batches = training_batches(job.config, corpus)
    steps = min(job.steps, SAMPLED_STEPS)
    if (blank := sum(map(batches.is_blank, range(steps))) / steps) >= MANY_BLANK:
        masked = f"{' and '.join(loss.ignore_roles)} turns" if loss.ignore_roles else "tokens"
        warn_once(
            f"About {blank:.0%} of the steps have no token to train on: the masked {masked}, such as long questions, "
            f"fill the context of {job.config.model.context} tokens. Those steps log no loss. Raise model.context so "
            "that a question and its answer fit together, or shorten the questions."
        )
    if masking(job.settings) and not trained_in_validation(corpus, loss.ignore_symbols, loss.ignore_roles):
        warn_once(
            "All of the validation text is masked, so the score is on tokens that the model is not trained to predict. "
            "Raise data.val_fraction, or give a data.val_path that has answers."
        )


def describe_job(job: Job) -> None:
    config = job.config
    hardware = job.hardware
    members = f"an ensemble of {config.model.members}, " if config.model.members > 1 else ""
    ideas = f", with {', '.join(config.ideas)}" if config.ideas else ""
    shape = f"{members}{config.model.arch}, {counted(config.model.n_layers, 'layer')}"
    say(f"Model: {job.model_facts.parameters:,} parameters, {shape}{ideas}")
    batch = f"{config.train.batch_size} x {config.model.context} tokens"
    say(f"Training: {job.steps:,} steps of {batch} with {config.optim.name}, seed {config.seed}")
    devices = f"{config.hardware.ranks} x " if config.hardware.ranks > 1 else ""
    compiled = ", compiled (the first step takes a while)" if job.compile else ""
    say(f"Hardware: {devices}{hardware.device} ({hardware.name or 'another machine'}), {hardware.precision}{compiled}")
    say(f"Run: {job.folder.path}\n")


def describe_plan(plan: Plan, at_once: int) -> None:
    elsewhere = find_elsewhere(plan, plan.jobs)
    wording = {"unfinished": "to run", "failed": "to try again"}
    counts = Counter(
        "finished under another run.name"
        if job.id in elsewhere
        else wording.get(status := job.folder.status(), f"already {status}")
        for job in plan.jobs
    )
    to_start = " to start with" if plan.sweep.question.auto_seeds else ""
    beside = f", {at_once} at a time" if at_once > 1 else ""
    states = ", ".join(f"{count} {word}" for word, count in counts.items())
    say(f"\nSweep: {len(plan.jobs)} jobs{to_start} in {plan.sweep.folder} ({states}){beside}")
    arms: dict[str, list[Job]] = {}
    for job in plan.jobs:
        arms.setdefault(job.origin.arm_label or "one arm", []).append(job)
    for label, jobs in arms.items():
        size = f"{jobs[0].model_facts.parameters:,} parameters"
        seeds = ",".join(str(job.config.seed) for job in jobs)
        say(f"  {label:<{max(map(len, arms))}}  {size}, {jobs[0].steps:,} steps, seeds {seeds}")
    for planned in plan.planned:
        if planned.skipped:
            say(f"  Skipped {Origin(arm=planned.levels).arm_label} seed={planned.seed}: {planned.skipped}")
    say()


def describe_proxies(record: ScalesRecord, folder: Path) -> None:
    def described(size: Size) -> str:
        shape = f"{counted(size.layers, 'layer')} of width {size.width}"
        return f"{compact(size.parameters)} parameters ({shape}), {passes_over(size)}, in {size.steps:,} steps"

    say(f"The real runs: {described(record.real)}. That sweep takes {compact(record.real.flops)} FLOPs.")
    say(f"In its place, lm trains proxy runs of {len(record.copies)} sizes on {len(record.seeds)} seeds, in {folder}:")
    for proxy in record.copies:
        say(f"  {described(proxy.size)}")
    say(f"The proxies take {compact(sum(proxy.size.flops for proxy in record.copies))} FLOPs.")


def describe_cost(plan: Plan, waiting: list[Job]) -> None:
    flops = compact(
        sum(job.flops for job in waiting) + sum(job.flops * plan.spec_of(job).n_trials for job in plan.arms)
    )
    subject = "running the jobs one after another" if plan.is_sweep else "training"
    if plan.planner.elsewhere:
        say(f"Dry run: {subject} would take {flops} FLOPs. For the time, repeat this on that machine.")
        return
    cost = estimate_cost(plan, waiting)
    shortest = cost.seconds(cost.seeds, FEWEST_RATES)
    longest = cost.seconds(INTERIM_SEEDS[-1] if plan.sweep.question.auto_seeds else cost.seeds, MOST_RATES)
    up_to = f" at the shortest and {duration(longest)} at the longest" if longest > shortest else ""
    say(f"Dry run: {subject} would take about {duration(shortest)}{up_to}, and {flops} FLOPs.")


def describe_resolution(plan: Plan) -> None:
    """Print the minimum detectable effect, estimated from the seed variance of an earlier sweep on the same text."""
    question = plan.sweep.question
    axes = {axis: levels for axis, levels in plan.sweep.axes.items() if axis not in plan.sweep.tuned}
    if not (questions := sum(len(levels) - 1 for levels in axes.values())):
        return
    if question.by in axes:
        questions += (questions - len(axes[question.by]) + 1) * len(axes[question.by])
    seeds = INTERIM_SEEDS[-1] if question.auto_seeds else len({job.config.seed for job in plan.jobs})
    if seeds == 1:
        say("A verdict needs more than one seed. Add seed=0,1,2.")
        return
    analyses = len(INTERIM_SEEDS) if question.auto_seeds else 1
    job = plan.jobs[0]
    text = plan.planner.corpus(job.config).val_fingerprint
    distances = {}  # The sweep whose runs were nearest in length is the best guide.
    for file in sorted(Path(plan.sweep.run.root).glob("*/sweep.json")):
        with suppress(*DAMAGE):
            run = next(filter(RunFolder.has_result, map(RunFolder, run_folders(file.parent))), None)
            if run and run.manifest().val_fingerprint == text:
                distances[file.parent] = abs(math.log(run.result().tokens / job.tokens))
    for folder in sorted(distances, key=distances.__getitem__):
        with suppress(*DAMAGE):
            estimates = [effect.estimate for effect in analyse(folder, planned_only=True).effects]
            if least := expected_detectable_effect(estimates, seeds, questions, analyses):
                say(
                    f"With {seeds} seeds, this sweep would probably detect a difference of {least:.2g} bits per byte "
                    f"or more, if its seeds vary as much as those of {one_line(str(folder))}."
                )
                return
    say("The smallest difference that this sweep could detect is not known until a sweep has run on this text.")
