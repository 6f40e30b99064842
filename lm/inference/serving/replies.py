"""From a request to the model's reply, and from that to OpenAI's objects."""

import bisect
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from lm.data.speakers import SOMEONE, SYSTEM, plain_speaker, usual_name
from lm.errors import UserError
from lm.inference.continuation import Continuation
from lm.inference.language_model import LanguageModel
from lm.inference.serving.requests import ChatRequest, Refusal, Request, TextRequest

TOO_LONG = "context_length_exceeded"


@dataclass(frozen=True)
class Reply:
    continuation: Continuation
    model: str
    is_chat: bool
    dropped_messages: int = 0
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    def whole(self, text: str) -> dict[str, Any]:
        said = {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        return self._object("", said, self._finish_reason) | self._usage

    def chunk(self, text: str, is_first: bool = False, is_last: bool = False) -> dict[str, Any]:
        delta = {"role": "assistant", "content": text} if is_first else {"content": text}
        said = {"delta": {} if is_last else delta} if self.is_chat else {"text": text}
        return self._object(".chunk", said, self._finish_reason if is_last else None)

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

    def speaker(self, name: str | None) -> str | None:
        """Who answers under this name of the model. None is the default."""
        if name in (None, self.name):
            return None
        for known in self.names:
            if name == known or plain_speaker(name or "") == plain_speaker(known):
                return known.removeprefix(f"{self.name}:")
        cure = f"Ask for {self.name}, or for another that /v1/models lists."
        raise Refusal(f"There is no model {name!r:.100}. {cure}", 404, "model", "model_not_found")

    def answer(self, request: ChatRequest) -> Reply:
        """A history that is too long loses its oldest turns, but not the system's."""
        speaker = self.speaker(request.model)
        messages = [self._as_known(turn.model_dump(exclude_none=True)) for turn in request.messages]
        kept = int(len(messages) > 1 and usual_name(messages[0]["role"]) == SYSTEM)

        def prompt(dropped: int) -> list[int]:
            try:
                return self.model.chat_prompt(messages[:kept] + messages[kept + dropped :], speaker)
            except UserError as error:
                raise Refusal(str(error), param="messages") from None

        dropped = 0
        if len(ids := prompt(0)) > self._reach:
            most = len(messages) - kept - 1
            self._require_room(prompt(most), "messages", "The last message, with any system message,")
            choices = range(max(1, most - self._reach), most + 1)  # each turn takes a token or more
            dropped = choices[bisect.bisect_left(choices, True, key=lambda count: len(prompt(count)) <= self._reach)]
            ids = prompt(dropped)
        return self._reply(ids, request, dropped)

    def go_on(self, request: TextRequest) -> Reply:
        ids = self.model.plain_prompt("".join(request.prompt), self.speaker(request.model))
        self._require_room(ids, "prompt", "The prompt")
        return self._reply(ids, request)

    def _reply(self, ids: list[int], request: Request, dropped: int = 0) -> Reply:
        is_chat = isinstance(request, ChatRequest)
        continuation = self.model.continuation([ids], request.options, as_given=is_chat)
        return Reply(continuation, request.model or self.name, is_chat, dropped)

    def _as_known(self, message: dict[str, Any]) -> dict[str, Any]:
        """A model that has met rare speakers takes a stranger for one."""
        if message["role"] == "developer":
            message["role"] = SYSTEM
        roles = self.model.tokenizer.roles
        if "name" in message and SOMEONE in roles and plain_speaker(message["name"]) not in map(plain_speaker, roles):
            message["name"] = SOMEONE
        return message

    @property
    def _reach(self) -> int:
        return self.model.model.config.reach

    def _require_room(self, ids: list[int], param: str, subject: str) -> None:
        if len(ids) > self._reach:
            message = f"{subject} takes {len(ids):,} tokens, and this model reads {self._reach:,}. Shorten it."
            raise Refusal(message, param=param, code=TOO_LONG)
