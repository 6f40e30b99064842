"""Fitting the mixer's gate, on the text that training has set aside."""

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
