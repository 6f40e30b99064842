"""Divides the text into a training and a validation part. Nothing here depends on the run's seed."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from lm.data.config import DataConfig
from lm.data.reading.passages import Part, Passage
from lm.data.reading.reader import Reader
from lm.data.speakers import merged_names
from lm.data.splitting.documents import NO_HISTORY, History, TextStats
from lm.data.splitting.held_out import by_content, by_position, fresh_part
from lm.errors import UserError


@dataclass(frozen=True)
class Split:
    """The two parts of a text, and how they were chosen."""

    train: Part
    val: Part
    method: str
    total_bytes: int  # of data.path
    warnings: list[str]
    notes: list[str]  # on how data.path was read
    has_placeholders: bool


def survey(*readers: Reader) -> list[TextStats]:
    """Read each once, which refuses a broken or empty one. From then on they give each speaker one name."""
    surveys = [TextStats.of(reader.passages("Reading")) for reader in readers]
    new_names = merged_names(role for documents in surveys for role in documents.turns)
    for reader, documents in zip(readers, surveys, strict=True):
        reader.warnings = reader.omissions.warnings(documents.bytes)
        if reader.edition > 1:
            reader.new_names = new_names
            documents.turns = Counter(new_names.get(role, role) for role in documents.turns.elements())
    return surveys


def split_text(config: DataConfig, readers: list[Reader], earlier: History = NO_HISTORY) -> Split:
    """`readers` are those of data.path, and of data.val_path if it is set. `earlier` is the starting model's."""
    surveys = survey(*readers)
    warnings = list(dict.fromkeys(warning for reader in readers for warning in reader.warnings))
    reader = readers[-1]  # It gives the validation part.
    lengths = surveys[-1].lengths
    cuts = _cuts(reader, surveys[0], config, earlier) if config.val_path is None else np.zeros_like(lengths)
    # lm 0.3 knew only documents and their starts. Its runs keep that split, and may leave nothing more to go by.
    if earlier and (reader.edition < 4 or not len(earlier.passages)):
        cuts = np.maximum(cuts, earlier.trained_starts(reader.passages("Comparing"), needed=cuts < lengths))
    if (cuts == lengths).all():
        raise nothing_new(reader.source.name)

    train, val = divide(reader.passages, edges_of_ends(cuts, lengths))
    method = _method(cuts, lengths)
    if config.val_path is not None:
        train = readers[0].passages
        method = "data.val_path"
        if cuts.any():
            warnings.append(
                f"The model of train.init_from was trained on {np.count_nonzero(cuts):,} of the documents in "
                "data.val_path, or on their start. That text is left out of the score."
            )
    if config.fresh_part is not None:
        train, val = divide(train, fresh_part(train, config.fresh_part, earlier))
        method = f"part {config.fresh_part} of the training text"
    logs = [each.logs.conversations for each in readers]
    # Before the fourth edition, a log without a link or the like got no tokens for them.
    used = (log.messages if reader.edition > 3 else log.placeholders.total() for log in logs)
    has_placeholders = config.placeholders and any(used)
    notes = readers[0].omissions.notes
    return Split(train, val, method, surveys[0].bytes, warnings, notes, has_placeholders)


def nothing_new(source: str) -> UserError:
    return UserError(
        f"All the validation text from {source} also occurs in the training text, or in that of train.init_from, so "
        "it cannot give an honest score. Give text that is new to the model as data.val_path."
    )


def edges_of_ends(cuts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Find the edges of what follows the cut in each document."""
    ends = lengths.cumsum()
    return np.column_stack([ends - lengths + cuts, ends])[cuts < lengths].ravel()


def divide(text: Part, edges: np.ndarray) -> tuple[Part, Part]:
    """Give the text without some stretches, and those. `edges` are the characters where they begin and end, in turn."""
    places = edges.tolist()

    def side(inside: bool, title: str) -> Iterator[Passage]:
        position = 0
        was_wanted = False
        for passage in text(title):
            end = position + len(passage.text)
            within = places[bisect_right(places, position) : bisect_left(places, end)]
            for first, last in pairwise([position, *within, end]):
                is_wanted = bisect_right(places, first) % 2 == inside
                if is_wanted:
                    stretch = passage.text[first - position : last - position]
                    # What follows a gap opens a document.
                    yield passage._replace(text=stretch, opens_document=passage.opens_document or not was_wanted)
                was_wanted = is_wanted
            position = end

    return partial(side, False), partial(side, True)


def _cuts(reader: Reader, documents: TextStats, config: DataConfig, earlier: History) -> np.ndarray:
    lengths = documents.lengths
    if config.holds_out_by == "content":
        cuts = by_content(documents, config, earlier, reader.logs.conversations.split_keys, reader.edition)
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


def _method(cuts: np.ndarray, lengths: np.ndarray) -> str:
    if not ((cuts > 0) & (cuts < lengths)).any():
        return "whole documents"
    is_tail = not cuts[np.argmax(cuts < lengths) + 1 :].any()
    return "the end of the text" if is_tail else "the ends of long documents"
