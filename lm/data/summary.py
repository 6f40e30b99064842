"""What to tell the user about their text before training."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lm.data.reading.passages import Passage
from lm.data.reading.sources import TextSource, some
from lm.data.splitting.documents import Ledger
from lm.data.token_streams import CHUNK_TOKENS, chunks, without_preambles
from lm.data.tokenizers.base import Tokenizer

RUN_BYTES = 50  # about ten words: shorter runs recur in any text
_BASE = 0x9E3779B97F4A7C15
_FILTER_BITS = 24
LOSSY = (
    "The tokenizer loses some of this text (line breaks, spaces or rare characters), so the model cannot "
    "learn that part, and bits per byte looks better than it is."
)
HIGH_OVERLAP = 0.2
SMALL_VAL_BYTES = 4_500


@dataclass(frozen=True)
class Summary:
    """The sizes of a corpus, and what bears on its score."""

    train_documents: int
    train_bytes: int
    train_tokens: int
    val_documents: int
    val_bytes: int
    val_tokens: int
    split_method: str
    overlap: float
    loses_text: bool  # the tokenizer does
    roles: list[str]  # in the training text, starting with the one who has the most trained text
    marked_roles: list[str]  # whose turns are all marked as bad
    notes: list[str]  # on how the text was read

    def lines(self, tokenizer: Tokenizer) -> list[str]:
        def sizes(documents: int, text_bytes: int, tokens: int) -> str:
            return f"{count_of_documents(documents)}, {text_bytes:,} bytes, {tokens:,} tokens"

        roles = f"; roles: {some(tokenizer.roles)}" if tokenizer.roles else ""
        return [
            *self.notes,
            f"Training text: {sizes(self.train_documents, self.train_bytes, self.train_tokens)}",
            f"Validation text: {sizes(self.val_documents, self.val_bytes, self.val_tokens)}, "
            f"from {self.split_method}; {self.overlap:.1%} of it also occurs in the training text",
            f"Tokenizer: {tokenizer.vocab_size:,} pieces, "
            f"{self.train_bytes / self.train_tokens:.2f} bytes per token{roles}",
        ]

    def warnings(self) -> list[str]:
        """Reasons not to trust the validation score."""
        warnings = []
        if self.overlap >= HIGH_OVERLAP:
            warnings.append(
                f"{self.overlap:.0%} of the validation text also occurs in the training text, so the score rewards "
                "memorizing. Remove near copies, or give fresh text as data.val_path."
            )
        if self.loses_text:
            warnings.append(LOSSY)
        if self.val_bytes < SMALL_VAL_BYTES:
            warnings.append(
                f"The validation text is only {self.val_bytes:,} bytes, so the score is noisy. "
                "Add text, or raise data.val_fraction."
            )
        return warnings


def count_of_documents(count: int) -> str:
    return "1 document" if count == 1 else f"{count:,} documents"


def skipped_files(sources: list[TextSource]) -> list[str]:
    skipped = [file for source in sources for file in source.skipped]
    return [f"Skipped files of no known format: {len(skipped):,} ({some(skipped)})."] if skipped else []


def unknown_roles(tokenizer: Tokenizer, *texts: Ledger) -> list[str]:
    unknown = sorted({role for text in texts for role in text.turns if not tokenizer.knows(role)})
    warning = f"The tokenizer has no token for these roles, so they are spelt out as text: {some(unknown)}."
    return [warning] if unknown else []


def loses_text(tokenizer: Tokenizer, passages: Iterable[Passage]) -> bool:
    return any(tokenizer.decode(tokenizer.encode(passage.text)) != passage.text for passage in passages)


def shared_fraction(train: np.ndarray, val: np.ndarray, tokenizer: Tokenizer, bytes_per_token: float) -> float:
    """The share of validation tokens in a run, or a whole shorter document, that also occurs in training."""
    run_tokens = max(2, round(RUN_BYTES / bytes_per_token))
    eod_id = tokenizer.eod_id
    val = without_preambles(np.asarray(val[:CHUNK_TOKENS]), tokenizer)
    starts, ends, hashes = _runs(val, eod_id, run_tokens)
    wanted, which = np.unique(hashes, return_inverse=True)
    found = np.zeros(len(wanted), bool)
    # A table of leading bits rules out most of the training text far faster than a search.
    plausible = np.zeros(1 << _FILTER_BITS, bool)
    plausible[wanted >> (64 - _FILTER_BITS)] = True
    for _, chunk in chunks(train):
        seen = _runs(without_preambles(chunk, tokenizer), eod_id, run_tokens)[2]
        found |= np.isin(wanted, seen[plausible[seen >> (64 - _FILTER_BITS)]])
    depth = np.zeros(len(val) + 1, np.int64)
    np.add.at(depth, starts[found[which]], 1)
    np.add.at(depth, ends[found[which]], -1)
    return int(np.count_nonzero(depth.cumsum())) / max(1, int(np.count_nonzero(val != eod_id)))


def _runs(tokens: np.ndarray, eod_id: int, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start, end and polynomial hash (modulo 2**64) of every run inside a document."""
    is_eod = tokens == eod_id
    document_end = np.append(np.flatnonzero(is_eod), len(tokens))[is_eod.cumsum()]
    room = document_end - np.arange(len(tokens))
    starts = np.flatnonzero(~is_eod & ((room >= length) | np.append(False, is_eod[:-1])))
    ends = starts + np.minimum(room[starts], length)
    powers, inverses = (np.full(len(tokens), pow(_BASE, sign, 2**64), np.uint64).cumprod() for sign in (1, -1))
    sums = np.append(np.uint64(0), ((tokens + np.uint64(1)) * powers).cumsum())
    return starts, ends, (sums[ends] - sums[starts]) * inverses[starts]
