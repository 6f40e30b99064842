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
    """Add the arguments that name a stored model. RUN takes several paths, since a shell may expand a pattern."""
    parser.add_argument(
        "run", nargs="+", metavar="RUN", help="a run's folder, a model folder, a checkpoint, or hf://OWNER/NAME"
    )
    add_plugin_flag(parser, "the file or module that defines an idea of your own that the model uses")
    if with_device:
        parser.add_argument("--device", default="cpu", help="where the model runs: cpu (the default), cuda or mps")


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
    add("--text-field", metavar="NAME", help="the field or column that holds the text (data.text_field in training)")
    add("--template", metavar="TEXT", help=r"join several fields into a text, as in '{title}\n{body}' (data.template)")
    add("--encoding", help="the encoding of files that are not UTF-8, such as utf-16 or cp932 (data.encoding)")
    add("--quotes", action=argparse.BooleanOptionalAction, help="whether quotes enclose a table's cells (data.quotes)")
    add = parser.add_argument_group("chat logs, which have one message in each row or line").add_argument
    add("--speaker-field", metavar="NAME", help="the field that names a message's speaker (data.speaker_field)")
    add("--time-field", metavar="NAME", help="the field that holds a message's time (data.time_field)")
    add("--channel-field", metavar="NAME", help="the field that names a message's channel (data.channel_field)")
    add(
        "--pattern",
        metavar="REGEX",
        help="a regular expression for one line, with groups named speaker, text and time (data.pattern)",
    )
    add("--gap-minutes", type=float, metavar="M", help="start a new conversation after a longer pause (default 120)")
    add(
        "--placeholders",
        action=argparse.BooleanOptionalAction,
        help="whether links and addresses are replaced by placeholders such as <url> (data.placeholders)",
    )
    add("--bots", action=argparse.BooleanOptionalAction, help="keep the messages of bots and webhooks (data.bots)")
    add(
        "--no-mentions",
        dest="mentions",
        action="store_false",
        default=None,
        help="read a speaker's name in a message as plain text, and not as a mention (data.mentions=false)",
    )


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
    """Apply `with_flags` to any error that is raised inside. `more` maps further keys to their flags."""
    try:
        yield
    except UserError as error:
        raise UserError(with_flags(str(error), more)) from error
