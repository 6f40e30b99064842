"""Carrying out a job in this process, from wherever it stands to its best weights and its result."""

import math
import shutil
import statistics
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lm.console import warn
from lm.data.config import source_names
from lm.data.count_model import MOST_TOKENS, count_losses
from lm.errors import Interrupted, UserError
from lm.files import atomic, file_digest
from lm.ideas.examine import require_no_leak
from lm.inference.generation import Generation, Sampling
from lm.inference.replies import short_form
from lm.model.init import non_embedding_parameter_count, parameter_count
from lm.model.lora import merge_adapters
from lm.model.transformer import Transformer
from lm.storage import metrics
from lm.storage.checkpoint import TrainingState, load_checkpoint
from lm.storage.folder import RunFolder
from lm.storage.identity import code_hash
from lm.storage.model_folder import describe_model, find_model, save_model
from lm.storage.records import Result, TextBlocks, TextPart
from lm.training.callbacks import Attachments
from lm.training.hardware import Ranks
from lm.training.job import Job, planned_corpus, provenance, record_start, whole_corpus
from lm.training.module import TrainingModule, explaining_failures, run_steps
from lm.training.recorder import Recorder, Validated, Validation, Watcher
from lm.training.starting_model import inherits_ideas, read_training_text, starting_model
from lm.training.wandb_mirror import forgiven, wandb_run_of

TIMED_TOKENS = 100


code_hash()  # It is cached now, since a sweep's jobs run the source as it was loaded, whatever is edited later.


def fit(job: Job, ranks: Ranks, watcher: Watcher) -> None:
    """Train the job, and leave result.json or failure.json in its folder."""
    with job.folder.locked() if ranks.leads else nullcontext():
        try:
            if job.folder.status() != "finished":
                with explaining_failures(job):
                    _train(job, ranks, watcher)
        except Exception as error:
            if ranks.leads:
                job.folder.note_failure(error)
            raise


def _train(job: Job, ranks: Ranks, watcher: Watcher) -> None:
    config = job.config
    folder = job.folder
    corpus = planned_corpus(job)
    edited = "was edited after this job was planned"
    if corpus.fingerprint != job.data_fingerprint or code_hash() != job.code_hash:
        raise Interrupted(f"The text or lm's source {edited}. Repeat the command.")
    for path, content in job.own_code.files.items():
        if not path.is_file() or file_digest(path) != content:
            raise Interrupted(f"A file that your code reads {edited}: {path}. Repeat the command.")

    last = folder.checkpoint("last")
    resumes = last.exists()
    extended = RunFolder(Path(config.run.extend)) if config.run.extend and not resumes else None
    checkpoint = (extended or folder).checkpoint("last")
    goes_on = checkpoint.exists()
    adapted = {}
    if config.train.lora and (init_from := config.train.init_from):
        if goes_on:
            find_model(checkpoint).adapted_model(init_from)
        adapted["start_sha256"] = file_digest(find_model(init_from).weights)
    model = starting_model(job, corpus.tokenizer, warm=not goes_on)
    if not (goes_on or inherits_ideas(config)):  # Otherwise the ideas have read a text already.
        read_training_text(model.readers(), config, corpus)
    module = TrainingModule(model, job)
    state, saved = _restore(module, checkpoint, restart=bool(extended)) if goes_on else (TrainingState(), {})
    has_steps_left = bool(state.unscored_row) or (state.step < job.steps and not state.stopped_early)
    if ranks.leads:
        if has_steps_left or not folder.exists():
            record_start(job, corpus, state.step)
        folder.clear_failure()
        if not resumes:
            with atomic(last.parent) as draft:
                describe_model(draft, model, corpus.tokenizer, provenance(job, corpus), job.own_code.ideas, **adapted)
        if extended:
            for source in filter(Path.exists, [extended.path / "metrics.jsonl", extended.checkpoint("best")]):
                with atomic(folder.path / source.relative_to(extended.path)) as draft:
                    shutil.copyfile(source, draft)
        folder.rewind_metrics(state.step + 1 if state.step and not state.unscored_row else state.step)
        if max((row[metrics.STEP] for row in folder.metrics()), default=0) < state.logged_step:
            warn(
                f"{folder.path / 'metrics.jsonl'} has lost rows up to step {state.logged_step}, "
                "so the curves have a gap."
            )
        if (result_file := folder.path / "result.json").is_file():
            lost = folder.model if folder.has_result() else result_file
            warn(f"{lost} is damaged or missing. It is made again from {last}.")

    # The result is written inside this block, since W&B may wait at its end for a network that has gone.
    with wandb_run_of(job) if ranks.leads and has_steps_left else nullcontext() as wandb_run:
        validation = Validation(job, corpus)
        if has_steps_left:
            attachments = Attachments(job, saved.get("attachments"))
            recorder = Recorder(module, validation, state, ranks, wandb_run, watcher, attachments)
            run_steps(module, recorder.batches, recorder, ranks, attachments, saved.get("scaler"))
        module.average.swap()
        if ranks.leads:
            result = finish(job, model, validation, state, has_trained=has_steps_left)
            if wandb_run:
                with forgiven():
                    wandb_run.summary.update({key: n for key, n in vars(result).items() if isinstance(n, int | float)})
                    if config.wandb.samples and (
                        sample := short_form(validation.loaded(model), corpus, job.flops_per_token)
                    ):
                        wandb_run.log({metrics.STEP: state.step, "sample": sample})
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _restore(module: TrainingModule, path: Path, restart: bool) -> tuple[TrainingState, dict[str, Any]]:
    """Load a last checkpoint. Return the training state, and the rest of the checkpoint."""
    saved = load_checkpoint(path)
    try:
        state = TrainingState(**saved["tally"])
        module.model.load_state_dict(saved.pop("model"))
        module.optimizer_state = saved.pop("optimizer")
        module.average.aside = saved.pop("unaveraged", {})
        module.average.swap()
    except (KeyError, RuntimeError) as error:
        raise UserError(
            f"{path} is not this run's last checkpoint. Restore the right file, or delete this one to start over."
        ) from error
    if restart:
        state = replace(state, restarted_at=state.step, stopped_early=False)
    module.steps_done = state.step
    module.restarted_at = state.restarted_at
    return state, saved


def finish(job: Job, model: Transformer, validation: Validation, state: TrainingState, has_trained: bool) -> Result:
    """Save the best weights and the result. `model` comes with the last weights.

    An earlier result stays as it is, unless the run has trained since.
    """
    folder = job.folder
    corpus = validation.corpus
    require_no_leak(model.cpu(), job.own_code.ideas)
    row = (folder.metrics() or [{}])[-1]
    if metrics.VAL_BPB in row and row[metrics.STEP] == state.step and state.block_nats:
        last = Validated(row, state.part_nats, state.block_nats)
    else:  # The row is lost, or an earlier lm wrote it.
        last = validation.of(model, Ranks())

    step = state.step
    kept = last
    if validation.best_score(state) < metrics.score(last.scores):
        path = folder.checkpoint("best")
        try:
            saved = load_checkpoint(path)
        except (OSError, UserError):
            warn(f"{path} is damaged or missing, so the run's model has the last weights and not the best.")
        else:
            model.load_state_dict(saved["model"])
            step = saved["tally"]["step"]
            kept = validation.of(model, Ranks())
    merge_adapters(model)
    result = _result(job, model, validation, state, last.scores)
    outcome = {"steps": step, "tokens": step * job.config.tokens_per_step, "val_bpb": kept.scores[metrics.VAL_BPB]}
    save_model(folder.model, model, corpus.tokenizer, provenance(job, corpus) | outcome, job.own_code.ideas)

    parts = validation.parts
    columns = parts.masks, parts.totals(1), parts.totals(parts.sizes), last.part_nats, kept.part_nats
    text_parts = [
        TextPart(list(map(list, masks)), int(tokens), int(size), *nats)
        for masks, tokens, size, *nats in zip(*columns, strict=True)
    ]
    blocks = TextBlocks(list(map(int, validation.by_block(parts.sizes))), last.block_nats, kept.block_nats)
    result = replace(result, val_blocks=blocks) if has_trained or not folder.has_result() else folder.result()
    result = replace(result, best_step=step, val_parts=text_parts)
    folder.write(result)
    return result


def _result(
    job: Job, model: Transformer, validation: Validation, state: TrainingState, scores: dict[str, float]
) -> Result:
    speeds = [row[metrics.TOKENS_PER_SECOND] for row in job.folder.metrics() if metrics.TOKENS_PER_SECOND in row]
    tokens = state.step * job.config.tokens_per_step
    trained = validation.trained
    data = job.config.data
    sources = source_names(data.path if job.trial or data.fresh_part is not None else data.val_path or data.path)
    columns = {metrics.source_bpb(number): name for number, name in enumerate(sources)}
    result = Result(
        steps=state.step,
        tokens=tokens,
        parameters=parameter_count(model),
        non_embedding_parameters=non_embedding_parameter_count(model),
        flops_per_token=job.flops_per_token,
        val_loss=scores[metrics.VAL_LOSS],
        val_bpb=scores[metrics.VAL_BPB],
        best_val_bpb=state.best_val_bpb,
        val_bytes=validation.corpus.val_bytes,
        val_bpb_by_source={name: scores[column] for column, name in columns.items() if column in scores},
        val_loss_trained=scores.get(metrics.VAL_LOSS_TRAINED),
        val_bpb_trained=scores.get(metrics.VAL_BPB_TRAINED),
        best_val_bpb_trained=min(state.best_val_bpb_trained, metrics.score(scores)) if trained else None,
        val_bytes_trained=trained.bytes if trained else None,
        train_seconds=state.train_seconds,
        val_seconds=state.val_seconds,
        # The median leaves out compiling and other one-off pauses.
        tokens_per_second=statistics.median(speeds or [tokens / state.train_seconds]),
        decode_tokens_per_second=_decoding_speed(model),
        peak_memory_bytes=state.peak_memory_bytes,
        stopped_early=state.stopped_early,
        passes=job.passes * state.step / job.steps,
    )
    if job.trial:
        return result
    corpus = whole_corpus(job)
    bits = count_losses(corpus) / math.log(2)  # of the n-gram baseline
    return replace(
        result,
        counts_bpb=float(bits.sum()) / corpus.val_bytes,
        counts_bpb_trained=float(bits[trained.flags].sum()) / trained.bytes if trained else None,
        counts_share=min(1, MOST_TOKENS / len(corpus.train)),
    )


def _decoding_speed(model: Transformer) -> float:
    tokens = TIMED_TOKENS if parameter_count(model) < 30e6 else TIMED_TOKENS // 5
    generation = Generation(model.eval(), [[]], Sampling(max_new_tokens=tokens, temperature=0))
    moments = [time.perf_counter() for _ in generation]
    return 1 / float(np.quantile(np.diff(moments), 0.1))  # Other work on the machine only ever adds time.
