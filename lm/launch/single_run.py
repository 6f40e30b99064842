"""One run as the user sees it: what will be trained, the training, and what came of it."""

import shlex
import textwrap

from lm.config.sweep import Sweep
from lm.console import duration, say, warn
from lm.data.summary import UNKNOWN_PAST
from lm.errors import UserError
from lm.inference.language_model import load_with
from lm.inference.replies import short_form
from lm.launch.cost import time_arms
from lm.launch.describing import describe_cost, describe_job, describe_texts
from lm.launch.measures import measure_plan
from lm.launch.planning.plan import Plan
from lm.launch.running.launchers import read_launcher, run_isolated, run_policy
from lm.launch.running.processes import defer_torchmetrics
from lm.launch.running.progress import bits_per_byte, relay
from lm.launch.search import tune_arms
from lm.storage import metrics
from lm.storage.folder import masking
from lm.storage.records import Result
from lm.training.hardware import check_launch, current_ranks
from lm.training.job import Job, planned_corpus
from lm.training.process import release_memory


def run_one(sweep: Sweep, command: str, may_train_here: bool) -> Job:
    """The command line trains in its own process, which suits a debugger. A notebook or a script uses another."""
    config = sweep.specs[0].config
    ranks = current_ranks()
    check_launch(config.hardware)
    if sweep.specs[0].auto_rate and ranks.count > 1:
        raise UserError("optim.lr=auto starts its own runs, so it cannot work under torchrun or srun. Give a number.")
    if may_train_here:
        defer_torchmetrics()
    plan = Plan(sweep, command, is_sweep=False)
    here = may_train_here and not plan.has_unused_plugin  # Loading that plug-in may have changed this process.
    time_arms(plan, here)
    if config.train.minutes:
        release_memory()
    if ranks.leads:
        describe_texts(plan)
    run_policy(tune_arms(plan), plan, read_launcher([]))
    [job] = plan.jobs
    if ranks.leads:
        describe_job(job)
    if config.run.dry:
        describe_cost(plan, [job])
    elif (failure := job.folder.failure()) and failure.diverged:
        raise UserError(f"This run has diverged before, and would do so again. {failure.message}")
    elif job.folder.status() == "finished":
        say("This run has already finished. To train another, change a setting or run.name.")
    elif here and config.hardware.ranks == ranks.count:
        from lm.launch.running.in_process import train_here

        train_here(job)
    else:
        run_isolated(job, meanwhile=relay(job.folder.log) if ranks.leads else lambda: None)
    if ranks.leads and not config.run.dry:
        _show_score(job, job.folder.result(), plan.planner.corpus(job.config).summary.unknown_past)
        measure_plan(plan)
        for name, found in job.folder.stored_measures().items():
            say(f"{name}: {found.value:.4f}")
    return job


def _show_score(job: Job, result: Result, unknown_past: bool) -> None:
    scores = result.scores()
    speed = f"{result.tokens_per_second:,.0f} tokens/s"
    score = f"{bits_per_byte(scores.final, result.masked)} (loss {scores.loss:.4f})"
    doubt = f"; {UNKNOWN_PAST}" if unknown_past else ""
    say(f"\nValidation: {score}, after {duration(result.train_seconds)} of training at {speed}{doubt}")
    for name, bpb in result.val_bpb_by_source.items():
        say(f"  {name}: {bpb:.4f}")
    if result.masked:
        say(f"On all tokens, the masked ones included: {result.val_bpb:.4f}. lm judges the run by the first score.")
    if result.stopped_early:
        say(f"A callback stopped it at step {result.steps:,} of {job.steps:,}.")
    if result.best_step not in (None, 0, result.steps):
        say(f"The model that lm keeps is from step {result.best_step:,}, which scored best: {scores.best:.4f}.")
    if sentence := result.against_counts("this model", scores.best):
        say(sentence)
    rows = job.folder.metrics() if job.config.train.init_from else []
    start = next((metrics.score(row) for row in rows if row[metrics.STEP] == 0 and metrics.VAL_BPB in row), None)
    if start is not None:
        say(f"Before fine-tuning: {start:.4f}")
    if result.best_step == 0:
        warn(
            "Fine-tuning made the model worse, so the model that lm keeps has the starting weights. "
            "Lower optim.lr, or raise train.batch_size."
        )
    elif start is not None and scores.best > start:
        warn("The model scored better before fine-tuning. Keep using the original, or train for longer.")
    elif scores.overfits and result.tokens <= job.tokens_per_pass and not job.config.data.weights:
        warn("The score got worse during training, although no text was repeated. Lower the learning rate, optim.lr.")
    elif scores.overfits and masking(job.settings) and not result.masked:
        warn("The score got worse during training. That says little here, because it includes the masked tokens.")
    elif scores.overfits:
        warn("The model overfits. For a better one, train for fewer steps, raise model.dropout or add text.")


def show_sample_and_next_steps(job: Job) -> None:
    if job.config.run.dry or not current_ranks().leads:
        return
    release_memory()
    model = load_with(job.folder.path, "cpu", job.own_code.ideas)
    if not (sample := model.roles and short_form(model, planned_corpus(job), job.flops_per_token)):
        text = model.generate(max_new_tokens=100, min_new_tokens=60, seed=0)
        printable = "".join(character for character in text if character.isprintable() or character in "\n\t\u3000")
        sample = textwrap.indent(printable.strip(), "  ")
    say(f"\nSample:\n{sample}\n")
    run = shlex.quote(str(job.folder.path))
    needed = dict.fromkeys(choice.definition.plugin for choice in job.own_code.ideas.chosen.values())
    named = run + "".join(f" --plugin {shlex.quote(plugin)}" for plugin in needed if plugin)
    if model.roles:
        say(f"Next:\n  lm generate {named} --chat\n  lm serve {named}\n  lm eval {named} --replies")
        say(f"  lm eval {named} --memorization    # before you share it, check whether it leaks its training text")
    else:
        say(f'Next:\n  lm generate {named} --prompt "Your text"\n  lm eval {named} --data FILE')
    if job.config.wandb.mode == "offline":
        say(f"  wandb sync {run}/wandb/offline-run-*    # to upload its logs to Weights & Biases")
    say("  python -m lm.train -m model=tiny model.ple=false,true seed=0,1,2    # to see how a change is tested")
