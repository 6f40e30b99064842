"""One thread writes every reply, in the order of the requests. So none depends on what else is being asked."""

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from lm.inference.continuation import Continuation
from lm.inference.serving.requests import Refusal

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
