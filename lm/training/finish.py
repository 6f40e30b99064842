"""What a run leaves behind: the weights that scored best, and its result."""

import itertools
import math
import statistics
import time
from dataclasses import replace

from lm.console import warn
from lm.data.corpus import Corpus
from lm.data.count_model import MOST_TOKENS, count_losses
from lm.errors import UserError
from lm.ideas.checks.examine import require_no_leak
from lm.inference.generation import Generation
from lm.inference.sampling import Sampling
from lm.model.size import parameter_count
from lm.model.transformer import Transformer
from lm.storage import metrics
from lm.storage.checkpoint import Tally, load_checkpoint
from lm.storage.model_folder import save_model
from lm.storage.records import Result, TextBlocks, TextPart
from lm.training.job import Job, whole_corpus
from lm.training.machine.ranks import Ranks
from lm.training.manifest import provenance
from lm.training.stepping.validation import Validated, Validation

TIMED_TOKENS = 100


def finish(job: Job, model: Transformer, corpus: Corpus, state: Tally, has_trained: bool) -> Result:
    """Save the best weights and the result. `model` comes with the last weights.

    A result that is there stays as it is, unless the run has trained since.
    """
    folder = job.folder
    require_no_leak(model.cpu(), job.own_code.ideas)
    validation = Validation(job, corpus)
    row = (folder.metrics() or [{}])[-1]
    if metrics.VAL_BPB in row and row[metrics.STEP] == state.step and state.block_nats:
        last = Validated(row, state.part_nats, state.block_nats)
    else:  # the row is lost, or an earlier lm's
        last = validation.of(model, Ranks())
    result = _result(job, model, validation, state, last)

    step = state.step
    kept = last
    if result.scores().best < result.scores().final:
        path = folder.checkpoint("best")
        try:
            saved = load_checkpoint(path)
        except (OSError, UserError):
            warn(f"{path} is damaged or missing, so the run's model has the last weights and not the best.")
        else:
            model.load_state_dict(saved["model"])
            step = saved["tally"]["step"]
            kept = validation.of(model, Ranks())
    outcome = {"steps": step, "tokens": step * job.config.tokens_per_step, "val_bpb": kept.scores[metrics.VAL_BPB]}
    save_model(folder.model, model, corpus.tokenizer, provenance(job, corpus) | outcome, job.own_code.ideas)

    parts = validation.parts
    columns = parts.masks, parts.totals(1), parts.totals(parts.sizes), last.part_nats, kept.part_nats
    text_parts = [
        TextPart(list(map(list, masks)), int(tokens), int(size), nats, best_nats)
        for masks, tokens, size, nats, best_nats in zip(*columns, strict=True)
    ]
    blocks = TextBlocks(list(map(int, validation.by_block(parts.sizes))), last.block_nats, kept.block_nats)
    result = replace(result, val_blocks=blocks) if has_trained or not folder.has_result() else folder.result()
    result = replace(result, best_step=step, val_parts=text_parts)
    folder.write(result)
    return result


def _result(job: Job, model: Transformer, validation: Validation, state: Tally, last: Validated) -> Result:
    speeds = [row[metrics.TOKENS_PER_SECOND] for row in job.folder.metrics() if metrics.TOKENS_PER_SECOND in row]
    tokens = state.step * job.config.tokens_per_step
    trained = validation.trained
    result = Result(
        steps=state.step,
        tokens=tokens,
        parameters=parameter_count(model),
        flops_per_token=job.flops_per_token,
        val_loss=last.scores[metrics.VAL_LOSS],
        val_bpb=last.scores[metrics.VAL_BPB],
        best_val_bpb=state.best_val_bpb,
        val_bytes=validation.corpus.val_bytes,
        val_loss_trained=last.scores[metrics.VAL_LOSS_TRAINED] if trained else None,
        val_bpb_trained=last.scores[metrics.VAL_BPB_TRAINED] if trained else None,
        best_val_bpb_trained=min(state.best_val_bpb_trained, metrics.score(last.scores)) if trained else None,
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
    generation = Generation(model.eval(), [[]], Sampling(max_new_tokens=TIMED_TOKENS, temperature=0))
    moments = [time.perf_counter() for _ in generation]
    seconds = [later - earlier for earlier, later in itertools.pairwise(moments)]
    return 1 / statistics.quantiles(seconds, n=10)[0]  # other work on the machine only ever adds time
