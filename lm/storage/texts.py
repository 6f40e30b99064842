"""The text behind a stored run: its tokens again, and the documents that it and its ancestors have met."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from lm.console import warn
from lm.data.config import DataConfig, TokenizerConfig
from lm.data.corpus import READERS, Corpus, prepare
from lm.data.reading.reader import Reader
from lm.data.reading.sources import find_download, find_source, urls_in
from lm.data.splitting.documents import HISTORY_FILE, INHERITED_FILE, NO_HISTORY, History, Ledger
from lm.data.splitting.held_out import by_position
from lm.data.splitting.split import survey, training_side, validation_side
from lm.data.tokenizers.base import Tokenizer
from lm.errors import UserError
from lm.files import atomic
from lm.storage.folder import RunFolder
from lm.storage.model_folder import find_model

MOST_COMPARISONS = 2 * 10**8  # of documents, in the search for a text as it was before it grew


def corpus_of(run: RunFolder, tokenizer: Tokenizer) -> Corpus:
    """From its files as they are now. The fingerprint tells whether they have changed."""
    data = DataConfig(**run.config()["data"])
    return prepare(data, TokenizerConfig(add_roles=False), tokenizer, run.manifest().data_fingerprint, inherited(run))


def keep_history(run: RunFolder, corpus: Corpus, with_inherited: bool) -> None:
    """Beside the model and not in it: whoever has these files can test a guess at a document."""
    with atomic(run.path / HISTORY_FILE) as draft:
        shutil.copyfile(corpus.folder / HISTORY_FILE, draft)
    if with_inherited:
        _inherited_in(corpus.folder).save(run.path / INHERITED_FILE)


def inherited(run: RunFolder) -> History:
    """What its split took into account."""
    return _inherited_in(run.path)


def _inherited_in(folder: Path) -> History:
    file = folder / INHERITED_FILE
    return History.load(file) if file.is_file() else NO_HISTORY


def history_of(model_path: str, exactly: bool) -> History:
    """Of a model and its ancestors. Unless `exactly`, a text that has changed since counts as trained on, all of it."""
    stored = find_model(model_path)
    if run := stored.run:
        return _own_history(run, exactly) | _history_before(run, exactly)
    if "run" in stored.provenance and not exactly:
        _say_unknown(f"{model_path} is without its run's folder")
    return NO_HISTORY


def _history_before(run: RunFolder, exactly: bool) -> History:
    parent = run.config()["train"]["init_from"]
    if not parent or (run.path / INHERITED_FILE).is_file():
        return inherited(run)
    try:
        find_model(parent)
    except UserError:
        _say_unknown(f"{run.path} started from {parent}, which is gone")
        return NO_HISTORY
    return history_of(parent, exactly)


def _say_unknown(reason: str) -> None:
    warn(f"{reason}, so lm cannot tell what it was trained on. If some of this text, give new text as data.val_path.")


def _own_history(run: RunFolder, exactly: bool) -> History:
    if (run.path / HISTORY_FILE).is_file():
        return History.load(run.path / HISTORY_FILE)
    data = DataConfig(**run.config()["data"])
    everything = None
    for reader, documents in _readings(data):
        everything = everything or History.of(documents, Ledger())
        if data.val_path is None and (history := _replayed_split(run, data, reader, documents)):
            return history
    if everything is None and not exactly:
        _say_unknown(f"The text of {run.path} is gone")
    return NO_HISTORY if everything is None or exactly else everything


def _readings(data: DataConfig) -> Iterator[tuple[Reader, Ledger]]:
    """By each edition that can read the text. Nothing is downloaded for this."""
    if all(find_download(url, data.sha256) for url in urls_in(data.path)):
        for kind in READERS.values():
            with suppress(UserError):
                reader = kind(find_source("data.path", data.path, data.sha256), data)
                yield reader, survey(reader)[0].documents


def _replayed_split(run: RunFolder, data: DataConfig, reader: Reader, documents: Ledger) -> History | None:
    """A run of lm 0.2 kept no history. Its validation text shows how many of today's documents it had."""
    lengths = documents.lengths
    sizes = documents.sizes
    val_bytes = run.result().val_bytes if run.has_result() else None
    for count in range(len(lengths), 0, -1)[: 1 + MOST_COMPARISONS // len(lengths)]:
        cuts = by_position(lengths[:count], int(sizes[:count].sum()), data)
        if count == len(lengths) or sizes[:count][cuts == 0].sum() == val_bytes:
            history, fingerprint = _read_split(reader, cuts)
            if fingerprint == run.manifest().val_fingerprint:
                return history
    return None


def _read_split(reader: Reader, cuts: np.ndarray) -> tuple[History, str]:
    train = Ledger()
    val = Ledger()
    for _ in train.watch(training_side(reader, cuts, "Comparing")):
        pass
    for _ in val.watch(validation_side(reader, cuts, "Comparing")):
        pass
    return History.of(train, val), val.hash.hexdigest()
