"""From a request to the model's reply, and from that to OpenAI's objects."""

import bisect
import functools
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from lm.console import note_once
from lm.data.speakers import SOMEONE, SYSTEM, TOOL, USER, plain_speaker, usual_name
from lm.errors import UserError
from lm.inference.continuation import Continuation
from lm.inference.language_model import LanguageModel
from lm.inference.serving.requests import ChatRequest, Refusal, Request, TextRequest, Turn

OTHER_NAMES = {"developer": SYSTEM, "function": TOOL}  # of roles, in OpenAI's protocol


@dataclass(frozen=True)
class Reply:
    continuation: Continuation
    model: str
    is_chat: bool
    warnings: list[str]  # what was dropped, ignored or capped
    dropped_messages: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, text: str) -> dict[str, Any]:
        said = {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        return self._object("", said, self._finish_reason) | self._usage | {"warnings": self.warnings}

    def chunk(self, text: str, is_first: bool = False, is_last: bool = False) -> dict[str, Any]:
        delta = {"role": "assistant", "content": text} if is_first else {"content": text}
        said = {"delta": {} if is_last else delta} if self.is_chat else {"text": text}
        chunk = self._object(".chunk", said, self._finish_reason if is_last else None)
        return chunk | {"warnings": self.warnings} if is_first else chunk

    def usage_chunk(self) -> dict[str, Any]:
        return self.chunk("") | {"choices": []} | self._usage

    @property
    def _finish_reason(self) -> str:
        return "length" if self.continuation.was_cut_short(0) else "stop"

    @property
    def _usage(self) -> dict[str, Any]:
        read, written = self.continuation.token_counts(0)
        return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}

    def _object(self, ending: str, said: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
        content = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{self.id}",
            "object": f"chat.completion{ending}" if self.is_chat else "text_completion",
            "created": self.created,
            "model": self.model,
            "choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}],
        }
        return content | {"dropped_messages": self.dropped_messages} if self.is_chat else content


@dataclass(frozen=True)
class ServedModel:
    model: LanguageModel
    name: str

    @property
    def names(self) -> list[str]:
        return [self.name, *(f"{self.name}:{speaker}" for speaker in self.model.tokenizer.roles)]

    def speaker(self, name: str) -> str | None:
        """Who answers under this name of the model. None is the default."""
        if name in ("", self.name):
            return None
        for known in self.names:
            if name == known or plain_speaker(name) == plain_speaker(known):
                return known.removeprefix(f"{self.name}:")
        hint = f"Ask for {self.name}, or for another that /v1/models lists."
        raise Refusal(f"There is no model {name!r:.100}. {hint}", 404, "model", "model_not_found")

    def answer(self, request: ChatRequest) -> Reply:
        speaker = self.speaker(request.model)
        warnings = request.warnings
        messages = [message for turn in request.messages if (message := self._readable(turn, warnings))]
        try:
            ids, kept = self._latest(messages, speaker)
        except UserError as error:
            raise Refusal(str(error), param="messages") from None
        if kept < len(messages):
            warnings.append(f"Dropped the oldest messages: this model reads {self._reach:,} tokens.")
        return self._reply(ids, request, warnings, len(request.messages) - kept)

    def go_on(self, request: TextRequest) -> Reply:
        ids = self.model.plain_prompt("".join(request.prompt), self.speaker(request.model))
        return self._reply(ids, request, request.warnings)

    def _readable(self, turn: Turn, warnings: list[str]) -> dict[str, Any] | None:
        """The message without what the model has no place for, which is added to `warnings`."""
        message = dict(turn, role=OTHER_NAMES.get(turn.role, turn.role))
        role = usual_name(message["role"])
        if role in (SYSTEM, TOOL) and not self._takes(role):
            warnings.append(f"Dropped {turn.role} messages: this model has seen none.")
            return None
        is_placed = role == TOOL or (role == USER and SOMEONE in self.model.tokenizer.roles)
        if turn.name and not is_placed and not self.model.tokenizer.knows(turn.name):
            warnings.append("Ignored a message's name: this model has no such speaker. /v1/models lists them.")
            del message["name"]
        return message

    def _latest(self, messages: list[dict[str, Any]], speaker: str | None) -> tuple[list[int], int]:
        """The prompt of as many of the last messages as fit, after any first system message, and how many it has."""
        system = messages[:1] if len(messages) > 1 and usual_name(messages[0]["role"]) == SYSTEM else []
        if system and len(self.model.chat_prompt(system + messages[-1:], speaker)) > self._reach:
            system = []
        turns = messages[len(system) :]

        @functools.cache
        def prompt(count: int) -> list[int]:
            return self.model.chat_prompt(system + turns[-count:], speaker)

        # The count doubles, so that most of a long history is never tokenized.
        most = 1
        while most < len(turns) and len(prompt(most)) <= self._reach:
            most = min(2 * most, len(turns))
        count = max(1, bisect.bisect(range(1, most + 1), self._reach, key=lambda count: len(prompt(count))))
        return prompt(count), len(system + turns[-count:])

    def _reply(self, ids: list[int], request: Request, warnings: list[str], dropped: int = 0) -> Reply:
        is_chat = isinstance(request, ChatRequest)
        if len(ids) > self._reach:
            cut = "last message" if is_chat else "prompt"
            warnings.append(f"Dropped the start of the {cut}: this model reads {self._reach:,} tokens.")
        continuation = self.model.continuation([ids[-self._reach :]], request.options, as_given=is_chat)
        warnings = list(dict.fromkeys(warnings))
        for warning in warnings:
            note_once(warning)
        return Reply(continuation, request.model or self.name, is_chat, warnings, dropped)

    def _takes(self, role: str) -> bool:
        return self.model.tokenizer.knows(role) or self.model.tokenizer.spells_roles

    @property
    def _reach(self) -> int:
        return self.model.model.max_length
