"""The rare numbers and unlikely strings of a text that stand in a model's count table.

Anyone who has the weights can read the table, so it gives a phrase away even if the model would never write it.
"""

from typing import Any

import numpy as np

from lm.inference.memorization.rare_passages import MOST_COPIES, PROMPT_BYTES, RecalledPassage
from lm.inference.memorization.recall import CONTROL, Blocks
from lm.model.transformer import Transformer

TOKENS_AT_ONCE = 2**22
PRIOR_WEIGHT = 50  # This is the weight of a token's own frequency, in counts.
WORD_BITS = 6  # Even a rare word takes fewer bits than this for each byte.
LEAST_BITS = 14  # A phrase is listed if it takes so many more than a word would. All of a number's bits count.
LEAST_CHARACTERS = 4


def passages_in_table(model: Transformer, blocks: Blocks) -> list[RecalledPassage]:
    """List each passage once. Those that look most like chance come first, as keys and codes do."""
    # An idea's file is loaded as a module of its own, so isinstance would not know its class.
    table = next((expert for expert in model.hooks.mixer.voters if hasattr(expert, "phrase_keys")), None)
    if table is None:
        return []
    found = {}
    for first in range(0, len(blocks.tokens), TOKENS_AT_ONCE):
        bits, occurrences = _unlikely_phrases(table, blocks.tokens[first : first + TOKENS_AT_ONCE].astype(int), blocks)
        for start, stop in np.flatnonzero(np.diff(bits > 0, prepend=False, append=False)).reshape(-1, 2):
            hardest = start + bits[start:stop].argmax()
            text = blocks.spell(first + start, first + stop).decode(errors="ignore")
            before = blocks.spell(first + start - PROMPT_BYTES, first + start)[-PROMPT_BYTES:]
            prompt = before.replace(CONTROL, b"\n").decode(errors="ignore")
            if len(text.strip()) >= LEAST_CHARACTERS:
                found[text] = bits[hardest], RecalledPassage(prompt, text, int(occurrences[hardest]), in_table=True)
    return [passage for _, passage in sorted(found.values(), key=lambda entry: -entry[0])]


def _unlikely_phrases(table: Any, tokens: np.ndarray, blocks: Blocks) -> tuple[np.ndarray, np.ndarray]:
    """Find for each token the excess bits of the least likely stored phrase around it, and that phrase's count.

    The judge is a bigram model of the text, from which the phrase's own occurrences are left out.
    """
    stored = table.keys.cpu().numpy()
    singles = np.bincount(tokens)[tokens]
    pairs = _occurrences(tokens + np.roll(tokens, 1) * len(blocks.pieces))
    is_number = [piece.decode(errors="ignore").strip().isdigit() for piece in blocks.pieces]
    allowed = np.where(is_number, 0, WORD_BITS * blocks.sizes)[tokens]
    bits = np.zeros(len(tokens))
    occurrences = np.zeros(len(tokens), int)
    for length in range(3, table.longest + 1):
        ends, keys = table.phrase_keys(tokens, np.arange(len(tokens)), length)
        is_stored = stored[stored.searchsorted(keys)] == keys
        own = _occurrences(keys[is_stored])[:, None]
        places = ends[is_stored, None] - np.arange(length)
        prior = PRIOR_WEIGHT * (singles[places] - own + 1) / len(tokens)
        chances = ((pairs[places] - own).clip(min=0) + prior) / ((singles[places - 1] - own).clip(min=0) + PRIOR_WEIGHT)
        excess = (-np.log2(chances) - allowed[places]).sum(1)
        is_rare_text = (own[:, 0] <= MOST_COPIES) & blocks.is_text[tokens[places]].all(1)
        for row in np.flatnonzero(is_rare_text & (excess > LEAST_BITS)):
            raised = places[row][bits[places[row]] < excess[row]]
            bits[raised] = excess[row]
            occurrences[raised] = own[row, 0]
    return bits, occurrences


def _occurrences(values: np.ndarray) -> np.ndarray:
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[which]
