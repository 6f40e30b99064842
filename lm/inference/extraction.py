"""Training data extraction: prompting a model with its own text, and reading its count table, to see what leaks.

Anyone who has the weights can read the table, so it gives a phrase away even if the model would never write it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np

from lm.console import progress
from lm.data.config import DataConfig
from lm.data.encoding import encode_for_scoring
from lm.data.token_streams import followed_by
from lm.inference.evaluation import own_corpus
from lm.inference.generation import Sampling
from lm.inference.language_model import LanguageModel
from lm.inference.recall import (
    BLOCK_TOKENS,
    BLOCKS_AT_ONCE,
    MOST_COPIES,
    PROMPT_BYTES,
    Blocks,
    Recall,
    RecalledPassage,
    passage_of,
    rare_passages,
    runs_of,
)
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
        for start, stop in runs_of(bits > 0):
            hardest = start + bits[start:stop].argmax()
            before = blocks.spell(first + start - PROMPT_BYTES, first + start)
            passage = passage_of(before, blocks.spell(first + start, first + stop), int(occurrences[hardest]), True)
            if len(passage.text.strip()) >= LEAST_CHARACTERS:
                found[passage.text] = -bits[hardest], passage
    return [passage for _, passage in sorted(found.values())]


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


HELD_OUT_TIME_SHARE = 0.2
SAMPLES_PER_BATCH = 16


class Copying(NamedTuple):
    """How much of some samples stands in the training text."""

    sizes: np.ndarray  # of each sample, in bytes
    copied: np.ndarray  # those of its bytes that are in copied passages
    longest_passage: str


class Extraction(NamedTuple):
    """What a model gave away, and how much of the text was tried. `lm eval --json` prints these names."""

    passages: list[RecalledPassage]
    checked_tokens: int
    training_tokens: int
    copied_fraction: float
    greedy_copied_fraction: float
    longest_passage: str


def extract(
    model: LanguageModel, path: str, data: DataConfig | None, seconds: float, samples: int, min_bytes: int, seed: int
) -> Extraction:
    """Prompt with `data`, or the text of the run at `path`. Of `samples` generated texts, every other one is greedy."""
    guessed = None
    if data:
        train = encode_for_scoring(data, model.tokenizer)[0]
    else:
        corpus = own_corpus(model, path)
        train = corpus.train
        unseen = Blocks(corpus.val, model.tokenizer, seed)
        guessed = Recall(model.model, unseen, seconds * HELD_OUT_TIME_SHARE, "Checking the validation text")
    blocks = Blocks(train, model.tokenizer, seed)
    recalled = Recall(model.model, blocks, seconds * (1 - HELD_OUT_TIME_SHARE), "Checking the training text")
    passages = passages_in_table(model.model, blocks) + rare_passages(recalled, guessed)

    ends = _prompt_ends(model, blocks, samples, seed)
    prompts = [train[max(0, end - recalled.tokens_in_view) : end].tolist() for end in ends]
    greedy = continue_all(model, prompts[::2], "Generating greedily", seed, temperature=0)
    sampled = continue_all(model, prompts[1::2], "Sampling", seed)
    texts = blocks.texts(0, max(BLOCKS_AT_ONCE, len(recalled.spans)), overhang=Sampling.max_new_tokens)
    sizes, copied, longest = find_copies(greedy + sampled, texts, min_bytes)
    fractions = (copied[:count].sum() / max(1, sizes[:count].sum()) for count in (samples, len(greedy)))
    return Extraction._make([passages, recalled.checked_tokens, len(train) - 1, *fractions, longest])


def _prompt_ends(model: LanguageModel, blocks: Blocks, count: int, seed: int) -> np.ndarray:
    """Choose places where a trained speaker starts to speak, or any places in a text that has none such."""
    places = np.add.outer(blocks.starts[:BLOCKS_AT_ONCE], range(BLOCK_TOKENS))
    places = places[places < len(blocks.tokens)]
    openings = (model.tokenizer.turn_start(role) for role in model.tokenizer.roles if role not in model.speakers.masked)
    turns = [followed_by(blocks.tokens, places, opening) + len(opening) for opening in openings]
    if any(map(len, turns)):
        places = np.concatenate(turns)
    return np.random.default_rng(seed % 2**64).choice(places, count, replace=count > len(places))


def continue_all(model: LanguageModel, prompts: list[list[int]], title: str, seed: int, **options: Any) -> list[bytes]:
    texts: list[bytes] = []
    with progress(title, len(prompts)) as update:
        for first in range(0, len(prompts), SAMPLES_PER_BATCH):
            rows = model.generate(prompts[first : first + SAMPLES_PER_BATCH], seed=seed + first, **options)
            texts += map(model.tokenizer.spell, rows)
            update(len(texts))
    return texts


def find_copies(samples: Sequence[bytes], training_texts: Iterable[bytes], min_bytes: int) -> Copying:
    """Find exact copies in one pass over the text. Lengths are in UTF-8 bytes, which mean much the same in any script.

    Any shared passage of `min_bytes` covers a whole block of half that size, so only those blocks are looked up.
    """
    block = (min_bytes + 1) // 2
    places = defaultdict(list)
    for row, sample in enumerate(samples):
        for start in range(len(sample) - block + 1):
            places[sample[start : start + block]].append((row, start))
    copied = [np.zeros(len(sample), bool) for sample in samples]
    longest = b""
    for text in training_texts:
        for at in range(0, len(text) - block + 1, block):
            for row, start in places.get(text[at : at + block], ()):
                sample = samples[row]
                before = _shared_length(sample[:start][-block:][::-1], text[max(0, at - block) : at][::-1])
                if before == block:
                    continue  # the block before this one has found the passage
                passage = slice(start - before, start + _shared_length(sample[start:], text[at : at + len(sample)]))
                if passage.stop - passage.start >= min_bytes:
                    copied[row][passage] = True
                    longest = max(longest, sample[passage], key=len)
    sizes, copied_sizes = np.array(list(map(len, samples))), np.array(list(map(np.sum, copied)))
    return Copying(sizes, copied_sizes, longest.decode(errors="ignore"))


def _shared_length(one: bytes, other: bytes) -> int:
    return sum(takewhile(bool, map(eq, one, other)))
