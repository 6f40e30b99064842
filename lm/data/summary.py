"""What to tell the user about their text before training."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from unicodedata import normalize

from lm.data.history import TextStats
from lm.data.reading.passages import Passage
from lm.data.reading.sources import some
from lm.data.speakers import SOMEONE
from lm.data.token_streams import role_for
from lm.data.tokenizers.base import Tokenizer
from lm.errors import UserError

MOST_LOST = 0.001  # published tokenizers lack a few control characters, which cannot move a score
UNKNOWN_PAST = "lm does not know all that this model was trained on, so it may have seen this text"
HIGH_OVERLAP = 0.2
SMALL_VAL_BYTES = 4_500


@dataclass(frozen=True)
class Summary:
    """The sizes of a corpus, and the facts that affect its score."""

    train_documents: int
    train_bytes: int
    train_tokens: int
    val_documents: int
    val_bytes: int  # that are scored
    val_tokens: int
    split_method: str
    left_out: float  # the share of the validation text that was trained on, and is not scored
    overlap: float  # the share that was trained on and is still scored, as in a run of an earlier lm
    unknown_past: bool  # whether lm does not know all that the starting model was trained on
    lost: float  # the share of the validation text that the tokenizer loses
    roles: list[str]  # in the training text, starting with the one who has the most trained text
    marked_roles: list[str]  # whose turns are all marked as bad
    notes: list[str]  # on how the text was read

    def lines(self, tokenizer: Tokenizer) -> list[str]:
        def sizes(documents: int, text_bytes: int, tokens: int) -> str:
            return f"{count_of_documents(documents)}, {text_bytes:,} bytes, {tokens:,} tokens"

        roles = f"; roles: {some(tokenizer.roles)}" if tokenizer.roles else ""
        seen = f"{percent(self.left_out)} of it was left out of the score, since the model trains on the same passages"
        if not self.left_out:
            seen = f"{self.overlap:.1%} of it also occurs in the training text"
        return [
            *self.notes,
            f"Training text: {sizes(self.train_documents, self.train_bytes, self.train_tokens)}",
            f"Validation text: {sizes(self.val_documents, self.val_bytes, self.val_tokens)}, "
            f"from {self.split_method}; {seen}",
            f"Tokenizer: a vocabulary of {tokenizer.vocab_size:,} tokens, "
            f"{self.train_bytes / self.train_tokens:.2f} bytes per token{roles}",
        ]

    def warnings(self) -> list[str]:
        """List the reasons not to trust the validation score."""
        warnings = []
        if self.overlap >= HIGH_OVERLAP:
            warnings.append(
                f"{self.overlap:.0%} of the validation text also occurs in the training text, so the score rewards "
                "memorizing. A new run would leave that out of its score."
            )
        if self.lost:
            warnings.append(f"The tokenizer loses {percent(self.lost)} of this text, so the score is too good.")
        if self.val_bytes < SMALL_VAL_BYTES:
            warnings.append(
                f"The validation text is only {self.val_bytes:,} bytes, so the score is noisy. "
                "Add text, or raise data.val_fraction."
            )
        return warnings


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.0005 else "under 0.1%"


def count_of_documents(count: int) -> str:
    return "1 document" if count == 1 else f"{count:,} documents"


def unknown_roles(tokenizer: Tokenizer, edition: int, *texts: TextStats) -> list[str]:
    if not (unknown := sorted({role for text in texts for role in text.turns if not tokenizer.knows(role)})):
        return []
    how = f"read as {SOMEONE}" if role_for(unknown[0], tokenizer, edition) == SOMEONE else "spelt out as text"
    return [f"The tokenizer has no token for these roles, so they are {how}: {some(unknown)}."]


def lost_share(tokenizer: Tokenizer, passages: Iterable[Passage]) -> float:
    """The share of the characters that do not come back from their tokens. Two Unicode forms of one are the same."""
    lost = total = 0
    for text, *_ in passages:
        total += len(text)
        if (decoded := tokenizer.decode(tokenizer.encode(text))) != text:
            given, back = normalize("NFC", text), normalize("NFC", decoded)
            # Pairs of neighbours show a space that has been added or moved, as by WordPiece.
            pairs = Counter(pairwise(given)) - Counter(pairwise(back))
            lost += max((Counter(given) - Counter(back)).total(), (pairs.total() + 1) // 2)
    return lost / max(1, total)


def require_lossless(lost: float, whose: str, hint: str) -> None:
    if lost > MOST_LOST:
        raise UserError(
            f"{whose} loses some of this text: {lost:.1%} of its characters, such as line breaks, spaces or another "
            f"script. That would make the score look better than it is. {hint}"
        )
