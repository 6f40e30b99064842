"""Scoring the model in training, in fp32, with the windows dealt out among the devices."""

import math
from typing import Any

import numpy as np
import torch

from lm.data.corpus import Corpus
from lm.inference.generation import evaluating
from lm.inference.scoring import Score, summed_loss, windows
from lm.model.attention import Attention
from lm.model.context import Context, ambient
from lm.model.transformer import Transformer
from lm.training.ranks import Ranks

PROBED_WINDOWS = 4


def validate(model: Transformer, corpus: Corpus, batch_size: int, ranks: Ranks) -> Score:
    ours = windows(len(corpus.val), model.config.context)[ranks.rank :: ranks.count]
    nats, tokens = ranks.sum([summed_loss(model, corpus.val, ours, batch_size), sum(part.scored for part in ours)])
    return Score(nats, round(tokens), corpus.val_bytes)


def max_attention_logit(model: Transformer, tokens: np.ndarray) -> float:
    """Over every layer and head, on the first few windows. Fused attention never shows its logits."""
    peaks = []

    def record(attention: Attention, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        x, *given = *inputs, *named.values()
        context: Context = given[0] if given else ambient.context
        (q, k, _), mask = attention.project(x, context.fork()), context.mask
        logits = q @ k.mT * q.size(-1) ** -0.5
        visible = torch.ones_like(logits[0, 0], dtype=torch.bool).tril() if mask is None else mask
        peaks.append(logits.masked_fill_(~visible, -torch.inf).amax())

    hooks = [
        module.register_forward_pre_hook(record, with_kwargs=True)
        for module in model.modules()
        if isinstance(module, Attention)
    ]
    try:
        with evaluating(model):
            for window in windows(len(tokens), model.config.context)[:PROBED_WINDOWS]:
                model(torch.from_numpy(tokens[None, window.start : window.end].astype(np.int64)).to(model.device))
    finally:
        for hook in hooks:
            hook.remove()
    return float(torch.stack(peaks).max()) if peaks else math.nan  # an idea may have replaced all attention
