"""What a run leaves behind: the weights that scored best, and its result."""

import itertools
import math
import statistics
import time
from dataclasses import replace

from lm.console import warn
from lm.data.corpus import Corpus
from lm.data.count_model import MOST_TOKENS, count_losses
from lm.data.masks import Parts
from lm.errors import UserError
from lm.ideas.checks.examine import require_no_leak
from lm.inference.generation import Generation
from lm.inference.sampling import Sampling
from lm.model.size import parameter_count
from lm.model.transformer import Transformer
from lm.storage import metrics
from lm.storage.checkpoint import Tally, load_checkpoint
from lm.storage.folder import RunFolder
from lm.storage.model_folder import save_model
from lm.storage.records import Result, TextBlocks, TextPart
from lm.training.job import Job, whole_corpus
from lm.training.machine.ranks import Ranks
from lm.training.manifest import provenance
from lm.training.stepping.validation import Validated, Validation

TIMED_TOKENS = 100


def finish(job: Job, model: Transformer, corpus: Corpus, tally: Tally, has_trained: bool) -> Result:
    """`model` comes with the last weights. A result that is there stays as it is, unless the run has trained since."""
    folder = job.folder
    require_no_leak(model.cpu(), job.own_code.ideas)
    validation = Validation(job, corpus)
    last = _last_validation(folder, model, validation, tally)
    result = _result(job, model, validation, tally, last)
    if not job.trial:
        result = _with_yardstick(result, whole_corpus(job), validation)

    step = tally.step
    kept = last
    if result.scores().best < result.scores().final:
        step = _take_best_weights(folder, model, tally)
        kept = validation.of(model, Ranks())
    blocks = TextBlocks(list(map(int, validation.by_block(validation.parts.sizes))), last.block_nats, kept.block_nats)
    result = replace(result, best_step=step, val_parts=_text_parts(validation.parts, last, kept), val_blocks=blocks)
    outcome = {"steps": step, "tokens": step * job.config.tokens_per_step, "val_bpb": kept.scores[metrics.VAL_BPB]}
    save_model(folder.model, model, corpus.tokenizer, provenance(job, corpus) | outcome, job.own_code.ideas)
    if not has_trained and folder.has_result():
        result = replace(folder.result(), best_step=step, val_parts=result.val_parts)
    folder.write(result)
    return result


def _last_validation(folder: RunFolder, model: Transformer, validation: Validation, tally: Tally) -> Validated:
    rows = folder.metrics()
    if rows and rows[-1][metrics.STEP] == tally.step and metrics.VAL_BPB in rows[-1] and tally.block_nats:
        return Validated(rows[-1], tally.part_nats, tally.block_nats)
    return validation.of(model, Ranks())  # the row is lost, or an earlier lm's


def _take_best_weights(folder: RunFolder, model: Transformer, tally: Tally) -> int:
    """Returns their step."""
    path = folder.checkpoint("best")
    try:
        saved = load_checkpoint(path)
    except (OSError, UserError):
        warn(f"{path} is damaged or missing, so the run's model has the last weights and not the best.")
        return tally.step
    model.load_state_dict(saved["model"])
    return saved["tally"]["step"]


def _text_parts(parts: Parts, last: Validated, kept: Validated) -> list[TextPart]:
    columns = parts.masks, parts.totals(1), parts.totals(parts.sizes), last.part_nats, kept.part_nats
    return [
        TextPart(list(map(list, masks)), int(tokens), int(size), nats, best_nats)
        for masks, tokens, size, nats, best_nats in zip(*columns, strict=True)
    ]


def _result(job: Job, model: Transformer, validation: Validation, tally: Tally, last: Validated) -> Result:
    speeds = [row[metrics.TOKENS_PER_SECOND] for row in job.folder.metrics() if metrics.TOKENS_PER_SECOND in row]
    tokens = tally.step * job.config.tokens_per_step
    trained = validation.trained
    return Result(
        steps=tally.step,
        tokens=tokens,
        parameters=parameter_count(model),
        flops_per_token=job.flops_per_token,
        val_loss=last.scores[metrics.VAL_LOSS],
        val_bpb=last.scores[metrics.VAL_BPB],
        best_val_bpb=tally.best_val_bpb,
        val_bytes=validation.corpus.val_bytes,
        val_loss_trained=last.scores[metrics.VAL_LOSS_TRAINED] if trained else None,
        val_bpb_trained=last.scores[metrics.VAL_BPB_TRAINED] if trained else None,
        best_val_bpb_trained=min(tally.best_val_bpb_trained, metrics.score(last.scores)) if trained else None,
        val_bytes_trained=trained.bytes if trained else None,
        train_seconds=tally.train_seconds,
        val_seconds=tally.val_seconds,
        # The median leaves out compiling and other one-off pauses.
        tokens_per_second=statistics.median(speeds or [tokens / tally.train_seconds]),
        decode_tokens_per_second=_decoding_speed(model),
        peak_memory_bytes=tally.peak_memory_bytes,
        stopped_early=tally.stopped_early,
        passes=job.passes * tally.step / job.steps,
    )


def _with_yardstick(result: Result, corpus: Corpus, validation: Validation) -> Result:
    bits = count_losses(corpus) / math.log(2)
    trained = validation.trained
    return replace(
        result,
        counts_bpb=float(bits.sum()) / corpus.val_bytes,
        counts_bpb_trained=float(bits[trained.flags].sum()) / trained.bytes if trained else None,
        counts_share=min(1, MOST_TOKENS / len(corpus.train)),
    )


def _decoding_speed(model: Transformer) -> float:
    generation = Generation(model.eval(), [[]], Sampling(max_new_tokens=TIMED_TOKENS, temperature=0))
    moments = [time.perf_counter() for _ in generation]
    seconds = [later - earlier for earlier, later in itertools.pairwise(moments)]
    return 1 / statistics.quantiles(seconds, n=10)[0]  # other work on the machine only ever adds time
