"""What a client may ask for. Whatever lm cannot honour is refused by its name."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lm.inference.language_model import Options

MOST_TOKENS = 4096  # of one reply
# Clients send these unasked. With these values, they ask for what lm does anyway.
NEUTRAL: dict[str, list[Any]] = {
    **{name: [1] for name in ("n", "best_of")},
    **{name: [0] for name in ("presence_penalty", "frequency_penalty")},
    **{name: [False] for name in ("echo", "store")},
    "logit_bias": [{}],
    "tools": [[]],
    "tool_choice": ["none"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "suffix": [""],
    "annotations": [[]],
}

StopText = Annotated[str, Field(max_length=200)]


class Refusal(Exception):
    """It becomes an error in OpenAI's shape."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_neutral(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if not _is_neutral(name, value)}


def _is_neutral(name: str, value: Any) -> bool:
    return value is None or value in NEUTRAL.get(name, []) or (name == "logprobs" and value is False)


class StreamOptions(_Strict):
    include_usage: bool = False


class Request(_Strict):
    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0, le=MOST_TOKENS)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    seed: Annotated[int, Field(gt=-(2**62), lt=2**62)] | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""  # the client's own label, which asks for nothing

    @property
    def options(self) -> Options:
        options: Any = self.model_dump(include=set(Options.__optional_keys__), exclude_none=True)
        return options if self.length is None else options | {"max_new_tokens": self.length}

    @property
    def length(self) -> int | None:
        return self.max_tokens


class Turn(_Strict):
    role: str
    content: str | list[Any] = ""
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] = []
    tool_call_id: str | None = None  # the order pairs a result with its call


class ChatRequest(Request):
    messages: Annotated[list[Turn], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=0, le=MOST_TOKENS)] | None = None

    @property
    def length(self) -> int | None:
        return min(
            (limit for limit in (self.max_tokens, self.max_completion_tokens) if limit is not None), default=None
        )


class TextRequest(Request):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)] = ""


Kind = TypeVar("Kind", bound=Request)


def parse(body: bytes, kind: type[Kind]) -> Kind:
    try:
        return kind.model_validate(json.loads(body))
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            name = ".".join(map(str, first["loc"]))
            raise Refusal(f"lm cannot honour {name}. Leave it out.", param=name, code="unsupported_parameter") from None
        steps = [str(step) for step in first["loc"]]
        name = ".".join(steps[:3] if steps[:1] == ["messages"] else steps[:1])
        raise Refusal(f"{name or 'The body'} is not valid: {first['msg']}.", param=name or None) from None
    except (ValueError, RecursionError):
        raise Refusal("The body is not valid JSON. Send one JSON object, in UTF-8.") from None
