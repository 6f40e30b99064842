"""The web application. One thread writes every reply, in turn. It logs no message and sends no CORS header."""

import asyncio
import hmac
import ipaddress
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from lm.console import warn
from lm.errors import UserError
from lm.inference.generation import Continuation
from lm.inference.openai_api import ChatRequest, Kind, Refusal, Reply, ServedModel, TextRequest, parse

MOST_WAITING = 64
SECONDS_BETWEEN_PIECES = 0.03  # each wakes the server, which holds the writing up


class Place:
    """One reply's place in the queue, and its text so far."""

    def __init__(self, continuation: Continuation, writer: ThreadPoolExecutor) -> None:
        self.texts: list[str] = []
        self._has_left = False
        self.done = asyncio.wrap_future(writer.submit(self._write, continuation))

    def leave(self) -> None:
        self._has_left = True
        self.done.cancel()

    def _write(self, continuation: Continuation) -> None:
        for _, text in continuation:
            if self._has_left:
                return
            self.texts.append(text)


MOST_BODY_BYTES = 1_000_000

Endpoint = Callable[[HttpRequest], Awaitable[Response]]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Server:
    """The HTTP server of one model."""

    def __init__(self, served: ServedModel, api_key: str | None) -> None:
        self.served = served
        self.api_key = api_key
        self.writer = ThreadPoolExecutor(1)
        self.queue: set[asyncio.Future[None]] = set()  # the replies that are waiting or being written
        routes = [
            Route("/health", self.health),
            Route("/v1/models", self._guarded(self.models)),
            Route("/v1/models/{name:path}", self._guarded(self.one_model)),
            Route(
                "/v1/chat/completions",
                self._guarded(partial(self._respond, ChatRequest, served.answer)),
                methods=["POST"],
            ),
            Route(
                "/v1/completions", self._guarded(partial(self._respond, TextRequest, served.go_on)), methods=["POST"]
            ),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})

    async def health(self, http: HttpRequest) -> Response:
        return _json({"status": "ok", "queue": len(self.queue)})

    async def models(self, http: HttpRequest) -> Response:
        return _json({"object": "list", "data": list(map(_model_object, self.served.names))})

    async def one_model(self, http: HttpRequest) -> Response:
        self.served.speaker(name := http.path_params["name"])
        return _json(_model_object(name))

    def _guarded(self, endpoint: Endpoint) -> Endpoint:
        """Admit only those who may use the model, and answer any error in OpenAI's shape."""

        async def guarded(http: HttpRequest) -> Response:
            try:
                self._admit(http)
                return await endpoint(http)
            except Exception as error:
                refusal = _as_refusal(error)
                return _json(refusal.body, refusal.status)

        return guarded

    def _admit(self, http: HttpRequest) -> None:
        if self.api_key:
            given = http.headers.get("authorization", "").partition(" ")[2]
            if not hmac.compare_digest(given.encode("latin-1"), self.api_key.encode()):
                raise Refusal(
                    "The API key is wrong. Send it as: Authorization: Bearer KEY", 401, code="invalid_api_key"
                )
        elif not is_loopback(_host_of(http)):  # a web page can point a name of its own at this machine
            raise Refusal("Without an API key, lm answers only to localhost. Restart it with --api-key.", 403)

    async def _body(self, http: HttpRequest) -> bytes:
        if "origin" in http.headers and not http.headers.get("content-type", "").startswith("application/json"):
            raise Refusal("Send the header Content-Type: application/json.", 415)  # any web page can send the others
        too_large = Refusal(f"The body is over the limit of {MOST_BODY_BYTES:,} bytes. Send less text.", 413)
        if int(http.headers.get("content-length", 0)) > MOST_BODY_BYTES:
            raise too_large
        body = bytearray()
        async for part in http.stream():
            body += part
            if len(body) > MOST_BODY_BYTES:
                raise too_large
        return bytes(body)

    async def _respond(self, kind: type[Kind], prepare: Callable[[Kind], Reply], http: HttpRequest) -> Response:
        # A long body takes a while to check and tokenize, and the other clients must not wait for that.
        request = await asyncio.to_thread(parse, await self._body(http), kind)
        reply = await asyncio.to_thread(prepare, request)
        if len(self.queue) >= MOST_WAITING:
            raise Refusal(f"{MOST_WAITING} requests are waiting already. Try again shortly.", 429, code="queue_full")
        place = Place(reply.continuation, self.writer)
        self.queue.add(place.done)
        place.done.add_done_callback(self.queue.remove)
        if request.stream:
            return _Events(place, reply, request.stream_options.include_usage)
        # After the body, only the end of the connection can come.
        leaving: asyncio.Future[Any] = asyncio.ensure_future(http.receive())
        try:
            await asyncio.wait([place.done, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not place.done.done():
                raise ClientDisconnect
            await place.done
            return _json(reply.whole("".join(place.texts)))
        finally:
            leaving.cancel()
            place.leave()


class _Events(StreamingResponse):
    """A streamed reply, which gives up its place when the client leaves."""

    def __init__(self, place: Place, reply: Reply, with_usage: bool) -> None:
        events = _events(place, reply, with_usage)
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self.place = place

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self.place.leave()


async def _events(place: Place, reply: Reply, with_usage: bool) -> AsyncIterator[str]:
    def event(content: dict[str, Any]) -> str:
        return f"data: {json.dumps(content)}\n\n"

    yield event(reply.chunk({"role": "assistant", "content": ""}) | {"warnings": reply.warnings})
    sent = 0
    is_done: object = False
    while not is_done:
        is_done, _ = await asyncio.wait([place.done], timeout=SECONDS_BETWEEN_PIECES)
        new = place.texts[sent:]
        sent += len(new)
        if text := "".join(new):
            yield event(reply.chunk({"content": text}))
    if error := place.done.exception():
        yield event(_as_refusal(error).body)
    else:
        yield event(reply.chunk({}))
        if with_usage:
            yield event(reply.chunk({}) | {"choices": []} | reply.usage)
    yield "data: [DONE]\n\n"


def _as_refusal(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, UserError | ClientDisconnect):
        return Refusal(str(error))
    warn(f"A request failed with {type(error).__name__}. The client was told why.")  # The reason may quote a message.
    return Refusal(f"The model failed: {error!r:.500}", 500)


async def _no_such_route(http: HttpRequest, error: Any) -> Response:
    known = "GET /health, GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
    return _json(Refusal(f"{error.detail}. lm has {known}.").body, error.status_code)


def _host_of(http: HttpRequest) -> str:
    try:
        return urlsplit("//" + http.headers.get("host", "localhost")).hostname or ""
    except ValueError:
        return ""


def _model_object(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "lm"}


def _json(content: dict[str, Any], status: int = 200) -> Response:
    """Answer in ASCII, since a refusal may quote half of a character."""
    return Response(json.dumps(content), status, media_type="application/json")
