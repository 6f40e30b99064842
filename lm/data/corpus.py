"""A corpus: the user's text, split and tokenized once into a folder of the cache, and memory-mapped from there."""

import functools
import hashlib
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from lm.console import warn
from lm.data import token_streams as streams
from lm.data.cache import TOKENS, TOKENS_VERSION, cached, digest, find_cached
from lm.data.config import DataConfig, TokenizerConfig
from lm.data.placeholders import SYMBOLS
from lm.data.reading.first_edition import FirstReader
from lm.data.reading.passages import Passage
from lm.data.reading.reader import Reader, SecondReader, ThirdReader
from lm.data.reading.sources import find_source
from lm.data.speakers import Cast, name_among, usual_name
from lm.data.splitting.documents import HISTORY_FILE, INHERITED_FILE, NO_HISTORY, History, Ledger
from lm.data.splitting.set_aside import choose_aside, edges_among
from lm.data.splitting.split import Split, split_text, survey
from lm.data.summary import LOSSY, Summary, loses_text, shared_fraction, skipped_files, unknown_roles
from lm.data.tokenizers.base import Tokenizer
from lm.data.tokenizers.own import SentencePieceTokenizer, load_tokenizer, read_tokenizer
from lm.data.tokenizers.training import train_tokenizer
from lm.errors import UserError
from lm.files import file_digest, read_json, user_path, write_json
from lm.source import code_behind

READERS: dict[int, type[Reader]] = {reader.edition: reader for reader in (Reader, ThirdReader, SecondReader, FirstReader)}
LARGEST_TRIAL_SHARE = 0.1
EARLIER_READING = (
    "This run keeps the tokens that it started with, which an earlier lm made. A new run would read the text "
    "more completely, as `lm data` shows."
)


@dataclass(frozen=True, eq=False)
class Corpus:
    """The training and validation tokens of a text, with their tokenizer."""

    tokenizer: Tokenizer
    train: np.ndarray
    val: np.ndarray
    fingerprint: str  # of the tokens and the tokenizer
    val_fingerprint: str  # of the validation text, so equal across tokenizers
    symbols: list[str]
    summary: Summary
    warnings: list[str]
    train_marked: np.ndarray  # the edges of the placeholders, and of the turns that their file marks as bad
    val_marked: np.ndarray
    edition: int  # of the reader
    cache_key: str
    folder: Path  # in the cache
    stamps: dict[Path, object] = field(default_factory=dict)  # of the files, as they were when it was prepared
    aside: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # neither trained on nor scored
    aside_marked: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def val_bytes(self) -> int:
        return self.summary.val_bytes

    def describe(self) -> list[str]:
        return self.summary.lines(self.tokenizer)

    def own_roles(self, names: Sequence[str]) -> list[str]:
        """The tokenizer's names for these speakers, such as user for human. A stranger's name stays."""
        known = self.tokenizer.roles
        roles = [name_among(name, known) for name in names]
        if self.edition > 1:
            roles += [role for name in names for role in known if usual_name(role) == usual_name(name)]
        return list(dict.fromkeys(roles))

    def cast(self, ignored_roles: Sequence[str]) -> Cast:
        return Cast(self.own_roles(self.summary.roles), self.own_roles([*ignored_roles, *self.summary.marked_roles]))

    def edited_files(self) -> list[Path]:
        """Since it was prepared."""
        return [file for file, stamp in self.stamps.items() if _stamp(file) != stamp]

    def with_text_aside(self) -> "Corpus":
        chosen = choose_aside(self.train, self.tokenizer.eod_id)
        return replace(
            self,
            train=self.train[~chosen],
            train_marked=edges_among(self.train_marked, ~chosen),
            aside=self.train[chosen],
            aside_marked=edges_among(self.train_marked, chosen),
        )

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
            train_marked=streams.edges_within(self.train_marked, 0, len(train)),
            val_marked=streams.edges_within(self.train_marked, len(train), len(self.train)),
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
    if fingerprint:
        for edition in READERS:
            with suppress(UserError):  # one edition may refuse what another reads
                if (corpus := _prepare(data, tokenizer, existing, earlier, edition)).fingerprint == fingerprint:
                    return corpus
    return _prepare(data, tokenizer, existing, earlier, Reader.edition)


def text_bytes(data: DataConfig) -> int:
    """The size of the text in `data.path`, however it was saved."""
    source = find_source("data.path", data.path, data.sha256)
    key = digest(tokenizing_code(), source.content_key(), data.reading)

    def measure(folder: Path) -> None:
        [found] = survey(Reader(source, data))
        write_json(folder / "size.json", {"bytes": found.documents.bytes}, TOKENS_VERSION)

    folder = cached(TOKENS, key, measure, source=source.name.removeprefix("data.path="))
    return read_json(folder / "size.json", TOKENS_VERSION)["bytes"]


def find_prepared(cache_key: str, symbols: Sequence[str]) -> Corpus | None:
    """What `prepare` made, whatever has become of the files since. None if the cache has lost it."""
    folder = find_cached(TOKENS, cache_key) if cache_key else None
    return _open(folder, cache_key, symbols) if folder else None


def encode_for_scoring(data: DataConfig, tokenizer: Tokenizer) -> tuple[np.ndarray, int, np.ndarray]:
    """All of `data.path`, laid out like `Corpus.val`; its length in bytes; and the edges of its marked turns."""
    reader = Reader(find_source("data.path", data.path, data.sha256), data)
    [found] = survey(reader)
    passages = streams.in_own_names(reader.passages("Tokenizing"), tokenizer)
    edges = array("q")
    tokens = np.concatenate(list(streams.encode_marked(passages, tokenizer, edges)))
    for warning in skipped_files([reader.source]) + found.warnings + unknown_roles(tokenizer, found.documents):
        warn(warning)
    if loses_text(tokenizer, reader.passages("Checking")):
        warn(LOSSY)
    return tokens, found.documents.bytes, streams.with_placeholders_marked(edges, tokens, tokenizer)


def _prepare(
    data: DataConfig, wanted: TokenizerConfig, existing: Tokenizer | None, earlier: History, edition: int
) -> Corpus:
    sources = [find_source("data.path", data.path, data.sha256)]
    if data.val_path is not None:
        sources.append(find_source("data.val_path", data.val_path))
    stamps = {file: _stamp(file) for source in sources for file in source.files}

    def key() -> str:
        splitting = data.val_fraction, data.split, data.holds_out_by, data.fresh_part
        settings = edition, data.reading, *splitting, data.max_tokens, data.thin_to, earlier.fingerprint
        new_vocabulary = wanted.type, wanted.vocab_size, [*wanted.symbols]
        vocabulary = (existing.fingerprint, wanted.add_roles) if existing else new_vocabulary
        return digest(tokenizing_code(), [source.content_key() for source in sources], settings, vocabulary)

    def build(folder: Path) -> None:
        split = split_text(data, [READERS[edition](source, data) for source in sources], earlier)
        tokenizer = _tokenizer_for(split, wanted, existing)
        _write(folder, split, tokenizer, edition, data, may_lose_text=existing is not None)
        if earlier:
            earlier.save(folder / INHERITED_FILE)
        if key() != key_at_start:
            raise UserError(f"{sources[0].name} changed while it was being read. Run again, or train on a copy.")

    key_at_start = key()
    folder = cached(TOKENS, key_at_start, build, source=sources[0].name.removeprefix("data.path="))
    corpus = _open(folder, key_at_start, wanted.symbols)
    return replace(corpus, warnings=skipped_files(sources) + corpus.warnings, stamps=stamps)


def _tokenizer_for(split: Split, wanted: TokenizerConfig, existing: Tokenizer | None) -> Tokenizer:
    """It may add to the split's warnings."""
    symbols = SYMBOLS if split.has_placeholders else ()
    existing = existing and existing.with_symbols(symbols)
    if existing and wanted.add_roles:
        passages = split.train("Finding speakers")
        return existing.with_roles(dict.fromkeys(passage.role for passage in passages if passage.role is not None))
    if existing:
        return existing
    with_placeholders = replace(wanted, symbols=[*wanted.symbols, *symbols])
    tokenizer = train_tokenizer(split.train("Sampling"), split.total_bytes, with_placeholders)
    if tokenizer.vocab_size < wanted.vocab_size and wanted.type != "char":
        split.warnings.append(
            f"The text is too small for tokenizer.vocab_size={wanted.vocab_size}: "
            f"the vocabulary shrank to {tokenizer.vocab_size:,}."
        )
    return tokenizer


def _write(
    folder: Path, split: Split, tokenizer: Tokenizer, edition: int, data: DataConfig, may_lose_text: bool
) -> None:
    def write(file: Path, passages: Iterable[Passage]) -> tuple[np.ndarray, np.ndarray]:
        if edition > 1:
            passages = streams.in_own_names(passages, tokenizer)
        edges = array("q")
        streams.write_tokens(file, streams.encode_marked(passages, tokenizer, edges))
        tokens = streams.open_tokens(file, tokenizer)
        return tokens, streams.with_placeholders_marked(edges, tokens, tokenizer)

    def cut_to(tokens: Iterable[np.ndarray]) -> np.ndarray:
        streams.write_tokens(folder / "cut.bin", tokens)
        return streams.open_tokens((folder / "cut.bin").replace(train_file), tokenizer)

    train_file, val_file = folder / "train.bin", folder / "val.bin"
    train_text, val_text = Ledger(), Ledger()
    train, train_marked = write(train_file, train_text.watch(split.train("Tokenizing")))
    val, val_marked = write(val_file, val_text.watch(split.val("Holding out")))
    train_documents, train_bytes = len(train_text.keys), train_text.bytes
    uncut = len(train)
    if data.max_tokens and data.max_tokens < len(train):
        train_marked = streams.edges_in_sample(train_marked, train, tokenizer.eod_id, data.max_tokens)
        train = cut_to(streams.sample_documents(train, tokenizer.eod_id, data.max_tokens))
    if data.thin_to and data.thin_to < len(train):
        kept = streams.even_stretches(len(train), data.thin_to)
        train_marked = edges_among(train_marked, kept)
        train = cut_to([train[kept]])
    if len(train) < uncut:
        train_documents, train_bytes = streams.count_text(train, tokenizer)
    tokenizer.save(folder)
    History.of(train_text, val_text).save(folder / HISTORY_FILE)
    np.save(folder / "train_marked.npy", train_marked)
    np.save(folder / "val_marked.npy", val_marked)

    summary = Summary(
        train_documents=train_documents,
        train_bytes=train_bytes,
        train_tokens=len(train),
        val_documents=len(val_text.keys),
        val_bytes=val_text.bytes,
        val_tokens=len(val),
        split_method=split.method,
        overlap=shared_fraction(train, val, tokenizer, val_text.bytes / len(val)),
        loses_text=may_lose_text and loses_text(tokenizer, split.val("Checking")),
        roles=sorted(train_text.turns, key=lambda role: -train_text.trained_roles[role]),
        marked_roles=[role for role in train_text.turns if role not in train_text.trained_roles],
        notes=split.notes,
    )
    contents = [tokenizer.fingerprint, file_digest(train_file), file_digest(val_file)]
    if len(train_marked) or len(val_marked):  # without any, the fingerprint is that of stored runs
        contents += [hashlib.sha256(edges.astype("<i8").tobytes()).hexdigest() for edges in (train_marked, val_marked)]
    warnings = split.warnings + unknown_roles(tokenizer, train_text, val_text) + summary.warnings()
    record = {
        "edition": edition,
        "tokenizer": tokenizer.kind,
        "fingerprint": digest(*contents),
        "val_fingerprint": val_text.hash.hexdigest(),
        "summary": asdict(summary),
        "warnings": warnings if edition == Reader.edition else [EARLIER_READING, *warnings],
    }
    write_json(folder / "corpus.json", record, TOKENS_VERSION)


def _open(folder: Path, cache_key: str, symbols: Sequence[str]) -> Corpus:
    record = read_json(folder / "corpus.json", TOKENS_VERSION)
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
