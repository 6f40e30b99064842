"""The `lm` subcommands. Each module has `add_arguments(parser)` and `run(args)`, and imports lazily."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lm.data.config import READING_KEYS, DataConfig
from lm.errors import UserError
from lm.privacy import HUB, without_credentials

_FLAG_FOR = {
    "data.quotes=true": "--quotes",
    "data.quotes=false": "--no-quotes",
    "data.placeholders=false": "--no-placeholders",
    "data.mentions=false": "--no-mentions",
    "data.bots=true": "--bots",
    **{f"data.{name}": "--" + name.replace("_", "-") for name in READING_KEYS},
}


def add_model_arguments(parser: argparse.ArgumentParser, with_device: bool = True) -> None:
    """Add what names a stored model. RUN takes all the paths that a shell makes of a pattern, for `chosen_run`."""
    parser.add_argument("run", nargs="+", metavar="RUN", help="one run, model folder or checkpoint")
    add_plugin_flag(parser, "a file or module whose ideas the model may run")
    if with_device:
        parser.add_argument("--device", default="cpu", help="cpu (default), cuda or mps")


def chosen_run(args: argparse.Namespace) -> str:
    from lm.storage.listing import one_run

    if len(args.run) == 1 and (name := str(args.run[0])).startswith(HUB):
        from lm.convert.importing.models import fetch

        fetch(name)
        return name
    return str(one_run(*args.run))


def add_plugin_flag(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument(
        "--plugin", dest="plugins", action="append", default=[], metavar="FILE", help=f"{help} (can be repeated)"
    )


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text-field", metavar="NAME", help="the field that holds the text, as data.text_field in training")
    add("--template", metavar="TEXT", help=r"joins fields, such as '{title}\n{body}', as data.template")
    add("--encoding", help="such as utf-16 or cp932, as data.encoding")
    add("--quotes", action=argparse.BooleanOptionalAction, help="whether quotes enclose cells, as data.quotes")
    add = parser.add_argument_group("logs, with one message to a row or line").add_argument
    add("--speaker-field", metavar="NAME", help="the field that says who speaks, as data.speaker_field")
    add("--time-field", metavar="NAME", help="the field that says when, as data.time_field")
    add("--channel-field", metavar="NAME", help="the field that says where, as data.channel_field")
    add("--pattern", metavar="REGEX", help="for a line, with the groups speaker, text and time, as data.pattern")
    add("--gap-minutes", type=float, metavar="M", help="a longer pause starts a new conversation (default 120)")
    add("--placeholders", action=argparse.BooleanOptionalAction, help="hide links and addresses, as data.placeholders")
    add("--bots", action=argparse.BooleanOptionalAction, help="keep the messages of bots and webhooks, as data.bots")
    add("--no-mentions", dest="mentions", action="store_false", default=None, help="keep speakers' names as text")


def reading_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Collect the reading flags that were given."""
    return {name: value for name in READING_KEYS if (value := getattr(args, name)) is not None}


def data_from_flags(args: argparse.Namespace, paths: list[str]) -> DataConfig:
    return DataConfig(without_credentials(paths[0] if len(paths) == 1 else paths), **reading_settings(args))


def with_flags(message: str, more: dict[str, str] | None = None) -> str:
    """Reword a message about the data, naming the command's flags where training has keys."""
    flags = _FLAG_FOR | (more or {})

    def flag(found: re.Match[str]) -> str:
        name = flags[found[1]]
        return f"{name} " if name and found[2] else name  # the space stands for the = before a value

    return re.sub(f"({'|'.join(map(re.escape, flags))})\\b(?:(=)(?=\\S)|=)?", flag, message)


@contextmanager
def advising_flags(more: dict[str, str] | None = None) -> Iterator[None]:
    """`more` gives the flags for further keys."""
    try:
        yield
    except UserError as error:
        raise UserError(with_flags(str(error), more)) from error
