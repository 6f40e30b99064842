"""From the user's files to cached, memory-mapped tokens."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from lm.console import warn
from lm.data import streams
from lm.data.cache import cached, digest, file_digest
from lm.data.config import DataConfig, TokenizerConfig
from lm.data.overlap import shared_fraction
from lm.data.passages import Passage
from lm.data.reader import Reader
from lm.data.sources import Source, find_source
from lm.data.split import split_text
from lm.data.summary import Summary, misfits, skipped_files
from lm.data.tokenizer import SentencePieceTokenizer, Tokenizer, load_tokenizer, read_tokenizer
from lm.data.tokenizer_training import train_tokenizer
from lm.errors import UserError
from lm.files import read_json, user_path, write_json
from lm.source import package_hash

CACHE_VERSION = 1  # of the files' layout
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

    @property
    def val_bytes(self) -> int:
        return self.summary.val_bytes

    def describe(self) -> list[str]:
        return self.summary.lines(self.tokenizer)

    def for_trials(self) -> "Corpus":
        """The end of the training text in place of the validation text, to choose settings without seeing that."""
        size = max(2, min(len(self.val), int(LARGEST_TRIAL_SHARE * len(self.train))))
        train, val = self.train[:-size], self.train[-size:]
        if len(train) < 2:
            raise UserError("The training text is too short to hold out a part of it. Add text, or set optim.lr.")
        summary = replace(self.summary, val_bytes=max(1, streams.count_text(val[1:], self.tokenizer)[1]))
        marks = digest(self.fingerprint, size, "trial"), digest(self.fingerprint, size, "held out")
        return Corpus(self.tokenizer, train, val, *marks, self.symbols, summary, [])


@functools.cache
def tokenizing_code() -> list[str]:
    """When any of it changes, the tokens are made again."""
    return [package_hash(["data/*.py"]), version("sentencepiece")]


def prepare(data: DataConfig, tokenizer: TokenizerConfig, existing: Tokenizer | None = None) -> Corpus:
    """Split and tokenize the text, or find that done in the cache. `existing` overrides the tokenizer settings."""
    if existing is None and tokenizer.path is not None:
        path = user_path(tokenizer.path)
        existing = read_tokenizer(path / SentencePieceTokenizer.file_name if path.is_dir() else path)
    sources = _find_sources(data)

    def key() -> str:
        settings = data.text_field, data.encoding, data.val_fraction, data.split, data.max_tokens
        vocabulary = existing.fingerprint if existing else (tokenizer.type, tokenizer.vocab_size, [*tokenizer.symbols])
        return digest(tokenizing_code(), [source.content_key() for source in sources], settings, vocabulary)

    def build(folder: Path) -> None:
        _build(folder, sources, data, existing or tokenizer)
        if key() != key_at_start:
            raise UserError(f"{sources[0].name} changed while it was being read. Run again, or train on a copy.")

    key_at_start = key()
    folder = cached(f"tokens-v{CACHE_VERSION}", key_at_start, build)
    try:
        record = read_json(folder / "corpus.json", CACHE_VERSION)
        if any((folder / name).stat().st_size != size for name, size in record["file_sizes"].items()):
            raise UserError("a file has the wrong size")
        vocabulary = existing or load_tokenizer(folder, SentencePieceTokenizer.kind)
    except (OSError, UserError) as error:
        raise UserError(f"The cached tokens are damaged ({error}). Delete {folder} and run again.") from error
    for symbol in tokenizer.symbols:
        vocabulary.token_id(symbol)  # refuses a symbol that an existing tokenizer would cut up
    return Corpus(
        tokenizer=vocabulary,
        train=streams.open_tokens(folder / "train.bin", vocabulary),
        val=streams.open_tokens(folder / "val.bin", vocabulary),
        fingerprint=record["fingerprint"],
        val_fingerprint=record["val_fingerprint"],
        symbols=list(tokenizer.symbols),
        summary=Summary(**record["summary"]),
        warnings=skipped_files(sources) + record["warnings"],
    )


def encode_for_scoring(data: DataConfig, tokenizer: Tokenizer) -> tuple[np.ndarray, int]:
    """All of `data.path`, laid out like `Corpus.val`, and its length in bytes."""
    reader, tally = Reader(find_source("data.path", data.path, data.sha256), data), streams.Tally()
    tokens = np.concatenate(list(streams.encode_passages(tally.watch(reader.passages("Tokenizing")), tokenizer)))
    for warning in skipped_files([reader.source]) + reader.warnings() + misfits(tokenizer, tally):
        warn(warning)
    return tokens, tally.bytes


def training_texts(data: DataConfig) -> Iterator[str]:
    """Each document of the training part, or each turn of a chat. `data.max_tokens` is not applied."""
    return _texts(split_text(data, *_find_sources(data)).train("Reading"))


def all_texts(data: DataConfig) -> Iterator[str]:
    """The same, with no part held out."""
    return _texts(Reader(_find_sources(data)[0], data).passages("Reading"))


def _texts(passages: Iterable[Passage]) -> Iterator[str]:
    pieces: list[str] = []
    for passage in passages:
        if pieces and (passage.opens_document or passage.role is not None):
            yield "".join(pieces)
            pieces = []
        pieces.append(passage.text)
    yield "".join(pieces)


def _find_sources(data: DataConfig) -> list[Source]:
    source = find_source("data.path", data.path, data.sha256)
    return [source] if data.val_path is None else [source, find_source("data.val_path", data.val_path)]


def _build(folder: Path, sources: list[Source], data: DataConfig, wanted: Tokenizer | TokenizerConfig) -> None:
    split = split_text(data, *sources)
    warnings = list(split.warnings)
    if isinstance(wanted, Tokenizer):
        tokenizer = wanted
    else:
        tokenizer = train_tokenizer(split.train("Sampling"), split.total_bytes, wanted)
        tokenizer.save(folder)
        if tokenizer.vocab_size < wanted.vocab_size and wanted.type != "char":
            warnings.append(
                f"The text is too small for tokenizer.vocab_size={wanted.vocab_size}: "
                f"the vocabulary shrank to {tokenizer.vocab_size:,}."
            )

    train_file, val_file = folder / "train.bin", folder / "val.bin"
    train_text, val_text = streams.Tally(), streams.Tally()
    streams.write_tokens(train_file, streams.encode_passages(train_text.watch(split.train("Tokenizing")), tokenizer))
    streams.write_tokens(val_file, streams.encode_passages(val_text.watch(split.val("Holding out")), tokenizer))
    train, val = streams.open_tokens(train_file, tokenizer), streams.open_tokens(val_file, tokenizer)
    if data.max_tokens is not None and data.max_tokens < len(train):
        streams.write_tokens(folder / "cut.bin", streams.sample_documents(train, tokenizer.eod_id, data.max_tokens))
        train = streams.open_tokens((folder / "cut.bin").replace(train_file), tokenizer)
        train_text.documents, train_text.bytes = streams.count_text(train, tokenizer)

    summary = Summary(
        train_documents=train_text.documents,
        train_bytes=train_text.bytes,
        train_tokens=len(train),
        val_documents=val_text.documents,
        val_bytes=val_text.bytes,
        val_tokens=len(val),
        split_method=split.method,
        overlap=shared_fraction(train, val, tokenizer.eod_id, val_text.bytes / len(val)),
    )
    record = {
        "fingerprint": digest(tokenizer.fingerprint, file_digest(train_file), file_digest(val_file)),
        "val_fingerprint": val_text.hash.hexdigest(),
        "summary": asdict(summary),
        "warnings": warnings + misfits(tokenizer, train_text, val_text) + summary.warnings(),
        "file_sizes": {file.name: file.stat().st_size for file in folder.iterdir()},
    }
    write_json(folder / "corpus.json", record, CACHE_VERSION)
