"""Measures of a chat model's replies, on held-out conversations and with no judge model.

Each gives one number for each example. The examples follow from the text, so all its models get the same ones.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from lm.console import one_line, progress
from lm.data.corpus import Corpus
from lm.data.masks import BLOCKS, LossMask
from lm.data.speakers import ASSISTANT, SYSTEM, TOOL, usual_name
from lm.data.token_streams import positions_of, shuffled, text_sizes
from lm.errors import UserError
from lm.inference.generation import Sampling, repeated_share
from lm.inference.language_model import LanguageModel
from lm.inference.memorization import Blocks, continue_all, find_copies, runs_of
from lm.inference.scoring import log_likelihoods
from lm.plugins.decorators import metric

EXAMPLES = 500
CONVERSATION_TOKENS = 512  # that the model reads before a reply
CHOICES = 10
SPEAKERS = 5
COPIED_BYTES = 40
TIE = 1e-4  # nats
SHOWN_CHARACTERS = 150


class Message(NamedTuple):
    """A turn of a conversation in the validation text."""

    conversation: int
    speaker: str
    before: list[int]  # the tokens of the conversation so far
    opening: list[int]
    ids: list[int]
    text: bytes
    previous: bytes  # the text of the turn before, if there is one
    is_trained: bool  # whether training would have taught it, had it been in the training text


def held_out_messages(model: LanguageModel, corpus: Corpus) -> Iterator[Message]:
    """Find the turns of the validation text, without those that the training text has too."""
    tokenizer, tokens = model.tokenizer, corpus.val
    speakers = {tuple(tokenizer.turn_start(role)): role for role in tokenizer.roles}
    widths = sorted(set(map(len, speakers)), reverse=True)
    is_text = text_sizes(tokens, tokenizer, tokenizer.roles) > 0
    is_masked = LossMask(tokens, tokenizer, [], model.speakers.masked, corpus.val_marked).covers(np.arange(len(tokens)))
    starts = positions_of(tokens, [tokenizer.eod_id])
    previous: dict[int, bytes] = {}
    for start, end in runs_of(is_text):
        openings = (tokens[start - width : start].tolist() for width in widths)
        if opening := next((ids for ids in openings if tuple(ids) in speakers), None):
            speaker = speakers[tuple(opening)]
            conversation = int(starts[starts.searchsorted(start) - 1])
            before = tokens[max(conversation, start - CONVERSATION_TOKENS) : start - len(opening)].tolist()
            ids = tokens[start:end][: Sampling.max_new_tokens].tolist()
            text = tokenizer.spell(tokens[start:end].tolist())  # whole, so that it is the same under any tokenizer
            if corpus.val_scored.flags[start:end].all() and usual_name(speaker) not in (SYSTEM, TOOL):
                said, is_trained = previous.get(conversation, b""), not is_masked[start:end].any()
                yield Message(conversation, speaker, before, opening, ids, text, said, is_trained)
            previous[conversation] = text


class Replies:
    """A model's examples, and the work that several measures share. An assistant's replies come before any others."""

    def __init__(self, model: LanguageModel, corpus: Corpus, count: int = EXAMPLES) -> None:
        self.model = model
        self.corpus = corpus
        messages = list(held_out_messages(model, corpus))
        replies = [message for message in messages if message.previous and message.is_trained]
        answers = [reply for reply in replies if usual_name(reply.speaker) == ASSISTANT]
        self.messages = _sample(messages, count)
        self.real = _sample(answers or replies, count)

    @property
    def are_enough(self) -> bool:
        return len(self.real) >= CHOICES and self.real[0].conversation != self.real[-1].conversation

    @functools.cached_property
    def gains(self) -> list[np.ndarray]:
        """What each conversation adds to the log-likelihood of its real reply, and then of replies from elsewhere."""
        model = self.model.model
        turns = [(reply.opening, reply.ids) for reply in self.real]
        alone = log_likelihoods(model, self.model.tokenizer.blank_prompt, turns)
        return [
            log_likelihoods(model, reply.before, [turns[at] for at in choices]) - alone[choices]
            for reply, choices in _with_others(self.real, "text", CHOICES)
        ]

    @functools.cached_property
    def by_speaker(self) -> list[np.ndarray]:
        """Each message's log-likelihood under its own speaker, and then under others. It is read on its own."""
        alone = functools.partial(log_likelihoods, self.model.model, self.model.tokenizer.blank_prompt)
        return [
            alone([(self.messages[at].opening, message.ids) for at in choices])
            for message, choices in _with_others(self.messages, "speaker", SPEAKERS)
        ]

    @functools.cached_property
    def generated(self) -> list[bytes]:
        return self.generate(self.real)

    def generate(self, places: Sequence[Message]) -> list[bytes]:
        return continue_all(self.model, [reply.before + reply.opening for reply in places], "Replying", seed=0)

    def copied_shares(self, texts: list[bytes]) -> np.ndarray:
        blocks = Blocks(self.corpus.train, self.model.tokenizer, seed=0)
        training = blocks.texts(0, len(blocks.starts), overhang=COPIED_BYTES)
        sizes, copied, _ = find_copies(texts, training, COPIED_BYTES)
        return copied / sizes.clip(min=1)

    def examples(self, count: int) -> Iterator[str]:
        """Show some messages, each with the real reply to it and the model's."""
        shown = self.real[:: max(1, len(self.real) // count)][:count]
        for reply, written in zip(shown, self.generate(shown), strict=True):
            for label, text in (">", reply.previous), ("Real: ", reply.text), ("Model:", written):
                yield f"  {label} {one_line(text.decode(errors='ignore').strip()[:SHOWN_CHARACTERS])}"
            yield ""


def _sample(messages: list[Message], count: int) -> list[Message]:
    return [messages[at] for at in sorted(shuffled(len(messages))[:count])]


def _with_others(messages: list[Message], field: str, count: int) -> Iterator[tuple[Message, list[int]]]:
    """Give each message with its index and those of messages from other conversations, which all differ in a field.

    The same speaker's come first, or else a reply could be told from the others by whose turn it is.
    """
    with progress("Scoring", len(messages)) as update:
        for index, own in enumerate(messages):
            order = np.random.default_rng(index).permutation(len(messages))
            chosen = {getattr(own, field): index}
            for at in sorted(order, key=lambda at: messages[at].speaker != own.speaker):
                if messages[at].conversation != own.conversation:
                    chosen.setdefault(getattr(messages[at], field), at)
            yield own, list(chosen.values())[:count]
            update(index)


def _first_wins(rows: list[np.ndarray]) -> np.ndarray:
    """Tell for each row whether its first number is the largest. A tie is shared."""
    winners = (row > row.max() - TIE for row in rows)
    return np.array([best[0] / best.sum() for best in winners])


def _chance(rows: list[np.ndarray]) -> list[float]:
    return [1 / len(row) for row in rows]


def enough_replies(model: LanguageModel, corpus: Corpus, count: int = EXAMPLES) -> Replies:
    if not (replies := Replies(model, corpus, count)).are_enough:
        raise UserError(
            f"To judge replies, lm needs {CHOICES} of them in the validation text, from at least two conversations. "
            f"This run has {len(replies.real)}. Train on chats, or raise data.val_fraction."
        )
    return replies


@metric(better="higher")
def reply_choice(replies: Replies) -> np.ndarray:
    """how often the model picks the real reply out of ten"""
    return _first_wins(replies.gains)


@metric(better="higher")
def context_gain(replies: Replies) -> np.ndarray:
    """the bits per byte that it saves on a reply by reading the chat"""
    mean_bytes = np.mean([len(reply.text) for reply in replies.real])
    return np.array([row[0] for row in replies.gains]) / (math.log(2) * mean_bytes)


@metric(better="higher")
def speaker_fit(replies: Replies) -> np.ndarray:
    """how often it matches a message to the right speaker"""
    return _first_wins(replies.by_speaker)


@metric
def repeated(replies: Replies) -> list[float]:
    """the share of its own reply in which it repeats itself"""
    return list(map(repeated_share, replies.generated))


@metric
def copied(replies: Replies) -> np.ndarray:
    """the share of its own reply that is copied from the training text"""
    return replies.copied_shares(replies.generated)


@metric(better=None)
def length(replies: Replies) -> list[int]:
    """the length of its own reply, in bytes"""
    return list(map(len, replies.generated))


class Figure(NamedTuple):
    """A measure's mean with its 95% confidence interval, and what chance or the real replies would get."""

    value: float
    low: float
    high: float
    reference: float

    @classmethod
    def of(cls, values: Sequence[float] | np.ndarray, reference: Sequence[float] | np.ndarray) -> "Figure":
        """Replies in one conversation are alike, so the interval comes from blocks of neighbours."""
        blocks = [block.mean() for block in np.array_split(np.asarray(values), min(BLOCKS, len(values)))]
        half_width = special.stdtrit(len(blocks) - 1, 0.975) * np.std(blocks, ddof=1) / math.sqrt(len(blocks))
        mean = np.mean(values)
        low, high = np.clip([mean - half_width, mean + half_width], min(values), max(values))
        return cls(*map(float, (mean, low, high, np.mean(reference))))


def judge(replies: Replies) -> Iterator[tuple[Callable, Figure]]:
    real = [reply.text for reply in replies.real]
    references: dict[Callable, Any] = {
        reply_choice: _chance(replies.gains),
        context_gain: [0],
        speaker_fit: _chance(replies.by_speaker),
        repeated: list(map(repeated_share, real)),
        copied: replies.copied_shares(real),
        length: list(map(len, real)),
    }
    for measure, reference in references.items():
        yield measure, Figure.of(measure(replies), reference)


SHORT_FORM_EXAMPLES = 50
SHORT_FORM_FLOPS = 1e12  # as training counts them; a few seconds on a laptop


def short_form(model: LanguageModel, corpus: Corpus, flops_per_token: int) -> str:
    """Show two replies and, unless the model is slow, how often it picks the real one. Without chats it is empty."""
    replies = Replies(model, corpus, SHORT_FORM_EXAMPLES)
    lines = list(replies.examples(2))
    tokens = sum(len(reply.before) + CHOICES * len(reply.ids) for reply in replies.real)
    if replies.are_enough and tokens * flops_per_token < SHORT_FORM_FLOPS:
        value, low, high, chance = Figure.of(_first_wins(replies.gains), _chance(replies.gains))
        lines.append(
            f"It picks the real reply {value:.0%} of the time (95% confidence interval: {low:.0%} to {high:.0%}). "
            f"Guessing would get {chance:.0%}. This is a quick test, and lm eval --replies makes a fuller one."
        )
    return "\n".join(lines).rstrip()
