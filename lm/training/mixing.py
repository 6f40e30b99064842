"""Fitting a model's mixing weights, on the text that its training has set aside."""

import numpy as np
import torch

from lm.inference.scoring import exactly, predictions, windows
from lm.model.transformer import Transformer
from lm.ops.linear import quick_linear_maps

OPENING_TOKENS = 64
OPENING_EVERY = 256


def fit_mixer(model: Transformer, tokens: np.ndarray, trained: np.ndarray, batch_size: int) -> None:
    """`trained` says which of the tokens count. The result depends on the weights alone, so resuming is exact."""
    mixer = model.hooks.mixer
    # A short prompt leaves little to look back on. Weights that never met that make a sample stutter.
    openings = windows(len(tokens), min(OPENING_TOKENS, model.config.reach), OPENING_EVERY)
    parts = windows(len(tokens), model.config.reach) + openings
    rows = []
    with exactly(model), quick_linear_maps(model.device), mixer.listening() as heard:
        for pieces, _, targets in predictions(model, tokens, parts, batch_size):
            opinions = heard.pop()
            chances = opinions.chances_of(targets.view(len(pieces), -1))
            counted = torch.from_numpy(np.stack([trained[piece.targets] for piece in pieces]))
            rows.append([values.cpu()[counted] for values in (opinions.clues, opinions.totals, chances)])
    if sum(len(clues) for clues, _, _ in rows):
        with torch.autocast("cpu", enabled=False), torch.inference_mode(False):
            mixer.fit(*(torch.cat(parts) for parts in zip(*rows, strict=True)))
