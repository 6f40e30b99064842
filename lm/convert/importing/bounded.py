"""Running a stranger's template in a process of its own. Jinja's sandbox limits neither time nor memory."""

import multiprocessing
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

MOST_SECONDS = 5
MOST_BYTES = 2**28  # beyond what the process starts with
LONGEST_TEXT = 100_000


class TemplateError(Exception):
    """The template's own error, or the sandbox's."""


class LimitError(Exception):
    """The template went past a limit. The message continues the words "The template"."""


def bounded(render: Callable[[], str]) -> str:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_send, args=(render, writer))
    most_memory = psutil.Process().memory_info().rss + MOST_BYTES
    child.start()
    writer.close()
    deadline = time.monotonic() + MOST_SECONDS
    try:
        while not reader.poll(0.01):
            if time.monotonic() > deadline:
                raise LimitError(f"runs for more than {MOST_SECONDS} seconds")
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(child.pid).memory_info().rss > most_memory:
                    raise MemoryError
        outcome = reader.recv()
        if isinstance(outcome, Exception):
            raise outcome
    except (EOFError, MemoryError):
        raise LimitError(f"needs more than {MOST_BYTES // 2**20} MB of memory") from None
    finally:
        child.kill()
        child.join()
        reader.close()
    return outcome


def _send(render: Callable[[], str], writer: Connection) -> None:
    try:
        text = render()
        writer.send(text if len(text) <= LONGEST_TEXT else LimitError(f"writes over {LONGEST_TEXT:,} characters"))
    except MemoryError:
        writer.send(MemoryError())
    except Exception as error:
        writer.send(TemplateError(f"{error!r:.200}"))
