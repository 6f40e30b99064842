"""What `lm.load` returns."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

import torch
from torch import Tensor

from lm.data.speakers import ANYONE, Cast
from lm.data.tokenizers.base import Tokenizer
from lm.errors import UserError
from lm.ideas.chosen import Ideas
from lm.inference.chat_roles import ChatRoles, choose_roles, plain_start
from lm.inference.generation import Generation, check_ids, evaluating, generate_ids
from lm.inference.sampling import Sampling
from lm.model.transformer import Transformer
from lm.storage.model_folder import find_model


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
        """The text still held. A character that the token limit cut in half is left out."""
        return self._held


class Options(TypedDict, total=False):
    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None
    banned: Sequence[int | str]  # tokens, by id or by name
    stop_tokens: Sequence[int | str]  # the end of a document and of a turn, unless given
    stop: str | Sequence[str]  # text that ends the output and is not part of it
    compile: bool


@dataclass(frozen=True, repr=False)
class LanguageModel:
    """A trained model with its tokenizer, and the speakers that it was trained on."""

    model: Transformer
    tokenizer: Tokenizer
    cast: Cast = ANYONE

    @property
    def roles(self) -> ChatRoles | None:
        """Who asks and who answers, unless the caller says otherwise. None if it was not trained on chats."""
        return choose_roles(self.tokenizer, self.cast) if self.tokenizer.roles else None

    @overload
    def generate(self, prompt: str = "", **options: Unpack[Options]) -> str: ...
    @overload
    def generate(self, prompt: list[str], **options: Unpack[Options]) -> list[str]: ...
    @overload
    def generate(self, prompt: list[int], **options: Unpack[Options]) -> list[int]: ...
    @overload
    def generate(self, prompt: list[list[int]], **options: Unpack[Options]) -> list[list[int]]: ...
    def generate(self, prompt: Any = "", **options: Unpack[Options]) -> Any:
        """The continuation, without the prompt: text for text, ids for ids, and a list for a list of either."""
        if isinstance(prompt, str):
            return self.generate([prompt], **options)[0]
        prompts = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
        if prompts and isinstance(prompts[0], str):
            texts = [""] * len(prompts)
            for row, text in self._pieces([self._encode_prompt(text) for text in prompts], options):
                texts[row] += text
            return texts
        if not prompts or isinstance(prompts[0], int):
            return self.generate([prompts], **options)[0]
        if options.get("stop"):
            raise UserError("stop takes text, and needs a text prompt. With token ids, use stop_tokens.")
        return generate_ids(self.model, prompts, self._sampling(options), options.get("compile", False))

    def stream(self, prompt: str = "", **options: Unpack[Options]) -> Iterator[str]:
        """`generate`'s text as it comes, in whole characters."""
        return (text for _, text in self._pieces([self._encode_prompt(prompt)], options))

    def chat(
        self, messages: Sequence[Mapping[str, Any]], role: str | None = None, **options: Unpack[Options]
    ) -> Iterator[str]:
        """Stream the next turn, spoken by `role`, after messages of the form {"role": ..., "content": ...}."""
        roles = choose_roles(self.tokenizer, self.cast)
        if role is not None:
            roles = choose_roles(self.tokenizer, self.cast, answers=roles.own_name(role, self.tokenizer))
        turns = [(roles.own_name(turn["role"], self.tokenizer), _text_of(turn["content"])) for turn in messages]
        return self.text_after(self.tokenizer.chat_prompt(turns, roles.answers), **options)

    def text_after(self, ids: list[int], **options: Unpack[Options]) -> Iterator[str]:
        """Stream what follows exactly these tokens."""
        return (text for _, text in self._pieces([ids], options, as_given=True))

    def logits(self, ids: Tensor | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        """Next-token logits at every position: (time, vocabulary) for a row, (batch, time, vocabulary) for rows."""
        rows = torch.as_tensor(ids, dtype=torch.long, device=self.model.device)
        if not rows.numel():
            raise UserError("There are no logits without a token. Pass at least one id.")
        check_ids([int(rows.min()), int(rows.max())], self.model.vocab_size)
        with evaluating(self.model):
            return self.model.logits(self.model(torch.atleast_2d(rows))).view(*rows.shape, -1)

    def _encode_prompt(self, prompt: str) -> list[int]:
        return plain_start(self.tokenizer, self.roles) + self.tokenizer.encode(prompt)

    def _sampling(self, options: Options) -> Sampling:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"Unknown option {min(unknown)!r}. Choose from {', '.join(Options.__annotations__)}.")
        plain: dict[str, Any] = {key: value for key, value in options.items() if key in Sampling.__annotations__}
        return Sampling(
            banned_ids=self._ids(options.get("banned", ())),
            stop_ids=self._ids(options.get("stop_tokens", self.tokenizer.stop_ids)),
            **plain,
        )

    def _ids(self, tokens: Sequence[int | str]) -> list[int]:
        tokens = [tokens] if isinstance(tokens, str) else tokens
        return [self.tokenizer.token_id(token) if isinstance(token, str) else token for token in tokens]

    def _word_starts(self, sampling: Sampling) -> list[int]:
        usable = set(range(self.tokenizer.vocab_size)) - {*sampling.banned_ids, *sampling.stop_ids}
        return [id for id in sorted(usable) if self.tokenizer.token_bytes(id).startswith(b" ")]

    def _pieces(self, prompts: list[list[int]], options: Options, as_given: bool = False) -> Iterator[tuple[int, str]]:
        stop = options.get("stop") or ()
        stops = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        streams = [TextStream(stops) for _ in prompts]
        sampling = self._sampling(options)
        # A token holds the space before its word, so a lone space at a prompt's end would mislead the model. It is
        # taken off, and the model has to write it again as the start of its first token.
        last = {row: self.tokenizer.token_bytes(ids[-1]) for row, ids in enumerate(prompts) if len(ids) > 1}
        spaced = [row for row, piece in last.items() if piece == b" " and not as_given]
        word_starts = self._word_starts(sampling) if spaced else []
        first_tokens = dict.fromkeys(spaced, word_starts) if word_starts else {}
        prompts = [ids[:-1] if row in first_tokens else ids for row, ids in enumerate(prompts)]
        generation = Generation(self.model, prompts, sampling, options.get("compile", False), first_tokens)
        for step, chosen in enumerate(generation):
            for row, token in chosen.items():
                piece = self.tokenizer.token_bytes(token)
                if step == 0 and row in first_tokens:
                    piece = piece.removeprefix(b" ")
                if text := streams[row].push(piece):
                    yield row, text
                if streams[row].stopped:
                    generation.stop(row)
        yield from ((row, text) for row, stream in enumerate(streams) if (text := stream.finish()))


def load(path: str | Path, device: str = "cpu", plugins: str | Path | Sequence[str | Path] = ()) -> LanguageModel:
    """Open the model of a run, a model folder or a checkpoint. `plugins` are the files whose ideas it may run."""
    files = [plugins] if isinstance(plugins, str | Path) else plugins
    return load_with(path, device, find_model(path).find_ideas(files))


def load_with(path: str | Path, device: str, ideas: Ideas) -> LanguageModel:
    stored = find_model(path)
    return LanguageModel(*stored.load(device, ideas), stored.cast)


def _text_of(content: Any) -> str:
    parts = [content] if isinstance(content, str | Mapping) or not isinstance(content, Sequence) else content
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str):
            raise UserError(
                f"A message holds {part!r:.80}, and the model reads only text. "
                'Give content as text, or as a list of parts such as {"type": "text", "text": "Hello"}.'
            )
    return "".join(texts)
