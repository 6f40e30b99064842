"""Writes a corpus into a folder: its tokenizer, its tokens and what is known about them."""

import functools
import hashlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from lm.data import token_streams as streams
from lm.data.cache import digest
from lm.data.config import DataConfig, TokenizerConfig
from lm.data.reading.passages import Passage
from lm.data.reading.reader import Reader
from lm.data.speakers import name_among
from lm.data.splitting.documents import History, Ledger
from lm.data.splitting.split import Split, split_text
from lm.data.summary import Summary, loses_text, shared_fraction, unknown_roles
from lm.data.token_streams import edges_in_sample, encode_marked
from lm.data.tokenizers.own import Tokenizer
from lm.data.tokenizers.training import train_tokenizer
from lm.files import file_digest, write_json

LAYOUT_VERSION = 3
HISTORY_FILE = "documents.npz"
INHERITED_FILE = "inherited_documents.npz"
EARLIER_READING = (
    "This run keeps the tokens that it started with, which an earlier lm made. A new run would read the text "
    "more completely, as `lm data` shows."
)


def write_corpus(
    folder: Path,
    readers: list[Reader],
    data: DataConfig,
    wanted: TokenizerConfig,
    existing: Tokenizer | None,
    earlier: History,
) -> None:
    split, edition = split_text(data, readers, earlier), readers[0].edition
    warnings = [EARLIER_READING] * (edition < Reader.edition) + split.warnings
    tokenizer = _tokenizer_for(split, wanted, existing, warnings)
    tokenizer.save(folder)

    def write(file: Path, passages: Iterable[Passage]) -> tuple[np.ndarray, np.ndarray]:
        named, edges = in_own_names(passages, tokenizer) if edition > 1 else passages, array("q")
        streams.write_tokens(file, encode_marked(named, tokenizer, edges))
        return streams.open_tokens(file, tokenizer), np.array(edges, np.int64)

    train_file, val_file = folder / "train.bin", folder / "val.bin"
    train_text, val_text = streams.Tally(), streams.Tally()
    train_documents, val_documents = Ledger(), Ledger()
    train, train_marked = write(train_file, train_documents.watch(train_text.watch(split.train("Tokenizing"))))
    val, val_marked = write(val_file, val_documents.watch(val_text.watch(split.val("Holding out"))))
    History.of(train_documents, val_documents).save(folder / HISTORY_FILE)
    if earlier:
        earlier.save(folder / INHERITED_FILE)
    if data.max_tokens is not None and data.max_tokens < len(train):
        train_marked = edges_in_sample(train_marked, train, tokenizer.eod_id, data.max_tokens)
        streams.write_tokens(folder / "cut.bin", streams.sample_documents(train, tokenizer.eod_id, data.max_tokens))
        train = streams.open_tokens((folder / "cut.bin").replace(train_file), tokenizer)
        train_text.documents, train_text.bytes = streams.count_text(train, tokenizer)
    np.save(folder / "train_marked.npy", train_marked)
    np.save(folder / "val_marked.npy", val_marked)

    summary = Summary(
        train_documents=train_text.documents,
        train_bytes=train_text.bytes,
        train_tokens=len(train),
        val_documents=val_text.documents,
        val_bytes=val_text.bytes,
        val_tokens=len(val),
        split_method=split.method,
        overlap=shared_fraction(train, val, tokenizer.eod_id, val_text.bytes / len(val)),
        loses_text=bool(existing) and loses_text(tokenizer, (passage.text for passage in split.val("Checking"))),
        roles=list(train_text.roles),
        marked_roles=[role for role, trained in train_text.roles.items() if not trained],
    )
    marks = [hashlib.sha256(edges.astype("<i8").tobytes()).hexdigest() for edges in (train_marked, val_marked)]
    marks *= len(train_marked) + len(val_marked) > 0  # without any, the fingerprint is that of stored runs
    record = {
        "edition": edition,
        "tokenizer": tokenizer.kind,
        "fingerprint": digest(tokenizer.fingerprint, file_digest(train_file), file_digest(val_file), *marks),
        "val_fingerprint": val_text.hash.hexdigest(),
        "summary": asdict(summary),
        "warnings": warnings + unknown_roles(tokenizer, train_text, val_text) + summary.warnings(),
    }
    write_json(folder / "corpus.json", record, LAYOUT_VERSION)


def in_own_names(passages: Iterable[Passage], tokenizer: Tokenizer) -> Iterator[Passage]:
    """With each speaker called what the tokenizer calls them."""
    own_name = functools.cache(functools.partial(name_among, known=tokenizer.roles))
    for passage in passages:
        name = passage.role and own_name(passage.role)
        yield passage if name == passage.role else passage._replace(role=name)


def _tokenizer_for(split: Split, wanted: TokenizerConfig, existing: Tokenizer | None, warnings: list[str]) -> Tokenizer:
    if existing and wanted.add_roles:
        passages = split.train("Finding speakers")
        return existing.with_roles(dict.fromkeys(passage.role for passage in passages if passage.role is not None))
    if existing:
        return existing
    tokenizer = train_tokenizer(split.train("Sampling"), split.total_bytes, wanted)
    if tokenizer.vocab_size < wanted.vocab_size and wanted.type != "char":
        warnings.append(
            f"The text is too small for tokenizer.vocab_size={wanted.vocab_size}: "
            f"the vocabulary shrank to {tokenizer.vocab_size:,}."
        )
    return tokenizer
