"""The signals that stop a command or a job, and two ways to handle them."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lm.errors import Stopped

PRE_EMPTION = () if sys.platform == "win32" else (signal.SIGUSR2,)
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, *PRE_EMPTION


class StopRequest:
    """A handler that only notes the signal, so that the work can stop where nothing is lost."""

    signal_number = 0

    def __call__(self, signal_number: int, frame: object = None) -> None:
        self.signal_number = self.signal_number or signal_number


def stop_at_once(signal_number: int, frame: object) -> None:
    for number in STOP_SIGNALS:  # A second signal must not interrupt the clean-up.
        signal.signal(number, signal.SIG_IGN)
    raise Stopped(signal_number)


@contextmanager
def handling_stops(handler: Callable[[int, Any], None]) -> Iterator[None]:
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
