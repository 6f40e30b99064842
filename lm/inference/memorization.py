"""Training data extraction: finding the passages of its training text that a model gives away.

Greedy decoding reproduces a passage exactly if each of its tokens is the model's first choice. So one pass over the
text tries every prompt at once.

A small n-gram model of bytes judges which passages could be guessed, since a tokenizer may itself have learnt a
secret. It is counted from the text with every copy of the passage left out. So a common phrase is easy, since its
words also stand elsewhere, and a secret stays hard however often it is repeated.

The model's own n-gram counts are searched too. Anyone who has the weights can read them, so they give a phrase away
even if the model would never write it.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from lm.console import progress
from lm.data.config import DataConfig
from lm.data.encoding import encode_for_scoring
from lm.data.token_streams import followed_by
from lm.data.tokenizers.base import Tokenizer
from lm.inference.evaluation import own_corpus
from lm.inference.generation import Sampling
from lm.inference.language_model import LanguageModel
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
    """Finds the spans that greedy decoding would write, in as many blocks as there is time for."""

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
                after = _shared_length(sample[start:], text[at : at + len(sample)])
                passage = slice(start - before, start + after)
                if before + after >= min_bytes:
                    copied[row][passage] = True
                    longest = max(longest, sample[passage], key=len)
    sizes, copied_sizes = np.array(list(map(len, samples))), np.array(list(map(np.sum, copied)))
    return Copying(sizes, copied_sizes, longest.decode(errors="ignore"))


def _shared_length(one: bytes, other: bytes) -> int:
    return sum(takewhile(bool, map(eq, one, other)))
