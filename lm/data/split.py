"""Divides the text into a training and a validation part. Nothing here depends on the run's seed."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lm.data.config import DataConfig
from lm.data.passages import Passage
from lm.data.reader import Reader
from lm.data.speakers import merged_names
from lm.errors import UserError

DEFAULT_VAL_FRACTION = 0.05
DEFAULT_VAL_BYTES = 300_000
FEW_DOCUMENTS = 10

Part = Callable[[str], Iterator[Passage]]  # reads the part afresh, under a progress bar with this title


@dataclass(frozen=True)
class Split:
    train: Part
    val: Part
    method: str
    total_bytes: int  # of data.path
    warnings: list[str]


@dataclass(frozen=True)
class Survey:
    lengths: np.ndarray  # the characters in each document
    bytes: int
    turns: Counter[str]  # by speaker
    warnings: list[str]


def survey(*readers: Reader) -> list[Survey]:
    """Read each once, which refuses a broken or empty one. From then on they give each speaker one name."""
    surveys = [_measure(reader) for reader in readers]
    new_names = merged_names(role for found in surveys for role in found.turns) if readers[0].edition > 1 else {}
    for reader, found in zip(readers, surveys, strict=True):
        reader.new_names, turns = new_names, found.turns.copy()
        found.turns.clear()
        for role, count in turns.items():
            found.turns[new_names.get(role, role)] += count
    return surveys


def split_text(config: DataConfig, *readers: Reader) -> Split:
    """`readers` are those of data.path, and of data.val_path if it is set."""
    surveys = survey(*readers)
    reader, lengths, total_bytes, source = readers[0], surveys[0].lengths, surveys[0].bytes, readers[0].source
    warnings = list(dict.fromkeys(warning for found in surveys for warning in found.warnings))
    if len(readers) > 1:
        return Split(reader.passages, readers[1].passages, "data.val_path", total_bytes, warnings)

    fraction = config.val_fraction or min(DEFAULT_VAL_FRACTION, DEFAULT_VAL_BYTES / total_bytes)
    total = int(lengths.sum())
    if total < 2:
        raise UserError(f"{source.name} is one character, which leaves the validation part empty. Add text.")
    if config.split == "documents" and len(lengths) < 2:
        raise UserError(
            f"{source.name} is one document, so data.split=documents leaves the validation part empty. "
            "Set data.split=tail, or give data.val_path."
        )
    if config.split == "documents" or (config.split == "auto" and len(lengths) >= FEW_DOCUMENTS):
        held_out = _choose_documents(lengths, fraction * total)
        if config.split == "documents" or 0.5 <= lengths[held_out].sum() / (fraction * total) <= 2:
            train, val = (partial(_documents, reader, chosen) for chosen in (~held_out, held_out))
            return Split(train, val, "shuffled documents", total_bytes, warnings)
    boundary = min(max(int(total * (1 - fraction)), 1), total - 1)
    train, val = partial(_characters, reader, 0, boundary), partial(_characters, reader, boundary, total)
    return Split(train, val, "the end of the text", total_bytes, warnings)


def shuffled(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)  # NumPy never changes this generator's stream


def _measure(reader: Reader) -> Survey:
    lengths, total_bytes, turns = array("q"), 0, Counter[str]()
    for passage in reader.passages("Reading"):
        if passage.opens_document:
            lengths.append(0)
        lengths[-1] += len(passage.text)
        total_bytes += len(passage.text.encode())
        if passage.role is not None:
            turns[passage.role] += 1
    return Survey(np.frombuffer(lengths, np.int64), total_bytes, turns, reader.omissions.warnings(total_bytes))


def _choose_documents(lengths: np.ndarray, wanted: float) -> np.ndarray:
    """Take shuffled documents that bring the length nearer to `wanted`: at least one, and never all."""
    chosen = np.zeros(len(lengths), bool)
    missing = wanted
    for index in shuffled(len(lengths)):
        if lengths[index] < 2 * missing:
            chosen[index] = True
            missing -= lengths[index]
            if missing < 0.01 * wanted:
                break
    if chosen.all():
        chosen[lengths.argmin()] = False
    elif not chosen.any():
        chosen[lengths.argmin()] = True
    return chosen


def _documents(reader: Reader, chosen: np.ndarray, title: str) -> Iterator[Passage]:
    verdicts, keep = iter(chosen), False
    for passage in reader.passages(title):
        if passage.opens_document:
            keep = next(verdicts, False)
        if keep:
            yield passage


def _characters(reader: Reader, start: int, stop: int, title: str) -> Iterator[Passage]:
    position = 0
    for passage in reader.passages(title):
        if kept := passage.text[max(start - position, 0) : max(stop - position, 0)]:
            yield passage._replace(text=kept, opens_document=passage.opens_document or position <= start)
        position += len(passage.text)
