"""Scoring the model during training, in fp32 and over all the devices, after fitting the mixer's gate."""

import math
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from lm.data.blocks import BLOCKS, blocks_of
from lm.data.corpus import Corpus
from lm.data.masks import trained_in_validation, validation_parts
from lm.inference.scoring import Score, exactly, ids_in, losses_by_token, predictions, windows
from lm.model.context import Context, ambient
from lm.model.layers import Attention
from lm.model.transformer import Transformer
from lm.ops.attention import hide_unseen, repeat_heads
from lm.ops.linear import quick_linear_maps
from lm.storage import metrics
from lm.training.job import Job
from lm.training.machine.ranks import Ranks
from lm.training.starting_model import trained_among
from lm.training.stepping.module import micro_batch_size

OPENING_TOKENS = 64
OPENING_EVERY = 256


def fit_mixer(model: Transformer, tokens: np.ndarray, trained: np.ndarray, batch_size: int) -> None:
    """`trained` says which of the tokens count. The result depends on the weights alone, so resuming is exact."""
    mixer = model.hooks.mixer
    # A short prompt leaves little to look back on. Weights that never met that make a sample stutter.
    openings = windows(len(tokens), min(OPENING_TOKENS, model.max_length), OPENING_EVERY)
    parts = windows(len(tokens), model.max_length) + openings
    rows = []
    with exactly(model), quick_linear_maps(model.device), mixer.recording() as recorded:
        for places, _, targets in predictions(model, tokens, parts, batch_size):
            distributions = recorded.pop()
            probabilities = distributions.probabilities_of(targets.view(places.shape))
            columns = distributions.features, distributions.totals, probabilities
            rows.append([column.cpu()[torch.from_numpy(trained[places])] for column in columns])
    if sum(len(features) for features, _, _ in rows):
        with torch.autocast("cpu", enabled=False), torch.inference_mode(False):
            mixer.fit(*map(torch.cat, zip(*rows, strict=True)))


PROBED_WINDOWS = 4
PROBED_LOGITS = 2**21  # at a time, which is too little memory to count
REMEMBERED_TOKENS = 16384  # in all the windows of a batch


def windows_at_once(job: Job) -> int:
    model = job.config.model
    most = micro_batch_size(job.config, job.hardware.device)
    return most if model.max_length == model.context else min(most, max(1, REMEMBERED_TOKENS // model.max_length))


class Validated(NamedTuple):
    scores: dict[str, float]  # by their names in metrics.jsonl
    part_nats: list[float]
    block_nats: list[float]


class Validation:
    """A job's validation text, ready to score a model on."""

    def __init__(self, job: Job, corpus: Corpus) -> None:
        self.corpus = corpus
        self.batch_size = windows_at_once(job)
        self.trained = trained_in_validation(corpus, job.config.loss.ignore_symbols, job.config.loss.ignore_roles)
        self.parts = validation_parts(corpus)
        self.blocks = blocks_of(corpus.val, self.parts.sizes, corpus.tokenizer.eod_id)
        self.config = job.config

    def by_block(self, values: np.ndarray) -> list[float]:
        """Sum a value of each token by block, over the tokens that the run is judged by."""
        return np.bincount(self.blocks, values * self.trained.flags if self.trained else values, BLOCKS).tolist()

    def fit_mixer(self, model: Transformer) -> None:
        corpus = self.corpus
        if corpus.aside_scored:
            trained = trained_among(corpus.aside, corpus.aside_marked, self.config, corpus)
            fit_mixer(model, corpus.aside, trained & corpus.aside_scored.flags, self.batch_size)

    def of(self, model: Transformer, ranks: Ranks) -> Validated:
        tokens = self.corpus.val
        trained = self.trained
        ours = windows(len(tokens), model.max_length)[ranks.rank :: ranks.count]
        scored = self.corpus.val_scored.flags
        losses = losses_by_token(model, tokens, ours, self.batch_size) * scored
        totals = [float(losses.sum()), float(losses[trained.flags].sum()) if trained else 0.0]
        nats, trained_nats, *divided = ranks.sum(totals + self.parts.totals(losses) + self.by_block(losses))
        score = Score(nats, int(scored.sum()), self.corpus.val_bytes)
        row = {
            metrics.VAL_LOSS: score.loss,
            metrics.VAL_PERPLEXITY: score.perplexity,
            metrics.VAL_BPB: score.bits_per_byte,
            metrics.MAX_ATTENTION_LOGIT: max_attention_logit(model, tokens),
        }
        if trained:
            score = Score(trained_nats, trained.count, trained.bytes)
            row |= {metrics.VAL_LOSS_TRAINED: score.loss, metrics.VAL_BPB_TRAINED: score.bits_per_byte}
        return Validated(row, divided[:-BLOCKS], divided[-BLOCKS:])


def max_attention_logit(model: Transformer, tokens: np.ndarray) -> float:
    """Return the largest attention logit of any layer on the first few windows. Fused attention hides them."""
    peaks = []

    def record(attention: Attention, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        x, *given = *inputs, *named.values()
        context: Context = given[0] if given else ambient.context
        q, k, _ = attention.project(x, context.fork())
        _, heads, time, size = q.shape
        k = repeat_heads(k, heads)
        rows = max(1, PROBED_LOGITS // (heads * time))
        for start in range(0, time, rows):
            end = start + rows
            mask = None if context.mask is None else context.mask[..., start:end, :end]
            peaks.append(hide_unseen(q[:, :, start:end] @ k[:, :, :end].mT * size**-0.5, mask).amax())

    with ExitStack() as hooks, exactly(model):
        for module in model.modules():
            if isinstance(module, Attention):
                hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        for window in windows(len(tokens), model.config.context)[:PROBED_WINDOWS]:
            for member in model.members:
                member(ids_in([window], tokens, model.device)[:, :-1])
    return float(torch.stack(peaks).max()) if peaks else math.nan  # an idea may have replaced all attention
