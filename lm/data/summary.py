"""What to tell the user about their text before training."""

from dataclasses import dataclass

from lm.data.sources import Source, some
from lm.data.streams import Tally
from lm.data.tokenizer import Tokenizer

HIGH_OVERLAP = 0.2
SMALL_VAL_BYTES = 5_000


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
                "memorizing. Remove duplicates, or give fresh text as data.val_path."
            )
        if self.val_bytes < SMALL_VAL_BYTES:
            warnings.append(
                f"The validation text is only {self.val_bytes:,} bytes, so the score is noisy. "
                "Add text, or raise data.val_fraction."
            )
        return warnings


def skipped_files(sources: list[Source]) -> list[str]:
    skipped = [file for source in sources for file in source.skipped]
    return [f"Skipped files of no known format: {len(skipped):,} ({some(skipped)})."] if skipped else []


def misfits(tokenizer: Tokenizer, *texts: Tally) -> list[str]:
    """Where a tokenizer does not suit text that it was not trained on."""
    warnings = []
    roles = dict.fromkeys(role for text in texts for role in text.roles)
    if unknown := [role for role in roles if not tokenizer.knows(role)]:
        warnings.append(
            f"The tokenizer has no token for these roles, so they are spelt out as text: {some(sorted(unknown))}. "
            "To give tokens to those in the training text, train with tokenizer.add_roles=true."
        )
    if any(tokenizer.decode(tokenizer.encode(text.opening)) != text.opening for text in texts):
        warnings.append(
            "The tokenizer loses some of this text (line breaks, spaces or rare characters), so the model cannot "
            "learn that part, and bits per byte looks better than it is."
        )
    return warnings
