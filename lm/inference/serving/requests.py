"""What a client may ask for. Any other field is ignored and named, unless it would change the answer's meaning."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lm.data.reading.parsing import is_deeper
from lm.inference.language_model import Options

MOST_TOKENS = 4096  # of one reply
MOST_DEPTH = 64  # of the lists and objects in a body
MOST_NAMED_FIELDS = 100
# These are refused, unless they are empty or have one of the listed values.
DEMANDS: dict[str, list[Any]] = {
    **{name: [1] for name in ("n", "best_of")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    **{name: [] for name in ("logit_bias", "logprobs", "top_logprobs", "echo", "suffix", "audio")},
    # Other servers have these for a reply in a fixed form.
    **{name: [] for name in ("format", "grammar", "json_schema", "structured_outputs", "continue_final_message")},
    **{f"guided_{form}": [] for form in ("json", "regex", "choice", "grammar")},
}

StopText = Annotated[str, Field(max_length=200)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Refusal(Exception):
    """A request that is refused. It becomes an error in OpenAI's shape."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Object(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @property
    def unknown_fields(self) -> dict[str, Any]:
        return {name: value for name, value in (self.model_extra or {}).items() if value not in ("", [], {})}


class StreamOptions(_Object):
    include_usage: bool = False


class Request(_Object):
    model: str = ""
    max_tokens: int | None = None  # as in llama.cpp, a negative one sets no limit
    max_completion_tokens: int | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Field(gt=-(2**62), lt=2**62)] | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Any = ""  # the client's own label, which asks for nothing

    @property
    def options(self) -> Options:
        names = Request.model_fields.keys() & Options.__optional_keys__
        options: Any = self.model_dump(include=names, exclude_none=True)
        if self.top_k == -1:  # every token, as in vLLM
            options["top_k"] = 0
        if self.top_p == 0:  # only the likeliest
            options |= {"top_p": 1, "top_k": 1}
        if self._lengths:
            options["max_new_tokens"] = min([MOST_TOKENS, *(length for length in self._lengths if length >= 0)])
        return options

    @property
    def warnings(self) -> list[str]:
        """What lm ignores or caps, in words that quote no message."""
        ignored = dict.fromkeys(name for name in self._ignored_fields() if name not in DEMANDS)
        warnings = [f"Ignored the field {name!a:.60}." for name in list(ignored)[:MOST_NAMED_FIELDS]]
        if self._lengths and not any(0 <= length <= MOST_TOKENS for length in self._lengths):
            warnings.append(f"Capped max_tokens at {MOST_TOKENS}.")
        return warnings

    @property
    def _lengths(self) -> list[int]:
        return [length for length in (self.max_tokens, self.max_completion_tokens) if length is not None]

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
    try:
        request = kind.model_validate(_read_json(body))
    except ValidationError as error:
        first = error.errors()[0]
        steps = [str(step) for step in first["loc"]]
        name = ".".join(steps[:3] if steps[:1] == ["messages"] else steps[:1])
        raise Refusal(f"{name or 'The body'} is not valid: {first['msg']}.", param=name or None) from None
    for name, value in request.unknown_fields.items():
        if value and name in DEMANDS and value not in DEMANDS[name]:
            raise Refusal(f"lm cannot honour {name}. Leave it out.", param=name, code="unsupported_parameter")
    return request


def _read_json(body: bytes) -> Any:
    too_deep = Refusal(f"The body is nested more than {MOST_DEPTH} levels deep. Send a flatter one.")
    try:
        content = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise Refusal("The body is not valid JSON. Send one JSON object, in UTF-8.") from None
    if is_deeper(content, MOST_DEPTH):
        raise too_deep
    return content
