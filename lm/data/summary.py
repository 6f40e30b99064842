"""What to tell the user about their text before training."""

from collections.abc import Iterable
from dataclasses import dataclass

from lm.data.sources import Source, some
from lm.data.streams import Tally
from lm.data.tokenizer import Tokenizer

LOSSY = (
    "The tokenizer loses some of this text (line breaks, spaces or rare characters), so the model cannot "
    "learn that part, and bits per byte looks better than it is."
)
HIGH_OVERLAP = 0.2
SMALL_VAL_BYTES = 4_500


@dataclass(frozen=True)
class Summary:
    train_documents: int
    train_bytes: int
    train_tokens: int
    val_documents: int
    val_bytes: int
    val_tokens: int
    split_method: str
    overlap: float
    loses_text: bool  # the tokenizer does
    roles: list[str]  # in the training text
    marked_roles: list[str]  # whose turns are all marked as bad

    def lines(self, tokenizer: Tokenizer) -> list[str]:
        def sizes(documents: int, text_bytes: int, tokens: int) -> str:
            return f"{documents:,} document{'s' * (documents != 1)}, {text_bytes:,} bytes, {tokens:,} tokens"

        roles = f"; roles: {some(tokenizer.roles)}" if tokenizer.roles else ""
        return [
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


def skipped_files(sources: list[Source]) -> list[str]:
    skipped = [file for source in sources for file in source.skipped]
    return [f"Skipped files of no known format: {len(skipped):,} ({some(skipped)})."] if skipped else []


def unknown_roles(tokenizer: Tokenizer, *texts: Tally) -> list[str]:
    unknown = sorted({role for text in texts for role in text.roles if not tokenizer.knows(role)})
    warning = f"The tokenizer has no token for these roles, so they are spelt out as text: {some(unknown)}."
    return [warning] if unknown else []


def loses_text(tokenizer: Tokenizer, texts: Iterable[str]) -> bool:
    return any(tokenizer.decode(tokenizer.encode(text)) != text for text in texts)
