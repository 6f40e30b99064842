"""OpenAI's protocol: what a client may ask for, and the model's reply. Any other field is named, or refused."""

import bisect
import json
import math
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lm.console import note_once
from lm.data.reading.parsing import is_deeper
from lm.data.speakers import SYSTEM, TOOL, USER, plain_speaker, usual_name
from lm.errors import UserError
from lm.inference.chat_roles import is_dropped, takes_strangers
from lm.inference.generation import Continuation
from lm.inference.language_model import OPTIONS, LanguageModel, Options

MOST_TOKENS = 4096  # of one reply
MOST_DEPTH = 64  # of the lists and objects in a body
MOST_NAMED_FIELDS = 100
# These are refused, unless they are empty or have one of the listed values.
UNSUPPORTED: dict[str, Sequence[Any]] = {
    "n": [1],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    **dict.fromkeys(["logit_bias", "logprobs", "top_logprobs", "echo", "suffix", "audio"], ()),
    # Other servers have these for a reply in a fixed form.
    **dict.fromkeys(["format", "grammar", "json_schema", "structured_outputs", "continue_final_message"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
}

StopText = Annotated[str, Field(max_length=200)]


@dataclass
class Refusal(Exception):
    """A request that is refused. It becomes an error in OpenAI's format."""

    message: str
    status: int = 400
    param: str | None = None
    code: str | None = None

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


class _Object(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @property
    def unknown_fields(self) -> dict[str, Any]:
        return {name: value for name, value in (self.model_extra or {}).items() if value not in ("", [], {})}


class StreamOptions(_Object):
    include_usage: bool = False


class Request(_Object):
    model: str = ""
    max_tokens: int | None = None  # as in llama.cpp, a negative one sets no limit
    max_completion_tokens: int | None = None
    # `Sampling` checks the limits of these.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    best_of: int | None = None
    seed: int | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Any = ""  # the client's own label, which asks for nothing

    @property
    def options(self) -> Options:
        options = self.model_dump(include=Request.model_fields.keys() & OPTIONS, exclude_none=True)
        if self.top_k == -1:  # every token, as in vLLM
            options["top_k"] = 0
        if self.top_p == 0:  # only the likeliest
            options |= {"top_p": 1, "top_k": 1}
        if self._length is not None:
            options["max_new_tokens"] = min(self._length, MOST_TOKENS)
        return options

    @property
    def warnings(self) -> list[str]:
        """Say what lm ignores or caps, without quoting any message."""
        ignored = dict.fromkeys(name for name in self._ignored_fields() if name not in UNSUPPORTED)
        warnings = [f"Ignored the field {name!a:.60}." for name in list(ignored)[:MOST_NAMED_FIELDS]]
        if (self._length or 0) > MOST_TOKENS:
            warnings.append(f"Capped max_tokens at {MOST_TOKENS}.")
        return warnings

    @property
    def _length(self) -> float | None:
        given = (length for length in (self.max_tokens, self.max_completion_tokens) if length is not None)
        return min((math.inf if length < 0 else length for length in given), default=None)

    def _ignored_fields(self) -> list[str]:
        return [*self.unknown_fields, *(f"stream_options.{name}" for name in self.stream_options.unknown_fields)]


class Turn(_Object):
    role: str
    content: str | list[Any] = ""
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None  # the order pairs a result with its call


class ChatRequest(Request):
    messages: Annotated[list[Turn], Field(min_length=1)]

    def _ignored_fields(self) -> list[str]:
        in_messages = [f"messages.{name}" for turn in self.messages for name in turn.unknown_fields]
        return super()._ignored_fields() + in_messages


class TextRequest(Request):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)] = ""


Kind = TypeVar("Kind", bound=Request)


def parse(body: bytes, kind: type[Kind]) -> Kind:
    too_deep = Refusal(f"The body is nested more than {MOST_DEPTH} levels deep. Send a flatter one.")
    try:
        if is_deeper(content := json.loads(body), MOST_DEPTH):
            raise too_deep
        request = kind.model_validate(content)
    except RecursionError:
        raise too_deep from None
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"][: 3 if "messages" in first["loc"] else 1]))
        raise Refusal(f"{name or 'The body'} is not valid: {first['msg']}.", param=name or None) from None
    except ValueError:
        raise Refusal("The body is not valid JSON. Send one JSON object, in UTF-8.") from None
    for name, value in request.unknown_fields.items():
        if value and name in UNSUPPORTED and value not in UNSUPPORTED[name]:
            raise Refusal(f"lm does not support {name}. Leave it out.", param=name, code="unsupported_parameter")
    return request


OTHER_NAMES = {"developer": SYSTEM, "function": TOOL}  # of roles, in OpenAI's protocol


@dataclass(frozen=True)
class Reply:
    continuation: Continuation
    is_chat: bool
    warnings: list[str]  # what was dropped, ignored or capped
    header: dict[str, Any]  # the fields that every chunk repeats

    def whole(self, text: str) -> dict[str, Any]:
        said = {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        return self._object("", said, is_last=True) | self.usage | {"warnings": self.warnings}

    def chunk(self, delta: dict[str, str]) -> dict[str, Any]:
        """The last chunk is the one that adds nothing."""
        said = {"delta": delta} if self.is_chat else {"text": delta.get("content", "")}
        return self._object(".chunk", said, is_last=not delta)

    @property
    def usage(self) -> dict[str, Any]:
        read, written = self.continuation.token_counts()
        return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}

    def _object(self, ending: str, said: dict[str, Any], is_last: bool) -> dict[str, Any]:
        reason = "length" if self.continuation.was_cut_short() else "stop"
        return self.header | {
            "object": f"chat.completion{ending}" if self.is_chat else "text_completion",
            "choices": [{"index": 0, **said, "logprobs": None, "finish_reason": reason if is_last else None}],
        }


@dataclass(frozen=True)
class ServedModel:
    model: LanguageModel
    name: str
    best_of: int = 1  # unless a request says otherwise

    @property
    def names(self) -> list[str]:
        return [self.name, *(f"{self.name}:{speaker}" for speaker in self.model.tokenizer.roles)]

    def speaker(self, name: str) -> str | None:
        """Return the speaker who answers under this name of the model, or None for the default one."""
        if name in ("", self.name):
            return None
        for known in self.names:
            if plain_speaker(name) == plain_speaker(known):
                return known.removeprefix(f"{self.name}:")
        hint = f"Ask for {self.name}, or for another that /v1/models lists."
        raise Refusal(f"There is no model {name!r:.100}. {hint}", 404, "model", "model_not_found")

    def answer(self, request: ChatRequest) -> Reply:
        speaker = self.speaker(request.model)
        warnings = request.warnings
        messages = [message for turn in request.messages if (message := self._readable(turn, warnings))]
        try:
            kept = self._latest(messages, speaker)
            ids, listeners = self.model.read_chat(kept, speaker)
        except UserError as error:
            raise Refusal(str(error), param="messages") from None
        if len(kept) < len(messages):
            warnings.append(f"Dropped the oldest messages: this model reads {self._max_length:,} tokens.")
        return self._reply(ids, request, warnings, len(request.messages) - len(kept), listeners)

    def complete(self, request: TextRequest) -> Reply:
        ids = self.model.plain_prompt("".join(request.prompt), self.speaker(request.model))
        return self._reply(ids, request, request.warnings)

    def _readable(self, turn: Turn, warnings: list[str]) -> dict[str, Any] | None:
        """Return the message without what the model cannot read, and add a warning for that."""
        message = dict(turn, role=OTHER_NAMES.get(turn.role, turn.role))
        role = usual_name(message["role"])
        if is_dropped(role, self.model.tokenizer):
            warnings.append(f"Dropped {turn.role} messages: this model has seen none in training.")
            return None
        is_placed = role == TOOL or (role == USER and takes_strangers(self.model.tokenizer))
        if turn.name and not is_placed and not self.model.tokenizer.knows(turn.name):
            warnings.append("Ignored a message's name: this model has no such speaker. /v1/models lists them.")
            del message["name"]
        return message

    def _latest(self, messages: list[dict[str, Any]], speaker: str | None) -> list[dict[str, Any]]:
        """Keep as many of the last messages as fit, after any first system message."""
        system = messages[:1] if len(messages) > 1 and usual_name(messages[0]["role"]) == SYSTEM else []
        if system and len(self.model.chat_prompt(system + messages[-1:], speaker)) > self._max_length:
            system = []
        turns = messages[len(system) :]

        def length(count: int) -> int:
            return len(self.model.chat_prompt(system + turns[-count:], speaker))

        # Each turn takes two tokens at least, so most of a long history is never tokenized.
        counts = range(2, min(len(turns), self._max_length // 2) + 1)
        count = 1 + bisect.bisect(counts, self._max_length, key=length)
        return system + turns[-count:]

    def _reply(
        self, ids: list[int], request: Request, warnings: list[str], dropped: int = 0, listeners: Sequence[str] = ()
    ) -> Reply:
        is_chat = isinstance(request, ChatRequest)
        if len(ids) > self._max_length:
            cut = "last message" if is_chat else "prompt"
            warnings.append(f"Dropped the start of the {cut}: this model reads {self._max_length:,} tokens.")
        options = {"best_of": self.best_of} | request.options
        continuation = self.model.continuation([ids[-self._max_length :]], options, is_chat, listeners)
        warnings = list(dict.fromkeys(warnings))
        for warning in warnings:
            note_once(warning)
        header = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model or self.name,
        }
        return Reply(continuation, is_chat, warnings, header | {"dropped_messages": dropped} if is_chat else header)

    @property
    def _max_length(self) -> int:
        return self.model.model.max_length
