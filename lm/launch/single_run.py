"""One run as the user sees it: what will be trained, the training, and what came of it."""

import shlex
import textwrap
from collections.abc import Iterator

from lm.config.sweep import Sweep
from lm.console import duration, say, warn
from lm.data.corpus import Corpus
from lm.data.masks import trained_in_validation
from lm.errors import UserError
from lm.inference.language_model import LanguageModel, load_with
from lm.launch.measuring.estimates import estimate
from lm.launch.measuring.rates import choose_rates
from lm.launch.measuring.step_times import time_arms
from lm.launch.planning.plan import Plan
from lm.launch.running.jobs import job_runner
from lm.launch.running.launchers import read_launcher, run_isolated
from lm.launch.running.progress import Relay, bits_per_byte
from lm.runs import metrics
from lm.runs.folder import Result, masking
from lm.training.job import Job, planned_corpus, training_batches
from lm.training.machine.ranks import check_launch, current_ranks

MANY_PASSES = 10
SAMPLED_STEPS, MANY_BLANK = 200, 0.05


def train(sweep: Sweep, command: str, may_train_here: bool) -> Job:
    """A command's own process may train, which suits a debugger. A notebook's or a script's is left as it is."""
    config, ranks = sweep.specs[0].config, current_ranks()
    check_launch(config.hardware)
    if sweep.specs[0].auto_rate and (ranks.count > 1 or config.run.resume or config.run.extend):
        raise UserError(
            "optim.lr=auto starts runs of its own, so not under torchrun, srun, run.resume or run.extend. Set a rate."
        )
    plan = Plan(sweep, command, is_sweep=False)
    time_arms(plan)
    if ranks.leads:
        describe_texts(plan)
    if not config.run.dry:
        choose_rates(plan, job_runner(sweep, read_launcher([])))
    [job] = plan.jobs
    if ranks.leads:
        _describe_job(job)
    if config.run.dry:
        say(f"Dry run: training would take {estimate(plan, [job])}.")
    elif (failure := job.folder.failure()) and failure.diverged:
        raise UserError(f"This run was tried before. {failure.message}")
    elif job.folder.status() == "finished":
        say("This run has already finished. Change a setting or run.name to train another.")
    elif may_train_here and config.hardware.ranks == ranks.count and not plan.unused_plugins:
        from lm.launch.running.in_process import train_here

        train_here(job)
    else:
        run_isolated(job, meanwhile=Relay(job.folder.log) if ranks.leads else lambda: None)
    if ranks.leads and not config.run.dry:
        _show_score(job, job.folder.result())
    return job


def describe_texts(plan: Plan) -> None:
    for fingerprint in dict.fromkeys(job.data_fingerprint for job in plan.jobs):
        jobs = [job for job in plan.jobs if job.data_fingerprint == fingerprint]
        _describe_corpus(plan.planner.corpus(jobs[0].config), jobs)
    for fit in plan.fits:
        say(fit)
    for job in plan.arms:
        for warning in _mask_warnings(job, plan.planner.corpus(job.config)):
            plan.remarks.warn(warning)


def _mask_warnings(job: Job, corpus: Corpus) -> Iterator[str]:
    config, loss = job.config, job.config.loss
    if not _masks(job) and not len(corpus.train_marked):
        return
    batches, steps = training_batches(config, corpus), min(job.steps, SAMPLED_STEPS)
    if (blank := sum(map(batches.is_blank, range(steps))) / steps) >= MANY_BLANK:
        masked = f"{' and '.join(loss.ignore_roles)} turns" if loss.ignore_roles else "tokens"
        yield (
            f"About {blank:.0%} of the steps have no token to train on: the masked {masked}, such as long questions, "
            f"fill the context of {config.model.context} tokens. Those steps log no loss. Raise model.context so that "
            "a question and its answer fit together, or shorten the questions."
        )
    if _masks(job) and not trained_in_validation(corpus, loss.ignore_symbols, loss.ignore_roles):
        yield (
            "All of the validation text is masked, so the score is on tokens that are not trained. "
            "Raise data.val_fraction, or give a data.val_path that has answers."
        )


def _describe_corpus(corpus: Corpus, jobs: list[Job]) -> None:
    for line in corpus.describe():
        say(line)
    passes = sorted(job.passes for job in jobs)
    say(f"Passes over the training text: {' to '.join(dict.fromkeys(f'{n:,.2f}' for n in (passes[0], passes[-1])))}")
    for warning in corpus.warnings:
        warn(warning)
    if passes[-1] > MANY_PASSES:
        warn(f"In {passes[-1]:,.0f} passes a model may learn the text by heart. Add text, or set train.epochs lower.")


def _describe_job(job: Job) -> None:
    config, hardware = job.config, job.hardware
    ideas = f", with {', '.join(config.ideas)}" * bool(config.ideas)
    say(f"Model: {job.model_facts.parameters:,} parameters, {config.model.arch}, {config.model.n_layers} layers{ideas}")
    batch = f"{config.train.batch_size} x {config.model.context} tokens"
    say(f"Training: {job.steps:,} steps of {batch} with {config.optim.name}, seed {config.seed}")
    devices = f"{config.hardware.ranks} x " if config.hardware.ranks > 1 else ""
    compiled = ", compiled (the first step takes a while)" if job.compile else ""
    say(f"Hardware: {devices}{hardware.device} ({hardware.name}), {hardware.precision}{compiled}")
    say(f"Run: {job.folder.path}\n")


def _show_score(job: Job, result: Result) -> None:
    scores, speed = result.scores(), f"{result.tokens_per_second:,.0f} tokens/s"
    score = f"{bits_per_byte(scores.final, result.masked)} (loss {scores.loss:.4f})"
    say(f"\nValidation: {score}, after {duration(result.train_seconds)} of training at {speed}")
    if result.masked:
        say(f"On all tokens, the masked ones included: {result.val_bpb:.4f}. lm judges the run by the first score.")
    if result.stopped_early:
        say(f"A callback stopped it at step {result.steps:,} of {job.steps:,}.")
    if result.best_step not in (None, result.steps):
        say(f"The model that lm keeps is from step {result.best_step:,}, which scored best: {scores.best:.4f}.")
    start = _starting_score(job)
    if start is not None:
        say(f"Before fine-tuning: {start:.4f}")
    if start is not None and start < scores.best:
        warn("Fine-tuning made the model worse: no validation beat step 0. Lower optim.lr, or add text.")
    elif scores.overfits and result.tokens <= job.tokens_per_pass:  # it has seen no text twice
        warn("The score got worse in training. Lower the learning rate.")
    elif scores.overfits and _masks(job) and not result.masked:
        warn("The score got worse in training, but it counts the masked tokens too, so that says little.")
    elif scores.overfits:
        warn("The model overfits. For a better one, train for fewer steps, raise model.dropout or add text.")


def _masks(job: Job) -> bool:
    return bool(masking(job.settings))


def _starting_score(job: Job) -> float | None:
    rows = job.folder.metrics() if job.config.train.init_from else []
    return next((metrics.score(row) for row in rows if row[metrics.STEP] == 0 and metrics.VAL_BPB in row), None)


def show_sample_and_next_steps(job: Job) -> None:
    model = load_with(job.folder.path, "cpu", job.own_code.ideas)
    answer = _sample_answer(job, model)
    sample = answer or model.generate(max_new_tokens=100, min_new_tokens=60, seed=0)
    printable = "".join(character for character in sample if character.isprintable() or character in "\n\t\u3000")
    say(f"\nSample:\n{textwrap.indent(printable.strip(), '  ')}\n")
    run = shlex.quote(str(job.folder.path))
    needed = dict.fromkeys(choice.definition.plugin for choice in job.own_code.ideas.chosen.values())
    named = run + "".join(f" --plugin {shlex.quote(plugin)}" for plugin in needed if plugin)
    asking = "--chat" if answer else '--prompt "Your text"'
    say(f"Next:\n  lm generate {named} {asking}\n  lm eval {named} --data FILE")
    if job.config.wandb.mode == "offline":
        say(f"  wandb sync {run}/wandb/offline-run-*")
    say("  python -m lm.train -m model=tiny model.ple=false,true seed=0,1,2")


def _sample_answer(job: Job, model: LanguageModel) -> str | None:
    """To the first held-out question. A model that was never taught the questions cannot begin a chat."""
    if not (roles := job.config.loss.ignore_roles):
        return None
    corpus, question = planned_corpus(job), b""
    trained = trained_in_validation(corpus, [], roles)
    for position, (token, is_trained) in enumerate(zip(corpus.val, trained.flags, strict=True)) if trained else ():
        text = model.tokenizer.token_bytes(int(token))
        if is_trained and text and question:
            reply = model.generate(corpus.val[:position].tolist(), max_new_tokens=100, seed=0)
            return f"> {question.decode(errors='replace').strip()[-200:]}\n{model.tokenizer.decode(reply)}"
        question += text * (not is_trained)
    return None
