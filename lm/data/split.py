"""Dividing a text into a training part and a held-out part. Nothing here depends on the run's seed."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lm.data.config import FRESH_PARTS, DataConfig
from lm.data.history import NO_HISTORY, ContentHash, History, TextStats
from lm.data.reading.passages import Part, Passage, by_document, joined
from lm.data.reading.reader import Reader
from lm.data.speakers import merged_names
from lm.data.token_streams import shuffled
from lm.errors import UserError

# Each way of splitting gives a cut for every document: the number of its first characters that are for training.
USUAL_SHARE = 0.05
MOST_BYTES = 300_000
FLOOR_BYTES = 5_000
FLOOR_SHARE = 0.2  # the most that is held out to reach the floor
SHORT_BYTES = 2 * FLOOR_BYTES
HUGE_BYTES = 2 * MOST_BYTES
FEW_DOCUMENTS = 10
TOO_LITTLE = 0.5  # times the share that was asked for
TOO_MUCH = 1.5


def by_content(
    documents: TextStats, config: DataConfig, earlier: History, split_keys: np.ndarray, edition: int
) -> np.ndarray:
    """Each document has a rank that follows from its content, and the lowest are held out.

    More text can only tighten each limit here, so no training text becomes validation text when documents are added.
    Few documents can miss the share by far in that way, and then the share comes first.
    `split_keys` give the ranks of the last documents: a log's conversations, which can still grow.
    """
    keys, lengths, sizes = documents.keys, documents.lengths, documents.sizes
    share = config.val_fraction or max(_usual_share(documents.bytes), min(FLOOR_SHARE, FLOOR_BYTES / documents.bytes))
    if config.split == "tail":
        return _tail(lengths, share)
    # Ranks run from 0 to 1. What an ancestor held out stays so, and what one trained on is never chosen.
    ranks = np.append(keys[: len(keys) - len(split_keys)], split_keys) / 2.0**64
    threshold = config.val_fraction or USUAL_SHARE
    ranks[np.isin(keys, earlier.held_out) & (ranks >= threshold)] *= threshold
    ranks[np.isin(keys, earlier.trained)] = np.inf
    if config.split == "documents":
        whole = _lowest(ranks, sizes, config.val_fraction) | (ranks == ranks.min())
        return np.where(whole & (keys != keys[ranks.argmax()]), 0, lengths)

    first_copies = np.unique(keys, return_index=True)[1]
    is_huge = (sizes > HUGE_BYTES) | (sizes > sizes[first_copies].sum() / 2)
    whole = _lowest(np.where(is_huge, np.inf, ranks), sizes, config.val_fraction)
    gives_its_end = is_huge | ((sizes > SHORT_BYTES) & (sizes[whole].sum() < FLOOR_BYTES))
    ends = np.maximum(1, (lengths * (1 - share)).astype(np.int64))
    cuts = np.where(whole, 0, np.where(gives_its_end, ends, lengths))
    if (cuts == lengths).all():
        cuts[ranks == ranks.min()] = 0
    if not cuts.any():
        return ends
    new = sizes[np.isfinite(ranks)].sum()  # to the starting model
    held_out = (sizes * (1 - cuts / lengths.clip(min=1))).sum()
    if edition < 4 or not new or TOO_LITTLE * new <= held_out / share <= TOO_MUCH * documents.bytes:
        return cuts
    if held_out > share * documents.bytes:
        share = max(share, min(share * documents.bytes / new, 0.5))  # of the new text, which must make up for the rest
    exact = _exact_share(ranks, lengths, share)
    return exact if exact.any() and (exact < lengths).any() else cuts


def _exact_share(ranks: np.ndarray, lengths: np.ndarray, share: float) -> np.ndarray:
    """Documents that are too long to fit give up their ends. Of the others, the lowest are held out whole."""
    distinct, copy_of = np.unique(ranks, return_inverse=True)
    sizes = np.bincount(copy_of, lengths) * np.isfinite(distinct)
    is_long = sizes > share * sizes.sum() / 2
    sizes[is_long] = 0
    is_whole = (sizes > 0) & (sizes.cumsum() - sizes / 2 < share * sizes.sum())
    ends = np.maximum(1, (lengths * (1 - share)).astype(np.int64))
    return np.where(is_whole[copy_of], 0, np.where(is_long[copy_of], ends, lengths))


def _lowest(ranks: np.ndarray, sizes: np.ndarray, fraction: float | None) -> np.ndarray:
    """Flag the documents of the lowest ranks. By default that is the usual share, within the floor and the cap."""
    if fraction:
        return ranks < fraction
    distinct, copy_of = np.unique(ranks, return_inverse=True)
    all_copies = np.bincount(copy_of, sizes)
    one_copy = all_copies / np.bincount(copy_of)
    usual = (distinct < USUAL_SHARE) & (all_copies.cumsum() - all_copies < MOST_BYTES)
    spare = (distinct < FLOOR_SHARE) & (one_copy <= SHORT_BYTES)
    taken = one_copy * (usual | spare)
    return (usual | (spare & (taken.cumsum() - taken < FLOOR_BYTES)))[copy_of]


def by_position(documents: TextStats, config: DataConfig) -> np.ndarray:
    """The split of the built-in speeches, and of the runs that lm 0.2 stored. Never change it."""
    lengths = documents.lengths
    share = config.val_fraction or _usual_share(documents.bytes)
    if config.split == "tail" or (config.split == "auto" and len(lengths) < FEW_DOCUMENTS):
        return _tail(lengths, share)

    # Take the shuffled documents that bring the length nearer to what is wanted: at least one, and never all.
    whole = np.zeros(len(lengths), bool)
    missing = wanted = share * int(lengths.sum())
    for index in shuffled(len(lengths)):
        if lengths[index] < 2 * missing:
            whole[index] = True
            missing -= lengths[index]
            if missing < 0.01 * wanted:
                break
    if whole.all() or not whole.any():
        whole[lengths.argmin()] ^= True
    if config.split == "documents" or 0.5 <= lengths[whole].sum() / wanted <= 2:
        return np.where(whole, 0, lengths)
    return _tail(lengths, share)


def _usual_share(total_bytes: int) -> float:
    return min(USUAL_SHARE, MOST_BYTES / total_bytes)


def _tail(lengths: np.ndarray, share: float) -> np.ndarray:
    total = int(lengths.sum())
    boundary = min(max(int(total * (1 - share)), 1), total - 1)
    return np.clip(boundary - (lengths.cumsum() - lengths), 0, lengths)


def fresh_part(text: Part, number: int, earlier: History) -> np.ndarray:
    """Find the edges of that part, in characters. What the starting model was trained on is in no part.

    The parts are folds to score a confirmation on, once the validation text has been used to choose. The text falls
    into chunks: whole documents, and stretches of long ones. Their content puts them in an order, which is cut into
    parts. So no two parts share text, and copies of a chunk stay together.
    """
    documents = TextStats.of(text("Reading"))
    known = earlier.trained_starts(text("Comparing")) if earlier else np.zeros_like(documents.lengths)
    new = (documents.lengths - known)[np.unique(documents.keys, return_index=True)[1]].sum()
    size = min(new / FRESH_PARTS, MOST_BYTES * documents.lengths.sum() / max(1, documents.bytes))
    if size < 2:
        return np.zeros(0, np.int64)

    chunks = _chunks(text("Dividing"), longest=int(size / 2))  # short enough to leave no part empty
    keys, lengths, document, start = np.fromiter(chunks, np.dtype((np.uint64, 4))).T
    distinct, firsts = np.unique(keys, return_index=True)
    is_new = ~np.isin(distinct, keys[start < known[document]])
    sizes = lengths[firsts] * is_new
    parts = (sizes.cumsum() - sizes / 2) // max(1, min(size, sizes.sum() / FRESH_PARTS))
    chosen = np.isin(keys, distinct[is_new & (parts == number)])
    return (lengths.cumsum() - lengths)[np.diff(chosen, prepend=False)]


def _chunks(passages: Iterable[Passage], longest: int) -> Iterator[tuple[int, int, int, int]]:
    """Give each chunk's key and length, its document's number, and where in that it starts."""
    for number, document in enumerate(by_document(passages)):
        content = ContentHash()
        start = done = 0
        for passage in document:
            text = passage.text
            while head := text[: start + longest - done]:
                content.add(head)
                done += len(head)
                text = text[len(head) :]
                if done == start + longest:
                    yield content.key, longest, number, start
                    content = ContentHash()
                    start = done
        if done > start:
            yield content.key, done - start, number, start


class Split(NamedTuple):
    """The two parts of each source of a text, and how they were chosen."""

    train_by_source: Sequence[Part]
    val_by_source: Sequence[Part]
    method: str
    total_bytes: int  # of data.path
    warnings: list[str]

    @property
    def train(self) -> Part:
        return joined(self.train_by_source)

    @property
    def val(self) -> Part:
        return joined(self.val_by_source)


def survey(*readers: Reader) -> list[TextStats]:
    """Read each once, which refuses a broken or empty one. From then on they give each speaker one name."""
    surveys = [TextStats.of(reader.passages("Reading")) for reader in readers]
    new_names = merged_names(role for documents in surveys for role in documents.turns)
    for reader, documents in zip(readers, surveys, strict=True):
        reader.warnings = reader.logs.omissions.warnings(documents.bytes) + reader.omissions.warnings(documents.bytes)
        if not documents.bytes:
            hint = " ".join(reader.warnings) or "Check the path and data.text_field."
            raise UserError(f"{reader.source.name} is empty: it holds no text. {hint}")
        if reader.edition > 1:
            reader.new_names = new_names
            documents.turns = Counter(new_names.get(role, role) for role in documents.turns.elements())
    return surveys


def split_text(config: DataConfig, readers: list[Reader], earlier: History = NO_HISTORY) -> Split:
    """`readers` are those of data.path, and of data.val_path if it is set. `earlier` is the starting model's."""
    surveys = survey(*readers)
    warnings = list(dict.fromkeys(warning for reader in readers for warning in reader.warnings))
    reader = readers[-1]  # It gives the validation part.
    # Each source is split on its own, so that a small one has validation text too.
    parts = reader.parts
    sources = surveys[-1:] if len(parts) == 1 else [TextStats.of(part("Reading")) for part in parts]
    by_source = []
    for entry, documents in enumerate(sources):
        if config.val_path is not None or not documents.bytes:
            cuts = np.zeros_like(documents.lengths)
        elif config.holds_out_by == "content":
            split_keys = np.array(reader.logs.split_keys)[np.equal(reader.logs.entries, entry)]
            cuts = by_content(documents, config, earlier, split_keys, reader.edition)
        else:
            cuts = by_position(documents, config)
        # lm 0.3 knew only documents and their starts. Its runs keep that split, and may leave nothing more to go by.
        if earlier and (reader.edition < 4 or not len(earlier.passages)):
            cuts = np.maximum(cuts, earlier.trained_starts(parts[entry]("Comparing")))
        by_source.append(cuts)
    cuts = np.concatenate(by_source)
    lengths = surveys[-1].lengths
    if config.val_path is None and (not cuts.any() or ((cuts == lengths).all() and not earlier)):
        problem = "one character, which leaves the validation part empty. Add text"
        if config.split == "documents":
            problem = "one document, which leaves the validation part empty. Set data.split=tail, or give data.val_path"
        raise UserError(f"{reader.source.name} is only {problem}.")
    if (cuts == lengths).all():
        raise nothing_new(reader.source.name)

    edges = map(edges_of_ends, by_source, [documents.lengths for documents in sources])
    train: Sequence[Part]
    train, val = zip(*map(divide, parts, edges), strict=True)
    method = "whole documents"
    if ((cuts > 0) & (cuts < lengths)).any():
        method = "the ends of long documents" if cuts[np.argmax(cuts < lengths) + 1 :].any() else "the end of the text"
    if config.val_path is not None:
        train = readers[0].parts
        method = "data.val_path"
        if cuts.any():
            warnings.append(
                f"The model of train.init_from was trained on {np.count_nonzero(cuts):,} of the documents in "
                "data.val_path, or on their start. That text is left out of the score."
            )
    if config.fresh_part is not None:
        fresh = [fresh_part(part, config.fresh_part, earlier) for part in train]
        if not any(map(len, fresh)):
            which = " that is new to the model of train.init_from" if earlier else ""
            raise UserError(f"data.path has too little text{which} to hold out a fresh part of it. Add text.")
        train, val = zip(*map(divide, train, fresh), strict=True)
        method = f"part {config.fresh_part} of the training text"
    return Split(train, val, method, surveys[0].bytes, warnings)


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
