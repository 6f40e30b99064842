"""Generation: drawing the next token, continuing token ids for any length, and streaming the result as text."""

import codecs
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle

import torch
from torch import Tensor

from lm.data.placeholders import MENTIONS, first_name
from lm.data.tokenizers.base import Tokenizer
from lm.errors import UserError, require
from lm.inference.scoring import evaluating, log_likelihoods
from lm.model.context import Cache, Cursor
from lm.model.transformer import Transformer
from lm.ops.devices import require_compiler

LARGEST = 1e300  # an extreme penalty must leave the logits finite
MOST_CANDIDATES = 32


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and when to stop."""

    max_new_tokens: int = 200
    min_new_tokens: int = 0
    temperature: float = 0.9  # 0 is greedy
    top_k: int | None = 40  # None or 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0  # these two follow OpenAI's API, and count only the new tokens
    presence_penalty: float = 0.0
    phrase_penalty: float | None = None  # for a token that would repeat a trigram; None is 1 with a mixer
    copying: float = 0.02  # the share of their weight that a mixer's experts keep, if they tend to copy
    best_of: int = 1
    banned_ids: Sequence[int] = ()
    stop_ids: Sequence[int] = ()
    stop: Sequence[str] = ()  # text that ends the output, and is not part of it
    seed: int | None = None  # row i of a batch uses seed + i
    compile: bool = False

    def __post_init__(self) -> None:
        for name in "max_new_tokens", "min_new_tokens", "temperature", "top_k", "phrase_penalty":
            require(0 <= (getattr(self, name) or 0) < math.inf, name, getattr(self, name), "0 or more")
        for name in "top_p", "copying":
            require(0 < getattr(self, name) <= 1, name, getattr(self, name), "above 0 and at most 1")
        require(0 <= self.min_p <= 1, "min_p", self.min_p, "from 0 to 1")
        require(0 < self.repetition_penalty < math.inf, "repetition_penalty", self.repetition_penalty, "above 0")
        for name in "frequency_penalty", "presence_penalty":
            require(abs(getattr(self, name)) <= 2, name, getattr(self, name), "from -2 to 2")
        require(self.best_of in range(1, MOST_CANDIDATES + 1), "best_of", self.best_of, f"from 1 to {MOST_CANDIDATES}")
        require(abs(self.seed or 0) < 2**62, "seed", self.seed, "below 2**62")

    def barred_ids(self, new_tokens: int) -> list[int]:
        return [*self.banned_ids, *self.stop_ids] if new_tokens < self.min_new_tokens else [*self.banned_ids]


def filter_logits(logits: Tensor, seen: Sequence[int], new_tokens: int, sampling: Sampling) -> Tensor:
    """Apply every control to one row of logits. Tokens that may not be drawn get -inf."""
    logits = logits.to(torch.float64, copy=True)
    if sampling.repetition_penalty != 1:
        repeated = list(set(seen))
        penalty = sampling.repetition_penalty
        scores = logits[repeated]
        logits[repeated] = torch.where(scores > 0, scores / penalty, scores * penalty).clamp(-LARGEST, LARGEST)
    if new_tokens and (sampling.frequency_penalty or sampling.presence_penalty):
        written, counts = torch.tensor(seen[-new_tokens:]).unique(return_counts=True)
        logits[written] -= counts.double() * sampling.frequency_penalty + sampling.presence_penalty
    if sampling.phrase_penalty and new_tokens:
        own = seen[-new_tokens:]
        logits[[own[at] for at in range(2, new_tokens) if own[at - 2 : at] == own[-2:]]] -= sampling.phrase_penalty
    if barred := sampling.barred_ids(new_tokens):
        logits[barred] = -math.inf
    if not sampling.temperature:
        return logits  # The other controls never remove the likeliest token.
    # With the likeliest token at 0, a tiny temperature can only overflow towards -inf.
    logits = (logits - logits.max()) / sampling.temperature
    if sampling.top_k and sampling.top_k < len(logits):
        logits.masked_fill_(logits < logits.topk(sampling.top_k).values[-1], -math.inf)
    if sampling.top_p < 1:
        ranked, order = logits.softmax(0).sort(descending=True)
        logits[order[ranked.cumsum(0) - ranked >= sampling.top_p]] = -math.inf
    if sampling.min_p:
        logits.masked_fill_(logits < logits.max() + math.log(sampling.min_p), -math.inf)
    return logits


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if not sampling.temperature:
        return int(logits.argmax())
    cumulative = logits.softmax(0).cumsum(0)
    draw = torch.rand((), dtype=torch.float64, generator=generator) * cumulative[-1]
    return int(torch.searchsorted(cumulative, draw, right=True))


SMALLEST_CACHE = 1024
ROOM = 128  # at least, for new tokens


def check_ids(ids: Sequence[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            raise UserError(f"Token id {token} is not in the vocabulary. Use ids from 0 to {vocab_size - 1}.")


def _last_logits(model: Transformer, ids: Tensor, cache: Cache | None = None, **inputs: Tensor) -> Tensor:
    return model.predict(ids, cursor=cache and Cursor(cache, ids), **inputs).logits(last=1)[:, 0]


class Generation:
    """Iterate to get {row: new token} for the rows still going. Stop tokens end a row and are not yielded.

    `first_tokens` gives, for some rows, the only tokens that they may start with.

    A row is read whole while it fits the model's `max_length`. When it no longer does, it is cut to half of that and
    grows again. Of a longer prompt, the model reads the last `max_length` tokens.
    """

    def __init__(
        self,
        model: Transformer,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        first_tokens: Mapping[int, list[int]] = {},
    ) -> None:
        for ids in *prompts, sampling.banned_ids, sampling.stop_ids:
            check_ids(ids, model.vocab_size)
        if len(set(sampling.barred_ids(new_tokens=0))) == model.vocab_size:
            raise UserError("Every token is banned or held back, so there is nothing to generate. Ban fewer tokens.")
        if sampling.compile:
            if not model.cacheable:
                raise UserError(
                    "Compiled generation needs the key-value cache, which this model cannot use. Leave out --compile."
                )
            require_compiler(model.device.type, "Compiled generation")
        self.model = model
        # The experts that help to predict real text make samples loop, since those come to quote themselves.
        self.copying = sampling.copying if sampling.temperature else 1
        if model.hooks.mixer.voters and sampling.temperature and sampling.phrase_penalty is None:
            sampling = replace(sampling, phrase_penalty=1)
        self.sampling = sampling
        self.first_tokens = first_tokens
        self.tokens = [list(prompt) or [model.eod_id] for prompt in prompts]
        self.window_starts = [max(0, len(row) - model.max_length) for row in self.tokens]
        self.going = list(range(len(prompts)))
        self.step = torch.compile(_last_logits) if sampling.compile else _last_logits
        first_seed = torch.Generator().seed() // 4 if sampling.seed is None else sampling.seed
        self.generators = [torch.Generator().manual_seed(first_seed + row) for row in self.going]
        self.cache: Cache | None = None
        self.cached_rows: list[int] = []
        self.padding: Tensor | None = None

    def __iter__(self) -> Iterator[dict[int, int]]:
        mixer = self.model.hooks.mixer
        for new_tokens in range(self.sampling.max_new_tokens):
            if not self.going:
                return
            # The model is put back before each yield, where the caller's code runs.
            mixer.copying = self.copying
            try:
                with evaluating(self.model), torch.inference_mode():
                    logits = self._next_logits().cpu()
            finally:
                mixer.copying = 1
            chosen = {}
            for row in self.going:
                scores = logits[self.cached_rows.index(row)]
                if not new_tokens and (first := self.first_tokens.get(row)):
                    scores = torch.full_like(scores, -math.inf).index_copy(0, torch.tensor(first), scores[first])
                allowed = filter_logits(scores, self.tokens[row], new_tokens, self.sampling)
                token = choose(allowed, self.sampling, self.generators[row])
                if token not in self.sampling.stop_ids:
                    chosen[row] = token
                    self.tokens[row].append(token)
            self.going = list(chosen)
            yield chosen

    def _next_logits(self) -> Tensor:
        if self.cache is None or self.cache.length == self.cache.capacity:
            return self._read_windows()
        ids = torch.tensor([self.tokens[row][-1:] for row in self.cached_rows], device=self.model.device)
        return self.step(self.model, ids, cache=self.cache, **self._skip_padding(self.cache.length, 1))

    def _read_windows(self) -> Tensor:
        """Read each row's own window into a new cache, so that a row comes out as it would alone."""
        model = self.model
        device = model.device
        self.cached_rows = list(self.going)
        for row in self.going:
            if len(self.tokens[row]) - self.window_starts[row] > model.max_length:
                self.window_starts[row] = len(self.tokens[row]) - max(1, model.max_length // 2)
        windows = [self.tokens[row][self.window_starts[row] :] for row in self.going]
        if not model.cacheable:  # Reading each row alone at every step is slow, but it is right for any model.
            return torch.cat([_last_logits(model, torch.tensor([window], device=device)) for window in windows])
        width = max(map(len, windows))
        padding = [width - len(window) for window in windows]
        self.padding = torch.tensor(padding, device=device)[:, None] if any(padding) else None
        # A full cache is read again into one twice as large. There are few sizes, since each is compiled anew.
        self.cache = Cache(min(model.max_length, max(SMALLEST_CACHE, 2 ** (width + ROOM).bit_length())))
        ids = torch.tensor([[0] * (width - len(window)) + window for window in windows], device=device)
        [prediction] = deque(model.predict_in_pieces(ids, self.cache, **self._skip_padding(0, width)), maxlen=1)
        return prediction.logits(last=1)[:, 0]

    def _skip_padding(self, start: int, count: int) -> dict[str, Tensor]:
        """Return the mask and positions of `count` tokens from `start`, for rows padded on the left."""
        if self.padding is None:
            return {}
        positions = torch.arange(start + count, device=self.padding.device) - self.padding
        return {"mask": positions >= 0, "positions": positions[:, start:].clamp(min=0)}


def generate_ids(model: Transformer, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[list[int]]:
    """Return the new tokens after each prompt."""
    steps = list(Generation(model, prompts, sampling))
    return [[chosen[row] for chosen in steps if row in chosen] for row in range(len(prompts))]


class TextStream:
    """Holds back half a character, and whatever may yet turn out to be a stop string."""

    def __init__(self, stops: Sequence[str], names: Mapping[int, str] = {}) -> None:
        self.stops = stops
        self.names = names
        self.stopped = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.held = ""  # This is what is left at the end, without a character that the token limit cut in half.

    def push(self, piece: bytes) -> str:
        text = self.held + self._decoder.decode(piece).translate(self.names)
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped = True
            self.held = ""
            return text[: min(found)]
        cut = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self.stops)), len(text))
        self.held = text[cut:]
        return text[:cut]


class Continuation:
    """Iterate once to get (row, text) for every token, even one that completes no character.

    `listeners` are the names that the model's mentions stand for, with the latest speaker first. With `as_given`, a
    space at the end of a prompt stays as it is.
    """

    kept = 0  # the row that `token_counts` and `was_cut_short` describe

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        prompts: list[list[int]],
        sampling: Sampling,
        as_given: bool,
        listeners: Sequence[str],
    ) -> None:
        self.tokenizer = tokenizer
        # A mention of someone who is not there goes to whoever spoke last.
        named = zip(MENTIONS, chain(listeners, cycle(listeners[:1])), strict=False)
        names = {ord(mention): first_name(name) for mention, name in named}
        prompts = [ids for ids in prompts for _ in range(sampling.best_of)]
        self.streams = [TextStream(sampling.stop, names) for _ in prompts]
        # A token holds the space before its word, so a lone space at a prompt's end would mislead the model. It is
        # taken off, and the model has to write it again as the start of its first token.
        last = {row: tokenizer.token_bytes(ids[-1]) for row, ids in enumerate(prompts) if len(ids) > 1}
        spaced = [row for row, piece in last.items() if piece == b" " and not as_given]
        ids = range(tokenizer.vocab_size) if spaced else ()
        barred = {*sampling.banned_ids, *sampling.stop_ids}
        word_starts = [id for id in ids if id not in barred and tokenizer.token_bytes(id).startswith(b" ")]
        self.first_tokens = dict.fromkeys(spaced, word_starts) if word_starts else {}
        prompts = [ids[:-1] if row in self.first_tokens else ids for row, ids in enumerate(prompts)]
        self.generation = Generation(model, prompts, sampling, self.first_tokens)
        self.prompt_lengths = list(map(len, self.generation.tokens))

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for step, chosen in enumerate(self.generation):
            for row, token in chosen.items():
                piece = self.tokenizer.token_bytes(token)
                if step == 0 and row in self.first_tokens:
                    piece = piece.removeprefix(b" ")
                yield row, self.streams[row].push(piece)
                if self.streams[row].stopped:
                    self.generation.going.remove(row)
        yield from enumerate(stream.held for stream in self.streams)

    def texts(self) -> Iterator[str]:
        return (text for _, text in self if text)

    def token_counts(self) -> tuple[int, int]:
        """Return the number of tokens in the prompt, and of those written so far."""
        read = self.prompt_lengths[self.kept]
        return read, len(self.generation.tokens[self.kept]) - read

    def was_cut_short(self) -> bool:
        """Whether max_new_tokens ended the text. Ask once the iteration is over."""
        return self.kept in self.generation.going


class BestOf(Continuation):
    """Writes several texts after each prompt, and keeps the one whose likelihood the prompt raises most.

    That is reranking by mutual information (Li et al. 2016). It favours echoes of the prompt, so those come last.
    """

    def __iter__(self) -> Iterator[tuple[int, str]]:
        texts = [""] * len(self.streams)
        for row, text in super().__iter__():
            texts[row] += text
            yield 0, ""  # so that the caller can give up
        count = self.generation.sampling.best_of
        for first in range(0, len(texts), count):
            self.kept = first + self._best(self.generation.tokens[first : first + count], self.prompt_lengths[first])
            yield first // count, texts[self.kept]

    def _best(self, rows: list[list[int]], read: int) -> int:
        model, tokenizer = self.generation.model, self.tokenizer
        prompt = rows[0][: read - 1]
        turns = [([row[read - 1]], row[read:]) for row in rows]
        gains = log_likelihoods(model, prompt, turns) - log_likelihoods(model, tokenizer.blank_prompt, turns)
        texts = [tokenizer.spell(text) for _, text in turns]
        before = tokenizer.spell(prompt)
        is_sound = [bool(text) and not repeated_share(text) and repeated_share(text, before) < 0.5 for text in texts]
        return max(range(len(rows)), key=lambda row: (is_sound[row], gains[row]))


REPEATED_BYTES = 16  # about three English words, or five Japanese characters


def repeated_share(text: bytes, before: bytes = b"") -> float:
    """Return the share of the text's stretches that came earlier, in it or `before` it."""
    whole = before + text
    starts = range(len(before), len(whole) - REPEATED_BYTES + 1)
    return sum(whole.find(whole[start : start + REPEATED_BYTES]) < start for start in starts) / max(1, len(starts))
