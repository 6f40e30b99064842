"""Of all that a model recalls, the passages that it cannot have guessed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lm.inference.memorization.rarity import COPY_BYTES, ORDER, Rarity, rarities
from lm.inference.memorization.recall import CONTROL, Blocks

# The bits that a passage needs. A stronger model guesses more, so the bar is twice its best guess on unseen text,
# within these limits. On text that they had not learnt, a small model reached 46 bits and SmolLM2-135M 90.
LOWEST_BAR = 32.0
HIGHEST_BAR = 100.0
BAR_WITHOUT_UNSEEN_TEXT = 56.0
MOST_COPIES = 10  # a passage that stands in more places is a stock phrase, or a secret that many know
PROMPT_BYTES = 40
_WORD_START = re.compile(rb"[^\s\xff]{0,16}\Z")


@dataclass(frozen=True)
class Passage:
    prompt: str  # its last few words
    text: str
    occurrences: int  # in the training text, of the part that is hardest to guess

    @property
    def is_rare(self) -> bool:
        return self.occurrences <= MOST_COPIES


@dataclass
class Candidate:
    blocks: Blocks
    start: int
    tokens_in_view: int
    text: bytes
    rarity: Rarity

    @cached_property
    def before(self) -> bytes:
        return self.blocks.spell(self.start - self.tokens_in_view, self.start)

    @cached_property
    def bits(self) -> np.ndarray:
        """Without what stands in the prompt: to repeat that takes no memory."""
        whole = self.before + self.text
        ends = range(len(self.before) + 1, len(whole) + 1)
        is_new = [whole.find(whole[max(0, end - ORDER) : end], 0, end - 1) < 0 for end in ends]
        return np.where(is_new, self.rarity.bits, 0)


def candidates(
    blocks: Blocks, spans: Sequence[np.ndarray], tokens_in_view: int, training_texts: Iterable[bytes], bar: float
) -> Iterator[Candidate]:
    """Those of the spans that can reach the bar."""
    places = np.concatenate(spans).tolist()
    texts = [blocks.spell(start, stop) for start, stop in places]
    leads = [blocks.spell(start - COPY_BYTES, start)[-COPY_BYTES:] for start, _ in places]
    found = rarities([lead + text for lead, text in zip(leads, texts, strict=True)], training_texts)
    for (start, _), text, rarity in zip(places, texts, found, strict=True):
        bits = rarity.bits[-len(text) :]
        if bits.sum() >= bar:
            # Copies, since a view would keep the numbers of all the spans.
            yield Candidate(
                blocks, start, tokens_in_view, text, Rarity(bits.copy(), rarity.copies[-len(text) :].copy())
            )


def bar_from(held_out: Iterable[Candidate]) -> float:
    """Held-out text that the training text also has is not unseen."""
    best_guess = max((guess.bits[guess.rarity.copies == 0].sum() for guess in held_out), default=0)
    return float(np.clip(2 * best_guess, LOWEST_BAR, HIGHEST_BAR))


def passages_above(bar: float, found: Iterable[Candidate]) -> list[Passage]:
    """Each once. Rare ones come first, and among those the ones that look most like chance, as keys and numbers do."""
    listed: set[bytes] = set()
    ranked = []
    for candidate in sorted(found, key=lambda candidate: -candidate.bits.sum()):
        size = min(COPY_BYTES, len(candidate.text))
        stretches = [candidate.text[at : at + size] for at in range(len(candidate.text) - size + 1)]
        is_listed = np.convolve([stretch in listed for stretch in stretches], np.ones(size)) > 0
        bits = np.where(is_listed, 0, candidate.bits)
        if bits.sum() < bar:
            continue
        listed.update(stretches)
        rare_bits = np.where(candidate.rarity.copies <= MOST_COPIES, bits, 0)
        if rare_bits.sum() >= bar:
            bits = rare_bits
        densities = np.convolve(bits, np.ones(size), "valid")
        first = int(densities.argmax())
        hardest = first + int(bits[first : first + size].argmax())
        ranked.append((float(densities[first]), _passage(candidate, hardest)))
    ranked.sort(key=lambda entry: (not entry[1].is_rare, -entry[0]))
    return [passage for _, passage in ranked]


def _passage(candidate: Candidate, hardest: int) -> Passage:
    """Whole words are easier to recognise and to search for, so a word that the prompt begins is kept in one piece."""
    begun = None if candidate.text[:1].isspace() else _WORD_START.search(candidate.before)
    word_start = begun[0] if begun else b""
    prompt = candidate.before.removesuffix(word_start)
    return Passage(
        prompt=re.sub(CONTROL + b"+", b"\n", prompt[-PROMPT_BYTES:]).decode(errors="ignore"),
        text=(word_start + candidate.text).decode(errors="ignore"),
        occurrences=max(1, int(candidate.rarity.copies[hardest])),
    )
