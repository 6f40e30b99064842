"""The text behind a stored model: its tokens again, and all that it and its ancestors were trained on."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from lm.data.config import DataConfig, TokenizerConfig
from lm.data.corpus import Corpus, cached_training_tokens, prepare
from lm.data.history import HISTORY_FILE, INHERITED_FILE, NO_HISTORY, UNKNOWN_HISTORY, History, TokenizedText
from lm.data.reading.reader import Reader
from lm.data.reading.sources import find_download, urls_in
from lm.data.split import divide, edges_of_ends, survey
from lm.data.token_streams import encode_passages
from lm.data.tokenizers.base import Tokenizer
from lm.errors import UserError
from lm.storage.folder import RunFolder
from lm.storage.model_folder import StoredModel, find_model


def corpus_of(run: RunFolder, tokenizer: Tokenizer) -> Corpus:
    """Prepare a run's corpus from its files as they are now. The fingerprint tells whether they have changed."""
    data = DataConfig(**run.config()["data"])
    return prepare(data, TokenizerConfig(add_roles=False), tokenizer, run.manifest().data_fingerprint, inherited(run))


def keep_history(run: RunFolder, corpus: Corpus) -> None:
    """Save it beside the model and not in it, since whoever has these files can test a guess at the text."""
    documents = History.load(corpus.folder / HISTORY_FILE)
    replace(documents, passages=corpus.text(corpus.train).hashes()).save(run.path / HISTORY_FILE)
    if (ancestors := corpus.inherited()) or ancestors.has_gaps:
        ancestors.save(run.path / INHERITED_FILE)


def inherited(run: RunFolder) -> History:
    """Read the history that its split took into account."""
    if (file := run.path / INHERITED_FILE).is_file():
        return History.load(file)
    return UNKNOWN_HISTORY if run.config()["train"]["init_from"] else NO_HISTORY


def history_of(model_path: str) -> History:
    """Find all that a model and its ancestors were trained on."""
    stored = find_model(model_path)
    if not (run := stored.run):
        ancestors = UNKNOWN_HISTORY if stored.provenance.get("fine_tuned") else NO_HISTORY
        return (_from_cache(stored) or UNKNOWN_HISTORY) | ancestors
    ancestors = inherited(run)
    if ancestors.has_gaps and not len(ancestors.passages):  # before lm 0.4, a run kept no passages
        with suppress(UserError):
            ancestors = replace(ancestors, has_gaps=False) | history_of(run.config()["train"]["init_from"])
    return _own_history(run, stored) | ancestors


def _own_history(run: RunFolder, stored: StoredModel) -> History:
    file = run.path / HISTORY_FILE
    kept = History.load(file) if file.is_file() else UNKNOWN_HISTORY
    if not kept.has_gaps:
        return kept
    if found := _from_cache(stored):
        return found
    data = DataConfig(**run.config()["data"])
    if all(find_download(url, data.sha256) for url in urls_in(data.path)):  # nothing is downloaded for this
        tokenizer = stored.tokenizer()
        with suppress(UserError):
            corpus_of(run, tokenizer)  # this puts its tokens in the cache again, unless the text has changed
        with suppress(UserError):
            return _from_cache(stored) or replace(kept, passages=_still_there(data, kept, tokenizer))
    return kept


def _still_there(data: DataConfig, kept: History, tokenizer: Tokenizer) -> np.ndarray:
    """Hash the trained passages of a text that has changed. Without a record of its documents, all of it counts."""
    reader = Reader.of(replace(data, mentions=tokenizer.reads_mentions))
    [documents] = survey(reader)
    cuts = kept.trained_starts(reader.passages("Comparing")) if kept else documents.lengths
    trained, _ = divide(reader.passages, edges_of_ends(cuts, documents.lengths))
    tokens = np.concatenate([[tokenizer.eod_id], *encode_passages(trained("Comparing"), tokenizer)])
    return TokenizedText(tokens, tokenizer).hashes()


def _from_cache(stored: StoredModel) -> History | None:
    """A model names its tokens by a fingerprint alone, so this finds them only where they were made."""
    tokenizer = stored.tokenizer()
    if not (found := cached_training_tokens(stored.provenance.get("data_fingerprint"), tokenizer)):
        return None
    tokens, documents = found
    passages = TokenizedText(tokens, tokenizer, stored.provenance.get("roles", [])).hashes()
    return replace(documents, passages=passages, has_gaps=False)
