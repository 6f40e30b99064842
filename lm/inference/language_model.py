"""What `lm.load` returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm.console import note_once
from lm.data.placeholders import Mentions, normalize_message
from lm.data.reading.chats import call_text
from lm.data.speakers import ANYONE, SOMEONE, Speakers, plain_speaker
from lm.data.tokenizers.base import Tokenizer
from lm.errors import UserError
from lm.files import listed
from lm.ideas.chosen import Ideas
from lm.inference.chat_roles import ChatRoles, choose_roles, is_dropped, plain_start
from lm.inference.generation import BestOf, Continuation, Sampling, check_ids, generate_ids
from lm.inference.scoring import evaluating
from lm.model.transformer import Transformer
from lm.storage.model_folder import find_model

# Tokens are given by id or by name. Unless `stop_tokens` are given, they are the ends of a document and of a turn.
OPTIONS = Sampling.__annotations__.keys() - {"banned_ids", "stop_ids"} | {"banned", "stop_tokens"}
Options = dict[str, Any]


@dataclass(frozen=True, repr=False, eq=False)
class LanguageModel:
    """A trained model with its tokenizer, and the speakers that it was trained on."""

    model: Transformer
    tokenizer: Tokenizer
    speakers: Speakers = ANYONE

    @property
    def roles(self) -> ChatRoles | None:
        """Who asks and who answers, unless the caller says otherwise. None if it was not trained on chats."""
        return choose_roles(self.tokenizer, self.speakers) if self.tokenizer.roles else None

    def generate(self, prompt: Any = "", **options: Any) -> Any:
        """Continue the prompt, which is left out: text for text, ids for ids, and a list for a list of either."""
        if isinstance(prompt, str):
            return self.generate([prompt], **options)[0]
        prompts = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
        if prompts and isinstance(prompts[0], str):
            texts = [""] * len(prompts)
            for row, text in self.continuation(list(map(self.plain_prompt, prompts)), options):
                texts[row] += text
            return texts
        if not prompts or isinstance(prompts[0], int):
            return self.generate([prompts], **options)[0]
        if options.get("stop"):
            raise UserError("stop takes text, and needs a text prompt. With token ids, use stop_tokens.")
        if options.get("best_of", 1) != 1:
            raise UserError("best_of needs a text prompt. With token ids, leave it out.")
        return generate_ids(self.model, prompts, self._sampling(options))

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """Yield `generate`'s text as it comes, in whole characters."""
        return self.continuation([self.plain_prompt(prompt)], options).texts()

    def chat(self, messages: Sequence[Mapping[str, Any]], role: str | None = None, **options: Any) -> Iterator[str]:
        """Stream the next turn, spoken by `role`, after messages of the form {"role": ..., "content": ...}."""
        ids, listeners = self.read_chat(messages, role)
        return self.continuation([ids], options, as_given=True, listeners=listeners).texts()

    def logits(self, ids: Tensor | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        """Return the next-token logits: (time, vocabulary) for a row, and (batch, time, vocabulary) for rows."""
        rows = torch.as_tensor(ids, dtype=torch.long, device=self.model.device)
        if not rows.numel():
            raise UserError("There are no logits without a token. Pass at least one id.")
        check_ids([int(rows.min()), int(rows.max())], self.model.vocab_size)
        with evaluating(self.model):
            return self.model.predict(torch.atleast_2d(rows)).logits().view(*rows.shape, -1)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], role: str | None = None) -> list[int]:
        return self.read_chat(messages, role)[0]

    def read_chat(self, messages: Sequence[Mapping[str, Any]], role: str | None) -> tuple[list[int], list[str]]:
        """Return the prompt for the next turn, and the names of those whom that turn can mention."""
        tokenizer = self.tokenizer
        roles = choose_roles(tokenizer, self.speakers)
        if role is not None:
            roles = choose_roles(tokenizer, self.speakers, answers=roles.own_name(role, tokenizer))
        mentions = Mentions()
        turns = []
        for message in messages:
            if is_dropped(message["role"], tokenizer):
                note_once(f"Dropped {message['role']} messages: this model has seen none in training.")
                continue
            speaker, text = roles.speaker_of(message, tokenizer), _text_of(message)
            if tokenizer.placeholder_ids:  # it was trained on a log
                text = normalize_message(text.replace("\r\n", "\n").replace("\r", "\n").strip())
            if tokenizer.reads_mentions:
                text = mentions.numbered(plain_speaker(message.get("name") or speaker), text)
            turns.append((speaker, text))
        return tokenizer.chat_prompt(turns, roles.answers), mentions.others(roles.answers)

    def plain_prompt(self, text: str, role: str | None = None) -> list[int]:
        """Tokenize a prompt that is not a chat. With a `role`, it starts a turn of that speaker's."""
        start = plain_start(self.tokenizer, self.roles) if role is None else self.chat_prompt([], role)
        return start + self.tokenizer.encode(normalize_message(text) if self.tokenizer.placeholder_ids else text)

    def continuation(
        self, prompts: list[list[int]], options: Options, as_given: bool = False, listeners: Sequence[str] = ()
    ) -> Continuation:
        sampling = self._sampling(options)
        if self.tokenizer.reads_mentions:
            listeners = listeners or [SOMEONE]
        kind = BestOf if sampling.best_of > 1 else Continuation
        return kind(self.model, self.tokenizer, prompts, sampling, as_given, listeners)

    def _sampling(self, options: Options) -> Sampling:
        if unknown := options.keys() - OPTIONS:
            raise TypeError(f"Unknown option {min(unknown)!r}. Choose from {', '.join(sorted(OPTIONS))}.")
        given = dict(options)
        if given.get("temperature") == 0 and given.pop("best_of", 1) != 1:
            note_once("best_of does nothing at temperature 0, where every text comes out the same.")
        given["banned_ids"] = self._ids(given.pop("banned", ())) + self.tokenizer.placeholder_ids
        given["stop_ids"] = self._ids(given.pop("stop_tokens", self.tokenizer.stop_ids))
        given["stop"] = list(filter(None, listed(given.get("stop") or ())))
        return Sampling(**given)

    def _ids(self, tokens: Sequence[int | str]) -> list[int]:
        return [self.tokenizer.token_id(token) if isinstance(token, str) else token for token in listed(tokens)]


def load(path: str | Path, device: str = "cpu", plugins: str | Path | Sequence[str | Path] = ()) -> LanguageModel:
    """Open the model of a run, a model folder or a checkpoint. `plugins` are the files whose ideas it may run."""
    return load_with(path, device, find_model(path).find_ideas(listed(plugins)))


def load_with(path: str | Path, device: str, ideas: Ideas) -> LanguageModel:
    stored = find_model(path)
    return LanguageModel(*stored.load(device, ideas), stored.speakers)


def _text_of(message: Mapping[str, Any]) -> str:
    """Return a message's text as training reads it."""
    content = message.get("content") or message.get("refusal") or ""
    whole = ""
    for part in content if isinstance(content, list | tuple) else [content]:
        text = part.get("text") if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            raise UserError(
                f"A message holds {part!r:.80}, and the model reads only text. "
                'Give content as text, or as a list of parts such as {"type": "text", "text": "Hello"}.'
            )
        whole += text
    return "\n".join(filter(None, [whole, *map(call_text, message.get("tool_calls") or ())]))
