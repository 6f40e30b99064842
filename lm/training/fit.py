"""Carry out a job in this process: from wherever it stands to its result."""

import itertools
import statistics
import time
from contextlib import nullcontext
from dataclasses import asdict, replace

import torch

from lm.console import say
from lm.data.corpus import Corpus
from lm.errors import UserError
from lm.files import atomic
from lm.inference.generation import Generation
from lm.inference.sampling import Sampling
from lm.model.init import fresh_model
from lm.model.transformer import Transformer
from lm.runs import metrics
from lm.runs.checkpoint import Tally, load_checkpoint
from lm.runs.folder import Result
from lm.runs.model_folder import describe_model, save_model
from lm.training.failures import with_advice
from lm.training.hardware import resolve_hardware, tune_process
from lm.training.job import Job, code_hash, load_corpus, training_batches
from lm.training.manifest import provenance, record_start
from lm.training.module import TrainingModule
from lm.training.ranks import Ranks, check_launch, current_ranks
from lm.training.recorder import Recorder
from lm.training.trainer import run_steps
from lm.training.wandb_mirror import Mirror, mirror_of
from lm.training.warm_start import warm_model

TIMED_TOKENS = 100

code_hash()  # of the source as it was loaded: a sweep's jobs go on with that, whatever is edited meanwhile


def fit(job: Job, cores: int | None = None) -> None:
    """Leaves result.json or failure.json in the job's folder. `cores` is its share, where jobs run side by side."""
    ranks, wanted = current_ranks(), job.config.hardware
    check_launch(wanted)
    kind = "gpu" if job.hardware.device == "cuda" else job.hardware.device  # it may have been planned elsewhere
    job = replace(job, hardware=resolve_hardware(replace(wanted, device=kind, precision=job.hardware.precision)))
    tune_process(wanted.threads or max(1, (cores or torch.get_num_threads()) // wanted.devices))
    with job.folder.locked() if ranks.leads else nullcontext():
        if job.folder.status() == "finished":
            return
        try:
            with with_advice(job):
                _train(job, ranks)
        except Exception as error:
            if ranks.leads:
                job.folder.note_failure(error)
            raise


def _train(job: Job, ranks: Ranks) -> None:
    config, folder, corpus = job.config, job.folder, load_corpus(job.config)
    if (corpus.fingerprint, code_hash()) != (job.data_fingerprint, job.code_hash):
        raise UserError("The text or lm's source was edited after this job was planned. Repeat the command.")
    if config.train.init_from and not folder.checkpoint("last").exists():
        model = warm_model(config)
    else:
        model = fresh_model(config.model, corpus.tokenizer.vocab_size, corpus.tokenizer.eod_id, seed=config.seed)
    module = TrainingModule(model, config, job.hardware, job.steps, job.compile)
    tally, scaler_state = _restore(module, job)
    if ranks.leads:
        record_start(job, corpus, tally.step)
        folder.clear_failure()
        folder.rewind_metrics(tally.step)
        if tally.step:
            say(f"Resuming from step {tally.step}.")
        else:
            with atomic(folder.checkpoint("last").parent) as draft:
                describe_model(draft, model, corpus.tokenizer, provenance(job))

    with mirror_of(job) if ranks.leads else nullcontext(Mirror()) as mirror:
        if tally.step < job.steps:
            recorder = Recorder(job, module, corpus, tally, ranks, mirror)
            run_steps(module, training_batches(config, corpus), [recorder], ranks, scaler_state)
        if ranks.leads:
            result = _result(job, model.cpu(), corpus, tally)
            outcome = {"steps": result.steps, "tokens": result.tokens, "val_bpb": result.val_bpb}
            save_model(folder.model, model, corpus.tokenizer, provenance(job) | outcome)
            mirror.summarise(asdict(result))
    if ranks.leads:
        folder.write(result)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _restore(module: TrainingModule, job: Job) -> tuple[Tally, dict | None]:
    path = job.folder.checkpoint("last")
    if not path.exists():
        return Tally(), None
    saved = load_checkpoint(path)
    try:
        module.model.load_state_dict(saved["model"])
        module.optimizer_state, module.steps_done = saved["optimizer"], saved["tally"]["step"]
        return Tally(**saved["tally"]), saved["scaler"]
    except (KeyError, RuntimeError) as error:
        raise UserError(
            f"{path} is not this run's last checkpoint. Restore that, or delete it to start over."
        ) from error


def _result(job: Job, model: Transformer, corpus: Corpus, tally: Tally) -> Result:
    rows = job.folder.metrics()
    return Result(
        steps=job.steps,
        tokens=job.tokens,
        parameters=job.parameters,
        flops_per_token=job.flops_per_token,
        val_loss=rows[-1][metrics.VAL_LOSS],
        val_bpb=rows[-1][metrics.VAL_BPB],
        best_val_bpb=tally.best_val_bpb,
        val_bytes=corpus.val_bytes,
        train_seconds=tally.train_seconds,
        val_seconds=tally.val_seconds,
        # The median leaves out compiling and other one-off pauses.
        tokens_per_second=statistics.median(row[metrics.TOKENS_PER_SECOND] for row in rows),
        decode_tokens_per_second=_decoding_speed(model),
        peak_memory_bytes=tally.peak_memory_bytes,
    )


def _decoding_speed(model: Transformer) -> float:
    generation = Generation(model, [[]], Sampling(max_new_tokens=TIMED_TOKENS, temperature=0))
    moments = [time.perf_counter() for _ in generation]
    seconds = [later - earlier for earlier, later in itertools.pairwise(moments)]
    return 1 / statistics.quantiles(seconds, n=10)[0]  # other work on the machine only ever adds time
