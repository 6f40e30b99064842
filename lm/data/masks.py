"""Which tokens are read but not trained on, and the parts and blocks in which held-out text is scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lm.data.corpus import Corpus
from lm.data.history import Scored
from lm.data.speakers import usual_name
from lm.data.token_streams import followed_by, positions_of
from lm.data.tokenizers.base import Tokenizer
from lm.data.tokenizers.published import PublishedTokenizer

Edges = Sequence[int] | np.ndarray  # the start and the end of each stretch, in turn
Spans = tuple[np.ndarray, np.ndarray]  # first positions, and those after the last
Mask = tuple[str, str]  # "role" or "symbol", and its name


class LossMask:
    """The tokens of a stream that are never targets: those of `loss.ignore_*`, and turns that are marked as bad."""

    def __init__(
        self, tokens: np.ndarray, tokenizer: Tokenizer, symbols: Sequence[str], roles: Sequence[str], marked: Edges
    ) -> None:
        self.tokens = np.asarray(tokens)
        self._ids = [tokenizer.token_id(symbol) for symbol in symbols]
        edges = np.asarray(marked, np.int64)
        spans = [(edges[::2], edges[1::2]), *_turn_spans(tokens, tokenizer, roles)]
        starts, ends = map(np.concatenate, zip(*spans, strict=True))
        self.starts = np.sort(starts[starts < ends])
        self._ends = np.sort(ends[starts < ends])

    def __bool__(self) -> bool:
        return bool(self._ids or len(self.starts))

    def covers(self, positions: np.ndarray) -> np.ndarray:
        """Spans may overlap, so a token is within one if more have begun than have ended."""
        in_a_span = self.starts.searchsorted(positions, "right") > self._ends.searchsorted(positions, "right")
        return in_a_span | np.isin(self.tokens[positions], self._ids)


def _turn_spans(tokens: np.ndarray, tokenizer: Tokenizer, roles: Sequence[str]) -> Iterator[Spans]:
    """Find the turns of these roles in the tokens of a chat.

    Each is masked from its role token to its end-of-turn token. So is all that an imported model's chat format puts
    around the other turns, which leaves their text and their end-of-turn tokens.
    """
    if not roles or tokenizer.end_of_turn_id is None:
        return
    turn_ends = positions_of(tokens, [tokenizer.end_of_turn_id]) + 1

    def whole_turns(starts: np.ndarray) -> Spans:
        return starts, np.append(turn_ends, len(tokens))[turn_ends.searchsorted(starts, "right")]

    if not isinstance(tokenizer, PublishedTokenizer):
        yield whole_turns(positions_of(tokens, [tokenizer.role_id(role) for role in roles]))
        return

    # A role's name is ordinary text here, so it counts only after the control token that ends a turn or a document.
    documents = positions_of(tokens, [tokenizer.eod_id])
    after_turns = turn_ends + len(tokenizer.turn_end()) - 1
    yield turn_ends, after_turns
    ends_of_chats = np.intersect1d(documents, after_turns)
    yield ends_of_chats, ends_of_chats + 1
    for role in tokenizer.roles:
        preamble = tokenizer.document_start(role)
        start = tokenizer.turn_start(role)
        chats = followed_by(tokens, documents, preamble + start)
        yield chats + 1, chats + len(preamble)
        starts = np.append(chats + len(preamble), followed_by(tokens, after_turns, start))
        is_masked = start in map(tokenizer.turn_start, roles)
        yield whole_turns(starts) if is_masked else (starts, starts + len(start))


def _trained_flags(
    tokens: np.ndarray, tokenizer: Tokenizer, symbols: Sequence[str], roles: Sequence[str], marked: Edges = ()
) -> np.ndarray:
    """Tell for each token of a held-out stream whether it is a target that training would not have masked."""
    mask = LossMask(tokens, tokenizer, symbols, roles, marked)
    flags = ~mask.covers(np.arange(len(tokens)))
    flags[0] = False  # no target
    if roles and tokens[0] != tokenizer.eod_id:  # a trial's text may begin inside a turn, whose speaker is cut off
        first_turn = LossMask(tokens, tokenizer, [], tokenizer.roles, ()).starts[:1]
        first_document = positions_of(tokens, [tokenizer.eod_id])[:1]
        flags[: min([*first_turn, *first_document, len(tokens)])] = False
    return flags


def trained_tokens(
    tokens: np.ndarray, tokenizer: Tokenizer, symbols: Sequence[str], roles: Sequence[str], marked: Edges, among: Scored
) -> Scored | None:
    """Find the trained tokens among the scored ones. It is None where nothing is masked, or no text is left."""
    if not (symbols or roles or len(marked)):
        return None
    flags = _trained_flags(tokens, tokenizer, symbols, roles, marked) & among.flags
    trained = Scored(flags, among.sizes * flags)
    return trained if trained.bytes else None


def trained_in_validation(corpus: Corpus, symbols: Sequence[str], roles: Sequence[str]) -> Scored | None:
    roles = corpus.own_roles(roles)
    return trained_tokens(corpus.val, corpus.tokenizer, symbols, roles, corpus.val_marked, corpus.val_scored)


@dataclass(frozen=True, eq=False)
class Parts:
    """The validation text, divided where masks differ, so that runs which mask differently can be compared."""

    labels: np.ndarray  # each token's part
    masks: list[list[Mask]]  # for each part
    counted: np.ndarray  # for each token, whether it is scored and not marked as bad
    sizes: np.ndarray  # each token's bytes, if it is scored

    def totals(self, values: np.ndarray | int) -> list[float]:
        """Sum a value for each token by part."""
        return np.bincount(self.labels, values * self.counted, len(self.masks)).tolist()


def validation_parts(corpus: Corpus) -> Parts:
    labels = np.zeros(len(corpus.val), np.int64)
    masks: list[list[Mask]] = [[]]
    for mask, covered in _masked_tokens(corpus):
        divided, new_labels = np.unique(labels[covered], return_inverse=True)
        labels[covered] = len(masks) + new_labels
        # A mask that covers nothing here still gets a part, which shows that it was looked for.
        masks += [[*masks[part], mask] for part in divided] or [[mask]]
    counted = _trained_flags(corpus.val, corpus.tokenizer, [], [], corpus.val_marked) & corpus.val_scored.flags
    return Parts(labels, masks, counted, corpus.val_scored.sizes.astype(np.int64))


def _masked_tokens(corpus: Corpus) -> Iterator[tuple[Mask, np.ndarray]]:
    tokenizer = corpus.tokenizer
    present = set(np.unique(corpus.val).tolist())
    for role in tokenizer.roles:
        if present.issuperset(tokenizer.turn_start(role)):
            yield ("role", usual_name(role)), ~_trained_flags(corpus.val, tokenizer, [], [role])
    for symbol in corpus.symbols:
        yield ("symbol", symbol), corpus.val == tokenizer.token_id(symbol)


BLOCKS = 20
FEWEST_BLOCKS = 10  # This is an effective number. Fewer blocks would say too little about their variance.


def blocks_of(tokens: np.ndarray, sizes: np.ndarray, eod_id: int) -> np.ndarray:
    """Give each token a block: of whole documents, if there are enough. It goes by bytes, so all tokenizers agree."""
    total = max(1, sizes.sum())
    even = ((sizes.cumsum() - sizes) * BLOCKS // total).clip(max=BLOCKS - 1)
    document_starts = np.maximum.accumulate(np.where(tokens == eod_id, np.arange(len(tokens)), 0))
    by_document = even[document_starts]
    shares = np.bincount(by_document, sizes) / total
    return by_document if (shares**2).sum() <= 1 / FEWEST_BLOCKS else even
