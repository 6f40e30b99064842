"""Generation as text: in whole characters, and up to a stop string."""

import codecs
from collections.abc import Iterator, Sequence

from lm.data.tokenizers.base import Tokenizer
from lm.inference.generation import Generation
from lm.inference.sampling import Sampling
from lm.model.causal_lm import CausalLM


class TextStream:
    """Holds back half a character, and whatever may yet turn out to be a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.stopped = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, piece: bytes) -> str:
        text = self._held + self._decoder.decode(piece)
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.stopped = True
            self._held = ""
            return text[: min(found)]
        cut = next((i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self.stops)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        """Return the text still held. A character that the token limit cut in half is left out."""
        return self._held


class Continuation:
    """Iterate once to get (row, text) for every token, even one that completes no character."""

    def __init__(
        self,
        model: CausalLM,
        tokenizer: Tokenizer,
        prompts: list[list[int]],
        sampling: Sampling,
        stops: Sequence[str],
        compile: bool,
        as_given: bool,
    ) -> None:
        self.tokenizer = tokenizer
        self.streams = [TextStream(stops) for _ in prompts]
        # A token holds the space before its word, so a lone space at a prompt's end would mislead the model. It is
        # taken off, and the model has to write it again as the start of its first token.
        last = {row: tokenizer.token_bytes(ids[-1]) for row, ids in enumerate(prompts) if len(ids) > 1}
        spaced = [row for row, piece in last.items() if piece == b" " and not as_given]
        usable = set(range(tokenizer.vocab_size)) - {*sampling.banned_ids, *sampling.stop_ids} if spaced else ()
        word_starts = [id for id in sorted(usable) if tokenizer.token_bytes(id).startswith(b" ")]
        self.first_tokens = dict.fromkeys(spaced, word_starts) if word_starts else {}
        prompts = [ids[:-1] if row in self.first_tokens else ids for row, ids in enumerate(prompts)]
        self.generation = Generation(model, prompts, sampling, compile, self.first_tokens)
        self.prompt_lengths = list(map(len, self.generation.tokens))

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for step, chosen in enumerate(self.generation):
            for row, token in chosen.items():
                piece = self.tokenizer.token_bytes(token)
                if step == 0 and row in self.first_tokens:
                    piece = piece.removeprefix(b" ")
                yield row, self.streams[row].push(piece)
                if self.streams[row].stopped:
                    self.generation.stop(row)
        yield from enumerate(stream.finish() for stream in self.streams)

    def texts(self) -> Iterator[str]:
        return (text for _, text in self if text)

    def token_counts(self, row: int) -> tuple[int, int]:
        """Return the number of tokens in the row's prompt, and of those written so far."""
        return self.prompt_lengths[row], len(self.generation.tokens[row]) - self.prompt_lengths[row]

    def was_cut_short(self, row: int) -> bool:
        """Whether max_new_tokens ended the row. Ask once the iteration is over."""
        return row in self.generation.going
