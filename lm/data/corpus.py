"""A corpus: the user's text, split and tokenized once into a folder of the cache, and memory-mapped from there."""

import functools
import hashlib
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lm.console import warn
from lm.data import token_streams as streams
from lm.data.cache import TOKENS, TOKENS_VERSION, cache_root, cached, digest, find_cached
from lm.data.config import DataConfig, TokenizerConfig
from lm.data.placeholders import SYMBOLS
from lm.data.reading.first_edition import FirstReader
from lm.data.reading.passages import Passage
from lm.data.reading.reader import Reader, SecondReader, ThirdReader
from lm.data.reading.sources import find_source
from lm.data.speakers import Cast, name_among, usual_name
from lm.data.splitting.documents import HISTORY_FILE, INHERITED_FILE, NO_HISTORY, UNKNOWN_HISTORY, History, Ledger
from lm.data.splitting.seen import Scored, Text
from lm.data.splitting.set_aside import choose_aside, edges_among, tokens_for_mixer
from lm.data.splitting.split import Split, nothing_new, split_text, survey
from lm.data.summary import Summary, lost_share, skipped_files, unknown_roles
from lm.data.tokenizers.base import Tokenizer
from lm.data.tokenizers.own import SentencePieceTokenizer, load_tokenizer, read_tokenizer
from lm.data.tokenizers.training import train_tokenizer
from lm.errors import UserError
from lm.files import file_digest, read_json, user_path, write_json
from lm.source import code_behind

READERS: dict[int, type[Reader]] = {
    reader.edition: reader for reader in (Reader, ThirdReader, SecondReader, FirstReader)
}
EARLIER_READING = (
    "This run keeps the tokens that it started with, which an earlier lm made. A new run may read, split and score "
    "the text in another way, as `lm data` shows."
)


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
    train_marked: np.ndarray  # the edges of the placeholders, and of the turns that their file marks as bad
    val_marked: np.ndarray
    val_scored: Scored
    train_is_new: np.ndarray  # for each token, whether it is new to the starting model
    edition: int  # of the reader
    cache_key: str
    folder: Path  # in the cache
    stamps: dict[Path, object] = field(default_factory=dict)  # of the files, as they were when it was prepared
    aside: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # neither trained on nor scored
    aside_marked: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    aside_scored: Scored | None = None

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

    def text(self, tokens: np.ndarray) -> Text:
        return Text(tokens, self.tokenizer, self.summary.roles)

    def inherited(self) -> History:
        return History.load(self.folder / INHERITED_FILE)

    def with_text_aside(self) -> "Corpus":
        rest, tokens, marked, scored = self._set_aside(tokens_for_mixer(len(self.train)), self.edition > 3)
        return replace(rest, aside=tokens, aside_marked=marked, aside_scored=scored)

    def for_trials(self) -> "Corpus":
        """With a part of the training text in place of the validation text, to choose settings without seeing that."""
        rest, tokens, marked, scored = self._set_aside(len(self.val), only_unseen=True)
        if not scored:
            raise UserError(
                "optim.lr=auto scores its trials on training text that is new to the model, and there is too little "
                "of that. Add text, or set optim.lr."
            )
        held_out = digest(self.fingerprint, hashlib.sha256(tokens.data).hexdigest(), scored.fingerprint)
        return replace(
            rest,
            val=tokens,
            val_marked=marked,
            val_scored=scored,
            fingerprint=digest(held_out, "trial"),
            val_fingerprint=held_out,
            summary=replace(self.summary, val_bytes=scored.bytes, left_out=scored.left_out),
            warnings=[],
        )

    def _set_aside(self, wanted: float, only_unseen: bool) -> tuple["Corpus", np.ndarray, np.ndarray, Scored | None]:
        """The corpus without about so many training tokens; those; their marks; and which can be scored, if any."""
        chosen = choose_aside(self.train, self.tokenizer.eod_id, self.train_is_new, wanted)
        kept = ~chosen
        tokens = self.train[chosen]
        scored = None
        if len(tokens) > 1:
            text = self.text(tokens)
            known = [self.inherited().passages, self.text(self.train[kept]).hashes()] if only_unseen else []
            scored = text.without(*known)
            if scored.is_empty and only_unseen:  # the text has all of it twice, so its copies go too
                kept &= self.text(self.train).without(text.hashes()).flags | (np.arange(len(kept)) == 0)
                scored = text.without(known[0], self.text(self.train[kept]).hashes())
            if scored.is_empty or 2 * kept.sum() < len(kept):
                return self, tokens[:0], self.train_marked[:0], None
        rest = replace(
            self,
            train=self.train[kept],
            train_marked=edges_among(self.train_marked, kept),
            train_is_new=self.train_is_new[kept],
        )
        return rest, tokens, edges_among(self.train_marked, chosen), scored


class Encoded(NamedTuple):
    tokens: np.ndarray
    bytes: int
    marked: np.ndarray  # as `Corpus.val_marked`
    roles: list[str]
    lost: float  # the share of the text that the tokenizer loses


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
    `earlier` is what the starting model has met, so that it is not scored on its training text. A stored run may have
    been split without knowing that.
    """
    if existing is None and tokenizer.path is not None:
        path = user_path(tokenizer.path)
        existing = read_tokenizer(path / SentencePieceTokenizer.file_name if path.is_dir() else path)
    if fingerprint:
        for history, edition in product([earlier, UNKNOWN_HISTORY] if earlier else [earlier], READERS):
            with suppress(UserError):  # one edition may refuse what another reads
                if (corpus := _prepare(data, tokenizer, existing, history, edition)).fingerprint == fingerprint:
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


def cached_training_tokens(fingerprint: str | None, tokenizer: Tokenizer) -> tuple[np.ndarray, History] | None:
    """Those of the corpus with this fingerprint, and its documents, whichever lm left them in the cache."""
    for file in cache_root().glob(f"{TOKENS}/[!.]*/corpus.json"):
        with suppress(OSError, KeyError, UserError):
            is_it = read_json(file, TOKENS_VERSION)["fingerprint"] == fingerprint
            if is_it and (folder := find_cached(TOKENS, file.parent.name)):
                return streams.open_tokens(folder / "train.bin", tokenizer), History.load(folder / HISTORY_FILE)
    return None


def encode_for_scoring(data: DataConfig, tokenizer: Tokenizer, earlier: History = NO_HISTORY) -> Encoded:
    """All of `data.path`, laid out like `Corpus.val`."""
    reader = Reader(find_source("data.path", data.path, data.sha256), data, _known_people(earlier, tokenizer))
    [found] = survey(reader)
    documents = found.documents
    passages = streams.in_own_names(reader.passages("Tokenizing"), tokenizer, reader.edition)
    edges = array("q")
    tokens = np.concatenate(list(streams.encode_marked(passages, tokenizer, edges)))
    for warning in (
        skipped_files([reader.source]) + found.warnings + unknown_roles(tokenizer, reader.edition, documents)
    ):
        warn(warning)
    marked = streams.with_placeholders_marked(edges, tokens, tokenizer)
    lost = lost_share(tokenizer, reader.passages("Checking"))
    return Encoded(tokens, documents.bytes, marked, list(documents.turns), lost)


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
        people = _known_people(earlier, existing)
        split = split_text(data, [READERS[edition](source, data, people) for source in sources], earlier)
        tokenizer = _tokenizer_for(split, wanted, existing, edition)
        _write(folder, split, tokenizer, edition, data, earlier, people)
        if key() != key_at_start:
            raise UserError(f"{sources[0].name} changed while it was being read. Run again, or train on a copy.")

    key_at_start = key()
    folder = cached(TOKENS, key_at_start, build, source=sources[0].name.removeprefix("data.path="))
    corpus = _open(folder, key_at_start, wanted.symbols)
    return replace(corpus, warnings=skipped_files(sources) + corpus.warnings, stamps=stamps)


def _known_people(earlier: History, tokenizer: Tokenizer | None) -> dict[str, str]:
    """A model of lm 0.3 has no such record, but its pseudonyms are their own keys."""
    pseudonyms = {role: role for role in (tokenizer.roles if tokenizer else ()) if role.startswith("member-")}
    return pseudonyms | dict(entry.split("\t") for entry in earlier.people.tolist())


def _tokenizer_for(split: Split, wanted: TokenizerConfig, existing: Tokenizer | None, edition: int) -> Tokenizer:
    """It may add to the split's warnings."""
    symbols = SYMBOLS if split.has_placeholders else ()
    existing = existing and existing.with_symbols(symbols)
    if existing and wanted.add_roles:
        passages = split.train("Finding speakers")
        return existing.with_roles(dict.fromkeys(passage.role for passage in passages if passage.role is not None))
    if existing:
        return existing
    with_placeholders = replace(wanted, symbols=[*wanted.symbols, *symbols])
    tokenizer = train_tokenizer(split.train("Sampling"), split.total_bytes, with_placeholders, keeps_spaces=edition > 3)
    if tokenizer.vocab_size < wanted.vocab_size and wanted.type != "char":
        split.warnings.append(
            f"The text is too small for tokenizer.vocab_size={wanted.vocab_size}: "
            f"the vocabulary shrank to {tokenizer.vocab_size:,}."
        )
    return tokenizer


def _write(
    folder: Path,
    split: Split,
    tokenizer: Tokenizer,
    edition: int,
    data: DataConfig,
    earlier: History,
    people: dict[str, str],
) -> None:
    def write(file: Path, passages: Iterable[Passage]) -> tuple[np.ndarray, np.ndarray]:
        if edition > 1:
            passages = streams.in_own_names(passages, tokenizer, edition)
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
    lost = lost_share(tokenizer, split.val("Checking"))
    # Before the training text is cut, so that runs on more and less of it are scored alike.
    hashes = Text(train, tokenizer, train_text.turns).hashes()
    unseen = Text(val, tokenizer, val_text.turns).without(hashes, earlier.passages)
    scored = unseen if edition > 3 else Scored.all_of(streams.text_sizes(val, tokenizer, []))
    if scored.left_out and scored.is_empty:
        raise nothing_new(split.val_source)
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
    named = np.array(sorted(map("\t".join, people.items())), str)
    replace(History.of(train_text, val_text), people=named).save(folder / HISTORY_FILE)
    earlier.save(folder / INHERITED_FILE)
    is_new = np.ones(len(train), bool)
    if edition > 3 and len(earlier.passages):
        is_new = Text(train, tokenizer, train_text.turns).without(earlier.passages).flags
    np.savez_compressed(folder / "marks.npz", train_marked, val_marked, is_new, scored.flags, scored.sizes)

    summary = Summary(
        train_documents=train_documents,
        train_bytes=train_bytes,
        train_tokens=len(train),
        val_documents=len(val_text.keys),
        val_bytes=scored.bytes if scored.left_out else val_text.bytes,
        val_tokens=int(scored.flags.sum()) + 1,
        split_method=split.method,
        left_out=scored.left_out,
        overlap=unseen.left_out - scored.left_out,
        unknown_past=bool(earlier.has_gaps),
        lost=lost,
        roles=sorted(train_text.turns, key=lambda role: -train_text.trained_roles[role]),
        marked_roles=[role for role in train_text.turns if role not in train_text.trained_roles],
        notes=split.notes,
    )
    contents = [tokenizer.fingerprint, file_digest(train_file), file_digest(val_file)]
    if len(train_marked) or len(val_marked):  # without any, the fingerprint is that of stored runs
        contents += [hashlib.sha256(edges.astype("<i8").tobytes()).hexdigest() for edges in (train_marked, val_marked)]
    if edition > 3:  # so that no run of an earlier lm passes for one that leaves passages out
        contents.append(scored.fingerprint)
    val_fingerprint = val_text.hash.hexdigest()
    warnings = split.warnings + unknown_roles(tokenizer, edition, train_text, val_text) + summary.warnings()
    record = {
        "edition": edition,
        "tokenizer": tokenizer.kind,
        "fingerprint": digest(*contents),
        "val_fingerprint": digest(val_fingerprint, scored.fingerprint) if scored.fingerprint else val_fingerprint,
        "summary": asdict(summary),
        "warnings": warnings if edition == Reader.edition else [EARLIER_READING, *warnings],
    }
    write_json(folder / "corpus.json", record, TOKENS_VERSION)


def _open(folder: Path, cache_key: str, symbols: Sequence[str]) -> Corpus:
    record = read_json(folder / "corpus.json", TOKENS_VERSION)
    tokenizer = load_tokenizer(folder, record["tokenizer"])
    for symbol in symbols:
        tokenizer.token_id(symbol)  # refuses a symbol that an existing tokenizer would cut up
    with np.load(folder / "marks.npz") as stored:
        train_marked, val_marked, is_new, flags, sizes = stored.values()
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
        val_scored=Scored(flags, sizes, record["summary"]["left_out"]),
        train_is_new=is_new,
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
