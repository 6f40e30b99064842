"""Printing messages, errors and progress. Progress is a bar on a terminal, and plain lines anywhere else."""

import errno
import functools
import io
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from lm.errors import Stopped, UserError
from lm.privacy import without_credentials

SECONDS_BETWEEN_LINES = 10
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def harmless(text: str) -> str:
    """Escape control characters, since one from a user's file could recolour the terminal or hide a line."""
    return CONTROL.sub(_spelt_out, text)


def one_line(text: str) -> str:
    """Like `harmless`, but for a name or a value, in which line breaks and invisible characters are escaped too."""
    return re.sub(r"[^ -~\u3000]", lambda found: found[0] if found[0].isprintable() else _spelt_out(found), text)


def _spelt_out(found: re.Match[str]) -> str:
    return ascii(found[0])[1:-1]


def say(text: str = "") -> None:
    print(harmless(text), flush=True)


def say_aside(text: str) -> None:
    """Print to stderr, since stdout may be a printed config or a sample."""
    print(harmless(text), file=sys.stderr, flush=True)


@contextmanager
def all_aside() -> Iterator[None]:
    """Send all output to stderr, even that of child processes, so that stdout stays clean for a program to read."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def warn(text: str) -> None:
    say_aside(f"Warning: {text}")


# A message that applies to many runs is printed only once. Each command starts by clearing this cache.
say_once = functools.cache(say_aside)


def warn_once(text: str) -> None:
    say_once(f"Warning: {text}")


def note_once(text: str) -> None:
    say_once(f"Note: {text}")


def explain(error: Exception) -> str:
    if not isinstance(error, OSError):
        return without_credentials(str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    hint = "Free some space and repeat the command." if full else "Check the path and its permissions."
    return f"{error.filename}: {error.strerror}. {hint}" if error.filename else f"{error}. {hint}"


@contextmanager
def user_facing() -> Iterator[None]:
    """Wrap an entry point, so that an error which the user can fix ends in one message and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal can show every character.
    try:
        yield
    except BrokenPipeError:
        sys.stdout = io.StringIO()  # The pipe is closed, so flushing it at exit would fail again.
        sys.exit(128 + signal.SIGPIPE)
    except (UserError, OSError) as error:
        say_aside(f"Error: {explain(error)}")
        sys.exit(1)
    except Stopped as stop:
        say_aside(stop.message)
        sys.exit(128 + stop.signal_number)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(title: str, total: float, start: float = 0) -> Iterator[Callable[..., None]]:
    """Yield `update(done, detail="")`. Work that ends within a few seconds leaves no trace."""
    if sys.stdout.isatty():
        columns = TextColumn(title, markup=False), BarColumn(20), TaskProgressColumn()
        detail_column = TextColumn("{task.description}", markup=False)
        with Progress(*columns, detail_column, TimeRemainingColumn(), transient=True, refresh_per_second=2) as bar:
            task = bar.add_task("", total=total, completed=int(start))
            yield lambda done, detail="": bar.update(task, completed=done, description=detail)
        return

    last_line = time.monotonic()
    first_move = None

    def update(done: float, detail: str = "") -> None:
        nonlocal last_line, first_move
        now = time.monotonic()
        if first_move is None:  # The speed is measured from here, to leave out start-up and compiling.
            first_move = (now, done) if done > start else None
        elif now - max(last_line, first_move[0]) >= SECONDS_BETWEEN_LINES and first_move[1] < done < total:
            last_line = now
            left = (now - first_move[0]) * (total - done) / (done - first_move[1])
            say("  ".join(filter(None, [f"{title} {done / total:4.0%}", detail, f"{duration(left)} left"])))

    yield update
