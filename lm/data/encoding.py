"""Turning a text into tokens: split in two and written to a folder of the cache, or whole, to be scored."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lm.console import warn
from lm.data import token_streams as streams
from lm.data.cache import TOKENS_VERSION, digest
from lm.data.config import DataConfig, TokenizerConfig, source_names
from lm.data.history import HISTORY_FILE, INHERITED_FILE, NO_HISTORY, History, Scored, TextStats, TokenizedText
from lm.data.placeholders import READS_MENTIONS, SYMBOLS
from lm.data.reading.formats import LATEST_EDITION
from lm.data.reading.passages import Part, joined
from lm.data.reading.reader import Reader
from lm.data.reading.sources import TextSource
from lm.data.split import Split, nothing_new, split_text, survey
from lm.data.summary import Summary, lost_share, unknown_roles
from lm.data.tokenizers.base import Tokenizer
from lm.data.tokenizers.own import train_tokenizer
from lm.errors import UserError
from lm.files import file_digest, write_json

EARLIER_READING = (
    "This run keeps the tokens that it started with, which an earlier version of lm made. A new run may read, split "
    "and score the text in another way, as `lm data` shows."
)


class Encoded(NamedTuple):
    """A text that is to be scored."""

    tokens: np.ndarray
    bytes: int
    marked: np.ndarray  # as `Corpus.val_marked`
    roles: list[str]
    lost: float  # the share of the text that the tokenizer loses


def encode_for_scoring(data: DataConfig, tokenizer: Tokenizer, earlier: History = NO_HISTORY) -> Encoded:
    """Tokenize all of `data.path`, laid out like `Corpus.val`."""
    data = replace(data, mentions=data.mentions and tokenizer.reads_mentions)
    reader = Reader.of(data, _known_people(earlier, tokenizer))
    [documents] = survey(reader)
    passages = streams.in_own_names(reader.passages("Tokenizing"), tokenizer, reader.edition)
    edges: list[int] = []
    tokens = np.concatenate(list(streams.encode_passages(passages, tokenizer, edges)))
    for warning in reader.warnings + unknown_roles(tokenizer, reader.edition, documents):
        warn(warning)
    lost = lost_share(tokenizer, reader.passages("Checking"))
    return Encoded(tokens, documents.bytes, np.array(edges, np.int64), list(documents.turns), lost)


def _known_people(earlier: History, tokenizer: Tokenizer | None) -> dict[str, str]:
    """Find the names that a model has for people. One of lm 0.3 kept no record, but its pseudonyms are their keys."""
    pseudonyms = {role: role for role in (tokenizer.roles if tokenizer else ()) if role.startswith("member-")}
    return pseudonyms | dict(entry.split("\t") for entry in earlier.people.tolist())


def _tokenizer_for(
    split: Split, wanted: TokenizerConfig, existing: Tokenizer | None, symbols: list[str], edition: int
) -> Tokenizer:
    """Train the tokenizer, or extend the existing one. This may add to the split's warnings."""
    existing = existing and existing.with_symbols(symbols)
    if existing and wanted.add_roles:
        passages = split.train("Finding speakers")
        return existing.with_roles(passage.role for passage in passages if passage.role)
    if existing:
        return existing
    with_placeholders = replace(wanted, symbols=[*wanted.symbols, *symbols])
    tokenizer = train_tokenizer(split.train("Sampling"), split.total_bytes, with_placeholders, keeps_spaces=edition > 3)
    if tokenizer.vocab_size < wanted.vocab_size and wanted.type != "char":
        split.warnings.append(
            f"The text is too small for tokenizer.vocab_size={wanted.vocab_size}: "
            f"the vocabulary shrank to {tokenizer.vocab_size:,} tokens."
        )
    return tokenizer


def write_corpus(
    folder: Path,
    sources: list[TextSource],
    data: DataConfig,
    wanted: TokenizerConfig,
    existing: Tokenizer | None,
    earlier: History,
    edition: int,
) -> None:
    """Split the text, and fill the folder with the tokens of both parts, their tokenizer and their summary."""
    people = _known_people(earlier, existing)
    # A model that has read a log's names as text goes on so. Otherwise the text that it was trained on would look new.
    keeps_names = data.mentions and existing and existing.placeholder_ids and not existing.reads_mentions
    data = replace(data, mentions=False) if keeps_names else data
    readers = [Reader(source, data, people, edition) for source in sources]
    split = split_text(data, readers, earlier)
    if keeps_names and edition > 3:
        split.warnings.append("The starting model read speakers' names as text, so this run has data.mentions=false.")
    symbols = []
    # Before the fourth edition, a log without a link or the like got no tokens for them.
    if data.placeholders and any(
        each.logs.entries if edition > 3 else each.logs.placeholders.total() for each in readers
    ):
        symbols = [*SYMBOLS, READS_MENTIONS] if data.mentions and edition > 3 else [*SYMBOLS]
    tokenizer = _tokenizer_for(split, wanted, existing, symbols, edition)

    def write(file: Path, parts: Sequence[Part], text: TextStats, title: str) -> streams.Stream:
        edges: list[int] = []
        sizes = np.zeros(len(parts), np.int64)
        with file.open("wb") as out:
            for source, part in enumerate(parts):
                passages = streams.in_own_names(text.watch(part(title)), tokenizer, edition)
                for tokens in streams.encode_passages(passages, tokenizer, edges, sizes.sum()):
                    out.write(tokens.tobytes())
                    sizes[source] += len(tokens)
        return streams.Stream(streams.open_tokens(file, tokenizer), np.array(edges, np.int64), sizes)

    train_file, val_file = folder / "train.bin", folder / "val.bin"
    train_text, val_text = TextStats(), TextStats()
    uncut = write(train_file, split.train_by_source, train_text, "Tokenizing")
    val, val_marked, val_sizes = write(val_file, split.val_by_source, val_text, "Holding out")
    train_documents, train_bytes = len(train_text.keys), train_text.bytes
    lost = lost_share(tokenizer, split.val("Checking"))
    # Before the training text is cut, so that runs on more and less of it are scored alike.
    hashes = TokenizedText(uncut.tokens, tokenizer, train_text.turns).hashes()
    unseen = TokenizedText(val, tokenizer, val_text.turns).without(hashes, earlier.passages)
    scored = unseen if edition > 3 else Scored.all_of(streams.text_sizes(val, tokenizer, []))
    if scored.left_out and scored.is_empty:
        raise nothing_new(sources[-1].name)
    weighted = uncut
    for name, weight, size in zip(source_names(data.path), data.weights or (), uncut.sizes, strict=False):
        if weight and not size:
            raise UserError(f"{name} adds no training text of its own to data.path. Remove it, or set its weight to 0.")
    if data.weights and not all(data.weights):  # The model sees neither the text nor the speakers of those.
        weighted = uncut.at(np.flatnonzero(np.repeat(np.array(data.weights, bool), uncut.sizes)))
        train_text = TextStats.of(joined(list(compress(split.train_by_source, data.weights)))("Reading"))
    sampled = weighted.cut(data.max_tokens, streams.sample_documents)
    train, train_marked, train_sizes = sampled.cut(data.thin_to, streams.even_stretches)
    if len(train) < len(uncut.tokens):
        train_file.write_bytes(train.tobytes())
        train_documents = int((train == tokenizer.eod_id).sum())
        train_bytes = int(streams.text_sizes(train, tokenizer, []).sum())
    tokenizer.save(folder)
    named = np.array(sorted(map("\t".join, people.items())), str)
    replace(History.of(train_text, val_text), people=named).save(folder / HISTORY_FILE)
    earlier.save(folder / INHERITED_FILE)
    is_new = np.ones(len(train), bool)
    if edition > 3 and len(earlier.passages):
        is_new = TokenizedText(train, tokenizer, train_text.turns).without(earlier.passages).flags
    marks = train_marked, val_marked, train_sizes, val_sizes, is_new, scored.flags, scored.sizes
    np.savez_compressed(folder / "marks.npz", *marks)

    summary = Summary(
        train_documents=train_documents,
        train_bytes=train_bytes,
        train_tokens=len(train),
        val_documents=len(val_text.keys),
        val_bytes=scored.bytes if scored.left_out else val_text.bytes,
        val_tokens=scored.count + 1,
        split_method=split.method,
        left_out=scored.left_out,
        overlap=unseen.left_out - scored.left_out,
        unknown_past=bool(earlier.has_gaps),
        lost=lost,
        roles=sorted(train_text.turns, key=lambda role: -train_text.trained_roles[role]),
        marked_roles=[role for role in train_text.turns if role not in train_text.trained_roles],
        notes=readers[0].logs.notes,
    )
    contents = [tokenizer.fingerprint, file_digest(train_file), file_digest(val_file)]
    if len(train_marked) or len(val_marked):  # without any, the fingerprint is that of stored runs
        contents += [hashlib.sha256(edges.astype("<i8").tobytes()).hexdigest() for edges in (train_marked, val_marked)]
    if edition > 3:  # Otherwise a run of an earlier lm could pass for one that leaves seen passages out.
        contents.append(scored.fingerprint)
    if len(train_sizes) > 1:
        contents.append(digest(train_sizes.tolist(), data.shares))
    val_fingerprint = val_text.hash.hexdigest()
    warnings = split.warnings + unknown_roles(tokenizer, edition, train_text, val_text) + summary.warnings()
    record = {
        "edition": edition,
        "shares": data.shares,
        "tokenizer": tokenizer.kind,
        "fingerprint": digest(*contents),
        "val_fingerprint": digest(val_fingerprint, scored.fingerprint) if scored.fingerprint else val_fingerprint,
        "summary": asdict(summary),
        "warnings": warnings if edition == LATEST_EDITION else [EARLIER_READING, *warnings],
    }
    write_json(folder / "corpus.json", record, TOKENS_VERSION)
