"""Divides the text into a training and a validation part. Nothing here depends on the run's seed."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lm.data.config import DataConfig
from lm.data.reading.passages import Passage, by_document
from lm.data.reading.reader import Reader
from lm.data.speakers import merged_names
from lm.data.splitting.documents import NO_HISTORY, History, Ledger
from lm.data.splitting.fresh_parts import Part, hold_out
from lm.data.splitting.held_out import by_content, by_position
from lm.errors import UserError


@dataclass(frozen=True)
class Split:
    """The two parts of a text, and how they were chosen."""

    train: Part
    val: Part
    method: str
    val_source: str  # its key and path
    total_bytes: int  # of data.path
    warnings: list[str]
    notes: list[str]  # on how data.path was read
    has_placeholders: bool


@dataclass(frozen=True)
class Survey:
    """What a first reading found."""

    documents: Ledger
    warnings: list[str]


def survey(*readers: Reader) -> list[Survey]:
    """Read each once, which refuses a broken or empty one. From then on they give each speaker one name."""
    ledgers = [Ledger() for _ in readers]
    for reader, documents in zip(readers, ledgers, strict=True):
        deque(documents.watch(reader.passages("Reading")), maxlen=0)
    roles = [role for documents in ledgers for role in documents.turns]
    surveys = []
    for reader, documents in zip(readers, ledgers, strict=True):
        if reader.edition > 1:
            reader.new_names = merged_names(roles)
        turns: Counter[str] = Counter()
        for role, count in documents.turns.items():
            turns[reader.new_names.get(role, role)] += count
        documents.turns = turns
        surveys.append(Survey(documents, reader.omissions.warnings(documents.bytes)))
    return surveys


def split_text(config: DataConfig, readers: list[Reader], earlier: History = NO_HISTORY) -> Split:
    """`readers` are those of data.path, and of data.val_path if it is set. `earlier` is the starting model's."""
    surveys = survey(*readers)
    warnings = list(dict.fromkeys(warning for found in surveys for warning in found.warnings))
    reader, documents = readers[-1], surveys[-1].documents  # which give the validation part
    if config.val_path is None:
        cuts = _past_known_documents(reader, documents, _cuts(reader, documents, config, earlier), earlier)
        train: Part = partial(training_side, reader, cuts)
        method = _method(cuts, documents)
    else:
        cuts = _past_known_documents(reader, documents, np.zeros_like(documents.lengths), earlier)
        train = readers[0].passages
        method = "data.val_path"
        if cuts.any():
            warnings.append(
                f"The model of train.init_from was trained on {np.count_nonzero(cuts):,} of the documents in "
                "data.val_path, or on their start. That text is left out of the score."
            )
    val: Part = partial(validation_side, reader, cuts)
    if config.fresh_part is not None:
        train, val = hold_out(train, config.fresh_part, earlier)
        method = f"part {config.fresh_part} of the training text"
    logs = [each.logs.conversations for each in readers]
    # Before the fourth edition, a log without a link or the like got no tokens for them.
    used = (log.messages if reader.edition > 3 else log.placeholders.total() for log in logs)
    has_placeholders = config.placeholders and any(used)
    notes = readers[0].omissions.notes
    return Split(train, val, method, reader.source.name, surveys[0].documents.bytes, warnings, notes, has_placeholders)


def nothing_new(source: str) -> UserError:
    return UserError(
        f"All the validation text from {source} also occurs in the training text, or in that of train.init_from, so "
        "it cannot give an honest score. Give text that is new to the model as data.val_path."
    )


def training_side(reader: Reader, cuts: np.ndarray, title: str) -> Iterator[Passage]:
    for cut, document in zip(cuts, by_document(reader.passages(title)), strict=False):
        left = int(cut)
        for passage in document:
            if left > 0:
                yield passage if len(passage.text) <= left else passage._replace(text=passage.text[:left])
            left -= len(passage.text)


def validation_side(reader: Reader, cuts: np.ndarray, title: str) -> Iterator[Passage]:
    for cut, document in zip(cuts, by_document(reader.passages(title)), strict=False):
        left = int(cut)
        for passage in document:
            if left < len(passage.text):
                yield passage if left < 0 else passage._replace(text=passage.text[left:], opens_document=True)
            left -= len(passage.text)


def _cuts(reader: Reader, documents: Ledger, config: DataConfig, earlier: History) -> np.ndarray:
    lengths = documents.lengths
    if config.holds_out_by == "content":
        cuts = by_content(documents, config, earlier, reader.logs.conversations.lots, reader.edition)
    else:
        cuts = by_position(lengths, documents.bytes, config)
    if cuts.any() and ((cuts < lengths).any() or earlier):
        return cuts
    if config.split == "documents":
        raise UserError(
            f"{reader.source.name} is one document, so data.split=documents leaves the validation part empty. "
            "Set data.split=tail, or give data.val_path."
        )
    raise UserError(f"{reader.source.name} is one character, which leaves the validation part empty. Add text.")


def _past_known_documents(reader: Reader, documents: Ledger, cuts: np.ndarray, earlier: History) -> np.ndarray:
    """lm 0.3 knew only documents and their starts. Its runs keep that split, and may leave nothing more to go by."""
    if earlier and (reader.edition < 4 or not len(earlier.passages)):
        cuts = cuts.copy()
        for index, document in zip(range(len(cuts)), by_document(reader.passages("Comparing")), strict=False):
            if cuts[index] < documents.lengths[index]:
                cuts[index] = max(cuts[index], earlier.trained_start(passage.text for passage in document))
    if (cuts == documents.lengths).all():
        raise nothing_new(reader.source.name)
    return cuts


def _method(cuts: np.ndarray, documents: Ledger) -> str:
    if not ((cuts > 0) & (cuts < documents.lengths)).any():
        return "whole documents"
    is_tail = not cuts[np.argmax(cuts < documents.lengths) + 1 :].any()
    return "the end of the text" if is_tail else "the ends of long documents"
