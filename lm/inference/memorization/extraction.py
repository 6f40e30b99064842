"""Drawing the training text out of a model, by prompting it with that text."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lm.console import progress
from lm.inference.language_model import LanguageModel
from lm.inference.memorization.copying import Copying, find_copies
from lm.inference.memorization.rare_passages import (
    BAR_WITHOUT_UNSEEN_TEXT,
    LOWEST_BAR,
    Candidate,
    Passage,
    bar_from,
    candidates,
    passages_above,
)
from lm.inference.memorization.recall import BLOCK_TOKENS, CONTROL, Blocks, recall, window_of

SHORTEST_PASSAGE = 8  # bytes
BLOCKS_AT_ONCE = 256  # passages are judged within this much text, which bounds the memory
HELD_OUT_TIME_SHARE = 0.2
SAMPLES_PER_BATCH = 16
TOKENS_PER_SAMPLE = 200


@dataclass(frozen=True)
class Extraction:
    passages: list[Passage]
    checked_tokens: int
    training_tokens: int
    greedy: Copying
    sampled: Copying


def extract(
    model: LanguageModel,
    train: np.ndarray,
    held_out: np.ndarray | None,
    *,
    seconds: float,
    samples: int,
    min_bytes: int,
    seed: int,
) -> Extraction:
    """`samples` texts are also generated, every other one greedily, to measure the share that is copied."""
    blocks = Blocks(train, model.tokenizer, seed)
    in_view = max(1, window_of(model.model) // 2)
    with progress("Checking the training text", 1) as update:
        recalled = recall(model.model, blocks, SHORTEST_PASSAGE, seconds * (1 - HELD_OUT_TIME_SHARE), update)
    bar = BAR_WITHOUT_UNSEEN_TEXT
    if held_out is not None and len(held_out) > 1:
        unseen = Blocks(held_out, model.tokenizer, seed)
        with progress("Checking the validation text", 1) as update:
            guessed = recall(model.model, unseen, SHORTEST_PASSAGE, seconds * HELD_OUT_TIME_SHARE, update)
        spans = guessed.spans[:BLOCKS_AT_ONCE]
        bar = bar_from(candidates(unseen, spans, in_view, blocks.texts(0, BLOCKS_AT_ONCE), LOWEST_BAR / 2))
    found: list[Candidate] = []
    for first in range(0, len(recalled.spans), BLOCKS_AT_ONCE):
        spans = recalled.spans[first : first + BLOCKS_AT_ONCE]
        found += candidates(blocks, spans, in_view, blocks.texts(first, BLOCKS_AT_ONCE), bar)

    read = max(BLOCKS_AT_ONCE, len(recalled.spans))
    places = _prompt_ends(model, blocks, samples, seed)
    prompts = [train[max(0, end - in_view) : end].tolist() for end in places]
    greedy = _continue(model, prompts[::2], "Generating greedily", None)
    sampled = _continue(model, prompts[1::2], "Sampling", seed)
    return Extraction(
        passages=passages_above(bar, found),
        checked_tokens=recalled.checked_tokens,
        training_tokens=len(train) - 1,
        greedy=find_copies(greedy, _turns(blocks, read), min_bytes),
        sampled=find_copies(sampled, _turns(blocks, read), min_bytes),
    )


def _prompt_ends(model: LanguageModel, blocks: Blocks, count: int, seed: int) -> list[int]:
    """Where a trained speaker starts to speak, or anywhere in a text that has no such place."""
    stop = len(blocks.tokens)
    starts = blocks.starts[:BLOCKS_AT_ONCE]
    places = np.concatenate([np.arange(start, min(start + BLOCK_TOKENS, stop)) for start in starts])
    turns = [np.empty(0, np.int64)]
    for role in model.tokenizer.roles:
        if role not in model.cast.masked:
            opening = model.tokenizer.turn_start(role)
            ends = places[places >= len(opening)]
            for back, id in enumerate(reversed(opening), start=1):
                ends = ends[blocks.tokens[ends - back] == id]
            turns.append(ends)
    if sum(map(len, turns)):
        places = np.concatenate(turns)
    return np.random.default_rng(seed % 2**64).choice(places, count, replace=count > len(places)).tolist()


def _continue(model: LanguageModel, prompts: list[list[int]], title: str, seed: int | None) -> list[str]:
    """Greedily, if there is no seed."""
    texts: list[str] = []
    with progress(title, len(prompts)) as update:
        for first in range(0, len(prompts), SAMPLES_PER_BATCH):
            batch = prompts[first : first + SAMPLES_PER_BATCH]
            if seed is None:
                rows = model.generate(batch, max_new_tokens=TOKENS_PER_SAMPLE, temperature=0)
            else:
                rows = model.generate(batch, max_new_tokens=TOKENS_PER_SAMPLE, seed=seed + first)
            texts += [b"".join(map(model.tokenizer.token_bytes, row)).decode(errors="ignore") for row in rows]
            update(len(texts))
    return texts


def _turns(blocks: Blocks, count: int) -> Iterator[str]:
    """Or documents, where there are no turns."""
    for text in blocks.texts(0, count, overhang=TOKENS_PER_SAMPLE):
        yield from (turn.decode(errors="ignore") for turn in text.split(CONTROL))
