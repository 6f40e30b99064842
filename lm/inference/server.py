"""The web application. One thread writes every reply, in turn. It logs no message and sends no CORS header."""

import asyncio
import hmac
import ipaddress
import json
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from lm.console import warn
from lm.errors import UserError
from lm.inference.generation import Continuation
from lm.inference.openai_api import ChatRequest, Kind, Refusal, Reply, ServedModel, TextRequest, parse

MOST_WAITING = 64
MOST_BODY_BYTES = 1_000_000
SECONDS_BETWEEN_PIECES = 0.03  # Sending a piece wakes the server's thread, which slows generation.


class QueuedReply:
    """A reply that is waiting or being written, and its text so far."""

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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Server:
    """Serves one model. `app` is the ASGI application."""

    def __init__(self, served: ServedModel, api_key: str | None) -> None:
        self.served = served
        self.api_key = api_key
        self.writer = ThreadPoolExecutor(1)
        self.queue: set[asyncio.Future[None]] = set()  # the replies that are waiting or being written
        self.app = Router(default=self._serve)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as afterwards:
            try:
                response = await self._route(Request(scope, receive), afterwards)
            except Exception as error:
                refusal = _as_refusal(error)
                response = _json(refusal.body, refusal.status)
            await response(scope, receive, send)

    async def _route(self, http: Request, afterwards: ExitStack) -> Response:
        path = http.scope["path"].removesuffix("/")
        if path == "/health":
            return _json({"status": "ok", "queue": len(self.queue)})
        self._admit(http)
        if path == "/v1/models":
            return _json({"object": "list", "data": list(map(_model_object, self.served.names))})
        if path.startswith("/v1/models/") and http.method == "GET":
            self.served.speaker(name := path.removeprefix("/v1/models/"))
            return _json(_model_object(name))
        if path == "/v1/chat/completions" and http.method == "POST":
            return await self._respond(ChatRequest, self.served.answer, http, afterwards)
        if path == "/v1/completions" and http.method == "POST":
            return await self._respond(TextRequest, self.served.complete, http, afterwards)
        known = "GET /health, GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        raise Refusal(f"There is no such route. lm has {known}.", 404)

    def _admit(self, http: Request) -> None:
        if self.api_key:
            given = http.headers.get("authorization", "").partition(" ")[2]
            if not hmac.compare_digest(given.encode("latin-1"), self.api_key.encode()):
                raise Refusal(
                    "The API key is wrong. Send it as: Authorization: Bearer KEY", 401, code="invalid_api_key"
                )
        elif not is_loopback(_host_of(http)):  # A web page can point a name of its own at this machine.
            raise Refusal("Without an API key, lm answers only to localhost. Restart it with --api-key.", 403)

    async def _respond(
        self, kind: type[Kind], prepare: Callable[[Kind], Reply], http: Request, afterwards: ExitStack
    ) -> Response:
        if "origin" in http.headers and not http.headers.get("content-type", "").startswith("application/json"):
            raise Refusal("Send the header Content-Type: application/json.", 415)  # Any web page can send the others.
        too_large = Refusal(f"The body is over the limit of {MOST_BODY_BYTES:,} bytes. Send less text.", 413)
        if int(http.headers.get("content-length", 0)) > MOST_BODY_BYTES:
            raise too_large
        body = bytearray()
        async for part in http.stream():
            body += part
            if len(body) > MOST_BODY_BYTES:
                raise too_large
        # A long body takes a while to check and tokenize, and the other clients must not wait for that.
        request = await asyncio.to_thread(parse, bytes(body), kind)
        reply = await asyncio.to_thread(prepare, request)
        if len(self.queue) >= MOST_WAITING:
            raise Refusal(f"{MOST_WAITING} requests are waiting already. Try again shortly.", 429, code="queue_full")
        queued = QueuedReply(reply.continuation, self.writer)
        self.queue.add(queued.done)
        queued.done.add_done_callback(self.queue.remove)
        afterwards.callback(queued.leave)  # A client that goes away gives up its place.
        if request.stream:
            events = _events(queued, reply, request.stream_options.include_usage)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        # After the body, only the end of the connection can come.
        leaving: asyncio.Future[Any] = asyncio.ensure_future(http.receive())
        afterwards.callback(leaving.cancel)
        await asyncio.wait([queued.done, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not queued.done.done():
            raise ClientDisconnect
        await queued.done
        return _json(reply.whole("".join(queued.texts)))


async def _events(queued: QueuedReply, reply: Reply, with_usage: bool) -> AsyncIterator[str]:
    def event(content: dict[str, Any]) -> str:
        return f"data: {json.dumps(content)}\n\n"

    yield event(reply.chunk({"role": "assistant", "content": ""}) | {"warnings": reply.warnings})
    sent = 0
    is_done: object = False
    while not is_done:
        is_done, _ = await asyncio.wait([queued.done], timeout=SECONDS_BETWEEN_PIECES)
        new = queued.texts[sent:]
        sent += len(new)
        if text := "".join(new):
            yield event(reply.chunk({"content": text}))
    if error := queued.done.exception():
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


def _host_of(http: Request) -> str:
    try:
        return urlsplit("//" + http.headers.get("host", "localhost")).hostname or ""
    except ValueError:
        return ""


def _model_object(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "lm"}


def _json(content: dict[str, Any], status: int = 200) -> Response:
    """Answer in ASCII, since a refusal may quote half of a character."""
    return Response(json.dumps(content), status, media_type="application/json")
