"""The FLOPs of a model that ideas have changed, counted by running it."""

import warnings
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from lm.ideas.probe import Probe
from lm.ops.dropout import seed_noise

PASSES_WITH_CHANCE = 16  # an idea may skip work at random


def _attention(q: torch.Size, k: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * q.numel() * k[2]


def forward_flops(probe: Probe) -> int:
    """For each token of a full context, in training. Matrix products, convolutions and attention count."""
    context, long = probe.model.config.context, _count(probe, probe.length)
    if probe.length == context:
        return round(long)
    short = _count(probe, probe.length // 2)  # attention's share grows in a straight line
    return round(long + (long - short) * (context - probe.length) / (probe.length - probe.length // 2))


def _count(probe: Probe, length: int) -> float:
    passes = PASSES_WITH_CHANCE if probe.draws else 1
    model, ids = probe.model.train(), probe.ids(0)[:, :length]
    known = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention}
    counter = FlopCounterMode(display=False, custom_mapping=known)
    # The counter does not know oneDNN's recurrent kernels, and without gradients attention is one call.
    with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False), torch.no_grad(), counter:
        for seed in range(passes):
            seed_noise(seed, ids.device)
            model.logits(model(ids))
    return counter.get_total_flops() / ids.numel() / passes
