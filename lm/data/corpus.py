"""A corpus: a text's tokens, memory-mapped from the cache, and the part that is set aside for trials or the mixer."""

import functools
import hashlib
import math
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path

import numpy as np

from lm.data import token_streams as streams
from lm.data.cache import TOKENS, TOKENS_VERSION, cache_root, cached, digest, find_cached
from lm.data.config import DataConfig, TokenizerConfig
from lm.data.encoding import write_corpus
from lm.data.history import HISTORY_FILE, INHERITED_FILE, NO_HISTORY, UNKNOWN_HISTORY, History, Scored, TokenizedText
from lm.data.reading.formats import LATEST_EDITION
from lm.data.reading.reader import Reader
from lm.data.reading.sources import find_source
from lm.data.speakers import Speakers, name_among, usual_name
from lm.data.split import survey
from lm.data.summary import Summary
from lm.data.token_streams import positions_of
from lm.data.tokenizers.base import Tokenizer
from lm.data.tokenizers.own import SentencePieceTokenizer, load_tokenizer, read_tokenizer
from lm.errors import UserError
from lm.files import read_json, user_path, write_json
from lm.source import code_digest

# Text that is set aside gives the mixer's gate surer weights, but is missed in training. The two costs are equal at
# this multiple of the square root of the number of training tokens.
ASIDE_FACTOR = 12
MOST_TOKENS = 24_000
LARGEST_SHARE = 0.1


def choose_aside(tokens: np.ndarray, eod_id: int, is_new: np.ndarray, wanted: float) -> np.ndarray:
    """Flag about `wanted` tokens that are new to the model, to set aside: whole documents, or else the text's end."""
    new_before = np.append(0, is_new).cumsum(dtype=np.min_scalar_type(len(tokens)))
    new = int(new_before[-1])
    wanted = int(min(wanted, LARGEST_SHARE * len(tokens), new / 2))
    edges = np.append(positions_of(tokens, [eod_id]), len(tokens))
    spans = zip(edges[:-1].tolist(), edges[1:].tolist(), np.diff(new_before[edges]).tolist(), strict=True)
    chosen = np.zeros(len(tokens), bool)
    taken = 0
    # By content, so that a continued model sets aside what its parent did.
    for start, end, size in sorted(spans, key=lambda span: zlib.crc32(tokens[span[0] : span[1]].tobytes())):
        if 0 < size <= 1.5 * wanted - taken:
            chosen[start:end] = True
            taken += size
        if taken >= 0.75 * wanted:
            return chosen
    return (new_before[:-1] >= new - wanted) & (new_before[:-1] < new)


@dataclass(frozen=True, eq=False)
class Corpus:
    """The training and validation tokens of a text, with their tokenizer."""

    tokenizer: Tokenizer
    train: np.ndarray
    val: np.ndarray
    fingerprint: str  # of the tokens and the tokenizer
    val_fingerprint: str  # of the validation text that is scored, so equal across tokenizers
    symbols: list[str]
    summary: Summary
    warnings: list[str]
    train_marked: np.ndarray  # the starts and ends of placeholders, and of turns that their file marks as bad
    val_marked: np.ndarray
    train_sizes: np.ndarray  # the number of tokens in each source; the sources follow each other
    val_sizes: np.ndarray
    shares: list[float] | None  # of the batches, by source; None goes by their sizes
    val_scored: Scored
    train_is_new: np.ndarray  # for each token, whether it is new to the starting model
    edition: int  # of the reader
    folder: Path  # in the cache
    stamps: dict[Path, object] = field(default_factory=dict)  # of the files, as they were when it was prepared
    aside: "Corpus | None" = None  # Its validation text is what was held out from training to fit the mixer.

    @property
    def cache_key(self) -> str:
        return self.folder.name

    @property
    def val_bytes(self) -> int:
        return self.summary.val_bytes

    def describe(self) -> list[str]:
        return self.summary.lines(self.tokenizer)

    def own_roles(self, names: Sequence[str]) -> list[str]:
        """Give the tokenizer's names for these speakers, such as user for human. An unknown name stays as it is."""
        known = self.tokenizer.roles
        roles = [name_among(name, known) for name in names]
        if self.edition > 1:
            roles += [role for name in names for role in known if usual_name(role) == usual_name(name)]
        return list(dict.fromkeys(roles))

    def speakers(self, ignored_roles: Sequence[str]) -> Speakers:
        return Speakers(
            self.own_roles(self.summary.roles), self.own_roles([*ignored_roles, *self.summary.marked_roles])
        )

    def edited_files(self) -> list[Path]:
        """List the files that have changed since it was prepared."""
        return [file for file, stamp in self.stamps.items() if _stamp(file) != stamp]

    def text(self, tokens: np.ndarray) -> TokenizedText:
        return TokenizedText(tokens, self.tokenizer, self.summary.roles)

    def passes(self, tokens: int) -> list[float]:
        """Count the passes over each source that training on this many tokens makes."""
        shares = self.shares or self.train_sizes / len(self.train)
        return (tokens * np.array(shares) / self.train_sizes.clip(min=1)).tolist()

    def inherited(self) -> History:
        return History.load(self.folder / INHERITED_FILE)

    def with_text_aside(self) -> "Corpus":
        """Hold a part of the training text back, to fit the mixer on."""
        wanted = min(ASIDE_FACTOR * math.sqrt(len(self.train)), MOST_TOKENS)
        if not (held := self._holding_out(wanted, only_unseen=self.edition > 3)):
            return self
        return replace(self, train=held.train, train_marked=held.train_marked, train_sizes=held.train_sizes, aside=held)

    def for_trials(self) -> "Corpus":
        """Put a part of the training text in place of the validation text, to tune settings without seeing that."""
        if not (held := self._holding_out(len(self.val), only_unseen=True)):
            raise UserError(
                "A search scores its trials on training text that is new to the model, and there is too little "
                "of that. Add text, or set optim.lr and any other searched key to a fixed value."
            )
        return held

    def _holding_out(self, wanted: float, only_unseen: bool) -> "Corpus | None":
        """Turn about `wanted` training tokens into the validation text. It is None if too few can be scored."""
        # The sources have the shares that they have in the validation text, unless that has other sources.
        sizes = self.val_sizes if len(self.val_sizes) == len(self.train_sizes) else self.train_sizes
        sources = (streams.by_source(values, self.train_sizes) for values in (self.train, self.train_is_new))
        chosen = np.concatenate(
            [
                choose_aside(tokens, self.tokenizer.eod_id, is_new, share * wanted)
                for tokens, is_new, share in zip(*sources, sizes / sizes.sum(), strict=True)
                if len(tokens)
            ]
        )
        if chosen.sum() < 2:
            return None
        kept = ~chosen
        text = self.text(self.train[chosen])
        known = [self.inherited().passages, self.text(self.train[kept]).hashes()] if only_unseen else []
        scored = text.without(*known)
        if scored.is_empty and only_unseen:  # All of it occurs again in the text, so its duplicates are removed too.
            kept &= self.text(self.train).without(text.hashes()).flags | (np.arange(len(kept)) == 0)
            scored = text.without(known[0], self.text(self.train[kept]).hashes())
        if scored.is_empty or 2 * kept.sum() < len(kept):
            return None
        whole = streams.Stream(self.train, self.train_marked, self.train_sizes)
        train = whole.at(np.flatnonzero(kept))
        val = whole.at(np.flatnonzero(chosen))
        held_out = digest(self.fingerprint, hashlib.sha256(val.tokens.data).hexdigest(), scored.fingerprint)
        return replace(
            self,
            train=train.tokens,
            train_marked=train.marked,
            train_sizes=train.sizes,
            train_is_new=self.train_is_new[kept],
            val=val.tokens,
            val_marked=val.marked,
            val_sizes=val.sizes,
            val_scored=scored,
            fingerprint=digest(held_out, "trial"),
            val_fingerprint=held_out,
            summary=replace(self.summary, val_bytes=scored.bytes, left_out=scored.left_out),
            warnings=[],
        )


@functools.cache
def tokenizing_code() -> list[str]:
    """Fingerprint the code that makes tokens. When any of it changes, the tokens are made again."""
    return [code_digest("data", "files.py", "privacy.py"), version("sentencepiece")]


def prepare(
    data: DataConfig,
    tokenizer: TokenizerConfig,
    existing: Tokenizer | None = None,
    fingerprint: str | None = None,
    earlier: History = NO_HISTORY,
) -> Corpus:
    """Split and tokenize the text, or find that done in the cache. `existing` overrides the tokenizer settings.

    `fingerprint` is a stored run's. If an earlier edition of the reader gives those tokens, they are the result.
    `earlier` is what the starting model has seen, so that it is not scored on its training text. A stored run may have
    been split without knowing that.
    """
    if existing is None and tokenizer.path is not None:
        path = user_path(tokenizer.path)
        existing = read_tokenizer(path / SentencePieceTokenizer.file_name if path.is_dir() else path)
    if fingerprint:
        editions = range(LATEST_EDITION, 0, -1)
        for history, edition in product([earlier, UNKNOWN_HISTORY] if earlier else [earlier], editions):
            with suppress(UserError):  # one edition may refuse what another reads
                if (corpus := _prepare(data, tokenizer, existing, history, edition)).fingerprint == fingerprint:
                    return corpus
    return _prepare(data, tokenizer, existing, earlier, LATEST_EDITION)


def text_bytes(data: DataConfig) -> int:
    """The size of the text in `data.path`, however it was saved."""
    reader = Reader.of(data)
    key = digest(tokenizing_code(), reader.source.content_key(), data.reading)

    def measure(folder: Path) -> None:
        [documents] = survey(reader)
        write_json(folder / "size.json", {"bytes": documents.bytes}, TOKENS_VERSION)

    folder = cached(TOKENS, key, measure, str(data.path))
    return read_json(folder / "size.json", TOKENS_VERSION)["bytes"]


def find_prepared(cache_key: str, symbols: Sequence[str]) -> Corpus | None:
    """Open what `prepare` made, whatever has become of the files since. It is None if the cache has lost it."""
    folder = find_cached(TOKENS, cache_key) if cache_key else None
    return _open(folder, symbols) if folder else None


def cached_training_tokens(fingerprint: str | None, tokenizer: Tokenizer) -> tuple[np.ndarray, History] | None:
    """Find the training tokens and the documents of this corpus, whichever lm left them in the cache."""
    for file in cache_root().glob(f"{TOKENS}/[!.]*/corpus.json"):
        with suppress(OSError, KeyError, UserError):
            is_it = read_json(file, TOKENS_VERSION)["fingerprint"] == fingerprint
            if is_it and (folder := find_cached(TOKENS, file.parent.name)):
                return streams.open_tokens(folder / "train.bin", tokenizer), History.load(folder / HISTORY_FILE)
    return None


def _prepare(
    data: DataConfig, wanted: TokenizerConfig, existing: Tokenizer | None, earlier: History, edition: int
) -> Corpus:
    sources = [find_source("data.path", data.path, data.sha256)]
    if data.val_path is not None:
        sources.append(find_source("data.val_path", data.val_path))
    stamps = {file: _stamp(file) for source in sources for file in source.files}

    def key() -> str:
        splitting = data.val_fraction, data.split, data.holds_out_by, data.fresh_part
        settings = edition, data.reading, *splitting, data.shares, data.max_tokens, data.thin_to, earlier.fingerprint
        new_vocabulary = wanted.type, wanted.vocab_size, [*wanted.symbols]
        vocabulary = (existing.fingerprint, wanted.add_roles) if existing else new_vocabulary
        return digest(tokenizing_code(), [source.content_key() for source in sources], settings, vocabulary)

    def build(folder: Path) -> None:
        write_corpus(folder, sources, data, wanted, existing, earlier, edition)
        if key() != key_at_start:
            raise UserError(f"{sources[0].name} changed while it was being read. Run again, or train on a copy.")

    key_at_start = key()
    folder = cached(TOKENS, key_at_start, build, str(data.path))
    return replace(_open(folder, wanted.symbols), stamps=stamps)


def _open(folder: Path, symbols: Sequence[str]) -> Corpus:
    record = read_json(folder / "corpus.json", TOKENS_VERSION)
    tokenizer = load_tokenizer(folder, record["tokenizer"])
    for symbol in symbols:
        tokenizer.token_id(symbol)  # refuses a symbol that an existing tokenizer would cut up
    with np.load(folder / "marks.npz") as stored:
        train_marked, val_marked, train_sizes, val_sizes, is_new, flags, sizes = stored.values()
    return Corpus(
        tokenizer=tokenizer,
        train=streams.open_tokens(folder / "train.bin", tokenizer),
        val=streams.open_tokens(folder / "val.bin", tokenizer),
        fingerprint=record["fingerprint"],
        val_fingerprint=record["val_fingerprint"],
        symbols=list(symbols),
        summary=Summary(**record["summary"]),
        warnings=record["warnings"],
        train_marked=train_marked,
        val_marked=val_marked,
        train_sizes=train_sizes,
        val_sizes=val_sizes,
        shares=record["shares"],
        val_scored=Scored(flags, sizes, record["summary"]["left_out"]),
        train_is_new=is_new,
        edition=record["edition"],
        folder=folder,
    )


def _stamp(file: Path) -> object:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
