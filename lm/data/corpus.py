"""From the user's files to cached, memory-mapped tokens."""

import functools
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from lm.console import warn
from lm.data import token_streams as streams
from lm.data.cache import cached, digest, find_cached
from lm.data.config import DataConfig, TokenizerConfig
from lm.data.reading.first_edition import FirstReader
from lm.data.reading.reader import Reader, SecondReader
from lm.data.reading.sources import Source, find_source
from lm.data.speakers import Cast, name_among, usual_name
from lm.data.splitting.documents import NO_HISTORY, History
from lm.data.splitting.split import survey
from lm.data.summary import LOSSY, Summary, loses_text, skipped_files, unknown_roles
from lm.data.token_files import LAYOUT_VERSION, in_own_names, write_corpus
from lm.data.token_streams import edges_within, encode_marked
from lm.data.tokenizers.own import SentencePieceTokenizer, Tokenizer, load_tokenizer, read_tokenizer
from lm.errors import UserError
from lm.files import read_json, user_path
from lm.source import code_behind

CACHE_SECTION = f"tokens-v{LAYOUT_VERSION}"
READERS: dict[int, type[Reader]] = {reader.edition: reader for reader in (Reader, SecondReader, FirstReader)}
LARGEST_TRIAL_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Corpus:
    tokenizer: Tokenizer
    train: np.ndarray
    val: np.ndarray
    fingerprint: str  # of the tokens and the tokenizer
    val_fingerprint: str  # of the validation text, so equal across tokenizers
    symbols: list[str]
    summary: Summary
    warnings: list[str]
    # Alternately where a turn that its file marks as bad begins, and the place after its end.
    train_marked: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    val_marked: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    edition: int = Reader.edition  # of the reader
    cache_key: str = ""
    folder: Path = Path()  # in the cache
    stamps: dict[Path, object] = field(default_factory=dict)  # of the files, as they were when it was prepared

    @property
    def val_bytes(self) -> int:
        return self.summary.val_bytes

    def describe(self) -> list[str]:
        return self.summary.lines(self.tokenizer)

    def own_roles(self, names: Sequence[str]) -> list[str]:
        """The tokenizer's names for these speakers, such as user for human. A stranger's name stays."""
        known = self.tokenizer.roles
        twins = [role for name in names for role in known if usual_name(role) == usual_name(name) and self.edition > 1]
        return list(dict.fromkeys([name_among(name, known) for name in names] + twins))

    def cast(self, ignored_roles: Sequence[str]) -> Cast:
        return Cast(self.own_roles(self.summary.roles), self.own_roles([*ignored_roles, *self.summary.marked_roles]))

    def edited_files(self) -> list[Path]:
        """Since it was prepared."""
        return [file for file, stamp in self.stamps.items() if _stamp(file) != stamp]

    def for_trials(self) -> "Corpus":
        """The end of the training text in place of the validation text, to choose settings without seeing that."""
        size = max(2, min(len(self.val), int(LARGEST_TRIAL_SHARE * len(self.train))))
        train, val = self.train[:-size], self.train[-size:]
        if len(train) < 2:
            raise UserError("The training text is too short to hold out a part of it. Add text, or set optim.lr.")
        summary = replace(self.summary, val_bytes=max(1, streams.count_text(val[1:], self.tokenizer)[1]))
        return replace(
            self,
            train=train,
            val=val,
            fingerprint=digest(self.fingerprint, size, "trial"),
            val_fingerprint=digest(self.fingerprint, size, "held out"),
            summary=summary,
            warnings=[],
            train_marked=edges_within(self.train_marked, 0, len(train)),
            val_marked=edges_within(self.train_marked, len(train), len(self.train)),
        )


@functools.cache
def tokenizing_code() -> list[str]:
    """When any of it changes, the tokens are made again."""
    return [code_behind([f"{__name__}.prepare"], stops=["progress", "warn"]), version("sentencepiece")]


def prepare(
    data: DataConfig,
    tokenizer: TokenizerConfig,
    existing: Tokenizer | None = None,
    fingerprint: str | None = None,
    earlier: History = NO_HISTORY,
) -> Corpus:
    """Split and tokenize the text, or find that done in the cache. `existing` overrides the tokenizer settings.

    `fingerprint` is a stored run's. If an earlier edition of the reader gives those tokens, they are the result.
    `earlier` is what the starting model has met, so that it is not scored on its training text.
    """
    if existing is None and tokenizer.path is not None:
        path = user_path(tokenizer.path)
        existing = read_tokenizer(path / SentencePieceTokenizer.file_name if path.is_dir() else path)
    for edition in READERS if fingerprint else ():
        with suppress(UserError):  # one edition may refuse what another reads
            if (corpus := _prepare(data, tokenizer, existing, earlier, edition)).fingerprint == fingerprint:
                return corpus
    return _prepare(data, tokenizer, existing, earlier, Reader.edition)


def find_prepared(cache_key: str, symbols: Sequence[str]) -> Corpus | None:
    """What `prepare` made, whatever has become of the files since. None if the cache has lost it."""
    folder = find_cached(CACHE_SECTION, cache_key) if cache_key else None
    return _open(folder, cache_key, symbols) if folder else None


def _prepare(
    data: DataConfig, tokenizer: TokenizerConfig, existing: Tokenizer | None, earlier: History, edition: int
) -> Corpus:
    sources = _find_sources(data)
    stamps = {file: _stamp(file) for source in sources for file in source.files}

    def key() -> str:
        reading = edition, data.text_field, data.template, data.quotes, data.encoding
        settings = *reading, data.val_fraction, data.split, data.holds_out_by, data.max_tokens, earlier.fingerprint
        new_vocabulary = tokenizer.type, tokenizer.vocab_size, [*tokenizer.symbols]
        vocabulary = (existing.fingerprint, tokenizer.add_roles) if existing else new_vocabulary
        return digest(tokenizing_code(), [source.content_key() for source in sources], settings, vocabulary)

    def build(folder: Path) -> None:
        readers = [READERS[edition](source, data) for source in sources]
        write_corpus(folder, readers, data, tokenizer, existing, earlier)
        if key() != key_at_start:
            raise UserError(f"{sources[0].name} changed while it was being read. Run again, or train on a copy.")

    key_at_start = key()
    source = sources[0].name.removeprefix("data.path=")
    corpus = _open(cached(CACHE_SECTION, key_at_start, build, source), key_at_start, tokenizer.symbols)
    return replace(corpus, warnings=skipped_files(sources) + corpus.warnings, stamps=stamps)


def _open(folder: Path, cache_key: str, symbols: Sequence[str]) -> Corpus:
    record = read_json(folder / "corpus.json", LAYOUT_VERSION)
    tokenizer = load_tokenizer(folder, record["tokenizer"])
    for symbol in symbols:
        tokenizer.token_id(symbol)  # refuses a symbol that an existing tokenizer would cut up
    return Corpus(
        tokenizer=tokenizer,
        train=streams.open_tokens(folder / "train.bin", tokenizer),
        val=streams.open_tokens(folder / "val.bin", tokenizer),
        fingerprint=record["fingerprint"],
        val_fingerprint=record["val_fingerprint"],
        symbols=list(symbols),
        summary=Summary(**record["summary"]),
        warnings=record["warnings"],
        train_marked=np.load(folder / "train_marked.npy"),
        val_marked=np.load(folder / "val_marked.npy"),
        edition=record["edition"],
        cache_key=cache_key,
        folder=folder,
    )


def _stamp(file: Path) -> object:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def encode_for_scoring(data: DataConfig, tokenizer: Tokenizer) -> tuple[np.ndarray, int, np.ndarray]:
    """All of `data.path`, laid out like `Corpus.val`; its length in bytes; and the edges of its marked turns."""
    reader, tally = Reader(find_source("data.path", data.path, data.sha256), data), streams.Tally()
    [found] = survey(reader)
    passages, edges = in_own_names(tally.watch(reader.passages("Tokenizing")), tokenizer), array("q")
    tokens = np.concatenate(list(encode_marked(passages, tokenizer, edges)))
    for warning in skipped_files([reader.source]) + found.warnings + unknown_roles(tokenizer, tally):
        warn(warning)
    if loses_text(tokenizer, (passage.text for passage in reader.passages("Checking"))):
        warn(LOSSY)
    return tokens, tally.bytes, np.array(edges, np.int64)


def _find_sources(data: DataConfig) -> list[Source]:
    source = find_source("data.path", data.path, data.sha256)
    return [source] if data.val_path is None else [source, find_source("data.val_path", data.val_path)]
