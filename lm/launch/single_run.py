"""One run as the user sees it: what will be trained, the training, and what came of it."""

import shlex
import textwrap
from collections.abc import Iterable

import lm
from lm.config.schema import Config
from lm.console import duration, say, warn
from lm.data.corpus import Corpus
from lm.errors import UserError
from lm.launch.processes import fork_server, run_isolated
from lm.runs.folder import Result
from lm.training.hardware import resolve_hardware
from lm.training.job import Job, Origin, load_corpus, plan_job
from lm.training.ranks import check_launch, current_ranks

MANY_PASSES = 10


def train(config: Config, origin: Origin) -> None:
    hardware = resolve_hardware(config.hardware)
    check_launch(config.hardware)
    corpus, ranks = load_corpus(config), current_ranks()
    job = plan_job(config, hardware, corpus, origin)
    if ranks.leads:
        describe_corpus(corpus, [job])
        _describe_job(job)
    if config.run.dry:
        from lm.launch.estimates import estimate_seconds

        say(f"Dry run: training would take about {duration(estimate_seconds(job, corpus))}.")
        return
    if (failure := job.folder.failure()) and failure.diverged:
        raise UserError(f"This run was tried before. {failure.message}")
    if job.folder.status() == "finished":
        say("This run has already finished. Change a setting or run.name to train another.")
    elif config.hardware.ranks > ranks.count:
        with fork_server():
            run_isolated(job)
    else:
        from lm.training.fit import fit

        fit(job)
    if ranks.leads:
        _show_outcome(job, job.folder.result())


def describe_corpus(corpus: Corpus, jobs: Iterable[Job]) -> None:
    for line in corpus.describe():
        say(line)
    passes = sorted(job.tokens / job.tokens_per_pass for job in jobs)
    say(f"Passes over the training text: {' to '.join(dict.fromkeys(f'{n:,.2f}' for n in (passes[0], passes[-1])))}")
    for warning in corpus.warnings:
        warn(warning)
    if passes[-1] > MANY_PASSES:
        warn(f"In {passes[-1]:,.0f} passes a model may learn the text by heart. Add text, or set train.epochs lower.")


def _describe_job(job: Job) -> None:
    config, hardware = job.config, job.hardware
    say(f"Model: {job.parameters:,} parameters, {config.model.arch}, {config.model.n_layers} layers")
    batch = f"{config.train.batch_size} x {config.model.context} tokens"
    say(f"Training: {job.steps:,} steps of {batch} with {config.optim.name}, seed {config.seed}")
    devices = f"{config.hardware.ranks} x " if config.hardware.ranks > 1 else ""
    compiled = ", compiled (the first step takes a while)" if job.compile else ""
    say(f"Hardware: {devices}{hardware.device} ({hardware.name}), {hardware.precision}{compiled}")
    say(f"Run: {job.folder.path}\n")


def _show_outcome(job: Job, result: Result) -> None:
    speed = f"{duration(result.train_seconds)} of training at {result.tokens_per_second:,.0f} tokens/s"
    say(f"\nValidation: {result.val_bpb:.4f} bits per byte (loss {result.val_loss:.4f}), after {speed}")
    if result.overfits:
        warn(
            f"The model overfits: earlier it scored {result.best_val_bpb:.4f}. Train for fewer steps, raise "
            f"model.dropout or add text, or use those earlier weights: {job.folder.checkpoint('best')}"
        )
    sample = lm.load(job.folder.path).generate(max_new_tokens=100, min_new_tokens=60, seed=0)
    printable = "".join(character for character in sample if character.isprintable() or character in "\n\t\u3000")
    say(f"\nSample:\n{textwrap.indent(printable.strip(), '  ')}\n")
    run = shlex.quote(str(job.folder.path))
    say(f'Next:\n  lm generate {run} --prompt "Your text"\n  lm eval {run} --data FILE')
    if job.config.wandb.mode == "offline":
        say(f"  wandb sync {run}/wandb/offline-run-*")
    say("  python -m lm.train -m model=tiny model.ple=false,true seed=0,1,2")
