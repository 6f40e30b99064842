"""Carry out a job in this process: from wherever it stands to its result."""

import itertools
import shutil
import statistics
import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from lm.console import warn
from lm.errors import UserError
from lm.files import atomic
from lm.ideas.checks import require_no_leak
from lm.inference.generation import Generation
from lm.inference.sampling import Sampling
from lm.model.size import parameter_count
from lm.model.transformer import Transformer
from lm.runs import metrics
from lm.runs.checkpoint import Tally, load_checkpoint
from lm.runs.folder import Result, RunFolder
from lm.runs.identity import code_hash
from lm.runs.model_folder import describe_model, save_model
from lm.training.attachments import Attachments
from lm.training.failures import with_advice
from lm.training.job import Job, planned_corpus
from lm.training.manifest import provenance, record_start
from lm.training.module import TrainingModule
from lm.training.ranks import Ranks
from lm.training.recorder import Recorder
from lm.training.starting_model import starting_model
from lm.training.trainer import run_steps
from lm.training.validation import Validation
from lm.training.wandb_mirror import Mirror, mirror_of
from lm.training.watcher import Watcher

TIMED_TOKENS = 100

code_hash()  # of the source as it was loaded: a sweep's jobs go on with that, whatever is edited meanwhile


def fit(job: Job, ranks: Ranks, watcher: Watcher) -> Result | None:
    """Leaves result.json or failure.json in the job's folder. Only the leading rank gets the result."""
    with job.folder.locked() if ranks.leads else nullcontext():
        try:
            if job.folder.status() != "finished":
                with with_advice(job):
                    _train(job, ranks, watcher)
        except Exception as error:
            if ranks.leads:
                job.folder.note_failure(error)
            raise
    return job.folder.result() if ranks.leads else None


def _train(job: Job, ranks: Ranks, watcher: Watcher) -> None:
    config, folder, ideas, corpus = job.config, job.folder, job.own_code.ideas, planned_corpus(job)
    if (corpus.fingerprint, code_hash()) != (job.data_fingerprint, job.code_hash):
        raise UserError("The text or lm's source was edited after this job was planned. Repeat the command.")
    resumes = folder.checkpoint("last").exists()
    extended = RunFolder(Path(config.run.extend)) if config.run.extend and not resumes else None
    model = starting_model(job, corpus.tokenizer, warm=not (resumes or extended))
    module = TrainingModule(model, job)
    tally, saved = _restore(module, extended or folder, restart=bool(extended))
    has_steps_left = tally.step < job.steps and not tally.stopped_early
    if ranks.leads:
        if has_steps_left or not folder.exists():
            record_start(job, corpus, tally.step)
        folder.clear_failure()
        if not resumes:
            with atomic(folder.checkpoint("last").parent) as draft:
                describe_model(draft, model, corpus.tokenizer, provenance(job, corpus), ideas)
        if extended:
            _inherit_record(folder, extended)
        folder.rewind_metrics(tally.step)
        _name_losses(folder, tally)

    # The result is written inside, since W&B may then wait for a network that has gone.
    with mirror_of(job) if ranks.leads and has_steps_left else nullcontext(Mirror()) as mirror:
        if has_steps_left:
            attachments = Attachments(job, saved.get("attachments"))
            recorder = Recorder(module, corpus, tally, ranks, mirror, watcher, attachments)
            run_steps(module, recorder.batches, recorder, ranks, attachments, saved.get("scaler"))
        if ranks.leads:
            require_no_leak(model.cpu(), ideas)
            only_the_model_is_lost = not has_steps_left and folder.has_result()
            result = folder.result() if only_the_model_is_lost else _result(job, model, Validation(job, corpus), tally)
            outcome = {"steps": result.steps, "tokens": result.tokens, "val_bpb": result.val_bpb}
            save_model(folder.model, model, corpus.tokenizer, provenance(job, corpus) | outcome, ideas)
            if not only_the_model_is_lost:
                folder.write(result)
            mirror.summarise(asdict(result))
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _name_losses(folder: RunFolder, tally: Tally) -> None:
    if max((row[metrics.STEP] for row in folder.metrics()), default=0) < tally.logged_step:
        warn(f"{folder.path / 'metrics.jsonl'} has lost rows up to step {tally.logged_step}, so the curves have a gap.")
    if (folder.path / "result.json").is_file():
        lost = folder.model if folder.has_result() else folder.path / "result.json"
        warn(f"{lost} is damaged or missing. It is made again from {folder.checkpoint('last')}.")


def _restore(module: TrainingModule, folder: RunFolder, restart: bool) -> tuple[Tally, dict[str, Any]]:
    path = folder.checkpoint("last")
    if not path.exists():
        return Tally(), {}
    saved = load_checkpoint(path)
    try:
        tally = Tally(**saved["tally"])
        tally = replace(tally, restarted_at=tally.step, stopped_early=False) if restart else tally
        module.model.load_state_dict(saved.pop("model"))
        module.optimizer_state, module.steps_done, module.restarted_at = (
            saved.pop("optimizer"),
            tally.step,
            tally.restarted_at,
        )
        return tally, saved
    except (KeyError, RuntimeError) as error:
        raise UserError(
            f"{path} is not this run's last checkpoint. Restore that, or delete it to start over."
        ) from error


def _inherit_record(folder: RunFolder, extended: RunFolder) -> None:
    for source in extended.path / "metrics.jsonl", extended.checkpoint("best"):
        if source.exists():
            with atomic(folder.path / source.relative_to(extended.path)) as draft:
                shutil.copyfile(source, draft)


def _result(job: Job, model: Transformer, validation: Validation, tally: Tally) -> Result:
    rows = job.folder.metrics()
    speeds = [row[metrics.TOKENS_PER_SECOND] for row in rows if metrics.TOKENS_PER_SECOND in row]
    last, trained = rows[-1] if rows else {}, validation.trained
    needed = {metrics.VAL_LOSS, metrics.VAL_BPB, *[metrics.VAL_LOSS_TRAINED, metrics.VAL_BPB_TRAINED] * bool(trained)}
    if last.get(metrics.STEP) != tally.step or needed - last.keys():  # the row is lost, or an older lm's
        last = validation.scores(model, Ranks())
    tokens = tally.step * job.config.tokens_per_step
    result = Result(
        steps=tally.step,
        tokens=tokens,
        parameters=parameter_count(model),
        flops_per_token=job.flops_per_token,
        val_loss=last[metrics.VAL_LOSS],
        val_bpb=last[metrics.VAL_BPB],
        best_val_bpb=tally.best_val_bpb,
        val_bytes=validation.corpus.val_bytes,
        train_seconds=tally.train_seconds,
        val_seconds=tally.val_seconds,
        # The median leaves out compiling and other one-off pauses.
        tokens_per_second=statistics.median(speeds or [tokens / tally.train_seconds]),
        decode_tokens_per_second=_decoding_speed(model),
        peak_memory_bytes=tally.peak_memory_bytes,
        stopped_early=tally.stopped_early,
    )
    if not trained:
        return result
    return replace(
        result,
        val_loss_trained=last[metrics.VAL_LOSS_TRAINED],
        val_bpb_trained=last[metrics.VAL_BPB_TRAINED],
        best_val_bpb_trained=min(tally.best_val_bpb_trained, last[metrics.VAL_BPB_TRAINED]),
        val_bytes_trained=trained.bytes,
    )


def _decoding_speed(model: Transformer) -> float:
    generation = Generation(model.eval(), [[]], Sampling(max_new_tokens=TIMED_TOKENS, temperature=0))
    moments = [time.perf_counter() for _ in generation]
    seconds = [later - earlier for earlier, later in itertools.pairwise(moments)]
    return 1 / statistics.quantiles(seconds, n=10)[0]  # other work on the machine only ever adds time
