"""Carry out a job in this process: from wherever it stands to its result."""

import shutil
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from lm.console import warn
from lm.data.corpus import Corpus
from lm.errors import Interrupted, UserError
from lm.files import atomic, file_digest
from lm.storage import metrics
from lm.storage.checkpoint import Tally, load_checkpoint
from lm.storage.folder import RunFolder
from lm.storage.identity import code_hash
from lm.storage.model_folder import describe_model
from lm.storage.records import Result
from lm.training.callbacks import Attachments
from lm.training.finish import finish
from lm.training.job import Job, planned_corpus
from lm.training.machine.ranks import Ranks
from lm.training.manifest import provenance, record_start
from lm.training.starting_model import inherits_ideas, read_training_text, starting_model
from lm.training.stepping.module import TrainingModule
from lm.training.stepping.recorder import Recorder, Watcher
from lm.training.stepping.trainer import run_steps, with_advice
from lm.training.wandb_mirror import Mirror, mirror_of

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
    folder = job.folder
    corpus = planned_corpus(job)
    _require_as_planned(job, corpus)
    resumes = folder.checkpoint("last").exists()
    extended = RunFolder(Path(job.config.run.extend)) if job.config.run.extend and not resumes else None
    model = starting_model(job, corpus.tokenizer, warm=not (resumes or extended))
    if not (resumes or extended or inherits_ideas(job.config)):  # those have been trained since they read theirs
        read_training_text(model.readers(), job.config, corpus)
    module = TrainingModule(model, job)
    state, saved = _restore(module, extended or folder, restart=bool(extended))
    has_steps_left = bool(state.unscored_row) or (state.step < job.steps and not state.stopped_early)
    if ranks.leads:
        if has_steps_left or not folder.exists():
            record_start(job, corpus, state.step)
        folder.clear_failure()
        if not resumes:
            with atomic(folder.checkpoint("last").parent) as draft:
                describe_model(draft, model, corpus.tokenizer, provenance(job, corpus), job.own_code.ideas)
        if extended:
            for source in extended.path / "metrics.jsonl", extended.checkpoint("best"):
                if source.exists():
                    with atomic(folder.path / source.relative_to(extended.path)) as draft:
                        shutil.copyfile(source, draft)
        folder.rewind_metrics(state.step + 1 if state.step and not state.unscored_row else state.step)
        _warn_of_damage(folder, state)

    # The result is written inside, since W&B may then wait for a network that has gone.
    with mirror_of(job) if ranks.leads and has_steps_left else nullcontext(Mirror()) as mirror:
        if has_steps_left:
            attachments = Attachments(job, saved.get("attachments"))
            recorder = Recorder(module, corpus, state, ranks, mirror=mirror, watcher=watcher, attachments=attachments)
            run_steps(module, recorder.batches, recorder, ranks, attachments, saved.get("scaler"))
        module.average.swap()
        if ranks.leads:
            result = finish(job, model, corpus, state, has_trained=has_steps_left)
            mirror.summarise(asdict(result))
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _require_as_planned(job: Job, corpus: Corpus) -> None:
    edited = "was edited after this job was planned"
    if corpus.fingerprint != job.data_fingerprint or code_hash() != job.code_hash:
        raise Interrupted(f"The text or lm's source {edited}. Repeat the command.")
    for path, content in job.own_code.files.items():
        if not path.is_file() or file_digest(path) != content:
            raise Interrupted(f"A file that your code reads {edited}: {path}. Repeat the command.")


def _warn_of_damage(folder: RunFolder, state: Tally) -> None:
    if max((row[metrics.STEP] for row in folder.metrics()), default=0) < state.logged_step:
        warn(f"{folder.path / 'metrics.jsonl'} has lost rows up to step {state.logged_step}, so the curves have a gap.")
    if (folder.path / "result.json").is_file():
        lost = folder.model if folder.has_result() else folder.path / "result.json"
        warn(f"{lost} is damaged or missing. It is made again from {folder.checkpoint('last')}.")


def _restore(module: TrainingModule, folder: RunFolder, restart: bool) -> tuple[Tally, dict[str, Any]]:
    """Load the last checkpoint, if any. Return the training state, and the rest of the checkpoint."""
    path = folder.checkpoint("last")
    if not path.exists():
        return Tally(), {}
    saved = load_checkpoint(path)
    try:
        state = Tally(**saved["tally"])
        module.model.load_state_dict(saved.pop("model"))
        module.optimizer_state = saved.pop("optimizer")
        module.average.aside = saved.pop("unaveraged", {})
        module.average.swap()
    except (KeyError, RuntimeError) as error:
        hint = "Restore that, or delete it to start over."
        raise UserError(f"{path} is not this run's last checkpoint. {hint}") from error
    if restart:
        state = replace(state, restarted_at=state.step, stopped_early=False)
    module.steps_done = state.step
    module.restarted_at = state.restarted_at
    return state, saved
