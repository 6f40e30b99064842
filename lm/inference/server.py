"""The web application. One thread writes every reply, in turn. It logs no message and sends no CORS header."""

import asyncio
import hmac
import ipaddress
import json
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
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


class Queue:
    """The replies that are waiting or being written."""

    def __init__(self) -> None:
        self.length = 0
        self._writer = ThreadPoolExecutor(1)

    def join(self, continuation: Continuation) -> "Place":
        if self.length >= MOST_WAITING:
            raise Refusal(f"{MOST_WAITING} requests are waiting already. Try again shortly.", 429, code="queue_full")
        place = Place(continuation, self._writer)
        self.length += 1
        place.done.add_done_callback(self._count_out)
        return place

    def _count_out(self, done: object) -> None:
        self.length -= 1


class Place:
    """One reply's place in the queue, and its text so far."""

    def __init__(self, continuation: Continuation, writer: ThreadPoolExecutor) -> None:
        self._texts: list[str] = []
        self._has_left = threading.Event()
        self.done = asyncio.wrap_future(writer.submit(self._write, continuation))

    def leave(self) -> None:
        self._has_left.set()
        self.done.cancel()

    async def text(self) -> str:
        await self.done
        return "".join(self._texts)

    async def pieces(self) -> AsyncIterator[str]:
        sent = 0
        is_done = False
        while not is_done:
            is_done = bool((await asyncio.wait([self.done], timeout=SECONDS_BETWEEN_PIECES))[0])
            new = self._texts[sent:]
            sent += len(new)
            if text := "".join(new):
                yield text
        self.done.result()

    def _write(self, continuation: Continuation) -> None:
        for _, text in continuation:
            if self._has_left.is_set():
                return
            self._texts.append(text)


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
        self.queue = Queue()
        routes = [
            Route("/health", self.health),
            Route("/v1/models", self._guarded(self.models)),
            Route("/v1/models/{name:path}", self._guarded(self.one_model)),
            Route("/v1/chat/completions", self._guarded(self.chat), methods=["POST"]),
            Route("/v1/completions", self._guarded(self.complete), methods=["POST"]),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})

    async def health(self, http: HttpRequest) -> Response:
        return _json({"status": "ok", "queue": self.queue.length})

    async def models(self, http: HttpRequest) -> Response:
        return _json({"object": "list", "data": list(map(_model_object, self.served.names))})

    async def one_model(self, http: HttpRequest) -> Response:
        self.served.speaker(name := http.path_params["name"])
        return _json(_model_object(name))

    async def chat(self, http: HttpRequest) -> Response:
        return await self._respond(http, ChatRequest, self.served.answer)

    async def complete(self, http: HttpRequest) -> Response:
        return await self._respond(http, TextRequest, self.served.go_on)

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
            raise Refusal("Without an API key, lm answers only to localhost. Start it with one.", 403)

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

    async def _respond(self, http: HttpRequest, kind: type[Kind], prepare: Callable[[Kind], Reply]) -> Response:
        # A long body takes a while to check and tokenize, and the other clients must not wait for that.
        request = await asyncio.to_thread(parse, await self._body(http), kind)
        reply = await asyncio.to_thread(prepare, request)
        place = self.queue.join(reply.continuation)
        if request.stream:
            return _Events(place, _chunks(place, reply, request.stream_options.include_usage))
        # After the body, only the end of the connection can come.
        leaving: asyncio.Future[Any] = asyncio.ensure_future(http.receive())
        try:
            await asyncio.wait([place.done, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not place.done.done():
                raise ClientDisconnect
            return _json(reply.whole(await place.text()))
        finally:
            leaving.cancel()
            place.leave()


class _Events(StreamingResponse):
    def __init__(self, place: Place, chunks: AsyncIterator[dict[str, Any]]) -> None:
        super().__init__(_as_events(chunks), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self.place = place

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self.place.leave()


async def _chunks(place: Place, reply: Reply, with_usage: bool) -> AsyncIterator[dict[str, Any]]:
    yield reply.chunk("", is_first=True)
    try:
        async for text in place.pieces():
            yield reply.chunk(text)
    except Exception as error:
        yield _as_refusal(error).body
        return
    yield reply.chunk("", is_last=True)
    if with_usage:
        yield reply.usage_chunk()


async def _as_events(chunks: AsyncIterator[dict[str, Any]]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield f"data: {json.dumps(chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, UserError | ClientDisconnect):
        return Refusal(str(error))
    warn(f"A request failed with {type(error).__name__}. Its client was told why.")  # the reason could quote a message
    return Refusal(f"The model failed: {error!r:.500}", 500)


async def _no_such_route(http: HttpRequest, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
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
