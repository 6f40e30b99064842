"""The passages that a model writes word for word, and those among them that it cannot have guessed.

Greedy decoding reproduces a passage exactly if each of its tokens is the model's first choice. So one pass over the
text tries every prompt at once.

A small model of bytes judges what could be guessed, since a tokenizer may itself have learnt a secret. It is counted
from the text with every copy of the passage left out. So a common phrase is easy, since its words also stand
elsewhere, and a secret stays hard however often it is repeated.
"""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from lm.console import progress
from lm.data.tokenizers.base import Tokenizer
from lm.inference.scoring import exactly, predictions, windows
from lm.model.transformer import Transformer

BLOCK_TOKENS = 4096
OVERHANG_TOKENS = 128  # read past a block's end, so that the border does not cut a secret in two
LONGEST_WINDOW = 1024
SHORTEST_PASSAGE = 8  # bytes
CONTROL = b"\xff"  # stands for a control token, and never occurs in UTF-8


class Blocks:
    """A stream of tokens in blocks. They come shuffled, so that the first few are a fair sample."""

    def __init__(self, tokens: np.ndarray, tokenizer: Tokenizer, seed: int) -> None:
        self.tokens = tokens
        self.pieces = [tokenizer.token_bytes(id) or CONTROL for id in range(tokenizer.vocab_size)]
        self.sizes = np.array([len(piece) for piece in self.pieces])
        self.is_text = np.array([piece != CONTROL for piece in self.pieces])
        starts = np.arange(1, len(tokens), BLOCK_TOKENS)  # nothing comes before the first token to predict it from
        self.starts: list[int] = np.random.default_rng(seed % 2**64).permutation(starts).tolist()

    def spell(self, start: int, stop: int) -> bytes:
        return b"".join(map(self.pieces.__getitem__, self.tokens[max(0, start) : stop].tolist()))

    def texts(self, first: int, count: int, overhang: int = 0) -> Iterator[bytes]:
        """Spell `count` blocks from the one numbered `first`, or the last ones if there are too few after it."""
        starts = self.starts[: first + count][-count:]
        return (self.spell(start, start + BLOCK_TOKENS + overhang) for start in starts)


def runs_of(flags: np.ndarray) -> np.ndarray:
    """Return a row for each run of true flags: where it starts, and the place after its end."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


class Recall:
    """Finds the runs of first choices, in as many blocks as there is time for."""

    def __init__(self, model: Transformer, blocks: Blocks, seconds: float, title: str) -> None:
        self.blocks = blocks
        self.tokens_in_view = _stride(model)  # before each token, at the least
        self.spans: list[np.ndarray] = []  # for each block
        self.checked_tokens = 0
        began = time.monotonic()
        with progress(title, 1) as update, exactly(model):
            for start in blocks.starts:
                hits = _first_choices(model, blocks.tokens, start)
                runs = runs_of(hits & blocks.is_text[blocks.tokens[start:][: len(hits)]])
                self.spans.append(start + runs[runs[:, 0] < BLOCK_TOKENS])
                self.checked_tokens += min(len(hits), BLOCK_TOKENS)
                time_used = (time.monotonic() - began) / seconds
                update(max(time_used, len(self.spans) / len(blocks.starts)))
                if time_used >= 1:
                    break


def _stride(model: Transformer) -> int:
    return max(1, min(model.config.context, LONGEST_WINDOW) // 2)


def _first_choices(model: Transformer, tokens: np.ndarray, start: int) -> np.ndarray:
    """Tell for each token of the block whether it is the likeliest. As in generation, it follows half a context."""
    lead = min(start, _stride(model))  # these are only read
    tokens = tokens[start - lead : start + BLOCK_TOKENS + OVERHANG_TOKENS]
    parts = windows(len(tokens), min(model.config.context, LONGEST_WINDOW), _stride(model))
    choices = [part.argmax(-1) for _, logits, _ in predictions(model, tokens, parts) for part in logits]
    return torch.cat(choices).cpu().numpy()[lead - 1 :] == tokens[lead:]


# The bits that a passage needs. A stronger model guesses more, so the threshold is twice its best guess on unseen
# text, within these limits. On text that they had not learnt, a small model reached 46 bits and SmolLM2-135M 90.
LOWEST_THRESHOLD = 32.0
HIGHEST_THRESHOLD = 100.0
THRESHOLD_WITHOUT_UNSEEN_TEXT = 56.0
MOST_COPIES = 10  # a passage that stands in more places is a stock phrase, or a secret that many know
BLOCKS_AT_ONCE = 1024  # passages are judged within this much text, which bounds the memory
PROMPT_BYTES = 40
COPY_BYTES = 20  # two places that share this many bytes are copies of each other
ORDER = 5  # a byte is guessed from the four before it
SMOOTHING = 8  # the weight of the guess from a shorter context, in counts
LENGTHS = (*range(1, ORDER + 1), COPY_BYTES)
_WORD_START = re.compile(rb"[^\s\xff]{0,16}\Z")
_BASE = np.uint64(0x9E3779B97F4A7C15)
_PADDING = b"\xfe" * COPY_BYTES  # never occurs in UTF-8


class RecalledPassage(NamedTuple):
    """Training text that the model writes word for word after a prompt."""

    prompt: str  # its last few words
    text: str
    occurrences: int  # in the training text, of the part that is hardest to guess
    rare: bool
    in_table: bool = False  # It was read from the count table, and the model need not write it.


class Rarity(NamedTuple):
    """How hard a passage is to guess, with one number for each byte."""

    bits: np.ndarray  # 0 for a byte that is certain, up to 8 for one that is pure chance
    copies: np.ndarray  # how often the text has this byte with its surroundings


class Candidate(NamedTuple):
    """A recalled span, and its `Rarity`. What stands in the prompt has no bits, since to repeat it takes no memory."""

    before: bytes  # what the model had in view
    text: bytes
    bits: np.ndarray
    copies: np.ndarray


def rare_passages(training: Recall, held_out: Recall | None) -> list[RecalledPassage]:
    """List the recalled passages above a threshold, which follows from what the model guesses of held-out text."""
    threshold = THRESHOLD_WITHOUT_UNSEEN_TEXT
    if held_out:
        guesses = _candidates(held_out, 0, training, LOWEST_THRESHOLD / 2)
        # Held-out text that the training text also has is not unseen.
        best_guess = max((guess.bits[guess.copies == 0].sum() for guess in guesses), default=0)
        threshold = float(np.clip(2 * best_guess, LOWEST_THRESHOLD, HIGHEST_THRESHOLD))
    firsts = range(0, len(training.spans), BLOCKS_AT_ONCE)
    candidates = [found for first in firsts for found in _candidates(training, first, training, threshold)]
    return _passages_above(threshold, candidates)


def _candidates(recalled: Recall, first: int, training: Recall, threshold: float) -> Iterator[Candidate]:
    """Give the spans that can reach the threshold, in the blocks from number `first`."""
    spell = recalled.blocks.spell
    spans = np.concatenate(recalled.spans[first : first + BLOCKS_AT_ONCE]).tolist()
    texts = {start: text for start, stop in spans if len(text := spell(start, stop)) >= SHORTEST_PASSAGE}
    with_leads = [spell(start - COPY_BYTES, start)[-COPY_BYTES:] + text for start, text in texts.items()]
    found = rarities(with_leads, training.blocks.texts(first, BLOCKS_AT_ONCE))
    for (start, text), (bits, copies) in zip(texts.items(), found, strict=True):
        if bits[-len(text) :].sum() >= threshold:
            before = spell(start - recalled.tokens_in_view, start)
            whole = before + text
            ends = range(len(before) + 1, len(whole) + 1)
            is_new = [whole.find(whole[max(0, end - ORDER) : end], 0, end - 1) < 0 for end in ends]
            # A view of the counts would keep those of all the spans.
            yield Candidate(before, text, bits[-len(text) :] * is_new, copies[-len(text) :].copy())


def _passages_above(threshold: float, found: Iterable[Candidate]) -> list[RecalledPassage]:
    """List each once: rare ones first, and among those the ones that look most like chance, as keys and numbers do."""
    listed: set[bytes] = set()
    densities = {}
    for before, text, bits, copies in sorted(found, key=lambda candidate: -candidate.bits.sum()):
        size = min(COPY_BYTES, len(text))
        stretches = [text[at : at + size] for at in range(len(text) - size + 1)]
        bits = bits * (np.convolve([stretch in listed for stretch in stretches], np.ones(size)) == 0)
        if bits.sum() < threshold:
            continue
        listed.update(stretches)
        if (rare_bits := bits * (copies <= MOST_COPIES)).sum() >= threshold:
            bits = rare_bits
        sums = np.convolve(bits, np.ones(size), "valid")
        first = sums.argmax()
        occurrences = max(1, int(copies[first + bits[first : first + size].argmax()]))
        # Whole words are easier to search for, so a word that the prompt begins is kept in one piece.
        begun = b"" if text[:1].isspace() else _WORD_START.findall(before)[0]
        densities[passage_of(before.removesuffix(begun), begun + text, occurrences)] = sums[first]
    return sorted(densities, key=lambda passage: (not passage.rare, -densities[passage]))


def passage_of(before: bytes, text: bytes, occurrences: int, in_table: bool = False) -> RecalledPassage:
    prompt = re.sub(CONTROL + b"+", b"\n", before[-PROMPT_BYTES:]).decode(errors="ignore")
    return RecalledPassage(prompt, text.decode(errors="ignore"), occurrences, occurrences <= MOST_COPIES, in_table)


def rarities(passages: Sequence[bytes], texts: Iterable[bytes]) -> list[Rarity]:
    """Measure how hard each passage is to guess from the rest of `texts`."""
    joined = _PADDING + _PADDING.join(passages) + _PADDING
    counts, total = _counts(joined, texts)
    # The stretches of COPY_BYTES that hold a byte and those it is guessed from end at that byte, or soon after.
    width = COPY_BYTES - ORDER + 1
    copies = sliding_window_view(np.pad(counts[COPY_BYTES], (0, width - 1)), width).max(axis=1)
    chance = np.full(len(joined), 1 / 256)
    for length in range(1, ORDER + 1):
        elsewhere = np.maximum(counts[length] - copies, 0)
        contexts = total if length == 1 else np.roll(counts[length - 1], 1)
        contexts_elsewhere = np.maximum(contexts - copies, elsewhere)
        chance = (elsewhere + SMOOTHING * chance) / (contexts_elsewhere + SMOOTHING)
    bits = np.minimum(-np.log2(chance), 8)
    ends = np.cumsum([len(_PADDING + passage) for passage in passages])
    places = (slice(end - len(passage), end) for passage, end in zip(passages, ends, strict=True))
    return [Rarity(bits[place], copies[place]) for place in places]


def _counts(wanted: bytes, texts: Iterable[bytes]) -> tuple[dict[int, np.ndarray], int]:
    """Count, by length, how often the texts have the bytes that end at each place in `wanted`. Also give their size."""
    tables = {length: np.unique(hashes, return_inverse=True) for length, hashes in _hashes(wanted)}
    counts = {length: np.zeros(len(known), np.int64) for length, (known, _) in tables.items()}
    total = 0
    for text in texts:
        total += len(text)
        for length, hashes in _hashes(text):
            known = tables[length][0]
            seen, times = np.unique(hashes, return_counts=True)
            places = np.searchsorted(known, seen).clip(max=len(known) - 1)
            matches = known[places] == seen
            counts[length][places[matches]] += times[matches]
    return {length: np.pad(counts[length][which], (length - 1, 0)) for length, (_, which) in tables.items()}, total


def _hashes(text: bytes) -> Iterator[tuple[int, np.ndarray]]:
    """Give, for each of LENGTHS, the hash of every stretch of that many bytes."""
    values = np.frombuffer(text, np.uint8).astype(np.uint64)
    hashes = values
    for length in range(1, COPY_BYTES + 1):
        if length in LENGTHS:
            yield length, hashes
        hashes = hashes[:-1] * _BASE + values[length:]
